"""Interrupts and a lack of memory leave an optimizer that goes on as if nothing had happened."""

import contextlib
import itertools
import os
import signal
import sys
from pathlib import Path

import jobs
import pytest
import torch
from delta_harness import factors_at_any_size  # noqa: F401
from harness import assert_same
from jobs import every_job
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_optim_cuda as toc

OWN_CODE = (str(Path(toc.__file__).parent), contextlib.__file__, torch._ops.__file__)
PLACES = int(os.environ.get("TOC_EXAMPLES", "25"))


class Course:
    """A job's undisturbed run, beside which to judge one that was disturbed in a given step."""

    def __init__(self, kind, device, earlier, width=16):
        self.kind, self.device, self.earlier, self.width = kind, device, earlier, width
        job = self.start()
        self.points = [job.weights(), *(job.train(1) for _ in range(3))]
        self.iterates = self.points[:1]
        if kind is jobs.LBFGS:
            job = self.start()
            job.optimizer.callback = lambda _: self.iterates.append(job.weights())
            job.step()

    def start(self):
        job = self.kind(self.device, self.width)
        job.train(self.earlier)
        return job

    def check(self, job):
        """The step was taken whole or not at all. For L-BFGS, that holds for each iteration."""
        assert torch.is_grad_enabled()
        assert not nn.modules.module._global_forward_pre_hooks
        assert not any(param._backward_hooks for param in job.params)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        left = job.weights()
        if self.kind is jobs.LBFGS:
            assert any(torch.equal(left, point) for point in self.iterates)
            loss = job.closure().item()
            job.step()
            assert job.closure().item() < loss
        else:
            taken = int(not torch.equal(left, self.points[0]))
            assert_same(left, self.points[taken])
            assert_same(job.train(2), self.points[taken + 2])


@pytest.fixture
def default_handler():
    """A process that is started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


pytestmark = pytest.mark.usefixtures("default_handler")
first_and_later = pytest.mark.parametrize("earlier", [0, 2], ids=["first", "later"])


def interrupt_at(place, function):
    """Presses Ctrl-C at one of the calls and returns in our code, and returns how many it met."""
    count = 0

    def watch(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(OWN_CODE):
            count += 1
            if count == place:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@every_job
@first_and_later
def test_interrupt_in_the_closure_is_prompt(kind, device, earlier):
    course = Course(kind, device, earlier)
    for failing in itertools.count():
        job, calls, overrun = course.start(), itertools.count(), []

        def press(calls=calls, failing=failing, overrun=overrun):
            if next(calls) == failing:
                signal.raise_signal(signal.SIGINT)
                overrun.append(failing)

        job.in_closure = press
        try:
            job.step()
        except KeyboardInterrupt:
            assert not overrun
            course.check(job)
        else:
            assert 0 < next(calls) <= failing
            return


@every_job
@first_and_later
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_anywhere(kind, device, earlier):
    course = Course(kind, device, earlier)
    places = interrupt_at(None, course.start().step)
    for place in (torch.randperm(places)[:PLACES] + 1).tolist():
        job = course.start()
        try:
            interrupt_at(place, job.step)
        except KeyboardInterrupt:
            if kind in (jobs.AdaHessian, jobs.LBFGS):
                course.check(job)  # While the traceback is alive, as in a notebook.
            else:  # Each parameter has taken the step whole or not at all.
                left, (before, after, *_) = job.weights(), course.points
                assert ((left == before) | (left == after)).all()
                assert torch.is_grad_enabled()
                assert not torch.equal(job.train(1), left)
        else:  # Python drops an interrupt that arrives in a finaliser.
            assert_same(job.weights(), course.points[1])


def pressing_after_the_update(times, monkeypatch):
    job, update = jobs.AdaHessian("cpu"), toc.functional.adahessian

    def pressing(*args, **kwargs):
        update(*args, **kwargs)
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(toc.functional, "adahessian", pressing)
    return job


def test_second_interrupt_is_not_held_back(monkeypatch):
    job = pressing_after_the_update(2, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        job.step()
    assert {float(entry["step"]) for entry in job.optimizer.state.values()} == {0, 1}


def test_programs_own_handler_is_left_alone(monkeypatch):
    job, seen = pressing_after_the_update(1, monkeypatch), []
    signal.signal(signal.SIGINT, own := lambda *_: seen.append(None))
    job.step()
    assert len(seen) == len(job.optimizer.param_groups)
    assert signal.getsignal(signal.SIGINT) is own


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_step_checks_all_groups_before_it_writes():
    job = jobs.Adadelta("cpu")
    job.step()
    before = job.weights()
    job.optimizer.param_groups[1]["rho"] = 2.0
    with pytest.raises(Exception, match="rho must be"):
        torch.compile(job.optimizer.step, backend="eager")()
    assert_same(job.weights(), before)


class FailingAllocation(TorchDispatchMode):
    """Counts the ops that return new memory, and lets one of them find none."""

    def __init__(self, failing):
        super().__init__()
        self.failing, self.count = failing, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        returns = op._schema.returns
        if any("Tensor" in str(item.type) and item.alias_info is None for item in returns):
            self.count += 1
            if self.count == self.failing:
                raise torch.OutOfMemoryError("out of memory")
        return op(*args, **kwargs or {})


@every_job
@first_and_later
def test_any_allocation_may_fail(kind, earlier):
    course = Course(kind, "cpu", earlier)
    job = course.start()
    with FailingAllocation(None) as counted:
        job.step()
    for failing in (torch.randperm(counted.count)[:PLACES] + 1).tolist():
        job = course.start()
        with FailingAllocation(failing), contextlib.suppress(torch.OutOfMemoryError):
            job.step()
        course.check(job)


@contextlib.contextmanager
def room_for(spare_bytes, gaps=(2**23,)):
    """Also fills the gaps of these sizes that earlier tests have left in torch's cache."""
    torch.cuda.empty_cache()
    total, reserved = torch.cuda.get_device_properties().total_memory, torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(reserved / total)
    ballast = []
    try:
        for size in gaps:
            with contextlib.suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        torch.cuda.set_per_process_memory_fraction((reserved + spare_bytes) / total)
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
@every_job
@first_and_later
def test_gpu_runs_out_of_memory(kind, earlier):
    course = Course(kind, "cuda", earlier, width=2048)  # Each weight matrix has a segment of 16 MB.
    failures = 0
    for spare in range(0, 2**30, 2**24):
        job = course.start()
        for param in job.params:
            param.grad = None
        try:
            with room_for(spare):
                job.step()
        except RuntimeError as error:
            if "CUDA out of memory." not in str(error):
                raise
            failures += 1
        else:
            break
        course.check(job)
    assert failures or earlier or kind is jobs.DeltaRule  # Its factors fit in what is cached.


@pytest.mark.cuda
def test_mirror_step_finds_its_scratch_before_it_writes():
    """The short rows are launched first, and only the long ones borrow memory."""
    params = [torch.full(shape, 1 / shape[1], device="cuda") for shape in [(4, 2), (1, 2**20)]]
    optimizer = toc.MirrorDescent(params, lr=1.0, simplex_dim=1)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    before = [param.clone() for param in params]
    no_room = room_for(0, gaps=(2**21, 2**16, 2**9))
    with no_room, pytest.raises(RuntimeError, match=r"CUDA out of memory\."):
        optimizer.step()
    assert_same(params, before)
