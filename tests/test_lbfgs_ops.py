"""L-BFGS's ops, called directly."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_optim_cuda._lbfgs_solver import Loss, Phase, Settings, Solver

ops = torch.ops.torch_optim_cuda


@pytest.fixture(params=[(), (3,)], ids=["one", "batch"], scope="module")
def batch(request):
    return request.param


def arguments(device, batch):
    solver = Solver.create(11, 2, torch.float32, torch.float32, torch.device(device), batch=batch)
    if not batch:
        solver.grow(3)
    lists = {
        key: [torch.rand(shape).to(device) for shape in ([(3, 11)] if batch else [(2, 3), (5,)])]
        for key in ("params", "grads")
    }
    limits = torch.tensor([[0], [1], [0.1]], device=device).repeat(1, solver.direction.shape[-1])
    names = [item.name for item in ops.lbfgs_advance_.default._schema.arguments]
    rest = [
        None if batch else torch.zeros(64, dtype=torch.float64),
        *Loss(0.0, torch.ones(batch, device=device)),
        int(Phase.ENTRY),
        True,
        *Settings(max_iter=5),
        None,
    ]
    known = (
        lists
        | {"limits": limits}
        | solver.tensors
        | dict(zip(names[-len(rest) :], rest, strict=True))
    )
    return {name: known[name] for name in names}


def test_opcheck(device, batch):
    args = arguments(device, batch)
    results = torch.library.opcheck(ops.lbfgs_advance_.default, tuple(args.values()))
    moved = torch.library.opcheck(
        ops.lbfgs_move_.default, (args["params"], args["vectors"], args["machine"], args["limits"])
    )
    assert {*results.values(), *moved.values()} == {"SUCCESS"}


@pytest.mark.parametrize(
    "name", ["vectors", "machine", "history", "gram", "scales", "limits", "report"]
)
@pytest.mark.parametrize(
    "spoil", [lambda t: t[..., :-1].clone(), lambda t: t.long()], ids=["shape", "dtype"]
)
def test_mismatched_buffer_is_refused(device, batch, name, spoil):
    args = arguments(device, batch)
    name = "loss_tensor" if batch and name == "report" else name
    before = args["params"][0].clone()
    args[name] = [spoil(part) for part in args[name]] if name == "history" else spoil(args[name])
    with pytest.raises(RuntimeError, match=f"{name} (must have|has) dtype"):
        ops.lbfgs_advance_(**args)
    assert torch.equal(args["params"][0], before)


@pytest.mark.kernels
@given(
    fields=st.lists(
        st.sampled_from([0, 0, 1, 2, 3, 4, -1, 0.5, 1e9, float("nan"), float("inf")]),
        min_size=64,
        max_size=64,
    ),
    phase=st.sampled_from([0, 1, 2]),
)
def test_no_machine_state_writes_outside_the_buffers(device, batch, fields, phase):
    args = arguments(device, batch)
    args["machine"] = torch.tensor(fields, dtype=torch.float64, device=device).repeat(*batch, 1)
    surroundings = []

    def surrounded(tensor):
        surroundings.append(torch.stack([torch.full_like(tensor, 7)] * 5))
        return surroundings[-1][2].zero_()

    args |= {name: surrounded(args[name]) for name in ("vectors", "gram", "scales")}
    args["history"] = [surrounded(part) for part in args["history"]]
    ops.lbfgs_advance_(**args | {"phase": phase})
    assert all((memory[[0, 1, 3, 4]] == 7).all() for memory in surroundings)


class LoneShard:
    sharded = True

    def agree(self, loss, totals):
        return loss, totals


@pytest.mark.kernels
@pytest.mark.parametrize("stored", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize("length", [5, 70_001])
def test_products_taken_before_the_decision_give_the_same_steps(device, length, stored):
    curvature = torch.rand(length, dtype=torch.float64, device=device) * 30 + 1
    points = []
    for team in (None, LoneShard()):
        solver = Solver.create(length, 7, torch.float64, stored, torch.device(device))
        solver.team = team
        x = torch.ones_like(curvature)
        for phase in [Phase.ENTRY] + 11 * [Phase.TRIAL]:
            loss = Loss(0.0, (curvature * (x**4 + x**2)).sum())
            grad = curvature * (4 * x**3 + 2 * x)
            solver.advance([x], [grad], loss, phase, Settings(max_iter=99), move=True)
        assert solver.report().pairs == 7
        points.append(x)
    torch.testing.assert_close(*points, rtol=1e-6, atol=1e-9)
