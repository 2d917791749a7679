"""The base of the optimizers that update each element by itself, from packed state."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._optimizer import FusedOptimizer, Group, PerParam, State, all_params
from ._options import check_options
from ._pack import StateNames
from ._store import Placed, Store
from ._tensors import check_gradient, check_like, check_parameters, first_positions
from .functional import Packed


class Batch(NamedTuple):
    """The parameters of one pack that have a gradient: the work of one op call."""

    group: Group
    positions: list[int]
    params: list[Tensor]
    grads: list[Any]
    state: dict[str, list[Tensor]]
    packed: Packed


class ElementwiseOptimizer(FusedOptimizer):
    """A subclass names its state, and gives `_update` a function for one batch."""

    _state_names: ClassVar[StateNames]
    _store_type: ClassVar[type[Store]] = Store

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self._store = self._store_type(self._name, self._state_names)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._store = self._store_type(self._name, self._state_names)

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        store = self._store_type(self._name, self._state_names)
        store.refresh(state, groups, start=False)
        return lambda: setattr(self, "_store", store)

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
        batches = [self._batch(placed) for placed in self._store.placed]
        return [batch for batch in batches if batch.params]

    def _batch(self, placed: Placed) -> Batch:
        pack, group, positions = placed
        params = pack.params
        grads = [param.grad for param in params]
        rows = []
        if [grad for grad in grads if grad is None]:
            rows = [row for row, grad in enumerate(grads) if grad is not None]
            positions = [positions[row] for row in rows]
            params = [params[row] for row in rows]
            grads = [grads[row] for row in rows]
        packed = Packed(pack.layout, rows)
        return Batch(self.param_groups[group], positions, params, grads, pack.buffers, packed)

    def _check_batch(self, batch: Batch, hessians: PerParam | None) -> None:
        if not torch.compiler.is_compiling():  # A test of lr would compile its value in.
            check_options(self._name, self._options, batch.group, wait=False)
        for position, param in zip(batch.positions, batch.params, strict=True):
            self._check_inputs(position, param, hessians)

    def _check_inputs(self, position: int, param: Tensor, hessians: PerParam | None) -> None:
        check_gradient(self._name, param, position)
        if hessians is not None:
            what = f"hessian of parameter {position}"
            check_like(self._name, what, hessians[position], param, "the parameter", or_wider=True)
