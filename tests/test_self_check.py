"""`python -m torch_optim_cuda`."""

import platform
import re
import runpy
from pathlib import Path

import pytest
import torch

import torch_optim_cuda as toc
from torch_optim_cuda import __main__ as self_check


def field(label, output):
    return re.search(rf"^ *{label}  +(.*)$", output, re.MULTILINE)[1]


def test_the_command_passes_every_optimizer_on_every_device(capsys, device):
    with pytest.raises(SystemExit) as exit_info, pytest.warns(RuntimeWarning, match="sys.modules"):
        runpy.run_module("torch_optim_cuda.__main__", run_name="__main__")
    assert exit_info.value.code == 0
    output = capsys.readouterr().out
    assert field("torch_optim_cuda", output).startswith(toc.__version__)
    assert field("torch", output).startswith(torch.__version__)
    section = output.split(f"Self-check on {device}")[1]
    classes = [value for value in vars(toc).values() if isinstance(value, type)]
    optimizers = [cls.__name__ for cls in classes if issubclass(cls, torch.optim.Optimizer)]
    assert {field(name, section) for name in optimizers} == {"ok"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the choice is made on x86-64 only")
def test_the_instruction_set_is_the_widest_that_linux_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"AVX-512": {"avx512bw", "avx512vl", "avx512dq"}, "AVX2": {"avx2", "fma"}}
    widest = next((name for name, needed in needs.items() if needed <= flags), "SSE2")
    assert self_check.describe_installation([])["Instruction set"] == f"{widest} on x86_64"


def test_the_cuda_back_end_is_described_as_it_is():
    facts = self_check.describe_installation([])
    built = Path(toc.__file__).with_name("_ops_cuda.abi3.so").exists()
    state = "not built" if not built else "loaded" if torch.version.cuda else "not loaded"
    assert facts["CUDA back end"].startswith(state)
    assert facts["Architectures"].startswith("sm_" if built else "none")


def refuse(params):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda params: torch.optim.SGD(params, lr=0.21), "0.015 from the known value"),
        (lambda params: torch.optim.SGD(params, lr=float("nan")), "nan from the known value"),
        (refuse, "no kernel image"),
    ],
)
def test_a_failure_is_named_and_the_rest_still_run(monkeypatch, capsys, build, cause):
    monkeypatch.setitem(self_check.KNOWN_STEPS, "DeltaRule", (build, 0.55))
    assert self_check.main() == 1
    output = capsys.readouterr().out
    assert re.fullmatch(f"FAILED: .*{cause}", field("DeltaRule", output))
    assert field("LBFGS", output) == "ok"
