"""Catches a closure that forgets `zero_grad` or `backward`, once a step has ended oddly."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._distributed.ranks import Ranks
from .._distributed.shards import grads_of, is_sharded, local
from .._optimizer import Closure
from .result import Result

WeakGradients = list[weakref.ref[Tensor] | None]


def weak_gradients(params: Sequence[Tensor]) -> WeakGradients:
    return [None if grad is None else weakref.ref(grad) for grad in grads_of(params)]


def are_gradients(earlier: WeakGradients, params: Sequence[Tensor]) -> bool:
    pairs = zip(earlier, params, strict=True)
    return all(param.grad is (grad and grad()) for grad, param in pairs)


def is_suspicious(result: Result) -> bool:
    if result.status == "precision_limit":
        return bool(result.evaluations > 1)
    return bool(result.status == "line_search_failed" or result.grad_norm == 0)


def _dense_gradients(params: Sequence[Tensor]) -> list[Tensor]:
    return [local(p.grad) for p in params if p.grad is not None and p.grad.layout == torch.strided]


def require_fresh_gradients(closure: Closure, params: Sequence[Tensor]) -> None:
    """Calls the closure with NaN in every gradient, and sees whether that is overwritten."""
    poisoned = [grad.detach() for grad in _dense_gradients(params) if 0 not in grad.stride()]
    reached: list[Tensor] = []
    hooks = [param.register_hook(reached.append) for param in params if param.requires_grad]
    try:
        for grad in poisoned:
            grad.fill_(float("nan"))
        loss = closure()
        grads = _dense_gradients(params)
        stale = Ranks.of(params).any(any(g.isnan().all() for g in grads if g.numel() > 0))
    finally:
        for hook in hooks:
            hook.remove()
        for grad in poisoned:
            grad.nan_to_num_(0)
    only_zeroed = getattr(loss, "requires_grad", False) and not any(grad.any() for grad in grads)
    # FSDP's backward pass reaches copies of the parameters, and so no hook.
    if not reached and not is_sharded(params[0]) and (stale or only_zeroed):
        raise RuntimeError("LBFGS: the closure computes no gradient. It must call backward().")
    if stale:
        raise RuntimeError("LBFGS: the closure adds to old gradients. It must call zero_grad().")
