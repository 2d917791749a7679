import importlib
import pickle
from functools import partial

import pytest
import torch
from stack_harness import (
    ADAHESSIAN,
    FIRST_ORDER,
    LBFGS,
    ONE_WORKER,
    assert_same_model,
    batches,
    classify,
    clip_norm,
    clip_value,
    closure_loop,
    exact_loop,
    groups,
    halving,
    network,
    plain_loop,
    wide_network,
)

pytestmark = ONE_WORKER


@pytest.fixture(scope="module")
def lit():
    pytest.importorskip("lightning")
    return importlib.import_module("lightning_harness")


def plain(device, size=1, make_optimizer=ADAHESSIAN, data=None, epochs=1, model=None, **options):
    """Lightning divides by the full size also in a short last group."""
    model = model or network(device)
    steps = groups(data or batches(device=device), size) * epochs
    _, losses = plain_loop(model, make_optimizer, steps, divisor=size, **options)
    return model, losses


BY_VALUE = {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}


@pytest.mark.parametrize(
    ("size", "options", "plain_options"),
    [
        (1, {}, {}),
        (3, {}, {}),
        (1, {"gradient_clip_val": 0.1}, {"clip": clip_norm(0.1)}),
        (3, BY_VALUE, {"clip": clip_value(0.02)}),
        (2, {"precision": "bf16-mixed"}, {"precision": "bf16"}),
    ],
)
@pytest.mark.parametrize("own", [{}, {"update_each": 3, "n_samples": 2}])
def test_callback_matches_a_plain_loop(lit, device, size, options, plain_options, own):
    make = partial(ADAHESSIAN, **own)
    module = lit.Module(network(), make, halving)
    lit.fit(module, batches(), device, accumulate_grad_batches=size, max_epochs=2, **options)
    expected, _ = plain(device, size, make, epochs=2, schedule=halving, **plain_options)
    assert_same_model(module.network, expected)


def test_curvature_is_that_of_the_whole_unclipped_group(lit, device):
    """The Hessian is diagonal, so every probe gives it exactly."""

    class Quadratic(lit.Module):
        def training_step(self, batch, batch_idx):
            return (batch * self.network.weight.square()).sum() / 2

    module = Quadratic(torch.nn.Linear(2, 1, bias=False), partial(ADAHESSIAN, betas=(0.0, 0.0)))
    data = [torch.tensor([2.0, 10.0]), torch.tensor([4.0, 0.0])] * 3
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "precision": "64-true"}
    (state,) = lit.fit(module, data, device, **options).optimizers[0].state.values()
    assert state["exp_hessian_diag_sq"].sqrt().flatten().tolist() == pytest.approx([3, 5])


def test_fp16_skips_the_steps_that_overflow(lit, device):
    scaler, expected_scaler = (torch.amp.GradScaler(device, 2.0**21) for _ in range(2))
    module = lit.Module(network(), ADAHESSIAN, halving)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": 3}
    trainer = lit.fit(module, batches(), device, scaler=scaler, **options)
    options = {"clip": clip_norm(0.1), "schedule": halving, "precision": "fp16"}
    expected, _ = plain(device, 2, epochs=3, scaler=expected_scaler, **options)
    assert_same_model(module.network, expected)
    assert scaler.get_scale() == expected_scaler.get_scale()
    assert 0 < trainer.optimizers[0].state[module.network[0].weight]["step"] < 12


@pytest.mark.parametrize("n_samples", [1, 3])
def test_each_batch_is_recorded_once(lit, device, n_samples):
    make = partial(ADAHESSIAN, n_samples=n_samples)
    module, counter = lit.Bookkeeper(network(), make), lit.BackwardCounter()
    data = [{"x": x / 2, "y": y} for x, y in batches()]
    trainer = lit.fit(module, data, device, accumulate_grad_batches=3, callbacks=[counter])
    expected, losses = plain(device, 3, make)
    assert_same_model(module.network, expected)
    assert module.losses == module.all.compute().tolist() == pytest.approx(losses)
    logged = {name: value.item() for name, value in trainer.callback_metrics.items()}
    total = sum(losses)
    assert logged == pytest.approx({"summed": total, "last": losses[-1], "metric": total / 7})
    assert module.both.compute()["sum"].item() == pytest.approx(total)
    assert (module.samples, module.total.item()) == (56, pytest.approx(total))
    assert module.calls == {"zero_grad": 3, "before_backward": 7, "step": 3}
    assert counter.before == counter.after == 7


