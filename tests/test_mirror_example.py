import re

from examples import deblur


def test_entropy_map_sharpens_the_photograph(device, tmp_path, capsys):
    plot = tmp_path / "deblur.png"
    deblur.main(["--stride", "3", "--steps", "30", "--device", device, "--plot", str(plot)])
    printed = capsys.readouterr().out
    counts, entropy, *others = map(float, re.findall(r"([\d.]+) dB", printed))
    assert entropy > max(counts + 0.5, *others)
    assert re.search("negative_entropy.* 0 pixels below zero", printed)
    assert plot.read_bytes().startswith(b"\x89PNG")
