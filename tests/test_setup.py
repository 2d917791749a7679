"""The choices that setup.py makes before it compiles, with a script in the place of nvcc."""

import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import setuptools
from setuptools.errors import PlatformError

CUDA_12_4 = ("12.4", "sm_50 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90")
CUDA_13_0 = ("13.0", "sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_110 sm_103 sm_120 sm_121")


@pytest.fixture
def script(monkeypatch):
    for name in ["TOC_CUDA", "TORCH_CUDA_ARCH_LIST", "MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(setuptools, "setup", lambda **options: None)
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "setup.py")))


def toolkit(home, release, codes):
    nvcc = home / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\n[ $1 = --version ] && echo "release {release}," || echo {codes}\n')
    nvcc.chmod(0o755)
    return str(nvcc)


@pytest.mark.parametrize(
    ("cuda", "requested", "expected"),
    [
        (CUDA_13_0, "", "75-real 80-real 90-real 100-real 120"),
        (CUDA_12_4, "", "75-real 80-real 90"),
        (CUDA_13_0, "8.6;9.0a 12.0+PTX", "86-real 90a-real 120"),
        (CUDA_13_0, "9.0+PTX\n9.0\n9.0", "90"),
    ],
)
def test_architectures(script, monkeypatch, tmp_path, cuda, requested, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert script.cuda_architectures(toolkit(tmp_path, *cuda)) == expected.split()


def test_unsupported_gpus_in_the_list_are_left_out(script, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "5.2 7.0 8.0")
    with pytest.warns(UserWarning, match="leaves out architecture"):
        assert script.cuda_architectures(toolkit(tmp_path, *CUDA_12_4)) == ["80-real"]


@pytest.mark.filterwarnings("ignore:torch_optim_cuda leaves out")
@pytest.mark.parametrize(
    ("cuda", "requested", "message"),
    [
        (("11.8", "sm_75"), "", "is from CUDA 11.8.*TOC_CUDA=0"),
        (("", ""), "", "--version` failed.*TOC_CUDA=0"),
        (CUDA_12_4, "9.0 12.0", "CUDA 12.4 cannot compile for 12.0"),
        (CUDA_12_4, "Ampere", "entries like 8.0"),
        (CUDA_12_4, "7.0", "7.5 or later"),
    ],
)
def test_refusals_name_the_cause(script, monkeypatch, tmp_path, cuda, requested, message):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    with pytest.raises(PlatformError, match=message):
        script.cuda_architectures(toolkit(tmp_path, *cuda))


def test_the_search_for_nvcc(script, monkeypatch, tmp_path):
    on_path = toolkit(tmp_path / "path", *CUDA_12_4)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert script.find_nvcc() is None
    monkeypatch.setenv("TOC_CUDA", "1")
    with pytest.raises(SystemExit, match="needs nvcc"):
        script.find_nvcc()
    monkeypatch.setenv("PATH", str(Path(on_path).parent))
    assert script.find_nvcc() == on_path
    in_home = toolkit(tmp_path / "home", *CUDA_13_0)
    assert script.find_nvcc() == in_home
    monkeypatch.setenv("TOC_CUDA", "0")
    assert script.find_nvcc() is None


@pytest.mark.parametrize(
    ("free_gib", "limit", "expected"),
    [(64, "max", (16, 4)), (6, "max", (6, 1)), (64, str(3 << 30), (3, 1)), (0, "max", (1, 1))],
)
def test_compilers_fit_in_memory(script, monkeypatch, free_gib, limit, expected):
    files = {"meminfo": f"MemAvailable:  {free_gib << 20} kB\n", "memory.max": f"{limit}\n"}
    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: range(16))
        patch.setattr(Path, "exists", lambda path: path.name in files)
        patch.setattr(Path, "read_text", lambda path: files[path.name])
        assert script.parallelism() == expected
        patch.setenv("MAX_JOBS", "2")
        assert script.parallelism() == (2, 1)
