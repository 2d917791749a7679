"""Curvature from a second backward pass, through the graph of `backward(create_graph=True)`."""

from typing import Any

import torch
from torch import Tensor

from .._autograd import nodes_from
from .probe import Probe

# Under a loss scale chosen so that g just fits in float16, Hz would overflow. A probe as small as
# a finite difference's does not, and a power of two changes no digit.
_SCALED_PROBE_SIZE = 2.0**-10


def _fault_of(node: Any, params: list[Tensor]) -> str | None:
    """What makes the second derivative wrong at this node, with no error from autograd."""
    name = node.name()
    if name == "torch::autograd::Error":
        return "a function that is marked once_differentiable"
    if name == "CheckpointFunctionBackward":
        # The parameters inside it are not in the graph, but their gradients have none.
        if any(param.grad is not None and not param.grad.requires_grad for param in params):
            return "checkpointing with use_reentrant=True"
    elif name == "WeightNormInterfaceBackward0":
        leaves = {id(getattr(below, "variable", None)) for below in nodes_from(node)}
        if leaves.intersection(map(id, params)):
            return "torch's fused weight_norm"
    return None


def require_second_derivatives(owner: str, params: list[Tensor]) -> None:
    for node in nodes_from(*(param.grad.grad_fn for param in params if param.grad is not None)):
        if fault := _fault_of(node, params):
            raise RuntimeError(
                f"{owner}: the model uses {fault}, for which a second backward pass gives wrong "
                "curvature. Call step(closure) or accumulate(closure) instead."
            )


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
