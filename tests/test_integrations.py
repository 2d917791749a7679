"""What the integrations share, which needs none of their libraries."""

import subprocess
import sys
from collections import Counter, OrderedDict, UserDict, deque
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import torch_optim_cuda as toc
from torch_optim_cuda.integrations._snapshot import LARGEST_ATTRIBUTE, Snapshot

LIBRARIES = {"lightning", "pytorch_lightning", "transformers", "accelerate"}


def test_importing_the_package_imports_no_trainer():
    code = "import sys, torch_optim_cuda as toc; toc.integrations; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not LIBRARIES & set(run.stdout.split())


@pytest.mark.parametrize(
    ("extra", "library"),
    [("lightning", "lightning"), ("transformers", "transformers"), ("transformers", "accelerate")],
)
def test_missing_library_names_the_extra(monkeypatch, extra, library):
    monkeypatch.delitem(vars(toc.integrations), extra, raising=False)
    monkeypatch.delitem(sys.modules, f"torch_optim_cuda.integrations.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{extra}\]"):
        getattr(toc.integrations, extra)


def test_unknown_integration():
    with pytest.raises(AttributeError, match="keras"):
        _ = toc.integrations.keras


@pytest.mark.parametrize("slots", [False, True])
def test_snapshot_restores_a_nested_batch(slots):
    @dataclass(slots=slots)
    class Sample:
        x: torch.Tensor

    class ReadOnly(dict):
        __setitem__ = clear = None

    x, y = torch.ones(LARGEST_ATTRIBUTE + 1), torch.ones(2)
    batch = [(Sample(x), torch.ones(1).expand(3)), UserDict(y=y), ReadOnly(a=1)]
    batch.append(batch)
    snapshot = Snapshot()
    snapshot.keep_batch(batch)
    for _ in range(3):
        with snapshot.from_the_start():
            assert batch[0][0].x is x
            assert batch[1]["y"] is y
            assert x.eq(1).all()
            assert y.eq(1).all()
            batch[0][0].x = batch[0][0].x.mul_(3) + 1
            batch[1].pop("y").zero_()
            batch.reverse()


def test_snapshot_restores_attributes():
    def make():
        return SimpleNamespace(
            counts=Counter(a=1),
            nested=OrderedDict(a={"b": [1]}),
            queue=deque([1, 2], maxlen=2),
            seen={1},
            long=[0] * (LARGEST_ATTRIBUTE + 1),
            number=1,
        )

    owner, snapshot = make(), Snapshot()
    snapshot.keep_attributes(owner)
    owner.counts.update("ab")
    for items in (owner.nested["a"]["b"], owner.queue, owner.long):
        items.append(3)
    owner.seen.add(2)
    owner.number, owner.new = 2, 1
    with snapshot.from_the_start():
        assert owner == make()
