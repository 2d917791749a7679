"""DeltaLinear as an ordinary module, and the two kernels beneath it."""

import pytest
import torch
from delta_harness import ACTIVATIONS, factors_at_any_size, plain_twin  # noqa: F401
from harness import DTYPES, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from references import wide
from torch import nn

import torch_optim_cuda as toc

ops = torch.ops.torch_optim_cuda
SIZES = st.sampled_from([1, 3, 4, 31, 64, 65, 132, 257, 1028, 2051])


def surrounded(tensor, offset):
    """A copy between sentinels, and a check of them."""
    memory = tensor.new_full([tensor.numel() + 2 * offset], 7)
    view = memory[offset:-offset].view(tensor.shape).copy_(tensor)
    return view, lambda: bool((memory[:offset] == 7).all() and (memory[-offset:] == 7).all())


@pytest.mark.kernels
@given(
    shape=st.tuples(
        st.sampled_from([0, 1, 2, 3, 4, 5, 9, 16, 17]), SIZES.filter(lambda n: n < 300), SIZES
    ),
    dtype=st.sampled_from(DTYPES),
    activation=st.sampled_from(list(ACTIVATIONS)),
    bias=st.booleans(),
    offset=st.sampled_from([1, 8]),
)
def test_fused_forward(device, shape, dtype, activation, bias, offset):
    rows, outputs, inputs = shape
    layer = toc.nn.DeltaLinear(inputs, outputs, bias, activation, device, dtype)
    x, _ = surrounded(torch.randn(rows, inputs).to(device, dtype), offset)
    code = ["none", "tanh", "sigmoid", "relu"].index(activation)
    y = ops.delta_forward([layer.weight], x, layer.bias, code)
    tolerance = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 30)
    torch.testing.assert_close(
        wide(y), plain_twin(layer)(wide(x)).detach(), rtol=tolerance, atol=tolerance
    )


@pytest.mark.kernels
@settings(max_examples=40)
@given(
    shape=st.tuples(SIZES.filter(lambda n: n < 300), SIZES),
    batches=st.lists(st.sampled_from([0, 1, 2, 9, 40]), min_size=2, max_size=3),
    dtype=st.sampled_from(DTYPES),
    momentum=st.sampled_from([0, 0.5]),
    offset=st.sampled_from([1, 8]),
)
def test_factored_update(device, shape, batches, dtype, momentum, offset):
    start = torch.randn(shape).to(device, dtype)
    rooms = [start.new_full([max(batches), size], torch.nan) for size in shape]
    (weight, *state), checks = zip(*(surrounded(t, offset) for t in (start, *rooms)), strict=True)
    compensation = torch.zeros(shape, device=device) if dtype.itemsize == 2 else None
    options = {
        "lr": torch.tensor(2**-7, device=device),
        "momentum": momentum,
        "compensation": compensation,
    }
    used, expected, previous = torch.zeros((), device=device), wide(start), 0
    for rows in batches:
        factors = [torch.randn(rows, size).to(start) for size in shape]
        toc.functional.factored_delta_rule(weight, *factors, *state, used, **options)
        grad = wide(factors[0]).T @ wide(factors[1])
        expected, previous = expected - (grad + momentum * previous) / 2**7, grad
    exact = wide(weight) + (0 if compensation is None else wide(compensation))
    torch.testing.assert_close(
        exact, expected, rtol=0, atol=1e-13 if dtype == torch.float64 else 2e-6
    )
    assert all(check() for check in checks)


def update_arguments(device):
    shapes = {
        "output_grads": (2, 3),
        "inputs": (2, 5),
        "previous_output_grads": (4, 3),
        "previous_inputs": (4, 5),
        "previous_rows": (),
        "weight": (3, 5),
    }
    return {name: torch.rand(shape, device=device) for name, shape in shapes.items()}


@pytest.mark.usefixtures("fresh_compiler")
def test_opcheck_and_fullgraph(device):
    args = update_arguments(device)
    *tensors, weight = args.values()
    checks = [
        (ops.factored_delta_rule_, ([weight], *tensors, None, 0.1, None, 1.0, False)),
        (ops.delta_forward, ([weight], args["inputs"], None, 1)),
    ]
    for op, arguments in checks:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}
    copies = {name: tensor.clone() for name, tensor in args.items()}
    torch.compile(toc.functional.factored_delta_rule, fullgraph=True)(**copies)
    toc.functional.factored_delta_rule(**args)
    assert_same(copies, args)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("inputs", lambda a: a["inputs"][:1], r"inputs must .* has float32 and \[1, 5\]"),
        ("output_grads", lambda a: a["output_grads"].double(), "output_grads must .* has float64"),
        ("inputs", lambda a: a["inputs"].T.contiguous().T, "inputs must be contiguous"),
        ("previous_output_grads", lambda a: a["output_grads"][:1] + 0, "must have from 2"),
        ("previous_inputs", lambda a: a["previous_inputs"][:3], "previous_inputs must have"),
        ("inputs", lambda a: a["previous_inputs"][:2], "overlap in memory"),
        ("inputs", lambda a: a["weight"][:2], "overlap in memory"),
        ("compensation", lambda a: a["weight"] + 0, "if and only if the weight has 16 bits"),
        ("momentum", lambda _: -1.0, "momentum must be"),
    ],
)
def test_bad_factors_change_nothing(device, name, spoil, message):
    args = update_arguments(device)
    before = {key: tensor.clone() for key, tensor in args.items()}
    with pytest.raises(RuntimeError, match=message):
        toc.functional.factored_delta_rule(**args | {name: spoil(args)})
    assert_same(args, before)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("owned", [False, True])
