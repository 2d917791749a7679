"""`python -m torch_optim_cuda` describes the installation, and checks each optimizer on it."""

import math
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import Optimizer

from . import LBFGS, Adadelta, AdaHessian, DeltaRule, MirrorDescent, __version__, _ops

# Rows (w, 1 − w) start at w = 1/4 with the loss |row − (1, 0)|², so w has gradient −3/2 and
# curvature 2. One step of each optimizer must take w here.
KNOWN_STEPS: dict[str, tuple[Callable[[list[Tensor]], Optimizer], float]] = {
    "Adadelta": (partial(Adadelta, lr=0.2, eps=1), 0.25 + 0.3 / math.sqrt(0.1 * 1.5**2 + 1)),
    "AdaHessian": (partial(AdaHessian, lr=0.2), 0.25 + 0.3 / 2),
    "DeltaRule": (partial(DeltaRule, lr=0.2), 0.25 + 0.3),
    "LBFGS": (LBFGS, 1.0),
    "MirrorDescent": (partial(MirrorDescent, lr=0.2, simplex_dim=1), 1 / (1 + 3 * math.exp(-0.6))),
}


def describe_architecture(entry: str) -> str:
    """From CMake's notation, where an entry without a suffix is machine code and PTX."""
    number, _, kind = entry.partition("-")
    return {"real": f"sm_{number}", "virtual": f"PTX {number}"}.get(kind, f"sm_{number}+PTX")


def describe_cuda_backend(nvcc: str) -> str:
    if not nvcc:
        return "not built: the build found no nvcc, or TOC_CUDA was 0"
    if _ops.CUDA_IS_LOADED:
        return f"loaded; built by nvcc {nvcc}"
    if torch.version.cuda is None:
        return f"not loaded, since this torch has no CUDA; built by nvcc {nvcc}"
    return f"not loaded, since {_ops.CUDA_LIBRARY.name} is missing: install the package again"


def describe_gpu(device: str) -> str:
    gpu = torch.cuda.get_device_properties(device)
    return f"{device} {gpu.name} (sm_{gpu.major}{gpu.minor})"


def describe_installation(gpus: list[str]) -> dict[str, str]:
    instruction_set, compiler, nvcc, architectures = torch.ops.torch_optim_cuda.build_facts()
    return {
        "torch_optim_cuda": f"{__version__} in {Path(__file__).parent}",
        "torch": f"{torch.__version__} on Python {platform.python_version()}",
        "CPU back end": f"loaded; built by {compiler}",
        "Instruction set": f"{instruction_set} on {platform.machine()}",
        "CUDA back end": describe_cuda_backend(nvcc),
        "Architectures": ", ".join(map(describe_architecture, architectures.split())) or "none",
        "GPUs": ", ".join(map(describe_gpu, gpus)) or "none that torch can use",
    }


def check_step(name: str, device: str) -> None:
    build, expected = KNOWN_STEPS[name]
    # Enough rows for the vector loops, and an odd number for their tails.
    rows = torch.tensor([[0.25, 0.75]] * 1001, device=device, requires_grad=True)
    target = torch.tensor([1.0, 0.0], device=device)
    optimizer = build([rows])

    def closure() -> float:
        optimizer.zero_grad()
        loss = (rows - target).square().sum()
        loss.backward()
        return loss.item()

    optimizer.step(closure)
    error = (rows.detach().cpu() - torch.tensor([expected, 1 - expected])).abs().max().item()
    if not error < 1e-3:
        raise ArithmeticError(f"a step ended {error:.3g} from the known value")


def check_device(device: str) -> bool:
    """Prints each optimizer's outcome, and returns whether all passed."""
    print(f"\nSelf-check on {device}")
    passed = True
    for name in KNOWN_STEPS:
        outcome = "ok"
        try:
            check_step(name, device)
        except Exception as error:
            outcome, passed = f"FAILED: {error}", False
        print(f"  {name:<16}{outcome}", flush=True)
    return passed


def main() -> int:
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(gpu_count)]
    for label, value in describe_installation(gpus).items():
        print(f"{label:<18}{value}")
    outcomes = [check_device(device) for device in ["cpu", *gpus]]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
