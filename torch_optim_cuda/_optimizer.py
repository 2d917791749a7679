"""What every optimizer here shares: checks, the step wrapper and the loading of checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import wraps
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ._distributed import checkpoint
from ._interrupts import interruptible
from ._options import Option, check_options
from ._tensors import check_parameters

torch_optimizer = import_module("torch.optim.optimizer")  # torch.optim deletes the attribute.

Closure = Callable[[], Any]
Group = dict[str, Any]
PerParam = Sequence[Tensor | None]
State = MutableMapping[Tensor, Any]

# Raised when earlier releases could not read a checkpoint. One without a version has the first.
FORMAT_VERSION = 1


def all_params(groups: Iterable[Group]) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def _with_params(groups: Sequence[Group], sources: Sequence[Group]) -> list[Group]:
    return [new | {"params": old["params"]} for new, old in zip(groups, sources, strict=True)]


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return interruptible(closure)


class FusedOptimizer(torch.optim.Optimizer):
    _options: ClassVar[Mapping[str, Option]]
    _shared_options: ClassVar[Sequence[str]] = ()
    """Those on which all groups must agree."""

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        check_options(self._name, self._options, defaults)
        self._constructing = True  # The parameters are checked in one go, not after each group.
        super().__init__(params, defaults)
        del self._constructing
        self._admit_groups(0)

    @property
    def _name(self) -> str:
        return type(self).__name__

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
        # All that the wrapper does is set _opt_called, which each step does instead.
        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        return step

    def zero_grad(self, set_to_none: bool = True) -> None:
        # As for `step`: torch's wrappers take longer than the work on a small model.
        if torch.compiler.is_compiling() or not set_to_none:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_groups(self.param_groups[:1] + self.param_groups[-1:])
            if not hasattr(self, "_constructing"):
                self._admit_groups(len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise

    def _admit_groups(self, first: int) -> None:
        """Takes on the new groups, from `first`. If it raises, they are not added."""
        check_parameters(self._name, all_params(self.param_groups))

    def _check_groups(self, groups: Sequence[Group], *, wait: bool = True) -> None:
        for group in groups:
            check_options(self._name, self._options, group, wait=wait)
        for group in groups[1:]:
            for name in self._shared_options:
                first, other = groups[0][name], group[name]
                if first is not other and first != other:
                    raise ValueError(
                        f"{self._name}: {name} must be the same in every group, got {first!r} "
                        f"and {other!r}"
                    )

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        # Distributed checkpoint refuses to load where a key is missing, as in torch's checkpoints.
        return saved if checkpoint.is_calling() else saved | {"format_version": FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of the state. A checkpoint that does not fit changes nothing."""
        # torch would cast float32 state to a 16-bit parameter's dtype, share memory with the
        # source and check no shapes. So it gets only the groups, from between the user's hooks.
        state: defaultdict[Any, Any] = defaultdict(dict)
        finish: list[Callable[[], None]] = []

        def take_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            if (version := saved.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
                raise ValueError(
                    f"{self._name}: the checkpoint has format version {version!r}, but this "
                    f"release reads up to {FORMAT_VERSION}. Upgrade torch_optim_cuda."
                )
            groups = self._saved_groups(saved["param_groups"])
            params = dict(zip(all_params(groups), all_params(self.param_groups), strict=True))
            for key, entry in saved["state"].items():
                state[params.get(key, key)] = dict(entry) if key in params else entry
            groups = _with_params(groups, self.param_groups)
            finish.append(self._adopt(state, groups))
            # torch copies the groups deeply, so they get their numbers back.
            return {"state": {}, "param_groups": _with_params(groups, saved["param_groups"])}

        def install_state(_: torch.optim.Optimizer) -> None:
            self.state = state
            finish.pop()()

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
        # After its last step a schedule may overshoot, as OneCycleLR's linear one does.
        self._check_groups([g | {"lr": abs(g["lr"])} if "initial_lr" in g else g for g in groups])
        return groups

    def _adopt(self, state: State, groups: list[Group]) -> Callable[[], None]:
        """Checks a checkpoint's state and replaces its tensors with copies.

        `groups` has its options and our parameters. This must leave the optimizer alone. What it
        returns runs once the state is in place.
        """
        raise NotImplementedError