def test_gradcheck(device, activation, owned):
    layer = toc.nn.DeltaLinear(9, 8, activation=activation, device=device, dtype=torch.float64)
    owner = toc.DeltaRule(layer.parameters()) if owned else None
    inputs = (torch.randn(1, 1, 9).to(layer.weight).requires_grad_(), *layer.parameters())
    assert torch.autograd.gradcheck(lambda x, *_: layer(x), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x, *_: layer(x), inputs, fast_mode=True)
    del owner


def test_transforms_and_autocast_behave_as_with_torchs_layers(device):
    layer = toc.nn.DeltaLinear(9, 8, device=device)
    twin, x = plain_twin(layer).to(layer.weight), torch.randn(3, 9, device=device)

    def forward_mode(model):
        with torch.no_grad(), torch.autograd.forward_ad.dual_level():
            y = model(torch.autograd.forward_ad.make_dual(x, x))
            return torch.autograd.forward_ad.unpack_dual(y).tangent

    for use in (
        lambda model: torch.func.vmap(torch.func.jacrev(model))(x),
        forward_mode,
        lambda model: torch.autocast(device, torch.bfloat16)(model)(x),
        lambda model: torch.inference_mode()(model)(x.T.contiguous().T),
        lambda model: torch.fx.symbolic_trace(model)(x),
        lambda model: torch.export.export(model, (x,)).module()(x),
    ):
        torch.testing.assert_close(use(layer), use(twin))


def test_output_without_an_activation_may_be_changed_in_place(device):
    layer = toc.nn.DeltaLinear(9, 8, activation=None, device=device)
    layer(torch.randn(2, 3, 9, device=device)).mul_(2).sum().backward()
    assert (layer.bias.grad == 12).all()


def test_input_changed_before_backward_is_refused(device):
    x = torch.randn(1, 9, device=device)
    y = toc.nn.DeltaLinear(9, 8, device=device)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_starts_as_nn_linear_does_and_loads_its_weights():
    linear = nn.Linear(5, 3)
    torch.manual_seed(0)
    layer = toc.nn.DeltaLinear(5, 3)
    assert_same(layer.state_dict(), linear.state_dict())
    layer.reset_parameters()
    layer.load_state_dict(linear.state_dict())
    assert_same(layer.weight, linear.weight)
    assert repr(layer) == "DeltaLinear(in_features=5, out_features=3, bias=True, activation='tanh')"


def test_bad_use_names_its_cause(device):
    with pytest.raises(ValueError, match=r"activation must be 'none', 'tanh'.*got 'gelu'"):
        toc.nn.DeltaLinear(2, 2, activation="gelu")
    layer = toc.nn.DeltaLinear(4, 2, device=device)
    with pytest.raises(ValueError, match=r"must have size 4, but it has shape \[4, 2\]"):
        layer(torch.ones(4, 2, device=device))
    with pytest.raises(RuntimeError, match="dtype"):
        layer(torch.ones(4, device=device, dtype=torch.float64))


@pytest.mark.cuda
@pytest.mark.parametrize("inputs", [8452, 8449, pytest.param(1025, marks=pytest.mark.kernels)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_kernels_for_weights_that_fill_the_gpu(dtype, inputs):
    weight = torch.randn(4301, inputs, dtype=dtype, device="cuda") / 100
    state = weight.new_zeros(40, 4301), weight.new_zeros(40, inputs), torch.zeros((), device="cuda")
    expected, previous = weight.double(), 0
    for rows in (13, 16, 40, 9):
        factors = [weight.new_empty(rows, size).normal_() for size in weight.shape]
        y = ops.delta_forward([weight], factors[1], None, 0)
        torch.testing.assert_close(y.double(), factors[1].double() @ expected.T, rtol=0, atol=1e-4)
        grad = factors[0].double().T @ factors[1].double()
        expected, previous = expected - (grad + previous) / 1024, grad
        toc.functional.factored_delta_rule(weight, *factors, *state, lr=1 / 1024)
    torch.testing.assert_close(weight.double(), expected, rtol=0, atol=1e-6)
