"""Checks that a closure's two gradients can be subtracted. They synchronise, so they run rarely."""

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._autograd import after_backward, first_hook, graph_nodes
from .._distributed.ranks import Ranks
from .._distributed.shards import local
from .._optimizer import Closure, PerParam, evaluate
from .._tensors import STATE_DTYPE
from .probe import FULL_PRECISION, Probe

_FLOAT32_BITS = 24
_BITS = {torch.bfloat16: 8, torch.float16: 11}
_AUTOCAST_BITS = tuple(_BITS.values())


def _wide(tensor: Tensor) -> Tensor:
    return local(tensor).detach().to(STATE_DTYPE[tensor.dtype])


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(_wide(tensor))) for tensor in tensors))


def _bits_in_use(grad: Tensor) -> Tensor:
    """The most significant bits that an element of a float32 tensor needs, or 0 if all are 0."""
    significands = grad.detach().view(torch.int32) | (1 << (_FLOAT32_BITS - 1))
    lowest_bit = significands.bitwise_and_(-significands).min()
    return (_FLOAT32_BITS - lowest_bit.log2().round()) * grad.any()


def _has_cast(loss: Any) -> bool:
    return any(node.name() == "ToCopyBackward0" for node in graph_nodes(loss))


def is_nan(loss: Any) -> bool:
    return isinstance(loss, (float, Tensor)) and bool(local(torch.as_tensor(loss)).isnan().any())


class _Fingerprint(NamedTuple):
    storage: StorageWeakRef
    version: int
    norm: Tensor

    @classmethod
    def of(cls, grad: Tensor) -> "_Fingerprint":
        shard = local(grad).detach()
        norm = torch.linalg.vector_norm(shard)
        return cls(StorageWeakRef(shard.untyped_storage()), grad._version, norm)

    def differs_from(self, earlier: "_Fingerprint") -> bool:
        if self.storage == earlier.storage and self.version != earlier.version:
            return True
        # An edit through .data leaves the version alone, so the values are compared too.
        return not torch.allclose(self.norm, earlier.norm, rtol=0, atol=0, equal_nan=True)


