"""Every op, on any arguments: the right answer, or a clear error with nothing written.

TOC_EXAMPLES sets the number of examples for each op and test, for a longer search.
"""

import os
import re
from random import Random
from types import SimpleNamespace

import op_references
import pytest
import torch
from arbitrary import Source, inside, map_tensors, memory_of, named_tensors, placed, spoiled
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from op_table import TABLE
from references import reals, wide

import torch_optim_cuda as toc

EXAMPLES = int(os.environ.get("TOC_EXAMPLES", "25"))
ON_THE_HOST = ("beta1_tensor", "report")
NUMBERS = ("lr_tensor", "beta1_tensor", "momentum_tensor", "loss_tensor", "draw")
# Rows of a table and problems of a batch need some order in memory.
LAYOUT_LIMITS = "must be evenly spaced|of a batch must be one contiguous tensor"
OWN_REFUSAL = r"torch_optim_cuda::\w+: \w+"
TORCHS_REFUSALS = (
    "Expected (Tensor but got None|a value of type)|materialize all the conjugate input"
)

every_op = pytest.mark.parametrize("name", TABLE)


def seeded(examples):
    """One seed drives an example, since a draw from hypothesis costs more than most ops."""
    options = settings(max_examples=examples, phases=[Phase.generate])
    return lambda test: options(given(seed=st.integers(0, 2**64))(test))


def weight_of(param, compensation):
    """A compensation counts only if the sum still rounds to the parameter."""
    total = param.float() + compensation
    return total.where(total.to(param.dtype) == param, param)


def comparable(args):
    """CPU copies in the form that has one right value: weights are whole, and no decay is owed."""
    args = map_tensors(lambda _, tensor: tensor.to("cpu", copy=True), args)
    if compensations := args.pop("compensations", None):
        kept = iter(compensations)
        args["params"] = [
            weight_of(p, next(kept)) if p.element_size() == 2 else p for p in args["params"]
        ]
    if (compensation := args.pop("compensation", None)) is not None:
        args["weight"] = [weight_of(args["weight"][0], compensation)]
    if "lazy" in args and not args["lazy"]:
        op_references.settle_adadelta(SimpleNamespace(**args))
    return args


def assert_close(actual, expected, what, epsilon):
    if not isinstance(actual, torch.Tensor):
        assert actual == expected
        return
    if not reals(actual).is_floating_point():
        return
    actual, expected = reals(actual.cpu()), reals(expected.cpu()).to(reals(actual).dtype)
    tolerance = max(2 * torch.finfo(actual.dtype).eps, 500 * epsilon)
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), f"{what} is finite in other places"
    error = (actual.double() - expected.double()).abs() / expected.double().abs().clamp(min=1)
    assert (error[finite] <= tolerance).all(), f"{what} is off by {error[finite].max()}"


class Call:
    """Random valid arguments for an op, in random layouts."""

    def __init__(self, name, device, seed, *, most_elements=10_000, plain=False):
        self.name, self.row, self.device = name, TABLE[name], device
        self.op = getattr(torch.ops.torch_optim_cuda, name).default
        self.schema = {item.name: item for item in self.op._schema.arguments}
        self.random = Random(f"{name} {seed}")
        self.values = self.random.choice(["tame", "tame", "special", "huge"])
        self.has_reference = self.row.reference is not None and self.values in self.row.values
        source = Source(self.random, self.values, self.random.choice([40, most_elements]))

        def place(key, tensor):
            return placed(
                self.random,
                tensor,
                "cpu" if key in ON_THE_HOST else device,
                plain=key in self.row.plain or self.random.random() < (0.8 if plain else 0.3),
                may_expand=not self.writes(key) and name != "find_overlap",
            )

        self.args = map_tensors(place, self.row.arguments(source))

    def writes(self, key):
        alias = self.schema[key].alias_info
        return alias is not None and alias.is_write

    def check(self, allowed_refusal):
        tensors = [
            (key, tensor) for key, tensor in named_tensors(self.args) if not tensor.is_sparse
        ]
        memory = [memory_of(tensor).clone() for _, tensor in tensors]
        copies = map_tensors(
            lambda _, t: t if t.is_sparse else t.new_empty(t.shape).copy_(t), self.args
        )
        try:
            result = self.op(**self.args)
            if self.name == "sparse_adadelta_" and self.device == "cuda":  # It reports late.
                torch.cuda.synchronize()
                toc.functional.check_lookups(self.args["params"], self.args["indices"])
        except RuntimeError as error:
            if not re.search(allowed_refusal, str(error)):
                raise
            accepted = False
        else:
            accepted = True
            self.compare(result, copies)
        for (key, tensor), before in zip(tensors, memory, strict=True):
            changed = memory_of(tensor) != before
            for other_key, other in tensors:
                same_memory = other.untyped_storage() is tensor.untyped_storage()
                if accepted and same_memory and self.writes(other_key):
                    place = other.shape, other.stride(), other.storage_offset()
                    changed.view(other.dtype).as_strided(*place).zero_()
            assert not changed.any(), f"a stray write in or around {key}"

    def compare(self, result, copies):
        floats = [reals(t).dtype for _, t in named_tensors(copies) if reals(t).is_floating_point()]
        lead = [reals(t).dtype for t in copies.get("params", [])] or floats
        epsilon = 2.0**-52 if set(lead) == {torch.float64} else 2.0**-23
        actual, expectations = comparable(self.args), {}
        if self.has_reference:
            exact = map_tensors(
                lambda _, t: wide(t) if reals(t).is_floating_point() else t, comparable(copies)
            )
            given_args = map_tensors(lambda _, tensor: tensor.cpu(), copies)
            returned = self.row.reference(SimpleNamespace(**exact, given=given_args))
            expectations["the reference"] = returned, exact
        if self.name == "find_overlap" and any(0 in t.stride() for t in self.args["params"]):
            return  # An expanded tensor overlaps itself, and its copy does not.
        expectations["contiguous copies"] = self.op(**copies), comparable(copies)
        for source, (returned, expected) in expectations.items():
            assert_close(result, returned, f"against {source}, the result", epsilon)
            pairs = zip(named_tensors(actual), named_tensors(expected), strict=True)
            for (key, tensor), (_, twin) in pairs:
                if self.writes(key):
                    assert_close(tensor, twin, f"against {source}, {key}", epsilon)

    def slots(self):
        """Where each tensor is held: a container, and the key into it."""
        for key, value in self.args.items():
            if isinstance(value, torch.Tensor):
                yield self.args, key
            elif isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
                yield from ((value, index) for index in range(len(value)))


