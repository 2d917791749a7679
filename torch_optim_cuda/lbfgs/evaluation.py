"""Turns what a closure returns and leaves in `.grad` into the op's arguments."""

from collections.abc import Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from .._distributed.shards import grads_of, local
from .._lbfgs_solver import Loss

_EPSILON = {
    dtype: torch.finfo(dtype).eps
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
}


def _tensor_loss(loss: Tensor, device: torch.device) -> Loss:
    epsilon = _EPSILON.get(loss.dtype, 0.0)
    if loss.dtype not in (torch.float32, torch.float64):
        loss = loss.detach().double()
    return Loss(0.0, loss if loss.device == device else loss.detach().to(device), epsilon)


def losses_of(returned: Tensor, device: torch.device) -> Loss:
    return _tensor_loss(returned.contiguous(), device)


def loss_of(returned: Any, device: torch.device) -> Loss:
    if isinstance(returned, Tensor):
        if returned.numel() == 1 and not returned.is_complex():
            return _tensor_loss(returned, device if returned.is_cuda else returned.device)
        found = f"a {returned.dtype} tensor of shape {list(returned.shape)}"
    elif isinstance(returned, (float, SupportsFloat)):
        return Loss(float(returned))
    else:
        found = repr(returned)
    raise TypeError(f"LBFGS: the closure must return the loss as one real number, got {found}")


def gradients_of(params: Sequence[Tensor]) -> list[Tensor]:
    """Dense ones, with zeros where there is none."""
    grads: list[Any] = grads_of(params)
    special = [
        i for i, grad in enumerate(grads) if grad is None or grad.layout is not torch.strided
    ]
    if len(special) == len(grads) and all(grad is None for grad in grads):
        raise RuntimeError(
            "LBFGS: the closure left no gradient. It must call backward() on a loss that depends "
            "on the parameters, and under FSDP2 with gradient sync on."
        )
    zeros: dict[torch.dtype, Tensor] = {}
    for index in special:
        grad, param = grads[index], local(params[index])
        if grad is not None:
            grads[index] = grad.to_dense()
            continue
        if param.dtype not in zeros:
            zeros[param.dtype] = param.new_zeros(())
        grads[index] = zeros[param.dtype].expand(param.shape)
    return grads
