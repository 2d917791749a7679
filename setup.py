"""Builds the operator libraries with CMake: the CPU one always, the CUDA one if there is nvcc."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
# Code for x.0 also runs on x.y, and the PTX serves GPUs newer than these.
DEFAULT_ARCHITECTURES = "7.5 8.0 9.0 10.0 12.0+PTX"


def find_nvcc() -> str | None:
    if "CUDA_HOME" in os.environ:
        return shutil.which("nvcc", path=Path(os.environ["CUDA_HOME"], "bin"))
    return shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")


def cuda_architectures() -> str:
    """TORCH_CUDA_ARCH_LIST in CMake's notation."""
    result = []
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    for entry in requested.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST takes entries like 8.0 or 9.0+PTX, got {entry}")
        major, minor, ptx = match.groups()
        result.append(major + minor + ("" if ptx else "-real"))
    return ";".join(result)


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise RuntimeError("torch_optim_cuda needs torch's headers: install torch first")
        # A fixed folder keeps rebuilds incremental, and clang-tidy reads its compile commands.
        build = ROOT / "build" / "cmake"
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_MAKE_PROGRAM": shutil.which("ninja"),
            "TOC_TORCH_DIR": Path(torch.origin).parent,
            "TOC_WITH_CUDA": NVCC is not None,
        }
        if NVCC is not None:
            options["CMAKE_CUDA_COMPILER"] = NVCC
            options["CMAKE_CUDA_ARCHITECTURES"] = cuda_architectures()
        defines = [f"-D{name}={value}" for name, value in options.items()]
        subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *defines], check=True)
        subprocess.run(["cmake", "--build", build], check=True)
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(build / target.name, target)


NVCC = find_nvcc()
setup(
    ext_modules=[
        Extension(f"torch_optim_cuda._ops_{backend}", sources=[], py_limited_api=True)
        for backend in (["cpu", "cuda"] if NVCC else ["cpu"])
    ],
    cmdclass={"build_ext": BuildWithCMake},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
