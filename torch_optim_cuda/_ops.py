"""Loads the operator libraries, and does for an op what the stable ABI cannot."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")
_CPU_LIBRARY = Path(__file__).with_name("_ops_cpu.abi3.so")
CUDA_LIBRARY = Path(__file__).with_name("_ops_cuda.abi3.so")

if not _CPU_LIBRARY.exists():
    raise ImportError(
        f"torch_optim_cuda is not built in {_CPU_LIBRARY.parent}. Run `make build`, or install it "
        "with `pip install .` and start Python outside the clone"
    )
torch.ops.load_library(_CPU_LIBRARY)
# A CPU-only torch lacks symbols that the CUDA library needs.
CUDA_IS_LOADED = torch.version.cuda is not None and CUDA_LIBRARY.exists()
if CUDA_IS_LOADED:
    torch.ops.load_library(CUDA_LIBRARY)

_library = torch.library.Library("torch_optim_cuda", "FRAGMENT")
_traced_library = torch.library.Library("torch_optim_cuda_traced", "FRAGMENT")


def _require_one_device(*args: Any) -> None:
    """The ops' meta kernel. One meta tensor among real ones leads here too, and must not pass."""
    lists = [arg for arg in args if isinstance(arg, (list, tuple))]
    devices = {item.device for items in lists for item in items if isinstance(item, Tensor)}
    on_meta = any(isinstance(arg, Tensor) and arg.is_meta for arg in args)
    if len(devices := devices | ({torch.device("meta")} if on_meta else set())) > 1:
        raise RuntimeError(f"torch_optim_cuda: all tensors must be on one device, got {devices}")


def registered(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """An op that autograd does not see. `fake` stands in for it on meta tensors."""
    op: Callable[..., Any] = getattr(torch.ops.torch_optim_cuda, name).default
    torch.library.register_fake(op, fake, lib=_library)  # type: ignore[arg-type]
    # Autograd's default fallback would visit every tensor only to find nothing to record.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op


def _for_tracing(name: str, op: Any) -> Callable[..., None]:
    """The op, with a copy in place of each written tensor that begins inside its storage.

    Inductor would itself copy those that share a storage, as the weights of a cuDNN LSTM do. But it
    copies all that lies before each, and in torch 2.11 it does so from the wrong address. This is a
    composite op because Dynamo cannot ask for an offset.
    """
    writes = [bool(arg.alias_info and arg.alias_info.is_write) for arg in op._schema.arguments]

    def run(*args: Any) -> None:
        copies: dict[int, tuple[Tensor, Tensor]] = {}

        def stand_in(item: Any) -> Any:
            if isinstance(item, (list, tuple)):
                return list(map(stand_in, item))
            if item is None or item.storage_offset() == 0:
                return item
            # Inductor would remove a clone.
            return copies.setdefault(id(item), (item, item.neg().neg()))[1]

        op(*(stand_in(arg) if write else arg for arg, write in zip(args, writes, strict=False)))
        for tensor, copy in copies.values():
            tensor.copy_(copy)

    _traced_library.define(str(op._schema).removeprefix("torch_optim_cuda::"))
    _traced_library.impl(name, run, "CompositeImplicitAutograd")
    traced: Callable[..., None] = getattr(torch.ops.torch_optim_cuda_traced, name).default
    return traced


def in_place(name: str) -> Callable[..., None]:
    """An op that writes to its first argument, a list that may hold parameters."""
    op = registered(name, _require_one_device)
    traced = _for_tracing(name, op)

    def call(written: Sequence[Tensor], *args: Any) -> None:
        if not written:
            return
        if torch.compiler.is_compiling():
            with torch.no_grad():
                traced(written, *args)
        else:
            op(written, *args)
            # Otherwise a backward pass through the old values would run, and be silently wrong.
            # A list of shards names their DTensors, which autograd knows, as its `owners`.
            torch.autograd.graph.increment_version(getattr(written, "owners", written))

    return call


find_overlap = torch.ops.torch_optim_cuda.find_overlap.default


def with_scales(value: _T | list[float]) -> tuple[_T | float, list[float] | None]:
    """An op's option and its factors, for a value that may be a list with one for each tensor."""
    return (1.0, value) if isinstance(value, list) else (value, None)


def scheduled(value: float | Tensor, params: Sequence[Tensor]) -> tuple[float, Tensor | None]:
    """An op's two arguments for an option that a scheduler changes."""
    if isinstance(value, Tensor):
        if value.is_cuda and params:  # A group may span devices.
            value = value.to(params[0].device)
        return 0.0, value if value.dtype == torch.float32 else value.double()
    if torch.compiler.is_compiling():
        # Slow to import, and loaded already whenever this line runs.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        # A float argument is compiled in. Once Dynamo has seen it change, this product makes it an
        # input instead. Before that, the product would cost a run of the C++ compiler.
        if not has_static_value(value):
            return 0.0, torch.ones((), dtype=torch.float64, device="cpu") * value
    return value, None
