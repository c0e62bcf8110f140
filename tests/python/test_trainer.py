"""A run of Hugging Face's Trainer moves to fusestep in its warm-up, and back in its decay."""

import json

import peft
import pytest
import torch
import transformers
from convert_checkpoint import main
from safetensors.torch import load_file
from support import case_tensors, fusestep, resume

STEPS, WARMUP, LEAVES, RETURNS = 15, 7, 5, 10
RATE, DECAY = 0.01, 0.1
SCALER = {"init_scale": 256.0, "growth_interval": 3}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Eleven layers, since "10" sorts before "2" in a safetensors file."""
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=11, n_head=2)
    config.update(
        {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 8}
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("base")
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def run_trainer(base, folder, lora, optim, overflows, resume_from=None):
    """Gives the trainer, and each step's gradients as the backward pass left them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(0)
    if lora is not None:
        config = peft.LoraConfig(
            r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, **lora
        )
        model = peft.get_peft_model(model, config)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        warmup_steps=WARMUP,
        lr_scheduler_type="cosine",
        learning_rate=RATE,
        weight_decay=DECAY,
        max_grad_norm=0.1,
        optim=optim,
        per_device_train_batch_size=2,
        save_steps=LEAVES,
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": x, "labels": x} for x in torch.randint(32, (14, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    # What `fp16=True` sets up, which needs a GPU.
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", **SCALER)
    trainer.accelerator.unscale_gradients = lambda: trainer.accelerator.scaler.unscale_(
        trainer.optimizer.optimizer
    )
    grads = [{} for _ in range(STEPS)]

    def watch(name, param):
        def record(param):
            if trainer.state.global_step in overflows:
                param.grad.fill_(torch.inf)
            grads[trainer.state.global_step][name] = param.grad.clone()

        param.register_post_accumulate_grad_hook(record)

    for name, param in model.named_parameters():
        if param.requires_grad:
            watch(name.replace(".default", ""), param)
    trainer.train(resume_from_checkpoint=resume_from)
    return trainer, grads


# With a fused optimizer, the Trainer's schedule moves on in a skipped step and ours does not.
@pytest.mark.parametrize(
    ("lora", "optim", "overflows", "device"),
    [
        ({}, "adamw_torch_fused", {3}, "software"),
        ({"bias": "lora_only"}, "adamw_torch", {3, 7}, "cpu"),
        (None, "adamw_torch", {7}, "cpu"),
    ],
)
def test_a_detour_ends_as_the_unbroken_run(
    base, tmp_path, lora, optim, overflows, device
):
    unbroken, grads = run_trainer(base, tmp_path / "a", lora, optim, overflows)
    left, back = tmp_path / f"a/checkpoint-{LEAVES}", tmp_path / "back"
    checkpoint = tmp_path / "run.safetensors"

    main(["from-torch", str(left), str(checkpoint)])
    tensors = case_tensors(grads[0])
    for tensor in (x for x in tensors if len(x["shape"]) == 1):
        tensor["options"] = {"weight_decay": 0}
    segments = [
        {"linear": {"steps": WARMUP, "from": 0, "to": 1}},
        {"cosine": {"steps": STEPS - WARMUP, "from": 1, "to": 0}},
    ]
    case = {
        "optimizer": {"rule": "adamw", "lr": RATE, "weight_decay": DECAY},
        "schedule": {"segments": segments},
        "max_grad_norm": 0.1,
        "loss_scale": SCALER,
        "tensors": tensors,
        "steps": [{"grads": step} for step in grads[LEAVES:RETURNS]],
    }
    resume(checkpoint, case, device)
    assert fusestep("inspect", checkpoint)["progress"]["skipped_steps"] == len(
        overflows
    )
    main(["to-torch", str(checkpoint), str(back), "--like", str(left)])

    there = tmp_path / f"a/checkpoint-{RETURNS}"
    for file in ("scaler.pt", "scheduler.pt"):
        got, want = (torch.load(folder / file) for folder in (back, there))
        assert got.pop("_last_lr", 0) == pytest.approx(want.pop("_last_lr", 0))
        assert got == want
    got, want = (
        json.loads((x / "trainer_state.json").read_text()) for x in (back, there)
    )
    assert (got["global_step"], got["epoch"]) == (RETURNS, pytest.approx(want["epoch"]))

    resumed, _ = run_trainer(base, tmp_path / "b", lora, optim, overflows, str(back))
    assert resumed.state.global_step == STEPS
    file = f"checkpoint-{STEPS}/{'' if lora is None else 'adapter_'}model.safetensors"
    got, want = (load_file(tmp_path / run / file) for run in "ba")
    torch.testing.assert_close(got, want, rtol=0, atol=RATE / 1000)
    got, want = (x.optimizer.state_dict()["state"] for x in (resumed, unbroken))
    for index, state in want.items():
        for kind, array in state.items():
            error = (got[index][kind] - array).abs().max()
            assert error <= 1e-4 * array.abs().max(), (index, kind)
