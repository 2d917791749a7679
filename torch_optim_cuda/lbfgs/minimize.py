"""L-BFGS for a function of one tensor, on one problem or on a batch of them."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._lbfgs_solver import Solver, real_count, vector_dtype
from .._options import FLAG, check_options
from .._tensors import STATE_DTYPE, is_capturing
from . import graph, options, progress_bar
from .batch import BatchRun, empty_result
from .limits import Limits, sides_of
from .objective import Objective
from .result import Result
from .run import Callback, Run

# Each problem of a batch has two matrices of the history's size squared.
_HISTORY_SIZE = {False: 100, True: 10}


@_disable_dynamo
def minimize(
    fn: Callable[[Tensor], Tensor],
    x0: Tensor,
    *,
    bounds: Any = None,
    l1: float | Tensor = 0.0,
    batched: bool = False,
    max_iter: int = 15_000,
    max_eval: int | None = None,
    history_size: int | None = None,
    tolerance_grad: float | None = None,
    tolerance_change: float | None = None,
    cuda_graph: bool = False,
    callback: Callback | None = None,
    progress: bool = False,
) -> Result:
    """Minimises fn(x) + Σ l1·|x| within the bounds, starting from a copy of `x0`.

    Args:
        fn: Maps a tensor like `x0` to a loss that autograd can differentiate.
        bounds: (lower, upper), each None, a number or a tensor that broadcasts to `x0`. Or a
            `scipy.optimize.Bounds`. `fn` is never called outside them.
        l1: The penalty's weight: a number, or a tensor that broadcasts to `x0`.
        batched: The first dimension counts independent problems, and `fn` returns a loss for each.
        history_size: By default 100, or 10 in a batch.
        cuda_graph: Capture `fn` and the solver once, and replay them.
        callback: Gets a `Result` at each accepted iterate, and returns True to stop.
        progress: Show a progress bar.

    The other arguments are those of `LBFGS`.

    >>> def rosenbrock(x):
    ...     return 100 * (x[..., 1] - x[..., 0] ** 2) ** 2 + (1 - x[..., 0]) ** 2
    >>> minimize(rosenbrock, torch.tensor([-1.2, 1.0]), bounds=(None, 0.5)).x
    tensor([0.5000, 0.2500])
    >>> minimize(rosenbrock, torch.randn(1000, 2), batched=True).converged.all()
    tensor(True)
    """
    given: dict[str, Any] = options.DEFAULTS | {
        "max_iter": max_iter,
        "max_eval": max_eval,
        "history_size": _HISTORY_SIZE[bool(batched)] if history_size is None else history_size,
        "tolerance_grad": tolerance_grad,
        "tolerance_change": tolerance_change,
    }
    flags = {"batched": batched, "cuda_graph": cuda_graph, "progress": progress}
    check_options("minimize", options.SEARCH | dict.fromkeys(flags, FLAG), given | flags)
    _check_inputs(fn, x0, callback, batched=batched, cuda_graph=cuda_graph)
    if x0.numel() == 0:
        return empty_result(x0)
    settings = options.settings_of(given)

    with torch.inference_mode(False), torch.enable_grad():
        x = x0.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
        capacity = max(min(given["history_size"], settings.max_iter), 1)
        solver = _solver_for(x, capacity, _limits(bounds, l1, x, batched), batched)
        objective = Objective(fn, x.requires_grad_(), batched=batched)
        kind = BatchRun if batched else Run
        on_iterate = None if callback is None else partial(_tell, callback)
        run = kind("minimize", solver, [x], settings, on_iterate)
        with (
            progress_bar.showing(run) if progress else nullcontext(),
            graph.borrowed(x.device) if cuda_graph else nullcontext() as recorder,
        ):
            if batched:
                objective.require_independence(half=True)
                objective.require_independence(half=False)
            run.enter(objective)
            captured = run.capture(objective, recorder) if recorder and run.running else None
            run.finish(objective, captured)
            if batched:  # A coupling may have had no gradient at the start, as among equal rows.
                objective.require_independence(half=True)
        return _with_own_point(run.result())


def _check_inputs(fn: Any, x0: Any, callback: Any, *, batched: bool, cuda_graph: bool) -> None:
    for name, value in {"fn": fn, "callback": fn if callback is None else callback}.items():
        if not callable(value):
            raise TypeError(f"minimize: {name} must be callable, got {value!r}")
    if not isinstance(x0, Tensor) or x0.dtype not in STATE_DTYPE or x0.layout != torch.strided:
        found = x0.type() if isinstance(x0, Tensor) else type(x0).__name__
        raise TypeError(f"minimize: x0 must be a dense floating-point tensor, got a {found}")
    if batched and x0.dim() == 0:
        raise ValueError("minimize: x0 must have a row for each problem, but has shape []")
    if x0.shape[batched:].numel() == 0:
        raise ValueError(f"minimize: a problem needs a variable, but x0 has shape {list(x0.shape)}")
    if cuda_graph and not x0.is_cuda:
        raise ValueError(f"minimize: cuda_graph needs x0 on a GPU, got {x0.device}")
    if is_capturing():
        raise RuntimeError("minimize cannot be captured from outside. Pass cuda_graph=True.")


def _limits(bounds: Any, l1: Any, x: Tensor, batched: bool) -> Limits | None:
    if hasattr(bounds, "lb"):  # SciPy's are flat, whatever the shape of a problem.
        shape = x.shape[batched:]
        sides = sides_of("minimize", bounds)
        bounds = tuple(s.reshape(shape) if s.shape == (shape.numel(),) else s for s in sides)
    limits = Limits.of("minimize", bounds, l1)
    return limits and limits.fitted("minimize", "x0", x)


def _solver_for(x: Tensor, capacity: int, limits: Limits | None, batched: bool) -> Solver:
    """Also moves `x` into the bounds."""
    batch, dtype = x.shape[:batched], vector_dtype([x])
    width = real_count(x) // batch.numel()
    solver = Solver.create(width, capacity, dtype, dtype, x.device, batch=batch, saved=False)
    if limits is not None:
        limits.project(x)
        shared = batched and not any(limit.dim() == x.dim() and len(limit) > 1 for limit in limits)
        shape = (1, *x.shape[1:]) if shared else x.shape
        padded = solver.direction.shape[-1]
        solver.limits = solver.direction.new_empty(*(() if shared else batch), len(limits), padded)
        limits.write(solver.limits[..., :width], shape)
    if batched:
        solver.stand_at(x)
    return solver


def _tell(callback: Callback, result: Result) -> Any:
    answer = callback(_with_own_point(result))
    if isinstance(answer, Tensor) and answer.numel() > 1:
        raise TypeError(
            "minimize: the callback must return one bool, which stops every problem, but returned "
            f"shape {list(answer.shape)}. Reduce it with all() or any()."
        )
    return answer


def _with_own_point(result: Result) -> Result:
    if isinstance(result.x, Tensor):
        return result
    return dataclasses.replace(result, x=result.x[0].detach().clone())
