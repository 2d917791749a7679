"""Keeps the ranks' copies of the state machine equal, with one all-reduce for each evaluation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._distributed.ranks import Ranks, world_size
from .._distributed.shards import is_sharded, shard_count, sharding_of
from .._lbfgs_solver import MAXIMA, Loss
from .._tensors import STATE_DTYPE


class Team:
    """The loss is the mean over the ranks, as DDP's and FSDP2's gradient is."""

    def __init__(self, ranks: Ranks, device: torch.device, shards: int | None) -> None:
        self.ranks, self._device = ranks, device
        self.sharded = shards is not None
        self._replicas = ranks.count // (shards or 1)
        self._entering: tuple[Sequence[Tensor], bool] | None = None
        self.has_callback = False
        """Whether any rank has one."""

    def enter(self, params: Sequence[Tensor], has_callback: bool) -> None:
        """Makes the next exchange also see to it that the ranks are in one setting."""
        self._entering = params, has_callback

    def agree(self, loss: Loss, totals: Tensor | None) -> tuple[Loss, Tensor | None]:
        value = self._vector([loss.value]) if loss.tensor is None else loss.tensor.detach()
        summed = [value.to(self._device, torch.float64).view(1) / self.ranks.count]
        own = []
        if totals is not None:
            summed.insert(0, totals if self._replicas == 1 else totals / self._replicas)
            own.append(totals[MAXIMA])
        entering, self._entering = self._entering, None
        if entering is not None:
            own += self._setting(*entering)
        sums, rows = self.ranks.exchange(summed, own)
        maxima = 0 if totals is None else MAXIMA.stop - MAXIMA.start
        if totals is not None:
            totals = sums[:-1]
            torch.amax(rows[:, :maxima], 0, out=totals[MAXIMA])
        if entering is not None:
            self._check_setting(rows[:, maxima:].cpu())
        return Loss(0.0, sums[-1], loss.epsilon), totals

    def _vector(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self._device)

    def _setting(self, params: Sequence[Tensor], has_callback: bool) -> list[Tensor]:
        setting = [self._vector([has_callback])]
        if not self.sharded:
            grads = [param.grad.to_dense() for param in params if param.grad is not None]
            setting += _checksum(params), _checksum(grads)
        return setting

    def _check_setting(self, rows: Tensor) -> None:
        self.has_callback = bool(rows[:, 0].any())
        sums = rows[:, 1:]
        if sums.isfinite().all() and not torch.allclose(sums, sums[0], rtol=1e-6, atol=0):
            raise RuntimeError(
                "LBFGS: the ranks of process_group have different parameters or gradients. The "
                "closure must average the gradients, as a DistributedDataParallel model does "
                "outside no_sync(), and the optimizer must hold only that model's parameters."
            )


def _checksum(tensors: Sequence[Tensor]) -> Tensor:
    wide = [tensor.detach().to(STATE_DTYPE[tensor.dtype]) for tensor in tensors]
    return torch.stack([norm.double() for norm in torch._foreach_norm(wide, 1)]).sum().reshape(1)


def team_of(params: Sequence[Tensor], process_group: Any) -> Team | None:
    if not (process_group in ("auto", None) or isinstance(process_group, dist.ProcessGroup)):
        raise TypeError(
            "LBFGS: process_group must be 'auto', None or a ProcessGroup that this rank is in, got "
            f"{process_group!r}"
        )
    if world_size() and any(map(is_sharded, params)):
        return _of_shards(params, process_group)
    if process_group == "auto" and world_size() > 1:
        raise ValueError(
            f"LBFGS: process_group is needed, since this is one of {world_size()} ranks. Under DDP "
            "pass the model's, such as torch.distributed.group.WORLD, so that the ranks agree on "
            "the loss. Pass None if each rank solves a problem of its own."
        )
    if process_group in ("auto", None) or process_group.size() == 1:
        return None
    return Team(Ranks([process_group], params[0].device), params[0].device, None)


def _of_shards(params: Sequence[Tensor], process_group: Any) -> Team:
    def spread(param: Tensor) -> object:
        """The mesh, and those of its dimensions that hold copies."""
        mesh, placements = sharding_of(param) or (None, ())
        return mesh, [placement.is_replicate() for placement in placements]

    first = sharding_of(params[0])
    for position, param in enumerate(params):
        if sharding_of(param) != first and spread(param) != spread(params[0]):
            raise ValueError(
                "LBFGS: all parameters must be sharded over the same ranks, as FSDP2 shards them, "
                f"but parameter 0 has {first or 'no mesh'} and parameter "
                f"{position} has {sharding_of(param) or 'no mesh'}"
            )
    ranks = Ranks.of(params[:1])
    given = (
        1 if process_group is None else None if process_group == "auto" else process_group.size()
    )
    if given not in (None, ranks.count):
        raise ValueError(
            f"LBFGS: the parameters are sharded over {ranks.count} ranks, which must solve the "
            f"problem together, but process_group has {given}. Leave it at 'auto'."
        )
    return Team(ranks, params[0].device, shard_count(params[0]))
