"""Builds the operator libraries with CMake: the CPU one always, the CUDA one if there is nvcc."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import warnings
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build import build
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

ROOT = Path(__file__).resolve().parent
PACKAGE = "torch_optim_cuda"
# Code for x.0 also runs on x.y. The newest gets PTX too, which serves every later GPU.
DEFAULT_ARCHITECTURES = (75, 80, 90, 100, 120)
# CMake reads these only when it first configures a folder.
CACHED_VARIABLES = ("CXX", "CXXFLAGS", "CUDAFLAGS", "CUDAHOSTCXX", "LDFLAGS")
BYTES_PER_COMPILER = 1 << 30
OR_SKIP_CUDA = "or set TOC_CUDA=0 to build for the CPU only"


def version_in(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def find_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise PlatformError("the build needs torch's headers: install torch first")
    if version_in(version := importlib.metadata.version("torch")) < (2, 11):
        raise PlatformError(f"the build needs torch 2.11 or later, found {version}")
    return Path(spec.origin).parent


def find_tool(name: str, attribute: str) -> str:
    """Asks the tool's Python package first: its folder is on PATH only in an active environment."""
    package = importlib.util.find_spec(name) and importlib.import_module(name)
    tool = shutil.which(name, path=getattr(package, attribute, "")) or shutil.which(name)
    if tool is None:
        raise PlatformError(f"the build needs {name}: run `pip install cmake ninja`")
    return tool


def find_nvcc() -> str | None:
    wanted = os.environ.get("TOC_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"error: TOC_CUDA must be 0, 1 or unset, got {wanted!r}")
    home = os.environ.get("CUDA_HOME")
    places = [f"{home}/bin/nvcc", "nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    nvcc = next(filter(None, map(shutil.which, places)), None)
    if nvcc is None and wanted == "1":
        raise SystemExit("error: TOC_CUDA=1 needs nvcc: put it on PATH, or set CUDA_HOME")
    return None if wanted == "0" else nvcc


def ask(nvcc: str, option: str, pattern: str) -> list[str]:
    """What matches the pattern in nvcc's answer."""
    try:
        answer = subprocess.run([nvcc, option], capture_output=True, text=True, check=False)
        output = answer.stdout + answer.stderr
    except OSError as error:
        output = str(error)
    if not (found := re.findall(pattern, output)):
        raise PlatformError(f"`{nvcc} {option}` failed. Repair CUDA, {OR_SKIP_CUDA}.\n{output}")
    return found


def cuda_architectures(nvcc: str) -> list[str]:
    """What TORCH_CUDA_ARCH_LIST asks for, or the defaults that nvcc knows, in CMake's notation."""
    release = ask(nvcc, "--version", r"release (\d+\.\d+)")[0]
    if version_in(release) < (12, 1):
        raise PlatformError(
            f"{nvcc} is from CUDA {release}. Set CUDA_HOME to 12.1 or later, {OR_SKIP_CUDA}"
        )
    known = set(map(int, ask(nvcc, "--list-gpu-code", r"sm_(\d+)")))
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if not requested:
        *older, newest = (number for number in DEFAULT_ARCHITECTURES if number in known)
        return [*(f"{number}-real" for number in older), str(newest)]
    chosen: dict[str, bool] = {}
    for entry in requested:
        if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)):
            raise PlatformError(
                f"TORCH_CUDA_ARCH_LIST takes entries like 8.0 or 9.0+PTX, got {entry}"
            )
        number = int(match[1] + match[2])
        # Containers often export the list that their torch was built for.
        if number < DEFAULT_ARCHITECTURES[0]:
            warnings.warn(f"{PACKAGE} leaves out architecture {entry}", stacklevel=1)
        elif number not in known:
            raise PlatformError(
                f"CUDA {release} cannot compile for {entry}: take it out of TORCH_CUDA_ARCH_LIST, "
                "or set CUDA_HOME to a newer toolkit"
            )
        else:
            name = f"{number}{match[3]}"
            chosen[name] = chosen.get(name, False) or bool(match[4])
    if not chosen:
        raise PlatformError(f"put 7.5 or later in TORCH_CUDA_ARCH_LIST, {OR_SKIP_CUDA}")
    return [name if with_ptx else f"{name}-real" for name, with_ptx in chosen.items()]


