"""The curvature estimate on its own, without an optimizer."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from .._distributed.ranks import world_size
from .._distributed.shards import wrapped
from .._interrupts import uninterrupted
from .._optimizer import Closure
from .._options import POSITIVE, SEED, check_options, either, integer
from .._tensors import STATE_DTYPE, check_parameters
from .finite_difference import FiniteDifference
from .probe import Probe

_NAME = "hessian_diagonal"
_OPTIONS = {"n_samples": integer(1), "delta": POSITIVE, "seed": either(SEED, None)}
_unseeded_draws = itertools.count()


@_disable_dynamo
def hessian_diagonal(
    closure: Closure,
    params: Iterable[Tensor],
    *,
    n_samples: int = 1,
    delta: float = 1e-3,
    seed: int | None = None,
    buffers: Iterable[Tensor | nn.Module] = (),
) -> list[Tensor]:
    """The mean of z·Hz over `n_samples` random ±1 vectors z, by finite differences.

    The closure zeroes the gradients, runs forward and backward, and returns the loss. Afterwards
    the parameters are as they were, and `.grad` is the gradient there. The result has one signed
    tensor for each parameter: float32 for a 16-bit one, and zero for one that is unused or frozen.

    Without `seed` each call takes new probes. In a single process they follow
    `torch.initial_seed()`. They leave torch's random stream alone.
    `buffers` is as for `AdaHessian`.

    >>> weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    >>> hessian_diagonal(lambda: (1.5 * weight.square()).sum().backward(), [weight])
    [tensor([3., 3.], dtype=torch.float64)]
    """
    check_options(_NAME, _OPTIONS, {"n_samples": n_samples, "delta": delta, "seed": seed})
    tensors = [params] if isinstance(params, Tensor) else list(params)
    if not tensors:
        raise ValueError(f"{_NAME}: params is empty")
    check_parameters(_NAME, tensors)
    draw = next(_unseeded_draws) if seed is None else 0
    if seed is None:  # Ranks are often seeded apart, but must draw one probe.
        seed = torch.initial_seed() if world_size() < 2 else 0
    probe = Probe(
        tensors,
        [delta] * len(tensors),
        seed,
        torch.tensor(draw, device="cpu"),
        n_samples,
    )
    measurement = uninterrupted(FiniteDifference(_NAME, buffers).measure, closure, probe)
    sums = measurement.add_to([None] * len(tensors))
    found = {
        id(param): wrapped(value, param)
        for param, value in zip(tensors, sums, strict=True)
        if value is not None
    }
    return [
        found[id(param)]
        if id(param) in found
        else torch.zeros_like(param, dtype=STATE_DTYPE[param.dtype])
        for param in tensors
    ]
