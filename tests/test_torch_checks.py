"""The properties that PyTorch checks of its own Adadelta and LBFGS, over its own configurations."""

import copy
import subprocess
import sys
import warnings
from typing import NamedTuple

import pytest
import torch
from harness import assert_same, closure_for, through_file
from lbfgs_harness import TORCH_DEFAULTS
from torch import nn
from torch.optim import lr_scheduler

import torch_optim_cuda as toc

pytestmark = pytest.mark.xdist_group("torch_checks")

# Importing the database freezes torch's global flags and replaces hypothesis's profile.
EXPORT = """
import sys, torch
from torch.testing._internal import common_optimizers as db
configs = db._get_optim_inputs_including_global_cliquey_kwargs
torch.save({
    info.optim_cls.__name__: {
        "cpu": [item.kwargs for item in configs("cpu", torch.float32, info)],
        "cuda": [item.kwargs for item in configs("cuda", torch.float32, info)],
        "errors": [
            (e.optimizer_error_input.params, e.optimizer_error_input.kwargs, e.error_type,
             e.error_regex)
            for e in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
        ],
        "late_flags": info.not_og_supported_flags,
    }
    for info in db.optim_db if info.optim_cls.__name__ in ("Adadelta", "LBFGS")
}, sys.argv[1])
"""


class Subject(NamedTuple):
    ours: type
    theirs: type
    configs: list[dict]
    errors: list[tuple]
    late_flags: tuple[str, ...]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch_checks") / "database.pt"
    subprocess.run([sys.executable, "-c", EXPORT, path], check=True)
    return torch.load(path, weights_only=False)


@pytest.fixture(params=["Adadelta", "LBFGS"])
def subject(request, database, device):
    name, entry = request.param, copy.deepcopy(database[request.param])
    configs = [options for options in entry[device] if not options.get("differentiable")]
    assert configs
    classes = getattr(toc, name), getattr(torch.optim, name)
    return Subject(*classes, configs, entry["errors"], entry["late_flags"])


class Problem:
    """A convex quadratic in a weight and a bias, the same each time."""

    def __init__(self, kind, options, device, dtype=torch.float64, *, named=False):
        torch.manual_seed(2)
        self.model = nn.Linear(3, 2, dtype=dtype).to(device)
        self.x, self.y = (torch.randn(8, size, dtype=dtype).to(device) for size in (3, 2))
        self.params = list(self.model.parameters())
        given = self.model.named_parameters() if named else self.params
        self.optimizer = kind(given, **copy.deepcopy(options))

    def loss(self):
        return (self.model(self.x) - self.y).abs().square().mean()

    def train(self, steps):
        for _ in range(steps):
            loss = self.optimizer.step(closure_for(self.model, self.loss))
        return loss.item()


def briefly(subject, options):
    return options | ({"max_iter": 3} if subject.ours is toc.LBFGS else {})


def test_error_inputs_raise_the_same_type(subject):
    assert subject.errors
    for params, options, kind, message in subject.errors:
        params = [nn.Parameter(torch.ones(1))] if params is None else params
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            # A bad option's message is our own, which also says what would do.
            with pytest.raises(kind, match="(lr|rho) must be" if options else message):
                subject.ours(params, **options)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_iterates_are_torchs(subject, device, dtype):
    for options in subject.configs:
        if "line_search_fn" not in options:
            options = (TORCH_DEFAULTS if subject.ours is toc.LBFGS else {}) | options
            kinds = subject.ours, subject.theirs
            ours, theirs = (
                Problem(kind, briefly(subject, options), device, dtype) for kind in kinds
            )
            assert ours.train(3) == pytest.approx(theirs.train(3))
            torch.testing.assert_close(ours.params, theirs.params, rtol=1e-6, atol=1e-6)


def test_loss_goes_the_right_way_under_schedulers(subject, device):
    for options in subject.configs:
        problem = Problem(subject.ours, briefly(subject, options), device, torch.float32)
        stepwise = lr_scheduler.StepLR(problem.optimizer, 2, 0.9)
        on_plateau = lr_scheduler.ReduceLROnPlateau(problem.optimizer, patience=0)
        first = problem.loss().item()
        for _ in range(5):
            on_plateau.step(problem.train(1))
            stepwise.step()
        assert (problem.loss().item() > first) == options.get("maximize", False)
        assert problem.loss().item() != first


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_tensor_lr_of_any_rank_is_the_number(subject, device, shape):
    for options in subject.configs:
        number, tensor = (
            Problem(subject.ours, briefly(subject, options) | {"lr": lr}, device)
            for lr in (0.25, torch.full(shape, 0.25, device=device))
        )
        assert number.train(2) == tensor.train(2)
        assert_same(number.params, tensor.params)


def test_zero_gradients_move_nothing(subject, device):
    for options in subject.configs:
        options.pop("weight_decay", None)
        problem = Problem(subject.ours, options, device)
        before = copy.deepcopy(problem.params)
        problem.optimizer.step(closure_for(problem.model, lambda own=problem: 0 * own.loss()))
        assert_same(problem.params, before)
        assert subject.ours.__name__ in repr(problem.optimizer)


@pytest.mark.parametrize("standing", [False, True], ids=["no_gradients", "old_gradients"])
def test_closure_without_backward(subject, device, standing):
    """torch's LBFGS takes it in silence, and stays or runs off along the old gradient."""
    problem = Problem(subject.ours, {}, device)
    before, first = copy.deepcopy(problem.params), problem.loss().item()
    if standing:
        problem.loss().backward()
    if subject.ours is toc.LBFGS:
        with pytest.raises(RuntimeError, match="must call backward"):
            problem.optimizer.step(problem.loss)
    else:
        problem.optimizer.step(problem.loss)
    if standing:  # The old gradient is true at the start, and L-BFGS keeps its last accepted point.
        assert problem.loss().item() < first
    else:
        assert_same(problem.params, before)