def test_on_after_backward_sees_the_summed_gradient(lit, device):
    norms = []
    for make in (ADAHESSIAN, torch.optim.SGD):
        module = lit.Bookkeeper(network(), partial(make, lr=0.0))
        lit.fit(module, [{"x": x, "y": y} for x, y in batches()], device, accumulate_grad_batches=3)
        norms.append(module.gradient_norms)
    assert norms[0] == pytest.approx(norms[1])


def test_resumes_from_a_checkpoint(lit, device, tmp_path):
    make = partial(ADAHESSIAN, update_each=2)
    fit = partial(lit.fit, data=batches(), device=device, accumulate_grad_batches=3)
    fit(lit.Module(network(noisy=False), make, halving)).save_checkpoint(tmp_path / "a.ckpt")
    module = lit.Module(network(noisy=False), make, halving)
    fit(module, max_epochs=2, ckpt_path=tmp_path / "a.ckpt")
    model = network(device, noisy=False)
    assert_same_model(
        module.network, plain(device, 3, make, epochs=2, model=model, schedule=halving)[0]
    )


def test_training_step_may_skip_a_batch(lit, device):
    class Skipping(lit.Module):
        def training_step(self, batch, batch_idx):
            self.log("seen", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
            return None if batch_idx in (0, 2, 3, 5) else classify(self.network, batch)

    module = Skipping(network())
    trainer = lit.fit(module, batches(), device, accumulate_grad_batches=2)
    expected, data = network(device), batches(device=device)
    plain_loop(expected, ADAHESSIAN, [[data[1]], [data[4]], [data[6]]], divisor=2)
    assert_same_model(module.network, expected)
    assert trainer.callback_metrics["seen"] == 7


def test_batch_without_a_loss_at_the_perturbed_parameters_is_skipped(lit):
    start = network(noisy=False)

    class Touchy(lit.Module):
        def training_step(self, batch, batch_idx):
            unmoved = torch.equal(self.network[0].weight, start[0].weight)
            return classify(self.network, batch) if unmoved else None

    module = Touchy(network(noisy=False))
    with pytest.warns(UserWarning, match="perturbed parameters only"):
        lit.fit(module, batches(2))
    assert_same_model(module.network, start, 0)


def test_learning_rate_finder_and_a_second_fit(lit, tmp_path):
    class Tuned(lit.Module):
        lr = 1.0

    module = Tuned(network(noisy=False))
    trainer = lit.trainer(default_root_dir=tmp_path)
    finder = lit.pl.tuner.Tuner(trainer).lr_find(module, lit.loader(batches()), num_training=5)
    assert len(finder.results["loss"]) == 5
    module = lit.Module(network())
    trainer.fit(module, lit.loader(batches()))
    assert_same_model(module.network, plain("cpu")[0])


def test_weight_averaging_ends_at_the_average(lit):
    """Its last epoch runs forward only, for the sake of batch norm."""
    averaging = lit.pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
    module = lit.Module(network())
    lit.fit(module, batches(2), max_epochs=3, callbacks=[averaging])
    average = averaging._average_model.parameters()
    torch.testing.assert_close(list(module.parameters()), list(average), rtol=0, atol=0)


def test_under_its_other_name(lit):
    twin = pytest.importorskip("pytorch_lightning")

    class Module(twin.LightningModule):
        training_step = lit.Module.training_step

        def configure_optimizers(self):
            return ADAHESSIAN(self.parameters())

    callback = pickle.loads(pickle.dumps(lit.AdaHessianCallback()))
    module = Module()
    module.network = network()
    lit.fit(module, batches(), library=twin, integrated=False, callbacks=[callback])
    assert_same_model(module.network, plain("cpu")[0])


@pytest.mark.parametrize("integrated", [False, True])
@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_optimizers_match_a_plain_loop(lit, device, name, integrated):
    module = lit.Module(wide_network(device), FIRST_ORDER[name], halving)
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "integrated": integrated}
    lit.fit(module, batches(), device, **options)
    options = {"model": wide_network(device), "clip": clip_norm(0.5), "schedule": halving}
    assert_same_model(module.network, plain(device, 3, FIRST_ORDER[name], **options)[0])


