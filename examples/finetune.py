"""Fine-tunes distilgpt2 with AdaHessian through the Transformers Trainer, with fused attention.

    python -m examples.finetune
    torchrun --nproc-per-node 2 -m examples.finetune

The text is Python's language reference, unless --text names a file. Its last tenth is held out.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

import torch_optim_cuda as toc
from examples.options import positive
from examples.text import python_reference, read_text


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--text", type=Path, help="a text file to learn from")
    add("--encoding", default="utf-8", help="of the text file")
    add("--steps", type=positive, default=20)
    add("--batch-size", type=positive, default=2, help="for each micro-batch and rank")
    add("--micro-batches", type=positive, default=1, help="for each step")
    add("--length", type=positive, default=64, help="tokens in a sequence")
    add("--held-out", type=positive, default=16, help="the most sequences to evaluate on")
    add("--lr", type=float, default=0.1)
    add("--precision", choices=("float32", "bf16", "fp16"), default="float32")
    add("--cpu", action="store_true", help="even if there is a GPU")
    add("--save", type=Path, help="a folder for the trained model")
    return parser


def split(tokens: list[int], length: int, most_held_out: int) -> list[list[dict[str, Tensor]]]:
    """Sequences to train on, and sequences from the last tenth."""
    if length < 2:
        raise ValueError("--length must be at least 2, since a token predicts the next")
    if (count := len(tokens) // length) < 10:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs ten times --length")
    rows = torch.tensor(tokens[: count * length]).view(count, length)
    trained, held_out = rows[: -(count // 10)], rows[-(count // 10) :]
    held_out = held_out[:: max(len(held_out) // most_held_out, 1)][:most_held_out]
    return [[{"input_ids": row, "labels": row} for row in part] for part in (trained, held_out)]


def main(argv: list[str] | None = None) -> None:
    options = parser().parse_args(argv)
    set_seed(0)
    try:
        text = read_text(options.text, options.encoding) if options.text else python_reference()
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        tokens = tokenizer(text, verbose=False)["input_ids"]
        trained, held_out = split(tokens, options.length, options.held_out)
        # By default a GPU run fetches kernels from the hub, and so fails offline.
        model = AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation="sdpa", use_kernels=False
        )
        if options.length > (most := getattr(model.config, "max_position_embeddings", len(tokens))):
            raise ValueError(f"--length must be at most {most} for this model")
    except (OSError, ValueError) as error:
        parser().error(str(error))

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            per_device_eval_batch_size=options.batch_size,
            gradient_accumulation_steps=options.micro_batches,
            warmup_steps=options.steps // 10,
            bf16=options.precision == "bf16",
            fp16=options.precision == "fp16",
            use_cpu=options.cpu or not torch.cuda.is_available(),
            ddp_find_unused_parameters=False,
            logging_steps=10,
            save_strategy="no",
        )
        trainer = toc.integrations.transformers.Trainer(
            model,
            arguments,
            train_dataset=trained,
            eval_dataset=held_out,
            optimizer_cls_and_kwargs=(toc.AdaHessian, {"lr": options.lr}),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.3f} before, {after:.3f} after")
        if options.save:
            model.save_pretrained(options.save)
            tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
