"""The tensors of an L-BFGS problem or a batch, and the calls that advance its state machine."""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from . import _ops

_advance = _ops.in_place("lbfgs_advance_")
_survey = _ops.in_place("lbfgs_survey_")
_move = _ops.in_place("lbfgs_move_")

# As in csrc/launch/lbfgs.h and csrc/rules/lbfgs/. The op checks the shapes that follow from them.
_PADDING, _PADDING_IN_BATCH = 32, 4
_MACHINE_DOUBLES = 64
_POINT, _GRADIENT, _VECTORS_PER_SET, _DIRECTION, _VECTORS = 0, 1, 2, 4, 5
_UNSEEN = 2
_MEASURES, _PRODUCTS = 18, 4
MAXIMA = slice(11, _MEASURES)
"""Of a shard's totals. All others are sums."""


class Phase(IntEnum):
    TRIAL = 0
    ENTRY = 1
    PAIR = 2


class Report(NamedTuple):
    """The first fields of the machine."""

    status: float
    loss: float
    grad_norm: float
    iterations: float
    evaluations: float
    searches: float
    pairs: float
    oldest: float
    accepted: float
    origin: float
    step: float
    pending: float
    has_moved: float

    @classmethod
    def of(cls, machine: Tensor) -> "Report":
        return cls._make(machine.tolist()[: len(cls._fields)])


class Loss(NamedTuple):
    value: float = 0.0
    tensor: Tensor | None = None
    """Stands for `value`, if given."""
    epsilon: float = 0.0


class Settings(NamedTuple):
    lr: float = 1.0
    max_iter: int = 1
    max_eval: int | None = None
    tolerance_grad: float | None = None
    tolerance_change: float | None = None
    line_search: bool = True
    maximize: bool = False


class Team(Protocol):
    """The ranks that solve one problem together."""

    sharded: bool

    def agree(self, loss: Loss, totals: Tensor | None) -> tuple[Loss, Tensor | None]:
        """The loss of all ranks, and for a shard's totals, those of all."""


