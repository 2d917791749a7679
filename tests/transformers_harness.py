"""Imports Transformers, so tests load it through a fixture."""

from collections import defaultdict

import torch
import transformers
from safetensors.torch import save_file
from stack_harness import ADAHESSIAN

import torch_optim_cuda as toc

ours = toc.integrations.transformers
stock = transformers
VOCABULARY = 32


def language_model(device="cpu"):
    torch.manual_seed(1)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": VOCABULARY}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")
    return model.to(device)


def llama():
    """It has no dropout, which would differ between ranks."""
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.AutoModelForCausalLM.from_config(config)


def sharded_llama(folder, count):
    """Under FSDP2. `save_pretrained` would write on the first rank only."""
    whole = llama()
    whole.config.save_pretrained(folder)
    save_file(whole.state_dict(), f"{folder}/model.safetensors")
    sharding = transformers.distributed.DistributedConfig(fsdp_size=count)
    # On a GPU it would otherwise download kernels.
    options = {"distributed_config": sharding, "use_kernels": False}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def sequences(count=14):
    """Each has its own number of labels, so the micro-batches weigh differently."""
    generator = torch.Generator().manual_seed(2)
    rows = torch.randint(VOCABULARY, (count, 8), generator=generator)
    labels = rows.masked_fill(torch.arange(8) <= torch.arange(count).unsqueeze(1) % 5, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(rows, labels, strict=True)]


def batches(device, size=2, count=14):
    loader = torch.utils.data.DataLoader(sequences(count), size)
    return [{name: value.to(device) for name, value in batch.items()} for batch in loader]


class SeedsEachStep(transformers.TrainerCallback):
    """The Trainer's own draws, between epochs, would shift the dropout against a plain loop's."""

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(0)


def group_loss(model, batch, group):
    """The batch's share of the mean over the group's labels."""
    if batch is group[0]:
        torch.manual_seed(0)
    count = sum((other["labels"][:, 1:] != -100).sum() for other in group)
    return model(**batch, num_items_in_batch=count).loss


class Bookkeeping(transformers.Trainer):
    """Records each batch in the ways that subclasses commonly do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.tokens, self.records = 0, {"train": defaultdict(list)}

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.tokens += inputs["input_ids"].numel()
        inputs["moved"] = inputs.pop("labels")
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, **options):
        inputs["labels"] = inputs.pop("moved")
        loss = super().compute_loss(model, inputs, **options)
        self.records["train"]["loss"].append(loss.item())
        self.log({"own": loss.item()})
        return loss


class MixedIn(ours.AdaHessianMixin, Bookkeeping):
    pass


def trainer(
    model, folder, device="cpu", *, make=ADAHESSIAN, kind=ours.Trainer, count=14, own=(), **options
):
    defaults = {
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": 2,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    training = stock.Seq2SeqTrainingArguments(folder, **defaults | options)
    optimizers = (make and make(model.to(training.device).parameters()), None)
    data = sequences(count)
    extras = {"optimizers": optimizers, "callbacks": [SeedsEachStep()]} | dict(own)
    return kind(model, training, train_dataset=data, **extras)