def test_every_registered_op_has_a_row():
    names = torch._C._dispatch_get_all_op_names()
    prefix = "torch_optim_cuda::"
    registered = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    assert registered == {*TABLE, "build_facts"}  # That one takes no arguments.


@every_op
@seeded(EXAMPLES)
def test_any_shapes_strides_dtypes_and_values(device, name, seed):
    Call(name, device, seed).check(LAYOUT_LIMITS)


@pytest.mark.cuda
@pytest.mark.kernels
@every_op
@seeded(6)
def test_a_few_calls_for_the_sanitizers(name, seed):
    Call(name, "cuda", seed).check(LAYOUT_LIMITS)


@pytest.mark.parametrize("name", [name for name in TABLE if name.endswith("_")])
@seeded(EXAMPLES)
def test_arguments_that_share_memory(device, name, seed):
    call = Call(name, device, seed, most_elements=1500, plain=True)
    slots = [(holder, key) for holder, key in call.slots() if key not in NUMBERS]
    # A tensor that is listed twice is taken once, with its first stream.
    if "streams" in call.args:
        call.args.update(streams=call.args["streams"][:1] * len(call.args["streams"]), places=[])
    for _ in range(20):
        (holder, key), (other_holder, other_key) = call.random.choices(slots, k=2)
        tensor, host = holder[key], other_holder[other_key]
        apart = tensor is not host and tensor.device == host.device
        if apart and (view := inside(call.random, tensor, host)) is not None:
            holder[key] = view
            break
    call.has_reference = False
    call.check(OWN_REFUSAL)


@every_op
@seeded(2 * EXAMPLES)
def test_one_malformed_argument(device, name, seed):
    call = Call(name, device, seed, most_elements=100, plain=True)
    key = call.random.choice(list(call.args))
    kind = str(call.schema[key].type)
    call.args[key] = spoiled(call.random, call.args[key], kind)
    call.has_reference &= "Tensor" in kind and (name, device) != ("check_lookups", "cuda")
    call.check(f"{OWN_REFUSAL}|{TORCHS_REFUSALS}")


@pytest.mark.cuda
def test_learning_rate_inside_a_parameter_is_refused_on_the_gpu():
    """Some threads would read it before its update, and some after."""
    param = torch.ones(4, 2, device="cuda")
    state = [param[:, 0]], [torch.ones(4, device="cuda")], [torch.ones(4, device="cuda")]
    with pytest.raises(RuntimeError, match="lr and a parameter overlap"):
        toc.functional.delta_rule(*state, lr=param[2, 0])
    toc.functional.delta_rule(*state, lr=param[2, 1])
    assert param.tolist() == [[-1, 1]] * 4


@pytest.mark.parametrize("which", [0, 1], ids=["output_grads", "inputs"])
def test_weight_as_its_own_factor_is_refused(device, which):
    weight, *factors = (torch.ones(2, 2, device=device) for _ in range(5))
    factors[which] = weight
    with pytest.raises(RuntimeError, match="weight and a factor overlap"):
        toc.functional.factored_delta_rule(weight, *factors, torch.zeros((), device=device))