def real_count(tensor: Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def flat_reals(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()


def vector_dtype(params: Sequence[Tensor]) -> torch.dtype:
    wide = any(param.dtype in (torch.float64, torch.complex128) for param in params)
    return torch.float64 if wide else torch.float32


def shapes(length: int, capacities: Sequence[int], batch: Sequence[int] = ()) -> dict[str, Any]:
    """Of the solver's tensors, for `length` real numbers and a history in parts of these sizes."""
    padding = _PADDING_IN_BATCH if batch else _PADDING
    padded, capacity = max(-(-length // padding), 1) * padding, sum(capacities)
    return {
        "vectors": (*batch, _VECTORS, padded),
        "machine": (*batch, _MACHINE_DOUBLES),
        "history": [(*batch, pairs, 2, padded) for pairs in capacities],
        "gram": (*batch, 2, capacity, capacity),
        "scales": (*batch, capacity, 2),
    }


def _would_keep(write: Callable[[Sequence[Tensor]], None], params: Sequence[Tensor]) -> bool:
    written = [torch.empty_like(param) for param in params]
    write(written)
    return all(map(torch.equal, written, params))


class Solver:
    """A view of `tensors`, which may be an optimizer's state and have other entries too."""

    def __init__(self, tensors: dict[str, Any], team: Team | None = None) -> None:
        self.tensors = tensors
        self.team = team
        self.limits: Tensor | None = None
        """Three vectors: the lower and upper bounds and the L1 weights. A batch may share them."""
        self.batched = tensors["machine"].dim() > 1
        self._mailbox = torch.empty(_MACHINE_DOUBLES, dtype=torch.float64, device="cpu")
        self._mailbox_is_current = False

    @classmethod
    def create(
        cls,
        length: int,
        capacity: int,
        dtype: torch.dtype,
        history_dtype: torch.dtype,
        device: torch.device,
        *,
        batch: Sequence[int] = (),
        saved: bool = True,
    ) -> "Solver":
        """If it may be `saved`, its unused parts are cleared of what the memory held before."""
        sizes, blank = shapes(length, [capacity], batch), torch.zeros if saved else torch.empty
        tensors = {
            "vectors": torch.zeros(sizes["vectors"], dtype=dtype, device=device),
            "machine": torch.zeros(sizes["machine"], dtype=torch.float64, device=device),
            "gram": blank(sizes["gram"], dtype=torch.float64, device=device),
            "scales": blank(sizes["scales"], dtype=torch.float64, device=device),
            "history": [blank(sizes["history"][0], dtype=history_dtype, device=device)],
        }
        return cls(tensors)

    @property
    def capacity(self) -> int:
        return int(self.tensors["scales"].shape[0])

    @property
    def direction(self) -> Tensor:
        direction: Tensor = self.tensors["vectors"][..., _DIRECTION, :]
        return direction

    def summary(self) -> Tensor:
        """The report, on the device. A batch has the least of each field: it runs if any does."""
        machine: Tensor = self.tensors["machine"]
        return machine[:, : len(Report._fields)].amin(0) if self.batched else machine

    def report(self) -> Report:
        """Waits for the device, unless `advance` has just done so."""
        current, self._mailbox_is_current = self._mailbox_is_current, False
        return Report.of(self._mailbox if current else self.summary())

    def field(self, name: str) -> Tensor:
        field: Tensor = self.tensors["machine"][..., Report._fields.index(name)]
        return field

    def set_fields(self, **values: float) -> None:
        for name, value in values.items():
            self.field(name).fill_(value)

    def grow(self, capacity: int) -> None:
        """Adds a part to a history that has not wrapped around yet."""
        tensors, extra = self.tensors, capacity - self.capacity
        last = tensors["history"][-1]
        tensors.update(
            history=[*tensors["history"], last.new_zeros(extra, *last.shape[1:])],
            gram=torch.nn.functional.pad(tensors["gram"], (0, extra, 0, extra)),
            scales=torch.nn.functional.pad(tensors["scales"], (0, 0, 0, extra)),
        )

    def advance(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        loss: Loss,
        phase: Phase,
        settings: Settings,
        *,
        move: bool,
        wait: bool = False,
    ) -> None:
        """Takes one evaluation. Without `move`, the parameters stay until `move` is called.

        `wait` makes the next `report` cheap, and lets the GPU compute the direction meanwhile.
        """
        tensors, wait = self.tensors, wait and not self.batched
        totals = None
        if self.team is not None and self.team.sharded:
            totals = self._survey(params, grads, settings)
        if self.team is not None:
            loss, totals = self.team.agree(loss, totals)
        _advance(
            params,
            grads,
            tensors["vectors"],
            tensors["machine"],
            self.limits,
            tensors["history"],
            tensors["gram"],
            tensors["scales"],
            self._mailbox if wait else None,
            *loss,
            int(phase),
            move,
            *settings,
            totals,
        )
        self._mailbox_is_current = wait

    def _survey(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], settings: Settings
    ) -> Tensor:
        vectors, machine, history = map(self.tensors.__getitem__, ("vectors", "machine", "history"))
        totals: Tensor = machine.new_zeros(_MEASURES + (self.capacity + 1) * _PRODUCTS)
        options = settings.line_search, settings.maximize
        _survey(params, grads, vectors, machine, self.limits, history, totals, *options)
        return totals

    def move(self, params: Sequence[Tensor]) -> None:
        _move(params, self.tensors["vectors"], self.tensors["machine"], self.limits)

    def stand_at(self, rows: Tensor) -> None:
        """Before a batch starts: where a problem stays if its first evaluation is not finite."""
        points = flat_reals(rows).view(len(rows), -1)
        self.tensors["vectors"][:, _POINT, : points.shape[1]] = points

    def copy_accepted(self, out: Sequence[Tensor]) -> None:
        """Writes the last accepted point, and leaves the search where it is."""
        step = self.field("step").clone()
        self.retreat(out)
        self.field("step").copy_(step)

    def retreat(self, params: Sequence[Tensor]) -> None:
        """Puts the parameters back at the last accepted point."""
        self.set_fields(step=0)
        self.move(params)

    def stands_at_unseen_point(self, params: Sequence[Tensor]) -> bool:
        """Whether the parameters are still where a fixed step put them without an evaluation."""
        return self.report().pending == _UNSEEN and _would_keep(self.move, params)

    def stands_at_accepted(self, params: Sequence[Tensor]) -> bool:
        return _would_keep(self.copy_accepted, params)

    def add_pair(self, step: Tensor, change: Tensor) -> None:
        """Before the first evaluation."""
        like = self.tensors["vectors"]
        s, y = flat_reals(step).to(like, copy=True), flat_reals(change).to(like)
        self.advance([s], [y], Loss(), Phase.PAIR, Settings(), move=False)

    def pairs(self, newest: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to so many of the stored pairs, oldest first, with their padding."""
        report = self.report()
        slots = [pair for part in self.tensors["history"] for pair in part]
        for age in range(int(report.pairs))[-newest:]:
            slot = (int(report.oldest) + age) % len(slots)
            step, change = slots[slot] * self.tensors["scales"][slot, :, None]
            yield step, change

    def take_position_from(self, other: "Solver") -> None:
        self.tensors["vectors"].copy_(other.tensors["vectors"])
        report = other.report()._asdict()
        self.set_fields(
            **{name: report[name] for name in Report._fields[Report._fields.index("accepted") :]}
        )

    def hold(self, begin: int, values: Tensor) -> None:
        """Notes that the numbers from `begin` have always had these values, as frozen ones have."""
        for point in (_POINT, _POINT + _VECTORS_PER_SET):
            self.tensors["vectors"][point, begin : begin + len(values)] = values

    def expect_pair(self, step: Tensor, gradient: Tensor) -> None:
        """Notes a move that was made from a point with this gradient. `locate` must follow."""
        vectors = self.tensors["vectors"]
        vectors[_DIRECTION, : len(step)] = step
        vectors[_GRADIENT, : len(step)] = gradient
        self.set_fields(step=1, pending=1, has_moved=1)

    def locate(self, params: Sequence[Tensor]) -> None:
        """Works out where that move began, from the parameters at its end."""
        vectors = self.tensors["vectors"]
        point = torch.cat([flat_reals(param).to(vectors) for param in params])
        vectors[_POINT, : len(point)] = point - vectors[_DIRECTION, : len(point)]
