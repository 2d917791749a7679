"""Checkpoints that earlier code saved go on to where that code went."""

from pathlib import Path

import pytest
import torch
from harness import closure_for
from lbfgs_harness import rosenbrock

import torch_optim_cuda as toc

STORED = torch.load(Path(__file__).with_name("stored_checkpoints.pt"))


@pytest.mark.parametrize("name", STORED)
def test_stored_checkpoint_resumes(device, name):
    stored = STORED[name]
    x = stored["x"].to(device, copy=True).requires_grad_()
    optimizer = getattr(toc, name)([x], lr=1.0)
    optimizer.load_state_dict(stored["state_dict"])
    optimizer.step(closure_for(optimizer, lambda: rosenbrock(x)))
    torch.testing.assert_close(x.detach().cpu(), stored["next_x"])


@pytest.mark.parametrize(
    "kind", [toc.Adadelta, toc.AdaHessian, toc.LBFGS, toc.MirrorDescent, toc.DeltaRule]
)
def test_a_later_format_is_refused(kind):
    optimizer = kind([torch.nn.Parameter(torch.ones(2))], lr=0.1)
    saved = optimizer.state_dict()
    assert saved["format_version"] == 1
    saved["param_groups"][0]["lr"] = 0.2
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        optimizer.load_state_dict(saved | {"format_version": 2})
    assert optimizer.param_groups[0]["lr"] == 0.1
