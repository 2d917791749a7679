"""The registered ops, called directly."""

import contextlib
import copy

import pytest
import references
import torch
from harness import DTYPES, assert_same
from hypothesis import given
from hypothesis import strategies as st

import torch_optim_cuda as toc

ops = torch.ops.torch_optim_cuda
SHAPES = [(2, 3, 2), (5,)]
NAMES = [
    "adadelta_",
    "adahessian_",
    "mirror_descent_",
    "delta_rule_",
    "fill_probe_",
    "perturb_",
    "restore_",
    "add_curvature_",
]


def arguments(name, device, *, packed=False):
    """Valid arguments by name, for two bfloat16 parameters."""

    def tensors(dtype=torch.bfloat16):
        return [torch.rand(shape, device=device).to(dtype) for shape in SHAPES]

    def state():
        return [torch.rand(40, device=device) / 1e4] if packed else tensors(torch.float32)

    def counters():
        return (
            [torch.ones(2, device=device)]
            if packed
            else [torch.ones(()).to(device) for _ in SHAPES]
        )

    layout = torch.tensor([[0, 3, 2, 3, 2, 1, 2, 6], [32, 1, 5, 1, 0, 0, 0, 0]])
    known = {
        **{key: tensors() for key in ("params", "grads", "curvatures", "saved", "probes")},
        **{key: state() for key in ("square_avgs", "acc_deltas", "compensations", "exp_avgs")},
        **{key: counters() for key in ("steps", "hessian_steps")},
        **dict.fromkeys(["lr", "rho", "eps", "weight_decay", "beta1", "beta2", "delta"], 0.5),
        **dict.fromkeys(["hessian_power", "max_update", "size", "weight"], 1.0),
        **dict.fromkeys(["lr_tensor", "beta1_tensor", "momentum_tensor", "block"]),
        **dict.fromkeys(["maximize", "bias_correction", "skip_non_finite"], True),
        **{
            key: state()
            for key in ("exp_hessian_diag_sqs", "momentum_buffers", "remainders", "previous_grads")
        },
        **dict.fromkeys(["momentum", "floor", "l1"], 0.5),
        "mirror_map": "negative_entropy",
        "simplex_dim": -1,
        "places": [24, 6, 2, 1, 5, 1],
        **{key: [1.0, 0.5] for key in ("lr_scales", "decay_scales")},
        "p": 3.0,
        "sums": tensors(torch.float32),
        "layout": layout if packed else None,
        "rows": [],
        "seed": 3,
        "draw": torch.tensor(1, device=device),
        "sample": 0,
        "streams": [0, 1],
        "precisions": [8, 24],
    }
    return {item.name: known[item.name] for item in getattr(ops, name).default._schema.arguments}


def assert_refused(name, args, message):
    kept = [key for key in args if key not in ("grads", "layout", "mirror_map")]
    before = copy.deepcopy([args[key] for key in kept])
    with pytest.raises(RuntimeError, match=message):
        getattr(ops, name)(**args)
    after = [args[key] for key in kept]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "packed"), [(n, False) for n in NAMES] + [(n, True) for n in NAMES[:4]]
)
def test_opcheck(device, name, packed):
    args = arguments(name, device, packed=packed)
    results = torch.library.opcheck(getattr(ops, name).default, tuple(args.values()))
    assert set(results.values()) == {"SUCCESS"}


SPOILED_LISTS = {
    "shape": (lambda tensors: [tensors[0], tensors[1].new_ones(4)], "shape"),
    "dtype": (lambda tensors: [tensors[0], tensors[1].double()], "dtype|16-bit"),
    "integer": (lambda tensors: [tensors[0], tensors[1].long()], "dtype Long"),
    "length": (lambda tensors: tensors[:1], "has length"),
}


@pytest.mark.parametrize("fault", SPOILED_LISTS)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "fill_probe_"])
def test_any_mismatched_list_is_refused(device, name, fault):
    spoil, message = SPOILED_LISTS[fault]
    for key, value in arguments(name, device).items():
        if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
            assert_refused(name, arguments(name, device) | {key: spoil(value)}, message)


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("main", "other"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_any_tensor_on_another_device_is_refused(name, main, other):
    for key, value in arguments(name, other).items():
        if isinstance(value[0] if isinstance(value, list) and value else value, torch.Tensor):
            assert_refused(name, arguments(name, main) | {key: value}, "device")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [-1.0, float("nan")])
