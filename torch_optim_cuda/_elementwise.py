"""The base of the optimizers that update each element by itself, from packed state."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._batch import Batch, batch_of, split_crossing
from ._distributed import checkpoint
from ._distributed.shards import local, part
from ._optimizer import FusedOptimizer, Group, PerParam, State, all_params
from ._options import check_options
from ._pack import StateNames
from ._store import Store, check_entry
from ._tensors import check_gradient, check_like, check_parameters, first_positions, is_capturing

# The ops take these for each parameter, so groups that differ only in them share a call.
_RATES = ("lr", "weight_decay")


@cache
def _kind_of_group(options: tuple[str, ...]) -> Callable[[Group], Hashable]:
    rates = [name for name in options if name in _RATES]
    others = itemgetter(*(name for name in options if name not in _RATES))

    def kind(group: Group) -> Hashable:
        """A group stands alone if a rate is a tensor or invalid, or an option is a list."""
        for name in rates:
            if not (isinstance(group[name], (float, int)) and 0 <= group[name] < math.inf):
                return id(group)
        try:
            hash(shared := others(group))
        except TypeError:
            return id(group)
        return shared  # type: ignore[no-any-return]

    return kind


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (int, float, str))


class ElementwiseOptimizer(FusedOptimizer):
    """A subclass names its state, and gives `_update` a function for one batch."""

    _state_names: ClassVar[StateNames]
    _store_type: ClassVar[type[Store]] = Store
    _coupling_option: ClassVar[str | None] = None
    """The option by which elements depend on each other, if any. See `_crosses_shards`."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._store = self._store_type(self._name, self._state_names)

    def __getstate__(self) -> dict[str, Any]:
        state = defaultdict(dict, self._store.savable(self.state))
        return super().__getstate__() | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._store = self._store_type(self._name, self._state_names)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return saved | {"state": self._store.savable(saved["state"])}

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        store = self._store_type(self._name, self._state_names)
        store.refresh(state, groups, start=False)
        return lambda: setattr(self, "_store", store)

    def _crosses_shards(self, param: Tensor, value: Any) -> bool:
        """Whether the option couples elements on different ranks. All must answer alike."""
        raise NotImplementedError

    def _only_creates_state(self) -> bool:
        """Serves distributed checkpoint's first step, which must leave no other trace."""
        # In this order: a look at `state` before `_init_group` spoils Dynamo's guards.
        if torch.compiler.is_compiling() or self.state or is_capturing():
            return False
        if asked := checkpoint.asks_for_state(self.param_groups, all_params(self.param_groups)):
            self._store.refresh(self.state, self.param_groups)
        return asked

    def _update(self, apply: Callable[[Batch], None], hessians: PerParam | None = None) -> None:
        """Applies the update to every parameter that has a gradient, or raises and does nothing."""
        self._apply_to(self._prepare(hessians), apply, hessians)

    def _prepare(self, hessians: PerParam | None) -> list[Batch]:
        """The step's batches. All are checked but the first, which its op checks."""
        if torch.compiler.is_compiling():
            views: list[Tensor] = []
            self._init_group(views)
            for tensor in views + all_params(self.param_groups):
                id(tensor)  # Makes Dynamo guard the object, so that it notices a replacement.
        else:
            self._refresh(hessians)
        batches = self._batches()
        for batch in batches[1:]:
            self._check_batch(batch, hessians)
        return batches

    def _apply_to(
        self, batches: list[Batch], apply: Callable[[Batch], None], hessians: PerParam | None
    ) -> None:
        for batch in batches:
            try:
                apply(batch)
            except RuntimeError:
                self._check_batch(batch, hessians)  # Names the cause in the user's terms.
                raise

    def _init_group(self, views: list[Tensor]) -> None:
        """Dynamo runs a method of this name eagerly, and takes over the tensors that it lists."""
        self._check_groups(self.param_groups, wait=False)  # The graph checks one call at a time.
        self._refresh(None)
        for pack, _, _ in self._store.placed:
            views += [view for entry in pack.entries for view in entry.values()]

    def _refresh(self, hessians: PerParam | None) -> None:
        self._opt_called = True
        if self._store.is_current(self.state, self.param_groups):
            return
        params = all_params(self.param_groups)
        check_parameters(self._name, params)
        self._check_groups(self.param_groups, wait=False)
        for position in first_positions(params):
            if params[position].grad is not None:
                self._check_inputs(position, params[position], hessians)
        self._store.refresh(self.state, self.param_groups)

    def _batches(self) -> list[Batch]:
        # A test of the rates would compile their values in.
        merges = len(self.param_groups) > 1 and not torch.compiler.is_compiling()
        kind_of = _kind_of_group(tuple(self._options)) if merges else None
        batches = []
        for placed in self._store.placed:
            if (batch := batch_of(placed, self.param_groups)).params:
                batches += batch.split(kind_of)
        if self._store.has_shards and (option := self._coupling_option):
            batches = [
                piece
                for batch in batches
                for piece in split_crossing(batch, batch.group[option], self._crosses_shards)
                if piece.params
            ]
        return batches

    def _check_batch(self, batch: Batch, hessians: PerParam | None) -> None:
        if not torch.compiler.is_compiling():  # A test of lr would compile its value in.
            self._check_changed_options(batch)
            if batch.fits(batch.grads) and (hessians is None or batch.fits(batch.own(hessians))):
                return
        for position, param in zip(batch.positions, batch.sharded or batch.params, strict=True):
            self._check_inputs(position, param, hessians)
            if not torch.compiler.is_compiling():  # A slice of `.data` keeps its address.
                check_entry(self._name, batch.pack.names, self.state[param], param, position)

    def _check_changed_options(self, batch: Batch) -> None:
        group, checked = batch.group, batch.pack.checked_options[batch.group_at[0]]
        changed = {
            name: option
            for name, option in self._options.items()
            if group[name] is not checked.get(name, checked)
        }
        if changed:
            check_options(self._name, changed, group, wait=False)
            checked.update({name: group[name] for name in changed if _is_constant(group[name])})

    def _check_inputs(self, position: int, param: Tensor, hessians: PerParam | None) -> None:
        check_gradient(self._name, param, position)
        if hessians is not None:
            what = f"hessian of parameter {position}"
            own = part(hessians[position], param)
            check_like(self._name, what, own, local(param), "the parameter", or_wider=True)
