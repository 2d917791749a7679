"""What the fused optimizers share: checks, packed state, checkpoints and torch.compile."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._options import Option, check_options
from ._pack import StateNames
from ._store import Group, Placed, Store, all_params
from ._tensors import check_like, check_parameters, first_positions
from .functional import Packed

torch_optimizer = import_module("torch.optim.optimizer")  # torch.optim deletes the attribute.

Closure = Callable[[], Any]
PerParam = Sequence[Tensor | None]


class Batch(NamedTuple):
    """The parameters of one pack that have a gradient: the work of one op call."""

    group: Group
    positions: list[int]
    params: list[Tensor]
    grads: list[Any]
    state: dict[str, list[Tensor]]
    packed: Packed


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its options and state, and gives `_update` a function for one batch."""

    _options: ClassVar[Mapping[str, Option]]
    _state_names: ClassVar[StateNames]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        check_options(self._name, self._options, defaults)
        super().__init__(params, defaults)
        check_parameters(self._name, all_params(self.param_groups))
        self._store = Store(self._name, self._state_names)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._store = Store(self._name, self._state_names)

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: FusedOptimizer, *args: Any, **kwargs: Any) -> Any:
            # torch's wrapper takes as long as the rest of a small step, so it runs only if needed.
            needed = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or torch_optimizer._global_optimizer_pre_hooks
                or torch_optimizer._global_optimizer_post_hooks
                or (not torch.compiler.is_compiling() and torch._C._autograd._profiler_enabled())
            )
            return (observed if needed else func)(self, *args, **kwargs)

        # A scheduler wraps a step that lacks this mark, and its wrapper breaks fullgraph=True.
        # All that the wrapper does is set _opt_called, which _refresh does instead.
        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        return step

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_groups(self.param_groups[:1] + self.param_groups[-1:])
            if hasattr(self, "_store"):  # The constructor checks all its parameters in one go.
                check_parameters(self._name, all_params(self.param_groups))
        except Exception:
            self.param_groups.pop()
            raise

    def _check_groups(self, groups: Sequence[Group], *, wait: bool = True) -> None:
        for group in groups:
            check_options(self._name, self._options, group, wait=wait)

    def _update(self, apply: Callable[[Batch], None], hessians: PerParam | None = None) -> None:
        """Applies the update to every parameter that has a gradient, or raises and does nothing."""
        if torch.compiler.is_compiling():
            views: list[Tensor] = []
            self._init_group(views)
            for view in views:
                view.dim()  # Dynamo guards only what is used, and must notice replaced state.
        else:
            self._refresh(hessians)
        batches = self._batches()
        for batch in batches[1:]:
            self._check_batch(batch, hessians)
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
        check_like(self._name, "gradient", param.grad, param, position)
        if hessians is not None:
            check_like(self._name, "hessian", hessians[position], param, position, or_wider=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of the state. A checkpoint that does not fit changes nothing."""
        # torch would cast float32 state to a 16-bit parameter's dtype, share memory with the
        # source and check no shapes. So it gets only the groups, from between the user's hooks.
        state: defaultdict[Any, Any] = defaultdict(dict)
        store = Store(self._name, self._state_names)

        def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            groups = self._saved_groups(saved["param_groups"])
            params = dict(zip(all_params(groups), all_params(self.param_groups), strict=True))
            for key, entry in saved["state"].items():
                if key not in params:
                    raise ValueError(
                        f"{self._name}: the checkpoint has state for {key!r}, which none of its "
                        "groups lists"
                    )
                state[params[key]] = self._saved_entry(entry)
            store.refresh(state, self.param_groups, start=False)
            return {"state": {}, "param_groups": groups}

        def install_state(_: torch.optim.Optimizer) -> None:
            self.state, self._store = state, store
            self._loaded()

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _saved_groups(self, saved: Sequence[Group]) -> list[Group]:
        saved_sizes = [len(group["params"]) for group in saved]
        sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != sizes:
            raise ValueError(
                f"{self._name}: the checkpoint's parameter groups have sizes {saved_sizes}, but "
                f"the optimizer's have {sizes}. Is it from another model?"
            )
        # Options that the checkpoint lacks, as one from another library does, keep their values.
        groups = [
            {name: own[name] for name in self._options} | group
            for own, group in zip(self.param_groups, saved, strict=True)
        ]
        self._check_groups(groups)
        return groups

    def _saved_entry(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        return dict(entry)

    def _loaded(self) -> None:
        """Runs after a checkpoint is in place, before the user's hooks."""
