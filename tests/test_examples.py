import gzip
import re
import struct

import numpy as np
import pytest
import torch

from examples import burgers, data, deblur, lifetimes, online, train


def test_demo_trains_with_every_optimizer(device, tmp_path, capsys):
    plot = tmp_path / "new folder" / "curves.png"
    train.main(["--steps", "120", "--device", device, "--plot", str(plot)])
    accuracies = [float(text) for text in re.findall(r"([\d.]+)%", capsys.readouterr().out)]
    assert len(accuracies) == len(train.METHODS)
    assert min(accuracies) > 88
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_burgers_example_improves_on_adam(device, tmp_path, capsys):
    plot = tmp_path / "burgers.png"
    sizes = ["--points", "300", "--adam-steps", "20", "--iterations", "150"]
    burgers.main([*sizes, "--device", device, "--plot", str(plot)])
    after_adam, after_lbfgs = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert after_lbfgs < after_adam / 3
    assert plot.exists()


def test_lifetimes_example_agrees_with_scipy(device, tmp_path, capsys):
    plot = tmp_path / "lifetimes.png"
    lifetimes.main(["--stride", "30", "--device", device, "--plot", str(plot)])
    printed = capsys.readouterr().out
    assert "converged=330 of 330" in printed
    assert float(re.findall(r"at most (\S+)", printed)[0]) < 1e-2
    assert plot.exists()


def test_entropy_map_sharpens_the_photograph(device, tmp_path, capsys):
    plot = tmp_path / "deblur.png"
    deblur.main(["--stride", "3", "--steps", "30", "--device", device, "--plot", str(plot)])
    printed = capsys.readouterr().out
    counts, entropy, *others = map(float, re.findall(r"([\d.]+) dB", printed))
    assert entropy > max(counts + 0.5, *others)
    assert re.search("negative_entropy.* 0 pixels below zero", printed)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_online_example_learns_the_digits(tmp_path, capsys):
    plot = tmp_path / "online.png"
    online.main(["--epochs", "2", "--plot", str(plot)])
    assert float(capsys.readouterr().out.split("%")[0]) >= 95
    assert plot.exists()


def test_burgers_reference_has_the_published_steepest_slope():
    """152.00516 at t = 1.6037 / π (Basdevant et al., 1986)."""
    value = burgers.exact(np.array(1.6037 / np.pi), np.array(1e-7))
    assert value / 1e-7 == pytest.approx(-152.00516, rel=1e-5)


def idx(values):
    header = bytes([0, 0, 8, values.dim()]) + struct.pack(f">{values.dim()}I", *values.shape)
    return header + bytes(values.flatten().tolist())


@pytest.fixture
def image_folder(tmp_path):
    """The training files are packed and the test files are not."""
    images, labels = idx(torch.arange(96).view(6, 4, 4)), idx(torch.arange(6))
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(images)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(labels)
    return tmp_path


def test_image_folder(image_folder):
    images = data.fashion_mnist(image_folder, "cpu")
    pixels = torch.arange(96.0).view(6, 1, 4, 4)
    torch.testing.assert_close(
        [images.train_x, images.test_x], [(pixels - 47.5) / pixels.std()] * 2
    )
    assert images.train_y.tolist() == images.test_y.tolist() == list(range(6))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda content: content[:-9], "cannot be read"),
        ("train-images-idx3-ubyte.gz", lambda _: b"<html>Not found</html>", "cannot be read"),
        ("t10k-images-idx3-ubyte", lambda content: content[:-1], "holds 95 bytes"),
        ("t10k-images-idx3-ubyte", lambda _: b"", "not an IDX file"),
        ("t10k-labels-idx1-ubyte", lambda _: idx(torch.arange(5)), "one label"),
    ],
)
def test_damaged_image_file_is_named(image_folder, name, spoil, message):
    (image_folder / name).write_bytes(spoil((image_folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        data.fashion_mnist(image_folder, "cpu")
