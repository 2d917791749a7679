"""Which weights a `DeltaRule` holds. Only those get their gradients as factors."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.nn.parameter import is_lazy

# Below so many weights, autograd's own nodes take less of the host's time than the factors save.
LEAST_FACTORED = {"cpu": 2**18, "cuda": 2**24}

# An attribute on the weight would be pickled with it, and would outlive the optimizer.
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def register(optimizer: Any, weight_ids: Iterable[int]) -> None:
    _owners.update(dict.fromkeys(weight_ids, optimizer))


def is_large(param: Tensor) -> bool:
    """Whether it could get factors on some device."""
    return not is_lazy(param) and param.dim() == 2 and param.numel() >= min(LEAST_FACTORED.values())


def is_worth_factors(weight: Tensor) -> bool:
    """Whether the layer's own autograd node pays. A large weight need not have an owner."""
    if weight.numel() >= LEAST_FACTORED["cuda" if weight.is_cuda else "cpu"]:
        return True
    return is_owned(weight) and _owners[id(weight)].param_groups[0]["factored"] == "always"


def is_owned(weight: Tensor) -> bool:
    owner = _owners.get(id(weight))
    return owner is not None and bool(owner._wants_factors(weight))
