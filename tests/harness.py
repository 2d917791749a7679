"""One table of optimizers, and a run of any of them beside its reference."""

import copy
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mirror_references
import pytest
import references
import torch
from references import reals, wide
from torch import nn

import torch_optim_cuda as toc

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
SHAPES = [(7,), (33, 5), (4, 3, 3, 3), (), (1030,), (0, 3)]


class Case(NamedTuple):
    ours: type
    reference: Callable
    step: Callable
    moments: tuple[str, ...]
    variants: list[dict]


ADADELTA = Case(
    toc.Adadelta,
    partial(torch.optim.Adadelta, foreach=False),
    lambda optimizer, hessians: optimizer.step(),
    ("square_avg", "acc_delta"),
    [
        {},
        {"lr": 0.3, "rho": 0.5, "eps": 1e-3, "weight_decay": 0.1, "maximize": True},
        {"rho": 0.0},
        {"rho": 0.9999},
    ],
)
ADAHESSIAN = Case(
    toc.AdaHessian,
    references.AdaHessian,
    lambda optimizer, hessians: optimizer.step(hessian=hessians),
    ("exp_avg", "exp_hessian_diag_sq"),
    [
        {},
        {"lr": 0.05, "betas": (0.5, 0.9), "weight_decay": 0.1, "maximize": True, "average": 4},
        {"hessian_power": 0.5, "average": None, "max_update": 0.1, "eps": 1e-2},
        {"bias_correction": False, "max_update": None, "average": 100, "betas": (0.0, 0.0)},
    ],
)


# The shared tests start from random weights of either sign, and edit a momentum buffer.
SIGNED = {"lr": 0.05, "mirror_map": "signed_entropy", "momentum": 0.5}
PROJECTED = SIGNED | {"mirror_map": "euclidean", "simplex_dim": 0}


class SignedMirror(toc.MirrorDescent):
    def __init__(self, params, **options):
        super().__init__(params, **SIGNED | options)


class SimplexMirror(toc.MirrorDescent):
    def __init__(self, params, **options):
        super().__init__(params, **PROJECTED | options)


MIRROR = Case(
    SignedMirror,
    partial(mirror_references.MirrorDescent, **SIGNED),
    ADADELTA.step,
    ("log_remainder", "momentum_buffer"),
    [
        {},
        {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "maximize": True},
        {"mirror_map": "euclidean"},
        {"mirror_map": "p_norm", "p": 1.5},
    ],
)
SIMPLEX = Case(
    SimplexMirror,
    partial(mirror_references.MirrorDescent, **PROJECTED),
    ADADELTA.step,
    ("momentum_buffer",) * 2,
    [{}, MIRROR.variants[1] | {"floor": 0.1}, {"simplex_dim": -1}],
)
DELTA = Case(
    toc.DeltaRule,
    references.DeltaRule,
    ADADELTA.step,
    ("previous_grad",) * 2,
    [{}, {"lr": 0.1, "momentum": 0.3, "maximize": True}, {"momentum": 0.0}, {"momentum": 2.0}],
)


def for_cases(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.ours.__name__)


every_optimizer = for_cases(ADADELTA, ADAHESSIAN, MIRROR, DELTA)
every_launcher = for_cases(ADADELTA, ADAHESSIAN, MIRROR, SIMPLEX)


def make_params(device, dtype=torch.float32, shapes=SHAPES):
    return [nn.Parameter(random_like(torch.empty(s, dtype=dtype, device=device))) for s in shapes]


def random_like(tensor):
    return torch.empty_like(tensor).copy_(torch.randn_like(wide(torch.zeros_like(tensor))))


def give_gradients(params):
    """Sets random gradients, and returns random curvature."""
    for param in params:
        param.grad = random_like(param)
    return [random_like(param) for param in params]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def take_step(case, optimizer):
    case.step(optimizer, give_gradients(params_of(optimizer)))


def snapshot(optimizer):
    saved = optimizer.state_dict()
    params = params_of(optimizer)
    progress = saved["param_groups"][0].get("probes_drawn", 0)
    return [param.detach().clone() for param in params], copy.deepcopy(saved["state"]), progress


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_file(value, device="cpu"):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location=device, weights_only=True)


class Twins:
    """Our optimizer, and the reference on float64 copies of the same parameters."""

    def __init__(self, case, params, **options):
        self.case, self.params = case, list(params)
        self.copies = [wide(param).requires_grad_() for param in params]
        self.optimizer = case.ours(params, **options)
        self.reference = case.reference(self.copies, **options)

    def step(self, hessians=None, run=None):
        hessians = hessians or give_gradients(self.params)
        for param, twin in zip(self.params, self.copies, strict=True):
            twin.grad = None if param.grad is None else wide(param.grad)
        (run or partial(self.case.step, self.optimizer))(hessians)
        self.case.step(self.reference, [wide(hessian) for hessian in hessians])

    def grow(self):
        """Replaces the first parameter and its moments by ones with each row twice."""
        for optimizer, params in ((self.optimizer, self.params), (self.reference, self.copies)):
            state = optimizer.state.pop(params[0])
            state.update({name: torch.cat([state[name]] * 2) for name in self.case.moments})
            grown = nn.Parameter(torch.cat([params[0]] * 2))
            params[0] = optimizer.param_groups[0]["params"][0] = grown
            optimizer.state[grown] = state

    def check(self):
        for param, twin in zip(self.params, self.copies, strict=True):
            state, expected = (
                self.optimizer.state.get(param, {}),
                self.reference.state.get(twin, {}),
            )
            assert state.keys() - {"compensation"} == expected.keys()
            tolerance = 1e-11 if reals(param).dtype == torch.float64 else 3e-5
            weight = wide(param) + wide(state.get("compensation", torch.zeros(())))
            torch.testing.assert_close(weight, twin.detach(), rtol=tolerance, atol=tolerance)
            for name, value in expected.items():
                if "step" not in name:
                    floor = tolerance * max([0.01, *value.abs().flatten().tolist()]) / 10
                    torch.testing.assert_close(wide(state[name]), value, rtol=tolerance, atol=floor)
                else:
                    assert float(state[name]) == float(value)


def closure_for(optimizer_or_model, compute_loss):
    def closure():
        optimizer_or_model.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss

    return closure


def regression(device, dtype=torch.float64, rows=32):
    """A smooth network and a batch for it."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).to(device, dtype)
    return model, torch.randn(rows, 4).to(device, dtype), torch.randn(rows, 2).to(device, dtype)
