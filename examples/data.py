"""The image data sets of the examples, standardised and resident on one device."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor

CLASSES = 10


class Images(NamedTuple):
    train_x: Tensor
    train_y: Tensor
    test_x: Tensor
    test_y: Tensor


def _standardised(parts: list[Tensor], device: str) -> Images:
    train_x, test_x, train_y, test_y = (part.to(device) for part in parts)
    train_x, test_x = train_x.float().unsqueeze(1), test_x.float().unsqueeze(1)
    std, mean = torch.std_mean(train_x)
    return Images((train_x - mean) / std, train_y.long(), (test_x - mean) / std, test_y.long())


def digits(device: str) -> Images:
    """scikit-learn's 8 × 8 digits (Alpaydin and Kaynak), with a quarter held out."""
    data = load_digits()
    parts = train_test_split(data.images, data.target, random_state=0, stratify=data.target)
    return _standardised([torch.from_numpy(part) for part in parts], device)


def read_idx(folder: Path, name: str, rank: int) -> Tensor:
    """An IDX file of bytes, as downloaded (.gz) or unpacked."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise ValueError(f"{folder} has neither {name}.gz nor {name}")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    header = 4 + 4 * rank
    if len(content) < header or content[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{path} is not an IDX file of bytes with {rank} dimensions")
    shape = struct.unpack(f">{rank}I", content[4:header])
    if not 0 < math.prod(shape) == len(content) - header:
        raise ValueError(f"{path} announces shape {shape}, but holds {len(content) - header} bytes")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header).view(shape)


def fashion_mnist(folder: Path, device: str) -> Images:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research), from its four files."""
    images = [read_idx(folder, f"{part}-images-idx3-ubyte", 3) for part in ("train", "t10k")]
    labels = [read_idx(folder, f"{part}-labels-idx1-ubyte", 1) for part in ("train", "t10k")]
    for x, y in zip(images, labels, strict=True):
        if len(x) != len(y) or y.max() >= CLASSES:
            raise ValueError(f"{folder} must have one label below {CLASSES} for each image")
    return _standardised(images + labels, device)
