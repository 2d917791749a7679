"""Imports Lightning, so tests load it through a fixture."""

from collections import Counter

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from stack_harness import ADAHESSIAN, classify, loss_fn
from torchmetrics import CatMetric, MeanMetric, MetricCollection, SumMetric

import torch_optim_cuda as toc

AdaHessianCallback = toc.integrations.lightning.AdaHessianCallback


class Module(pl.LightningModule):
    def __init__(self, network, make_optimizer=ADAHESSIAN, schedule=None):
        super().__init__()
        self.network, self.make_optimizer, self.schedule = network, make_optimizer, schedule

    def training_step(self, batch, batch_idx):
        return classify(self.network, batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        if self.schedule is None:
            return optimizer
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]


class Bookkeeper(Module):
    """Records each batch in every way that a training step commonly does."""

    def __init__(self, *args):
        super().__init__(*args)
        self.mean, self.all = MeanMetric(), CatMetric()
        self.both = MetricCollection({"sum": SumMetric(), "mean": MeanMetric()})
        self.losses, self.calls, self.samples = [], Counter(), 0
        self.total = torch.zeros(())
        self.gradient_norms = []

    def on_train_start(self):
        self.aliases = self.network.state_dict()

    def training_step(self, batch, batch_idx):
        x, y = batch["x"].mul_(2), batch.pop("y")
        loss = loss_fn(self.network(x), y)
        self.log("summed", loss, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        self.log_dict({"last": loss})
        self.mean(loss)
        self.log("metric", self.mean, on_step=False, on_epoch=True, batch_size=1)
        self.all.update(loss)
        self.both.update(loss)
        self.losses.append(loss.item())
        self.samples += len(y)
        self.total += loss.item()
        return {"loss": loss, "extra": loss.item()}

    def on_before_zero_grad(self, optimizer):
        self.calls["zero_grad"] += 1

    def on_before_backward(self, loss):
        self.calls["before_backward"] += 1

    def on_after_backward(self):
        self.gradient_norms.append(self.network[0].weight.grad.norm().item())

    def on_before_optimizer_step(self, optimizer):
        self.calls["step"] += 1

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert outputs["extra"] == self.losses[-1]


class BackwardCounter(pl.Callback):
    before = after = 0

    def on_before_backward(self, *_):
        self.before += 1

    def on_after_backward(self, *_):
        self.after += 1


class Manual(Module):
    def __init__(self, network, take_step, *args):
        super().__init__(network, *args)
        self.automatic_optimization, self.take_step = False, take_step

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()

        def closure(**options):
            optimizer.zero_grad()
            loss = classify(self.network, batch)
            self.manual_backward(loss, **options)
            return loss

        self.take_step(optimizer, closure)


class RunningRanks(LightningEnvironment):
    """Lightning starts no processes, and finds their group initialised."""

    creates_processes_externally = True
    global_rank = local_rank = staticmethod(torch.distributed.get_rank)
    main_port = 0


def trainer(device="cpu", *, integrated=True, callbacks=(), scaler=None, library=pl, **options):
    if scaler:  # precision="16-mixed" would mean bfloat16 on the CPU.
        options["plugins"] = MixedPrecision("16-mixed", device, scaler)
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    defaults = dict.fromkeys(quiet, False) | {"accelerator": device, "devices": 1, "max_epochs": 1}
    callbacks = [*callbacks, *[AdaHessianCallback()] * integrated]
    return library.Trainer(callbacks=callbacks, **defaults | options)


def loader(data):
    # Its own generator, so that starting an epoch does not shift the dropout.
    return torch.utils.data.DataLoader(data, batch_size=None, generator=torch.Generator())


def fit(module, data, device="cpu", *, ckpt_path=None, **options):
    fitted = trainer(device, **options)
    fitted.fit(module, loader(data), ckpt_path=ckpt_path)
    return fitted
