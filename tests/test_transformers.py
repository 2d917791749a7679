import gc
import importlib
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from stack_harness import (
    ADAHESSIAN,
    FIRST_ORDER,
    LBFGS,
    ONE_WORKER,
    assert_same_model,
    clip_norm,
    give_scaler,
    groups,
    plain_loop,
    reset_accelerate,
)

import torch_optim_cuda as toc

pytestmark = ONE_WORKER


@pytest.fixture
def hf():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    harness = importlib.import_module("transformers_harness")
    gc.freeze()  # Each run starts with a full collection, which takes longer than the run.
    yield harness
    gc.unfreeze()
    reset_accelerate()


def plain(hf, device, size=1, make=ADAHESSIAN, epochs=1, **options):
    model = hf.language_model(device)
    steps = groups(hf.batches(device), size) * epochs
    _, losses = plain_loop(model, make, steps, loss_of=hf.group_loss, divisor=1, **options)
    return model, losses


def falling(steps):
    return lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / steps)


GENTLE = partial(ADAHESSIAN, lr=0.01, eps=0.1)


@pytest.mark.parametrize(
    ("size", "own", "options", "plain_options"),
    [
        (1, {}, {}, {}),
        (3, {}, {"max_grad_norm": 0.1}, {"clip": clip_norm(0.1)}),
        (3, {"update_each": 2, "n_samples": 2}, {}, {}),
        (2, {}, {"lr_scheduler_type": "linear"}, {"schedule": falling(8)}),
        (2, {}, {"gradient_checkpointing": True}, {}),
        (2, {}, {"bf16": True}, {"precision": "bf16"}),
    ],
)
def test_trainer_matches_a_plain_loop(hf, device, tmp_path, size, own, options, plain_options):
    model, make = hf.language_model(), partial(GENTLE, **own)
    options = options | {"gradient_accumulation_steps": size, "num_train_epochs": 2}
    hf.trainer(model, tmp_path, device, make=make, **options).train()
    assert_same_model(model, plain(hf, device, size, make, 2, **plain_options)[0])


def test_fp16_skips_the_steps_that_overflow(hf, device, tmp_path):
    scaler, expected_scaler = (torch.amp.GradScaler(device, 2.0**19) for _ in range(2))
    model = hf.language_model()
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "max_grad_norm": 0.1}
    options |= {"fp16": True, "lr_scheduler_type": "linear"}
    trainer = hf.trainer(model, tmp_path, device, make=GENTLE, **options)
    give_scaler(trainer.accelerator, scaler)
    trainer.train()
    options = {"clip": clip_norm(0.1), "precision": "fp16", "scaler": expected_scaler}
    options |= {"schedule": falling(8), "schedule_skipped_steps": False}
    assert_same_model(model, plain(hf, device, 2, GENTLE, 2, **options)[0])
    assert scaler.get_scale() == expected_scaler.get_scale()
    assert 0 < trainer.optimizer.state[model.lm_head.weight]["step"] < 8


def test_each_batch_is_recorded_once(hf, device, tmp_path):
    model = hf.language_model()
    options = {"gradient_accumulation_steps": 3, "include_num_input_tokens_seen": "all"}
    trainer = hf.trainer(model, tmp_path, device, make=GENTLE, kind=hf.MixedIn, **options)
    trainer.train()
    expected, losses = plain(hf, device, 3, GENTLE)
    assert_same_model(model, expected)

    def logged(name):
        return [entry[name] for entry in trainer.state.log_history if name in entry]

    assert logged("own") == trainer.records["train"]["loss"] == pytest.approx(losses)
    assert logged("loss") == pytest.approx(list(map(sum, groups(losses, 3))))
    assert trainer.tokens == trainer.state.num_input_tokens_seen == 14 * 8


def test_seq2seq_trainer_matches_a_plain_loop(hf, device, tmp_path):
    model = hf.language_model()
    hf.trainer(model, tmp_path, device, make=GENTLE, kind=hf.ours.Seq2SeqTrainer).train()
    assert_same_model(model, plain(hf, device, 1, GENTLE)[0])


def test_resumes_from_a_checkpoint(hf, device, tmp_path):
    """The Trainer makes the optimizer here, with its two groups."""
    own = {"optimizer_cls_and_kwargs": (toc.AdaHessian, {"lr": 0.01, "update_each": 2})}
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
    options |= {"num_train_epochs": 2, "lr_scheduler_type": "linear", "weight_decay": 0.1}
    make = partial(hf.trainer, make=None, own=own, **options)
    whole, resumed = hf.language_model(), hf.language_model()
    make(whole, tmp_path, device).train()
    make(resumed, tmp_path, device).train(str(tmp_path / "checkpoint-3"))
    assert_same_model(resumed, whole)