class WatchedPass:
    """Runs the closure once, and looks at the gradients as backward delivers them."""

    def __init__(
        self,
        probe: Probe,
        closure: Closure,
        stand_in: Callable[[Tensor], Tensor],
        *,
        test_zeroing: bool,
    ) -> None:
        self._probe = probe
        self._cast: dict[int, int] = {}
        self._bits: list[tuple[int, Tensor]] = []
        self._delivered: dict[int, _Fingerprint] = {}
        self._returned: dict[int, _Fingerprint] = {}
        self._before_hooks: dict[int, Tensor] = {}
        self._changed_by_hook: int | None = None
        self._outdated = False
        self.zeroes = True
        """With `test_zeroing`, whether the closure zeroes the gradients before backward."""
        with ExitStack() as hooks:
            for position in probe.positions:
                param = stand_in(probe.params[position])
                if param.dtype != probe.params[position].dtype:  # FSDP's mixed precision.
                    self._cast[position] = _BITS.get(param.dtype, _FLOAT32_BITS)
                if param._backward_hooks:
                    hooks.enter_context(first_hook(param, partial(self._remember, position)))
                hooks.enter_context(param.register_hook(partial(self._on_gradient, position)))
            self._bait = self._lay_bait() if test_zeroing else None
            self.loss = evaluate(closure)

    def _lay_bait(self) -> tuple[Tensor, Tensor]:
        param = min((self._probe.params[i] for i in self._probe.positions), key=Tensor.numel)
        param.grad = torch.zeros_like(param)
        return param, param.grad

    def _remember(self, position: int, grad: Tensor | None) -> None:
        if grad is not None and grad.layout == torch.strided:
            self._before_hooks[position] = local(grad).detach().clone()

    def _on_gradient(self, position: int, grad: Tensor | None) -> None:
        if self._bait is not None:
            (param, bait), self._bait = self._bait, None
            if param.grad is bait and bait._version == 0:
                self.zeroes, param.grad = False, None
        if grad is None or grad.layout != torch.strided:
            return
        self._returned[position] = _Fingerprint.of(grad)
        grad, before = local(grad), self._before_hooks.pop(position, None)
        # A hook that only masks entries commutes with the subtraction.
        if before is not None and ((grad != before) & (grad != 0) & before.isfinite()).any():
            self._changed_by_hook = position
        if grad.dtype == torch.float32 and grad.numel() > 0:
            self._bits.append((position, _bits_in_use(grad)))
        self._outdated = True
        after_backward(self._after_backward)

    def _after_backward(self) -> None:
        if self._outdated:
            self._outdated = False
            self._delivered = {
                position: _Fingerprint.of(grad)
                for position in self._probe.positions
                if (grad := self._probe.params[position].grad) is not None and not grad.is_sparse
            }

    def changed_gradient(self) -> int | None:
        """The position of a gradient that was edited after autograd had computed it."""
        for position, returned in self._returned.items():
            if (grad := self._probe.params[position].grad) is None:
                continue
            now, then = _Fingerprint.of(grad), self._delivered.get(position)
            # What autograd.grad returned counts only if that very tensor became the gradient.
            if then is None and now.storage == returned.storage:
                then = returned
            if then is not None and now.differs_from(then):
                return position
        return self._changed_by_hook

    def precisions(self) -> list[int]:
        """The significant bits with which the closure sees each parameter.

        Autocast hides inside the closure, but a gradient that has come back through a cast holds
        only 16-bit values. So does a gradient of round numbers, hence the search for other signs.
        """
        used: dict[int, int] = {}
        for position, bits in self._bits:
            used[position] = max(used.get(position, 0), int(bits))
        precisions = [self._cast.get(i, FULL_PRECISION) for i in range(len(self._probe.params))]
        narrow = {i: bits for i, bits in used.items() if 0 < bits <= max(_AUTOCAST_BITS)}
        # Under an L1 loss a bias's gradient is a round number, so matrices decide if there are any.
        judges = [i for i in used if self._probe.params[i].dim() > 1] or used
        if narrow and (any(used[i] in _AUTOCAST_BITS for i in judges) or _has_cast(self.loss)):
            precision = min(bits for bits in _AUTOCAST_BITS if bits >= max(narrow.values()))
            for position in narrow:
                precisions[position] = precision
        return precisions


def losses_agree(
    probe: Probe, losses: tuple[Any, Any], perturbed: PerParam, grads: PerParam
) -> bool:
    """Whether the two passes look like one smooth function: ΔL ≈ ½(g + g′)·Δθ."""
    try:
        change = float(torch.as_tensor(losses[1] - losses[0], dtype=torch.float64).detach())
    except (TypeError, ValueError, RuntimeError):  # The closure returns no single number.
        return False
    predicted = 0.0
    for position, moved in probe.moved_copies(probe.n_samples - 1):
        step = _wide(moved) - _wide(probe.shards[position])
        for grad in (perturbed[position], grads[position]):
            if grad is not None:
                predicted += float((_wide(grad).conj() * step).real.sum()) / 2
    return abs(change - predicted) <= 0.1 * abs(predicted)


def gradients_repeat(first: PerParam, second: PerParam, perturbed: PerParam, ranks: Ranks) -> bool:
    """Whether two gradients at θ differ by little more than non-deterministic kernels explain."""

    def distance(others: PerParam) -> float:
        return _norm(
            _wide(grad) - (0 if other is None else _wide(other))
            for grad, other in zip(first, others, strict=True)
            if grad is not None
        )

    norms = _norm(grad for grad in first if grad is not None), distance(second), distance(perturbed)
    size, repeated, moved = map(math.sqrt, ranks.totals([norm * norm for norm in norms]))
    # Written so that gradients that overflowed, which say nothing, pass.
    return not repeated > max(1e-3 * size, 0.25 * moved)
