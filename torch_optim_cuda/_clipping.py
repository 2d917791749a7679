"""Catches a closure that clips its gradient, after `backward` or in a hook.

An edit alone proves nothing: a closure may add a penalty's gradient, average, unscale or mask. But
all of those pass a larger gradient on as a larger one, and clipping does not.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ._autograd import after_backward, first_hook
from ._distributed.ranks import Ranks, world_size
from ._distributed.shards import is_sharded, local
from ._optimizer import Closure
from ._tensors import STATE_DTYPE

# Powers of two change no digit. A limit that is far above the gradient is unlikely to matter.
_MUTE, _GAIN, _LEAST_GAIN = 2.0**-40, 64.0, 4.0


def _trained(params: Sequence[Tensor]) -> list[Tensor]:
    return [param for param in params if param.requires_grad]


def _norms(params: Sequence[Tensor]) -> Tensor:
    def norm(param: Tensor) -> Tensor:
        grad = local(param).new_zeros(()) if param.grad is None else local(param.grad).detach()
        found: Tensor = torch.linalg.vector_norm(grad.to_dense(), dtype=STATE_DTYPE[grad.dtype])
        return found.to(params[0].device)

    return torch.stack(list(map(norm, params))).double()


def _versions(params: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(id(param.grad), param.grad._version) for param in params if param.grad is not None]


class EditWatch:
    """Runs the closure once, and sees whether it or a hook may have edited the gradient."""

    def __init__(self, closure: Closure, params: Sequence[Tensor], ranks: Ranks) -> None:
        self._params = params = _trained(params)
        self._delivered: tuple[object, Tensor] | None = None
        self._outdated = False
        self.edited = any(p._backward_hooks or p._post_accumulate_grad_hooks for p in params)
        # A hook on the accumulator, unlike one on the tensor, leaves no cost behind.
        nodes = [
            torch.autograd.graph.get_gradient_edge(p).node for p in params if not is_sharded(p)
        ]
        with ExitStack() as hooks:
            for node in nodes:
                hooks.enter_context(node.register_hook(self._on_gradient))
            for param in filter(is_sharded, params):
                hooks.enter_context(param.register_post_accumulate_grad_hook(self._on_gradient))
            self.loss = closure()
        if self._delivered is not None:
            versions, norms = self._delivered
            self.edited |= versions != _versions(params)
            # An edit through .data leaves the version alone. But values differ between ranks, and
            # those that meet inside the closure, unknown to us, must call it equally often.
            if ranks.groups or world_size() < 2:
                self.edited |= not torch.equal(norms, _norms(params))
        self.edited = ranks.any(self.edited)

    def _on_gradient(self, *_: object) -> None:
        self._outdated = True
        after_backward(self._record)

    def _record(self) -> None:
        if self._outdated:
            self._outdated = False
            self._delivered = _versions(self._params), _norms(self._params)


def _norms_with_gain(closure: Closure, params: Sequence[Tensor], gain: float) -> Tensor:
    def scale(grad: Tensor | None) -> Tensor | None:
        return None if grad is None else grad * gain

    def scale_shard(param: Any) -> None:
        if param.grad is not None:
            local(param.grad).detach().mul_(gain)

    with ExitStack() as hooks:
        for param in params:
            sharded = is_sharded(param)  # FSDP2 calls only its post-accumulate hooks.
            hook: Callable[[Tensor], Any] = scale_shard if sharded else scale
            hooks.enter_context(first_hook(param, hook, accumulated=sharded))
        closure()
    return _norms(params)


def can_try(params: Sequence[Tensor]) -> bool:
    """In float16 the gain would overflow."""
    return not torch.is_inference_mode_enabled() and all(p.dtype != torch.half for p in params)


def clips(closure: Closure, params: Sequence[Tensor], ranks: Ranks) -> bool:
    """For a closure that has just run. It runs twice more, and leaves a scaled gradient."""
    params = _trained(params)
    plain = _norms(params)
    without, amplified = (_norms_with_gain(closure, params, gain) for gain in (_MUTE, _GAIN))
    plain, without, amplified = ranks.sum(torch.stack([plain, without, amplified]).square()).sqrt()
    # For an edit g → A·g + b, the triangle inequality puts amplified + without near _GAIN·share
    # or above.
    share = (plain - without).abs()
    saturated = (amplified + without < _LEAST_GAIN * share) & (share > 1e-3 * plain.max())
    return bool(saturated.any())
