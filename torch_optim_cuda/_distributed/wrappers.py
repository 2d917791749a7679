"""Finds the DDP and FSDP2 wrappers that a closure runs, and so the ranks that run it together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._modules import noticing
from .._optimizer import Closure
from .ddp import Replicators
from .fsdp import Sharders
from .ranks import Ranks, world_size


class Wrappers:
    def __init__(self, owner: str, params: Sequence[Tensor]) -> None:
        self._owner, self._params = owner, params
        self._seen: set[int] = set()
        self.ddp = Replicators(owner, params)
        self.fsdp = Sharders(owner, params)

    @contextmanager
    def noticing(self, closure: Closure, given: Sequence[object] = ()) -> Iterator[None]:
        if not world_size():
            yield
            return
        for item in given:
            if isinstance(item, nn.Module):
                self._notice(item)
        with noticing(closure, self._notice):
            self.ddp.forget_calls()  # Those were only named, and may yet enter no_sync().
            yield
        self.fsdp.end_pass()

    def _notice(self, root: nn.Module) -> None:
        self.ddp.note_call(root)
        if id(root) not in self._seen:  # This runs for every call of every module.
            self._search(root)

    def _search(self, root: nn.Module) -> None:
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

        for module in root.modules():
            if id(module) in self._seen:
                continue
            self._seen.add(id(module))
            if isinstance(module, DistributedDataParallel):
                self.ddp.add(module)
            elif isinstance(module, FSDPModule):
                self.fsdp.add(module)
            elif isinstance(module, FullyShardedDataParallel):
                raise TypeError(
                    f"{self._owner}: FullyShardedDataParallel (FSDP1) hides the shapes and "
                    "positions of the parameters. Use torch.distributed.fsdp.fully_shard."
                )

    @property
    def ranks(self) -> Ranks:
        """Those that run the closure together, as far as is known yet."""
        holders = Ranks.of(self._params)
        groups = [ddp.process_group for ddp in self.ddp.running]
        device = holders.device if holders.groups else self._params[0].device
        return Ranks([*holders.groups, *groups], device)
