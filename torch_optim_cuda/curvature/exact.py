"""Curvature from a second backward pass, through the graph of `backward(create_graph=True)`."""

import torch
from torch import Tensor

from .._autograd import graph_nodes
from .probe import Probe

# Under a loss scale chosen so that g just fits in float16, Hz would overflow. A probe as small as
# a finite difference's does not, and a power of two changes no digit.
_SCALED_PROBE_SIZE = 2.0**-10

# Autograd nodes whose second derivative comes out wrong, without an error.
_UNSOUND = {
    "CheckpointFunctionBackward": "checkpointing with use_reentrant=True",
    "torch::autograd::Error": "a function that is marked once_differentiable",
    "WeightNormInterfaceBackward0": "torch's fused weight_norm",
}


class GraphCheck:
    """Walks the gradients' graph whenever other parameters take part than have been checked."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._checked: set[tuple[int, bool]] = set()

    def require_second_derivatives(self, params: list[Tensor]) -> None:
        grads = {i: param.grad for i, param in enumerate(params) if param.grad is not None}
        present = {(i, grad.requires_grad) for i, grad in grads.items()}
        if present <= self._checked:
            return
        for node in graph_nodes(*grads.values()):
            if cause := _UNSOUND.get(node.name()):
                raise RuntimeError(
                    f"{self._owner}: the model uses {cause}, for which a second backward pass "
                    "gives wrong curvature. Call step(closure) or accumulate(closure) instead."
                )
        self._checked |= present


def exact_curvature(probe: Probe, *, scaled: bool) -> list[Tensor | None]:
    """A tensor with the size of z·Hz for each parameter that has a gradient. Frees the graph."""
    params = probe.params
    grads = {i: grad for i in probe.positions if (grad := params[i].grad) is not None}
    # A parameter that enters the loss linearly has a constant gradient, with no graph.
    curved = [i for i, grad in grads.items() if grad.requires_grad]
    size = _SCALED_PROBE_SIZE if scaled else 1.0
    sums: list[Tensor | None] = [None] * len(params)
    for sample in range(probe.n_samples):
        signs = probe.signs(sample, size)
        found = torch.autograd.grad(
            [grads[i] for i in curved],
            [params[i] for i in grads],
            [signs[i] for i in curved],
            retain_graph=sample + 1 < probe.n_samples,
            allow_unused=True,
        )
        del signs
        by_position = dict(zip(grads, found, strict=True))
        products = [by_position.get(i) for i in range(len(params))]
        if probe.n_samples == 1 and not scaled:
            sums = products  # |z·Hz| is |Hz|.
        else:
            probe.add(sums, sample, measured=products, size=size)
    # The parameter holds the gradient, whose graph holds the parameter: a cycle that would leak.
    for position in curved:
        params[position].grad = grads[position].detach()
    return sums