def test_groups_have_their_own_options(database, device):
    for options in database["Adadelta"][device]:
        if not options.get("differentiable"):
            pair = [
                Problem(lambda p, kind=kind, **own: in_groups(kind, p, own), options, device)
                for kind in (toc.Adadelta, torch.optim.Adadelta)
            ]
            assert pair[0].train(3) == pytest.approx(pair[1].train(3))
            torch.testing.assert_close(pair[0].params, pair[1].params)


def in_groups(kind, params, options):
    return kind([{"params": params[:1]} | options, {"params": params[1:]}], lr=1e-28, rho=0.5)


def without_late_flags(subject, saved):
    for group in saved["param_groups"]:
        for flag in subject.late_flags:
            group.pop(flag, None)


def with_numbers_for_steps(subject, saved):
    for entry in saved["state"].values():
        entry.update({"step": entry["step"].item()} if "step" in entry else {})


@pytest.mark.parametrize("edit", [lambda *_: None, without_late_flags, with_numbers_for_steps])
@pytest.mark.parametrize("named", [(False, True), (True, False)], ids=["to_named", "from_named"])
def test_checkpoint_resumes_exactly(subject, device, edit, named):
    for options in subject.configs:
        first, second = (
            Problem(subject.ours, briefly(subject, options), device, named=has) for has in named
        )
        first.train(2)
        saved = through_file(first.optimizer.state_dict())
        edit(subject, saved)
        untouched = copy.deepcopy(saved["state"])
        second.model.load_state_dict(first.model.state_dict())
        second.optimizer.load_state_dict(saved)
        assert first.train(2) == second.train(2)
        assert_same(saved["state"], untouched)
        assert_same(*(problem.optimizer.state_dict()["state"] for problem in (first, second)))
        assert second.optimizer.param_groups[0]["param_names"] == ["weight", "bias"]


def test_torchs_checkpoint_resumes(subject, device):
    for options in subject.configs:
        if "line_search_fn" not in options:
            kinds = subject.ours, subject.theirs
            ours, theirs = (Problem(kind, briefly(subject, options), device) for kind in kinds)
            theirs.train(2)
            ours.model.load_state_dict(theirs.model.state_dict())
            ours.optimizer.load_state_dict(through_file(theirs.optimizer.state_dict()))
            assert ours.train(1) == pytest.approx(theirs.train(1))
            torch.testing.assert_close(ours.params, theirs.params, rtol=1e-6, atol=1e-6)


def test_hooks_run_in_torchs_order_and_may_keep_their_own_state(subject, device):
    def events(kind):
        problem, seen = Problem(kind, briefly(subject, {}), device), []
        optimizer = problem.optimizer
        optimizer.register_state_dict_pre_hook(lambda own: own.state.update(note=1))
        for name in ("step", "state_dict", "load_state_dict"):
            for when in ("pre", "post"):
                register = getattr(optimizer, f"register_{name}_{when}_hook")
                for extra in [{}] if name == "step" else [{}, {"prepend": True}]:
                    register(lambda *_, label=(name, when, extra): seen.append(label), **extra)
        problem.train(1)
        optimizer.load_state_dict(optimizer.state_dict())
        problem.train(1)
        getattr(optimizer, "reset", lambda: None)()
        return seen, optimizer.state["note"], optimizer.state_dict()["state"]["note"]

    assert events(subject.ours) == events(subject.theirs)


def test_load_hook_may_replace_the_checkpoint(subject, device):
    def halve(_, saved):
        return saved | {"param_groups": [group | {"lr": 0.5} for group in saved["param_groups"]]}

    optimizer = Problem(subject.ours, {}, device).optimizer
    optimizer.register_load_state_dict_pre_hook(halve)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_deepcopy_has_every_public_attribute(subject, device):
    def public(optimizer):
        return {name for name in vars(optimizer) if not name.startswith("_")}

    for options in subject.configs:
        problem = Problem(subject.ours, briefly(subject, options), device)
        assert public(copy.deepcopy(problem.optimizer)) >= public(problem.optimizer)
        problem.train(1)
        assert public(copy.deepcopy(problem.optimizer)) == public(problem.optimizer)


@pytest.mark.parametrize("default", [torch.float64, torch.float16], ids=str)
def test_default_dtype_does_not_matter(subject, device, default):
    usual, other = (
        Problem(subject.ours, briefly(subject, {}), device, torch.float32) for _ in "ab"
    )
    usual.train(2)
    torch.set_default_dtype(default)
    try:
        other.train(2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(other.params, usual.params)
    assert_same(*(problem.optimizer.state_dict()["state"] for problem in (other, usual)))


def test_meta_parameters_can_be_given_memory_later(subject, device):
    model = nn.Linear(3, 2, device="meta")
    optimizer = subject.ours(model.parameters())
    for param in model.parameters():
        torch.utils.swap_tensors(param, nn.Parameter(torch.ones(param.shape, device=device)))
    optimizer.step(closure_for(model, lambda: model(torch.ones(3, device=device)).square().sum()))
    assert (model.weight < 1).all()


def test_differentiable_step_passes_gradcheck(database):
    def stepped(param, grad, options):
        param = param.clone()
        param.grad = grad
        toc.Adadelta([param], **options | {"eps": 0.1}).step()
        return param

    inputs = [torch.rand(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    configs = [options for options in database["Adadelta"]["cpu"] if options["differentiable"]]
    assert configs
    for options in configs:
        assert torch.autograd.gradcheck(stepped, (*inputs, options))
