import re

import pytest

from examples import embeddings, text

SMALL = ["--buckets", "5000", "--width", "16"]


def test_sparse_training_follows_dense_training_and_learns(device, capsys):
    embeddings.main([*SMALL, "--steps", "200", "--device", device, "--words", "Exception"])
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"Adadelta, .* ([\d.]+)\n", output)]
    assert losses == pytest.approx([losses[0]] * len(embeddings.METHODS), rel=1e-4)
    assert float(re.search(r"steps: loss (\S+)", output)[1]) < losses[0] - 0.2
    assert re.search(r"exception: .*exceptions", output)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_words_do_not_depend_on_how_they_were_typed(tmp_path, encoding):
    path = tmp_path / "words.txt"
    path.write_text("Café, CAFE\u0301\u00a0\ufb01n\r\n“हिन्दी”—42 hy\u00adphen", encoding)
    words = text.words_in(text.read_text(path, "utf-8"))
    assert words == ["café", "café", "fin", "हिन्दी", "hyphen"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "too short"),
        ("café".encode("cp1252"), "not utf-8 text: give its --encoding"),
        ("plain words".encode("utf-16-le"), "has NUL characters"),
    ],
)
def test_unusable_text_is_named(tmp_path, capsys, content, message):
    path = tmp_path / "words.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit):
        embeddings.main([*SMALL, "--text", str(path)])
    assert message in capsys.readouterr().err


def test_text_as_windows_saves_it_reads_the_same(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("café\r\nau lait".encode("utf-8-sig"))
    assert text.read_text(path, "utf-8") == "café\nau lait"
