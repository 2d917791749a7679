"""Parameter groups, which share an op call where they differ only in lr and weight_decay."""

import pytest
import torch
from harness import (
    ADADELTA,
    ADAHESSIAN,
    DELTA,
    MIRROR,
    SIMPLEX,
    assert_same,
    for_cases,
    give_gradients,
    make_params,
    snapshot,
)
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils._python_dispatch import TorchDispatchMode

import torch_optim_cuda as toc

every_rule = for_cases(ADADELTA, ADAHESSIAN, MIRROR, SIMPLEX, DELTA)


class OpCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += op.namespace == "torch_optim_cuda"
        return op(*args, **kwargs or {})


class Apart:
    """An optimizer with a group for each set of options, and beside it one optimizer for each."""

    def __init__(self, case, device, options, dtype=torch.float32):
        self.case = case
        parts = [make_params(device, dtype, [(5, 3), (4, 2, 3, 3), (1030,)]) for _ in options]
        copies = [[param.detach().clone().requires_grad_() for param in part] for part in parts]
        self.params, self.copies = ([p for part in own for p in part] for own in (parts, copies))
        groups = [{"params": part} | own for part, own in zip(parts, options, strict=True)]
        self.together = case.ours(groups)
        self.alone = [case.ours(part, **own) for part, own in zip(copies, options, strict=True)]

    def step(self, missing=(), run=None):
        hessians = give_gradients(self.params)
        for index, (param, copy) in enumerate(zip(self.params, self.copies, strict=True)):
            param.grad = copy.grad = None if index in missing else param.grad
        (run or self.case.step)(self.together, hessians)
        for index, optimizer in enumerate(self.alone):
            self.case.step(optimizer, hessians[3 * index : 3 * index + 3])
        assert_same(self.params, self.copies)


def rates(case, count=4):
    decays = [{} if case is DELTA else {"weight_decay": i % 3 / 7} for i in range(count)]
    return [{"lr": 0.3 / (1 + i // 2)} | decay for i, decay in enumerate(decays)]


@every_rule
@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_groups_with_their_own_rates_take_one_call(case, device, dtype):
    apart = Apart(case, device, rates(case), dtype)
    for missing in ((), (0, 1, 2, 4), range(3, 12), ()):
        apart.step(missing)
    hessians = give_gradients(apart.params)
    with OpCalls() as calls:
        case.step(apart.together, hessians)
    assert calls.count == 1


@every_rule
def test_groups_that_differ_in_other_options(case, device):
    options = rates(case, 6)
    options[1] |= case.variants[1]
    options[2] |= {"lr": torch.tensor(0.25, device=device)}
    options[4] |= case.variants[1] | {"lr": 0.01}
    apart = Apart(case, device, options)
    for step in range(6):
        apart.step(missing=[step])
        for group in (apart.together.param_groups[step], apart.alone[step].param_groups[0]):
            group["maximize"] = not group["maximize"]


def test_option_that_is_a_list(device):
    Apart(ADAHESSIAN, device, [{"betas": [0.5, 0.9]}, {}, {"betas": [0.2, 0.9]}]).step()


@every_rule
@pytest.mark.parametrize("bad", [-1.0, float("nan"), "1", None])
def test_a_bad_rate_in_a_later_group_changes_nothing(case, device, bad):
    apart = Apart(case, device, rates(case))
    apart.step()
    before = snapshot(apart.together)
    apart.together.param_groups[2]["lr"] = bad
    with pytest.raises(ValueError, match="lr must be"):
        apart.step()
    assert_same(snapshot(apart.together), before)


@every_rule
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_groups_with_a_scheduler(case, device):
    apart = Apart(case, device, rates(case, 3))
    schedulers = [ExponentialLR(optimizer, 0.8) for optimizer in (apart.together, *apart.alone)]
    step = torch.compile(case.step, fullgraph=True)
    for _ in range(10):
        apart.step(run=step)
        for scheduler in schedulers:
            scheduler.step()


def test_sparse_tables_keep_their_groups_rates(device):
    apart = Apart(ADADELTA, device, rates(ADADELTA))

    def with_tables(optimizer, _):
        for param in apart.params[::3]:
            param.grad = param.grad.to_sparse(1)
        optimizer.step()

    for _ in range(2):
        apart.step(run=with_tables)


def test_functional_takes_a_rate_for_each_parameter(device):
    params, grads = ([torch.ones(2, device=device) for _ in range(2)] for _ in range(2))
    options = {"mirror_map": "euclidean", "weight_decay": [0, 0.5]}
    toc.functional.mirror_descent(params, grads, lr=[0.25, 0.5], **options)
    assert [param.tolist() for param in params] == [[0.75] * 2, [0.25] * 2]
    for lr, cause in (([0.25], "has length 1"), ([0.25, -1], r"lr_scales\[1\] must be finite")):
        with pytest.raises(RuntimeError, match=cause):
            toc.functional.mirror_descent(params, grads, lr=lr, **options)
