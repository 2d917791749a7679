"""State that follows each group's map and momentum."""

from typing import Any

from torch import Tensor

from .._optimizer import Group, State
from .._pack import StateNames
from .._store import Store
from .._tensors import is_capturing
from .custom import MOMENTUM
from .domain import Start, check_starts
from .maps import MAPS, is_custom, traits_of

STATE_NAMES = StateNames(
    counters=(),
    moments=(),
    optional=(
        MOMENTUM,
        *sorted({traits.remainder for traits in MAPS.values() if traits.remainder}),
    ),
)


def _has_momentum(group: Group) -> bool:
    return isinstance(group["momentum"], Tensor) or group["momentum"] != 0


def starts_of(groups: list[Group], state: State) -> list[Start]:
    pairs = [(param, group) for group in groups for param in group["params"]]
    return [
        Start(position, param, group, param in state, "log_remainder" in state.get(param, ()))
        for position, (param, group) in enumerate(pairs)
    ]


class MirrorStore(Store):
    """It also checks each parameter before its first step under a map."""

    def __init__(self, owner: str, names: StateNames) -> None:
        super().__init__(owner, names)
        self._checked: dict[Tensor, tuple[Any, ...]] = {}

    def _names_for(self, group: Group, entry: dict[str, Any] | None) -> StateNames:
        names = (MOMENTUM if _has_momentum(group) else None, traits_of(group).remainder)
        # Python writes a custom map's state, and Inductor mishandles views of one buffer.
        return self.names._replace(moments=tuple(filter(None, names)), alone=is_custom(group))

    def _observe(self, state: State, groups: list[Group]) -> tuple[list[object], list[Any]]:
        objects, values = super()._observe(state, groups)
        for group in groups:
            values += group["mirror_map"], group["simplex_dim"], _has_momentum(group)
        return objects, values

    def refresh(self, state: State, groups: list[Group], *, start: bool = True) -> None:
        if not start:
            super().refresh(state, groups, start=False)
            self._numbers = None  # The model may be loaded after us, so the next step checks it.
            return
        starts = [s for s in starts_of(groups, state) if s.param.grad is not None or s.resumed]
        settings = {
            s.param: (s.group["mirror_map"], s.group["simplex_dim"], s.param.shape) for s in starts
        }
        unchecked = [s for s in starts if self._checked.get(s.param) != settings[s.param]]
        if not is_capturing():
            check_starts(self.owner, unchecked)
        super().refresh(state, groups)
        self._checked = settings