def test_any_negative_or_nan_option_is_refused(device, name, bad):
    args = arguments(name, device)
    for key in args:
        if isinstance(args[key], float):
            assert_refused(name, args | {key: bad}, f"{key} must be")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mirror_map": "entropy"}, "mirror_map must be one of negative_entropy, .* got 'entropy'"),
        ({"mirror_map": "p_norm"}, "p_norm has no simplex form"),
        ({"simplex_dim": 1}, r"out of range for parameter 1 of shape \[5\]"),
        ({"simplex_dim": -2}, "out of range for parameter 1"),
        ({"simplex_dim": None}, "floor must be 0 without a simplex_dim"),
        ({"momentum_buffers": []}, "momentum is not 0"),
        ({"remainders": []}, "remainders has length 0"),
    ],
)
def test_mirror_options_that_do_not_fit_are_refused(device, change, message):
    assert_refused("mirror_descent_", arguments("mirror_descent_", device) | change, message)


def test_overlap_between_arguments_is_refused(device):
    args = arguments("adadelta_", device)
    assert_refused("adadelta_", args | {"acc_deltas": args["square_avgs"]}, "overlap in memory")
    inside = args["params"][0].view(-1)[3:8]
    for key in ("params", "grads"):
        assert_refused("adadelta_", args | {key: [args[key][0], inside]}, rf"{key}\[1\] overlap")
    expanded = [args["params"][0], args["params"][1][:1].expand(5)]
    assert_refused("adadelta_", args | {"params": expanded}, "as after expand")


def test_layout_that_the_op_would_overwrite_is_refused():
    args = arguments("adahessian_", "cpu", packed=True)
    steps = args["layout"].view(torch.float32)[0, 10:12]
    assert_refused("adahessian_", args | {"steps": [steps]}, "layout and steps overlap")


def test_tensors_without_usable_memory_are_refused(device):
    args = arguments("adadelta_", device)
    first, second = args["grads"]
    assert_refused("adadelta_", args | {"grads": [first, second.to_sparse()]}, "is sparse")
    assert_refused("adadelta_", args | {"grads": [first, None]}, "None")
    second.untyped_storage().resize_(0)
    assert_refused("adadelta_", args, "freed or resized")


@pytest.mark.kernels
@given(
    row=st.integers(0, 1),
    column=st.integers(0, 7),
    value=st.one_of(st.integers(-3, 45), st.sampled_from([2**31, 2**48, 2**62, -(2**63)])),
    rows=st.sampled_from([[], [0, 1], [1, 0], [0, 0], [0, 2], [-1, 1], [0]]),
)
def test_no_layout_writes_outside_the_buffers(device, row, column, value, rows):
    args = arguments("adadelta_", device, packed=True)
    memory = torch.full((120,), 0.5, device=device)
    args["layout"][row, column] = value
    with contextlib.suppress(RuntimeError):
        ops.adadelta_(**args | {"square_avgs": [memory[40:80]], "rows": rows})
    assert (memory[:40] == 0.5).all()
    assert (memory[80:] == 0.5).all()


def test_functional_takes_mixed_dtypes_tied_weights_and_nothing(device):
    params = [torch.ones(3, dtype=dtype, device=device) for dtype in DTYPES]
    dtypes = [torch.promote_types(dtype, torch.float32) for dtype in DTYPES]
    squares, deltas, kept = (
        [torch.zeros(3, dtype=d, device=device) for d in dtypes] for _ in "abc"
    )
    steps = [torch.zeros((), device=device) for _ in params]
    # The gradient of ½θ² is θ itself, and the first parameter is listed twice.
    lists = [[*items, items[0]] for items in (params, params, squares, deltas, steps)]
    toc.functional.adadelta(*lists, compensations=kept[2:])
    expected = [1 - 1e-3 / (0.1 + 1e-6) ** 0.5] * 3
    for param, compensation, step in zip(params, kept, steps, strict=True):
        assert (param + compensation).tolist() == pytest.approx(expected, abs=1e-6)
        assert step == 1
    toc.functional.adadelta([], [], [], [], [])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("length", [2**16, 15], ids=["vectors", "tails"])
def test_16_bit_rounding_is_torchs(device, dtype, length):
    """Every finite value, moved by amounts that include ties, underflow and overflow."""
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    values = values[values.isfinite()]
    for decay in (0.0, 2.0**-8, 2.0**-11, 0.3, 0.99999, 2.001):
        param = values.clone()
        zeros = [torch.zeros_like(values, dtype=torch.float32).split(length) for _ in range(4)]
        counters = [torch.zeros(len(zeros[0]), device=device).unbind() for _ in range(2)]
        toc.functional.adahessian(
            param.split(length),
            torch.zeros_like(param).split(length),
            *zeros[:3],
            *counters,
            lr=1.0,
            weight_decay=decay,
            compensations=zeros[3],
        )
        assert_same(param, ((1 - torch.tensor(decay)) * values.float()).to(dtype))


def test_the_reference_generator_gives_the_published_answers():
    """Known-answer vectors of Philox4x32-10, from Random123."""
    assert references.philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = [2**32 - 1] * 4
    assert references.philox(ones, ones[:2]) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
