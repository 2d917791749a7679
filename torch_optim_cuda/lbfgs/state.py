"""L-BFGS's state: fitting it to the parameters and options, and loading it from a checkpoint.

As in torch, all of it is the first parameter's entry in `optimizer.state`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._distributed.shards import local
from .._lbfgs_solver import Solver, Team, flat_reals, real_count, shapes, vector_dtype
from .._optimizer import Group

Entry = dict[str, Any]
COUNTS = ("func_evals", "n_iter")
# Marks state from torch whose last move awaits the parameters, which may be loaded after it.
_UNLOCATED = "unlocated"


def sizes_of(params: Sequence[Tensor]) -> list[int]:
    return [real_count(local(param)) for param in params]


def columns_of(params: Sequence[Tensor]) -> Iterator[tuple[Tensor, slice]]:
    begin = 0
    for param, size in zip(params, sizes_of(params), strict=True):
        yield param, slice(begin, begin := begin + size)


def create(params: Sequence[Tensor], capacity: int, group: Group) -> Solver:
    dtype = vector_dtype(params)
    history_dtype = group["history_dtype"] or dtype
    if history_dtype.itemsize > dtype.itemsize:
        raise ValueError(
            f"LBFGS: history_dtype {history_dtype} is wider than the parameters' {dtype}"
        )
    sizes = sizes_of(params)
    solver = Solver.create(sum(sizes), capacity, dtype, history_dtype, params[0].device)
    solver.tensors.update(sizes=sizes, trained=[param.requires_grad for param in params])
    return solver


def is_outgrown(entry: Entry, params: Sequence[Tensor]) -> bool:
    """Whether parameters have been added or resized since the last step."""
    return "sizes" in entry and entry["sizes"] != sizes_of(params)


def current(entry: Entry, params: Sequence[Tensor]) -> Solver | None:
    """None for another set of parameters, whose pairs would even move one that is now frozen."""
    trained = [param.requires_grad for param in params]
    if entry.get("sizes") != sizes_of(params) or entry["trained"] != trained:
        return None
    solver = Solver(entry)
    if entry.pop(_UNLOCATED, False):
        solver.locate(params)
    return solver


def prepare(
    entry: Entry, params: Sequence[Tensor], group: Group, new_pairs: int, team: Team | None
) -> Solver:
    """A solver with room for `new_pairs` more. If memory runs out, the entry is as it was."""
    limit = group["history_size"]
    if (solver := current(entry, params)) is None:
        counts = {name: entry.get(name, 0) for name in COUNTS}
        entry.clear()
        entry.update(counts)
        entry.update(create(params, min(max(new_pairs, 1), limit), group).tensors)
        return Solver(entry, team)

    solver.team = team
    if not all(entry["trained"]):
        # A frozen parameter that has been loaded or edited since must not count as having moved.
        for param, columns in columns_of(params):
            if not param.requires_grad:
                solver.hold(columns.start, flat_reals(local(param)))
    report = solver.report()
    wanted = min(max(int(report.pairs + (report.pending > 0)) + new_pairs, 1), limit)
    dtype = vector_dtype(params)
    fits = (
        (entry["vectors"].dtype, entry["vectors"].device) == (dtype, params[0].device)
        and entry["history"][0].dtype == (group["history_dtype"] or dtype)
        and solver.capacity <= limit
        and (report.oldest == 0 or wanted <= solver.capacity)
    )
    if not fits:
        fitted = create(params, wanted, group)
        fitted.team = team
        for pair in solver.pairs(limit):
            fitted.add_pair(*pair)
        fitted.take_position_from(solver)
        entry.update(fitted.tensors)
    elif wanted > solver.capacity:
        # By at least half, so that many short steps leave few parts.
        solver.grow(min(max(wanted, solver.capacity * 3 // 2), limit))
    return solver


def loaded(saved: Entry, params: Sequence[Tensor], group: Group) -> Entry:
    """A checked copy of our own or of torch's entry, on the parameters' device."""
    if missing := [name for name in COUNTS if name not in saved]:
        raise ValueError(
            f"LBFGS: the checkpoint's state has no {missing[0]!r}, only {list(saved)}. Is it from "
            "another optimizer?"
        )
    counts = {name: int(saved[name]) for name in COUNTS}
    if saved.get("machine") is not None:
        return counts | _own(saved, params)
    if saved.get("prev_flat_grad") is not None:
        return counts | _torchs(saved, params, group)
    return counts


def _require_same_model(saved: object, own: object) -> None:
    if saved != own:
        raise ValueError(
            f"LBFGS: the checkpoint is for parameters of size {saved}, but the optimizer's have "
            f"size {own}. Is it from another model?"
        )


def _own(saved: Entry, params: Sequence[Tensor]) -> Entry:
    sizes = sizes_of(params)
    _require_same_model(saved.get("sizes"), sizes)
    entry: Entry = {"sizes": sizes, "trained": list(saved.get("trained", ()))}

    def copy(name: str, tensor: Any, shape: tuple[int, ...]) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            raise ValueError(f"LBFGS: the checkpoint's {name!r} is not a tensor of shape {shape}")
        return tensor.to(params[0].device, copy=True, memory_format=torch.contiguous_format)

    parts = saved.get("history") or [[None]]
    for name, shape in shapes(sum(sizes), [len(part) for part in parts]).items():
        if name == "history":
            entry[name] = [copy(name, *pair) for pair in zip(parts, shape, strict=True)]
        else:
            entry[name] = copy(name, saved.get(name), shape)
    return entry | ({_UNLOCATED: True} if saved.get(_UNLOCATED) else {})


def _torchs(saved: Entry, params: Sequence[Tensor], group: Group) -> Entry:
    _require_same_model(len(saved["prev_flat_grad"]), sum(map(real_count, params)))
    pairs = list(zip(saved["old_stps"], saved["old_dirs"], strict=True))[-group["history_size"] :]
    solver = create(params, max(len(pairs), 1), group)
    for pair in pairs:
        solver.add_pair(*pair)
    solver.expect_pair(saved["d"] * saved["t"], saved["prev_flat_grad"])
    return solver.tensors | {_UNLOCATED: True}
