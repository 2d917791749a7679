import pytest
import torch
from harness import assert_same
from hypothesis import given
from hypothesis import strategies as st
from references import reals, two_loop, wide

import torch_optim_cuda as toc
from torch_optim_cuda._lbfgs_solver import Loss, Phase, Settings, Solver

pytestmark = pytest.mark.kernels


def relative_error(found, expected):
    return float((wide(found) - expected).norm() / expected.norm())


def random_pairs(count, size, device, dtype, condition=1e4):
    steps = torch.randn(count, size, dtype=torch.float64) * torch.logspace(0, -4, count)[:, None]
    changes = steps * torch.logspace(0, torch.tensor(condition).log10(), size)
    return torch.randn(size).to(device, dtype), steps.to(device, dtype), changes.to(device, dtype)


def direction_at(solver, grad):
    solver.set_fields(has_moved=1)  # The first fixed step of all would be shortened.
    settings = Settings(line_search=False)
    solver.advance([0 * grad], [grad], Loss(), Phase.ENTRY, settings, move=False)
    return solver.direction[: len(grad)]


def in_compact_form(grad, steps, changes):
    """As the optimizer computes it."""
    solver = Solver.create(len(grad), max(len(steps), 1), grad.dtype, grad.dtype, grad.device)
    for pair in zip(steps, changes, strict=True):
        solver.add_pair(*pair)
    return direction_at(solver, grad)


both_forms = pytest.mark.parametrize("direction", [toc.functional.lbfgs_direction, in_compact_form])


def test_worked_value(device):
    x, g, s, y = (torch.full((1024,), value, device=device) for value in (1.0, 0.5, 0.1, 0.2))
    moved = x + 0.1 * toc.functional.lbfgs_direction(g, [s], [y])
    torch.testing.assert_close(moved, torch.full_like(x, 0.975))


@both_forms
@given(
    count=st.integers(0, 13),
    size=st.sampled_from([1, 2, 31, 33, 1025, 5000]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    scale=st.sampled_from([1, 1e-20, 1e20]),
)
def test_direction_is_the_two_loop_recursions(device, direction, count, size, dtype, scale):
    torch.manual_seed(count)
    grad, steps, changes = random_pairs(count, size, device, dtype)
    found = direction(grad * scale, steps, changes * scale)
    error = relative_error(found, two_loop(grad * scale, steps, changes * scale))
    assert error < (1e-7 if dtype == torch.float32 else 1e-10)


@both_forms
@pytest.mark.parametrize(("count", "size"), [(270, 400), (7, 300_001)])
def test_long_history_and_long_vectors(device, direction, count, size):
    arguments = random_pairs(count, size, device, torch.float32)
    assert relative_error(direction(*arguments), two_loop(*arguments)) < 1e-7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_full_history_in_parts_keeps_the_newest_pairs(device, dtype):
    grad, steps, changes = random_pairs(17, 100, device, torch.float64)
    solver = Solver.create(100, 2, torch.float64, dtype, grad.device)
    solver.grow(7)
    for pair in zip(steps, changes * 1e12, strict=True):
        solver.add_pair(*pair)
    stored = [
        [vector[:100] for vector in vectors] for vectors in zip(*solver.pairs(7), strict=True)
    ]
    assert relative_error(direction_at(solver, grad), two_loop(grad, *stored)) < 1e-10
    for found, given_pairs in zip(stored, (steps, changes * 1e12), strict=True):
        for vector, expected in zip(found, given_pairs[-7:], strict=True):
            assert relative_error(vector, wide(expected)) < torch.finfo(dtype).eps


@both_forms
def test_pair_without_curvature_is_skipped(device, direction):
    grad, steps, changes = random_pairs(3, 9, device, torch.float64)
    changes[1].neg_()
    expected = direction(grad, steps[::2], changes[::2])
    assert_same(direction(grad, steps, changes), expected)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.bfloat16], ids=str)
def test_any_layout_and_a_pair_that_is_not_finite(device, dtype):
    grad, *steps = torch.randn(4, 5, 7, dtype=dtype).to(device)
    changes = [(step * torch.arange(1, 8, device=device)).T.contiguous().T for step in steps]
    expected = two_loop(reals(grad), map(reals, steps[:2]), map(reals, changes[:2]))
    changes[2][0, 0] = torch.inf
    found = toc.functional.lbfgs_direction(grad, steps, changes)
    assert found.dtype == dtype
    assert relative_error(reals(found), expected) < torch.finfo(dtype).eps


def test_mismatched_pairs_are_refused():
    grad, steps, changes = random_pairs(3, 9, "cpu", torch.float64)
    with pytest.raises(ValueError, match="3 steps but 2 changes"):
        toc.functional.lbfgs_direction(grad, steps, changes[:2])
    with pytest.raises(ValueError, match=r"step of pair 0 has shape \[8\]"):
        toc.functional.lbfgs_direction(grad, steps[:, :8], changes)