@pytest.mark.parametrize("name", FIRST_ORDER)
def test_first_order_optimizers_match_a_plain_loop(hf, device, tmp_path, name):
    """Across a checkpoint, and in the stock Trainer."""
    options = {"gradient_accumulation_steps": 3, "max_grad_norm": 0.5, "kind": hf.stock.Trainer}
    make = partial(hf.trainer, make=FIRST_ORDER[name], save_strategy="epoch", **options)
    make(hf.language_model(), tmp_path, device).train()
    model = hf.language_model()
    make(model, tmp_path, device, num_train_epochs=2).train(resume_from_checkpoint=True)
    expected, _ = plain(hf, device, 3, FIRST_ORDER[name], 2, clip=clip_norm(0.5))
    assert_same_model(model, expected)


def test_default_optimizer_trains_as_in_the_stock_trainer(hf, device, tmp_path):
    models = hf.language_model(), hf.language_model()
    for model, kind in zip(models, (hf.ours.Trainer, hf.stock.Trainer), strict=True):
        hf.trainer(model, tmp_path, device, make=None, kind=kind).train()
    assert_same_model(*models, 0 if device == "cpu" else 1e-6)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (ADAHESSIAN, {}, "integrations.transformers"),
        (ADAHESSIAN, {"gradient_accumulation_steps": 2, "bf16": True}, "integrations.transformers"),
        (ADAHESSIAN, {"fp16": True}, "integrations.transformers"),
        (LBFGS, {}, "Transformers Trainer passes none"),
        (LBFGS, {"warmup_steps": 2, "lr_scheduler_type": "linear"}, "Trainer passes none"),
    ],
)
def test_stock_trainer_is_refused(hf, device, tmp_path, make, options, message):
    model = hf.language_model()
    trainer = hf.trainer(model, tmp_path, device, make=make, kind=hf.stock.Trainer, **options)
    if "fp16" in options:
        give_scaler(trainer.accelerator, torch.amp.GradScaler(device, 4.0))
    with pytest.raises((RuntimeError, TypeError), match=message):
        trainer.train()
    assert_same_model(model, hf.language_model(), 0)


@pytest.mark.parametrize(
    ("engine", "message"),
    [("DEEPSPEED", "DeepSpeed"), ("FSDP", "FSDP1"), ("XLA", "XLA"), ("NO", "DataParallel")],
)
def test_engines_that_cannot_repeat_a_pass_are_refused(hf, tmp_path, engine, message):
    """They cannot start on a CPU, so the accelerator only claims to be one."""
    trainer = hf.trainer(hf.language_model(), tmp_path)
    engine = type(trainer.accelerator.distributed_type)[engine]
    trainer.accelerator = SimpleNamespace(distributed_type=engine, is_fsdp2=False)
    with pytest.raises(RuntimeError, match=f"under {message}"):
        trainer.training_step(torch.nn.DataParallel(trainer.model), hf.batches("cpu")[0])


@pytest.fixture
def finetune(hf, tmp_path):
    """The example's `main`, on a tiny random model whose tokens are letters."""
    from tokenizers import Tokenizer, models

    from examples import finetune

    letters = {sign: index for index, sign in enumerate("? abcdefghijklmnopqrstuvwxyz")}
    tokenizer = Tokenizer(models.BPE(letters, [], unk_token="?"))
    hf.stock.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    hf.language_model().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog " * 40)
    common = ["--model", str(tmp_path), "--text", str(text), "--length", "16"]
    return lambda *arguments: finetune.main([*common, *arguments])


def test_example_lowers_the_held_out_loss(hf, finetune, device, tmp_path, capsys):
    place = ["--cpu"] if device == "cpu" else ["--precision", "fp16"]
    finetune("--steps", "30", "--lr", "0.3", "--save", str(tmp_path / "out"), *place)
    (losses,) = re.findall(r"loss: (\S+) before, (\S+) after", capsys.readouterr().out)
    assert float(losses[1]) < float(losses[0]) - 0.3
    assert hf.stock.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.n_embd == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--length", "1000"], "ten times --length"),
        (["--length", "17"], "at most 16"),
        (["--text", "absent.txt"], "cannot be read"),
    ],
)
def test_example_names_bad_input(finetune, capsys, arguments, message):
    with pytest.raises(SystemExit):
        finetune(*arguments)
    assert message in capsys.readouterr().err
