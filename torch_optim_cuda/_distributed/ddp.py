"""What DistributedDataParallel does to the gradients of a closure that runs it."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.nn.parallel import DistributedDataParallel

from .._modules import noticing
from .._optimizer import Closure
from .._tensors import first_positions
from .ranks import Ranks, world_size

_BUCKET_BYTES = 25 << 20  # As DDP's own.


def ddps_of(params: Sequence[Tensor]) -> list[DistributedDataParallel]:
    """Parameters carry no mark of DDP, so this searches all objects. It is slow."""
    if world_size() < 2:
        return []
    gc.collect()
    own = set(map(id, params))
    return [
        item
        for item in gc.get_objects()
        if issubclass(type(item), DistributedDataParallel) and own & set(map(id, item.parameters()))
    ]


@contextmanager
def lending_zeros(closure: Closure, params: Sequence[Tensor]) -> Iterator[None]:
    """DDP's search for unused parameters wants a gradient for each that `no_sync()` has used."""

    def lend(_: nn.Module) -> None:
        for param in params if params[0].grad is None else ():
            if param.grad is None:
                param.grad = torch.zeros_like(param)

    with noticing(closure, lend) if params else nullcontext():
        yield


class Replicators:
    """The DDP modules of one closure."""

    def __init__(self, owner: str, params: Sequence[Tensor]) -> None:
        self._owner, self._params = owner, params
        self.found: list[DistributedDataParallel] = []
        self._wraps: dict[nn.Module, bool] = {}
        self._syncs: dict[nn.Module, bool] = {}

    def add(self, ddp: DistributedDataParallel) -> None:
        self._require_true_averages(ddp)
        self.found.append(ddp)

    def note_call(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel) and torch.is_grad_enabled():
            self._syncs[module] = module.require_backward_grad_sync
        for ddp in self.found:
            if module is ddp.module and not self._wraps.get(ddp):
                self._wraps[ddp] = DistributedDataParallel._get_active_ddp_module() is ddp

    def forget_calls(self) -> None:
        self._syncs.clear()
        self._wraps.clear()

    @property
    def running(self) -> list[DistributedDataParallel]:
        """Without those that the closure only names, to run their `module` on this rank alone."""
        return [ddp for ddp in self.found if ddp in self._syncs or self._wraps.get(ddp, True)]

    def _require_true_averages(self, ddp: DistributedDataParallel) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

        if any(isinstance(state, PowerSGDState) for _, state in ddp._comm_hooks):
            raise RuntimeError(
                f"{self._owner}: PowerSGD's error would pass for curvature, since that comes from "
                "differences of gradients. Remove the hook, or compress to 16 bits instead."
            )
        if ddp._join_config.enable and not ddp._join_config.throw_on_early_termination:
            raise RuntimeError(
                f"{self._owner}: under DDP's Join, a rank that runs out of data would miss steps "
                "that all must take together. Give the ranks equally many batches, or pass "
                "throw_on_early_termination=True to Join."
            )

    def require_none_hidden(self) -> None:
        """After a micro-batch. Where it has seen no wrapper, this is slow."""
        for ddp in () if self.found else ddps_of(self._params):
            if ddp.gradient_as_bucket_view or not ddp.require_forward_param_sync:
                raise RuntimeError(
                    f"{self._owner}: accumulate cannot see the DDP model that the closure runs, as "
                    "inside a compiled function. Pass it as buffers=[model], or do without "
                    "no_sync() and gradient_as_bucket_view."
                )

    def require_same_parameters(self) -> None:
        own = set(map(id, self._params))
        for ddp in self.running:
            ranks = Ranks([ddp.process_group], self._params[0].device)
            holders = ranks.totals([id(param) in own for param in ddp._module_parameters])
            if not set(holders) <= {0, ranks.count}:
                raise RuntimeError(
                    f"{self._owner}: the ranks' optimizers hold different parameters of one DDP "
                    "model, as under ZeroRedundancyOptimizer, so they cannot share a probe. To "
                    "shard the state, use torch.distributed.fsdp.fully_shard."
                )

    @property
    def find_unused(self) -> bool:
        return any(ddp.find_unused_parameters for ddp in self.running)

    @property
    def have_bucket_views(self) -> bool:
        return any(ddp.gradient_as_bucket_view for ddp in self.running)

    @property
    def skipped_sync(self) -> bool:
        """Whether DDP's `no_sync` has left the gradients as each rank's own."""
        return not all(map(self._has_synced, self.running))

    def _has_synced(self, ddp: DistributedDataParallel) -> bool:
        """A compiled call goes unseen. DDP's own note is of its last pass, of whatever kind."""
        return self._syncs.get(ddp, ddp.require_forward_param_sync)

    @torch.no_grad()
    def average(self, values: list[Tensor | None], dtypes: Sequence[torch.dtype]) -> None:
        """Does for one tensor of each parameter what DDP does for a gradient."""
        for ddp in filter(self._has_synced, self.running):
            ranks = Ranks([ddp.process_group], self._params[0].device)
            # DDP's constructor has taken out those that it is told to ignore.
            reduced = set(map(id, ddp._module_parameters))
            positions = [i for i in first_positions(self._params) if id(self._params[i]) in reduced]
            holders = ranks.totals([values[i] is not None for i in positions])
            tensors = []
            for i in [i for i, count in zip(positions, holders, strict=True) if count]:
                if (value := values[i]) is None:
                    value = values[i] = torch.zeros_like(self._params[i], dtype=dtypes[i])
                tensors.append(value)
            for bucket in _take_tensors(tensors, _BUCKET_BYTES):
                mean = ranks.sum(_flatten_dense_tensors(bucket) / ranks.count)
                torch._foreach_copy_(bucket, _unflatten_dense_tensors(mean, bucket))