def parallelism() -> tuple[int, int]:
    """How many files, and architectures of each, to compile at once. Ninja ignores memory."""
    for variable in ("CMAKE_BUILD_PARALLEL_LEVEL", "MAX_JOBS"):
        if value := os.environ.get(variable):
            if not value.isdigit() or int(value) < 1:
                raise PlatformError(f"{variable} must be a whole number from 1, got {value!r}")
            return int(value), 1
    memory = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's limit.
        limit = Path("/sys/fs/cgroup", name)
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            memory = min(memory, int(text))
    compilers = max(1, memory // BYTES_PER_COMPILER)
    files = min(compilers, len(os.sched_getaffinity(0)))
    return files, min(files, compilers // files)


def configure(cmake: str, folder: Path) -> None:
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": find_tool("ninja", "BIN_DIR"),
        "TOC_TORCH_DIR": find_torch(),
        "TOC_WITH_CUDA": NVCC is not None,
    }
    if NVCC is not None:
        options["CMAKE_CUDA_COMPILER"] = NVCC
        options["CMAKE_CUDA_ARCHITECTURES"] = ";".join(cuda_architectures(NVCC))
    # CMake ignores or refuses a change of any of these, so another toolchain starts afresh.
    toolchain = repr([ROOT, NVCC and Path(NVCC).resolve(), *map(os.getenv, CACHED_VARIABLES)])
    record = folder / "toolchain.txt"
    fresh = [] if record.exists() and record.read_text() == toolchain else ["--fresh"]
    record.unlink(missing_ok=True)
    defines = [f"-D{name}={value}" for name, value in options.items()]
    command = [cmake, *fresh, "-S", ROOT, "-B", folder, "-G", "Ninja", *defines]
    if subprocess.run(command, check=False).returncode:
        remedy = f". If {NVCC} failed, set CUDAHOSTCXX to a g++ that it supports, {OR_SKIP_CUDA}"
        raise PlatformError(f"CMake could not set up the build (see above){remedy if NVCC else ''}")
    record.write_text(toolchain)


class BuildWithCMake(build_ext):
    def build_extensions(self) -> None:
        # A fixed folder keeps rebuilds incremental, and clang-tidy reads its compile commands.
        cmake, folder = find_tool("cmake", "CMAKE_BIN_DIR"), ROOT / "build" / "cmake"
        files, architectures = parallelism()
        configure(cmake, folder)
        # On the command line, a change of this number would compile everything again.
        flags = f"--threads={architectures} {os.environ.get('NVCC_APPEND_FLAGS', '')}"
        command = [cmake, "--build", folder, "--parallel", str(files)]
        environment = os.environ | {"NVCC_APPEND_FLAGS": flags}
        if subprocess.run(command, env=environment, check=False).returncode:
            raise PlatformError("the compilation failed (see above)")
        for extension in self.extensions:
            target = Path(self.get_ext_fullpath(extension.name))
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / target.name, target)

    def copy_extensions_to_source(self) -> None:
        # An earlier build's CUDA library would be loaded beside a CPU library that it does not fit.
        for library in (ROOT / PACKAGE).glob("_ops_*.so"):
            library.unlink()
        super().copy_extensions_to_source()


class BuildAfresh(build):
    def run(self) -> None:
        # setuptools would put whatever an earlier build left here into the wheel.
        shutil.rmtree(Path(self.build_lib, PACKAGE), ignore_errors=True)
        super().run()


NVCC = find_nvcc()
setup(
    ext_modules=[
        Extension(f"{PACKAGE}._ops_{backend}", sources=[], py_limited_api=True)
        for backend in (["cpu", "cuda"] if NVCC else ["cpu"])
    ],
    cmdclass={"build": BuildAfresh, "build_ext": BuildWithCMake},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