@pytest.mark.parametrize("integrated", [False, True])
def test_lbfgs_matches_a_plain_loop_across_a_checkpoint(lit, device, integrated, tmp_path):
    fit = partial(lit.fit, data=batches(2), device=device, integrated=integrated)
    fit(lit.Module(network(noisy=False), LBFGS)).save_checkpoint(tmp_path / "a.ckpt")
    module = lit.Module(network(noisy=False), LBFGS)
    fit(module, max_epochs=2, ckpt_path=tmp_path / "a.ckpt")
    expected = network(device, noisy=False)
    closure_loop(expected, LBFGS, batches(2, device) * 2)
    assert_same_model(module.network, expected)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (ADAHESSIAN, {}, "AdaHessianCallback"),
        (ADAHESSIAN, {"accumulate_grad_batches": 2}, "AdaHessianCallback"),
        (ADAHESSIAN, {"gradient_clip_val": 1e9}, "AdaHessianCallback"),
        (ADAHESSIAN, {"precision": "bf16-mixed"}, "AdaHessianCallback"),
        (ADAHESSIAN, {"scaler": 1.0}, "AdaHessianCallback"),
        (LBFGS, {"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
        (LBFGS, {"gradient_clip_val": 0.1}, "gradient_clip_val"),
        (LBFGS, {"scaler": 1.0}, "needs a closure.*16-mixed"),
    ],
)
def test_what_would_be_wrong_is_refused(lit, device, make, options, message):
    if "scaler" in options:
        options = {"scaler": torch.amp.GradScaler(device, options["scaler"])}
    module = lit.Module(network(noisy=False), make)
    with pytest.raises((RuntimeError, TypeError), match=f"(?s){message}"):
        lit.fit(module, batches(), device, integrated=False, **options)
    assert_same_model(module.network, network(noisy=False), 0)


@pytest.mark.parametrize(
    "hook", ["on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"]
)
def test_lbfgs_refuses_clipping_in_a_hook(lit, device, hook):
    def clip(self, *_, **__):
        clip_norm(0.1)(self.parameters())

    module = type("Clipping", (lit.Module,), {hook: clip})(network(noisy=False), LBFGS)
    with pytest.raises(RuntimeError, match="clips the gradient"):
        lit.fit(module, batches(), device)
    assert_same_model(module.network, network(noisy=False), 0)


def test_lbfgs_refuses_accumulation_that_starts_late(lit):
    late = lit.pl.callbacks.GradientAccumulationScheduler({1: 2})
    with pytest.raises(RuntimeError, match="accumulate_grad_batches"):
        lit.fit(lit.Module(network(noisy=False), LBFGS), batches(3), callbacks=[late], max_epochs=2)


@pytest.mark.parametrize("integrated", [False, True])
@pytest.mark.parametrize("source", ["closure", "accumulate", "graph"])
def test_manual_optimization(lit, device, source, integrated):
    def take_step(optimizer, closure):
        if source == "closure":
            optimizer.step(closure)
            return
        optimizer.zero_grad()
        optimizer.accumulate(closure) if source == "accumulate" else closure(create_graph=True)
        optimizer.step()

    module = lit.Manual(network(), take_step)
    lit.fit(module, batches(), device, integrated=integrated)
    expected, data = network(device), batches(device=device)
    if source == "closure":
        closure_loop(expected, ADAHESSIAN, data)
    elif source == "accumulate":
        plain_loop(expected, ADAHESSIAN, groups(data, 1))
    else:
        exact_loop(expected, groups(data, 1))
    assert_same_model(module.network, expected)


def test_step_that_draws_its_own_batches_is_refused(lit):
    class Drawing(lit.Module):
        def training_step(self, dataloader_iter):
            return classify(self.network, next(dataloader_iter)[0])

    with pytest.raises(RuntimeError, match="dataloader_iter"):
        lit.fit(Drawing(network()), batches())


@pytest.mark.parametrize(
    ("name", "message"), [("DeepSpeedStrategy", "DeepSpeed"), ("FSDPStrategy", "FSDP1")]
)
def test_strategies_that_own_the_gradients_are_refused(lit, name, message):
    """The real ones cannot start without a GPU, so one device stands in under their names."""
    assert hasattr(lit.pl.strategies, name)
    strategy = type(name, (lit.pl.strategies.SingleDeviceStrategy,), {})()
    with pytest.raises(RuntimeError, match=f"under {message}"):
        lit.fit(lit.Module(network()), batches(), strategy=strategy)
