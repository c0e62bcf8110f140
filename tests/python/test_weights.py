"""Weights come from the files that transformers saves, and it opens the export."""

import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FUSESTEP

EXAMPLE = Path(FUSESTEP).parent / "examples/weights"
# What the example's two steps leave of a weight, and of its average.
SHRUNK, AVERAGED = 0.99**2, (0.99 + 0.99**2) / 2
GPT2 = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)
RESNET = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])


def run_example(*arguments):
    done = subprocess.run(
        [EXAMPLE, *arguments], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def randomized(model):
    torch.manual_seed(0)
    for array in model.state_dict().values():
        array.copy_(torch.rand(array.shape) + 1)
    return model


def assert_opens_as(kind, folder, model, factor, rtol=1e-6):
    opened, found = kind.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(found.values()), found
    expected = {
        name: x.float() * factor if name.endswith("weight") else x
        for name, x in model.state_dict().items()
    }
    torch.testing.assert_close(
        opened.state_dict(), expected, rtol=rtol, atol=0, check_dtype=False
    )
    return opened


@pytest.mark.parametrize("device", [[], ["--cpu"]])
def test_a_sharded_bare_model_comes_back_with_a_tied_head(device, tmp_path):
    model = randomized(transformers.GPT2LMHeadModel(GPT2)).half()
    model.transformer.save_pretrained(tmp_path / "in", max_shard_size="2KB")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 2
    run_example(tmp_path / "in", tmp_path / "out", "--prefix", "transformer.", *device)
    opened = assert_opens_as(
        transformers.GPT2LMHeadModel, tmp_path / "out", model, SHRUNK
    )
    assert opened.lm_head.weight is opened.transformer.wte.weight


@pytest.mark.parametrize("device", [[], ["--cpu"]])
def test_an_average_replaces_its_base_and_keeps_the_buffers(device, tmp_path):
    model = randomized(transformers.ResNetModel(RESNET))
    model.save_pretrained(tmp_path)
    run_example(tmp_path, tmp_path, "--average", *device)
    assert_opens_as(transformers.ResNetModel, tmp_path, model, AVERAGED)


def test_every_float_type_has_pytorchs_values(tmp_path):
    small = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]
    codes = torch.arange(256).to(torch.uint8)
    arrays = {
        name: codes.clone().view(getattr(torch, f"float8_{name}")) for name in small
    }
    # This leaves out what is not finite, and the ends of the range of f32.
    arrays = {
        name: codes[(x.float() == 0) | (x.float().abs().log10().abs() < 30)].view(
            x.dtype
        )
        for name, x in arrays.items()
    }
    for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16):
        arrays[str(dtype)] = torch.randn(100, dtype=torch.float64).to(dtype)
    save_file(arrays, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    run_example(tmp_path, tmp_path, "--train", "", "--cpu")
    expected = {name: x.float() * SHRUNK for name, x in arrays.items()}
    got = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(got, expected, rtol=1e-6, atol=0)
