"""Finite-difference AdaHessian in the Transformers Trainer."""

from functools import partial
from typing import Any

from torch import nn

from ._extras import require
from ._passes import Passes, find_adahessian, refuse

require("transformers", "transformers", "accelerate")

import transformers  # noqa: E402

__all__ = ["AdaHessianMixin", "Seq2SeqTrainer", "Trainer"]

_REFUSED_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


class AdaHessianMixin:
    """Lets AdaHessian measure each batch's curvature: `class Mine(AdaHessianMixin, SomeTrainer)`.

    The `training_step` of the classes after it runs at least twice for a batch, but its logs and
    counts count once. With another optimizer, the trainer is unchanged.
    """

    def training_step(self: Any, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        step = partial(super().training_step, model, inputs, *args, **kwargs)  # type: ignore[misc]
        if (optimizer := find_adahessian(self.optimizer)) is None:
            return step()
        _check(self, model)
        if hasattr(model, "set_requires_gradient_sync"):
            # FSDP2 would hold a micro-batch's gradient back, and add the passes together.
            model.set_requires_gradient_sync(True)  # type: ignore[operator]
        passes = Passes()
        with passes.deferring((self, "log")):
            passes.snapshot.keep_batch(inputs)
            passes.snapshot.keep_attributes(self)
            return passes.accumulate(optimizer, model, step)


def _check(trainer: Any, model: nn.Module) -> None:
    engine = trainer.accelerator.distributed_type.name
    if engine in _REFUSED_ENGINES:
        refuse(_REFUSED_ENGINES[engine])
    if engine == "FSDP" and not trainer.accelerator.is_fsdp2:
        refuse("FSDP1")
    if transformers.utils.is_sagemaker_mp_enabled():
        refuse("SageMaker's model parallelism")
    if isinstance(model, nn.DataParallel):  # The other GPUs would not repeat their dropout.
        refuse("DataParallel, which the Trainer picks when one process sees several GPUs")


class Trainer(AdaHessianMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which can also train with AdaHessian."""


class Seq2SeqTrainer(AdaHessianMixin, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """`transformers.Seq2SeqTrainer`, which can also train with AdaHessian."""
