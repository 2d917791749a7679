"""The mirror maps, and the options that go with each."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Literal, NamedTuple

from torch import Tensor

from .._optimizer import Group
from .._options import Option

FunctionPair = tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]
"""The way to the dual space, and the way back."""


class Traits(NamedTuple):
    domain: Literal["finite", "non-negative", "positive"] = "finite"
    has_simplex_form: bool = False
    keeps_zeros: bool = False
    remainder: str | None = None
    """The state's name for what a clipped weight cannot show of its dual point."""


MAPS = {
    "negative_entropy": Traits("non-negative", True, keeps_zeros=True, remainder="log_remainder"),
    "euclidean": Traits(has_simplex_form=True),
    "log_barrier": Traits("positive", True),
    "reverse_kl": Traits("positive", True),
    "signed_entropy": Traits(keeps_zeros=True, remainder="log_remainder"),
    "p_norm": Traits(remainder="power_remainder"),
    "elastic_net": Traits(remainder="dual_remainder"),
}
# Each map's own option, and the value at which it does nothing.
OWN_OPTIONS = {"p_norm": ("p", 2.0), "elastic_net": ("l1", 0.0)}

MIRROR_MAP = Option(
    f"one of {', '.join(map(repr, MAPS))}, or a pair of functions (to the dual space, and back)",
    lambda value: (
        value in MAPS
        if isinstance(value, str)
        else isinstance(value, (tuple, list)) and len(value) == 2 and all(map(callable, value))
    ),
)
DIMENSION = Option(
    "None or an integer",
    lambda value: value is None or (isinstance(value, Integral) and not isinstance(value, bool)),
)


def is_custom(group: Group) -> bool:
    return not isinstance(group["mirror_map"], str)


def traits_of(group: Group) -> Traits:
    return Traits() if is_custom(group) else MAPS[group["mirror_map"]]


def describe(group: Group) -> str:
    return "a pair of functions" if is_custom(group) else repr(group["mirror_map"])


def check_combination(owner: str, group: Group) -> None:
    if group["simplex_dim"] is None:
        if group["floor"] != 0:
            raise ValueError(
                f"{owner}: floor must be 0 without a simplex_dim, since it mixes in the uniform "
                f"distribution along that dimension, got {group['floor']!r}"
            )
    elif not traits_of(group).has_simplex_form:
        able = ", ".join(repr(name) for name, traits in MAPS.items() if traits.has_simplex_form)
        raise ValueError(
            f"{owner}: simplex_dim must be None, since {describe(group)} has no simplex form. "
            f"These maps have one: {able}."
        )


def check_own_options_are_used(owner: str, groups: Sequence[Group]) -> None:
    """A group may inherit an option that is meant for another, so all are taken together."""
    for mirror_map, (name, neutral) in OWN_OPTIONS.items():
        is_set = any(group[name] != neutral for group in groups)
        if is_set and not any(group["mirror_map"] == mirror_map for group in groups):
            raise ValueError(
                f"{owner}: {name} would have no effect, since it belongs to "
                f"mirror_map={mirror_map!r}, which no group uses"
            )
