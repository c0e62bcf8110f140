"""State reaches the right tensor from files as they are saved, or is refused."""

import argparse

import pytest
import torch
from convert_checkpoint import from_torch, main
from safetensors.torch import load_file
from support import fusestep, manifest, train
from torch import nn, optim


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def twins():
    """Each tensor has another of its shape."""
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def stepped(model, params, rule=optim.AdamW, **options):
    optimizer = rule(params, **options)
    train(optimizer, list(model.parameters()), range(2))
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, optimizer


def assert_holds(path, model, optimizer):
    arrays = load_file(path)
    for name, param in model.named_parameters():
        assert arrays[f"weights/{name}"].equal(param)
        assert arrays[f"exp_avg/{name}"].equal(optimizer.state[param]["exp_avg"])
    assert fusestep("inspect", path)["progress"]["applied_steps"] == 2


def frozen_in(path):
    return [x["name"] for x in fusestep("inspect", path)["tensors"] if x["frozen"]]


@pytest.mark.parametrize("form", ["text", "name", "name alone", "name and list"])
def test_state_is_found_under_any_kind_of_key(form, path):
    model = twins()
    named = list(model.named_parameters())[::-1]
    run, optimizer = stepped(model, named)
    [group], state = run["optimizer"]["param_groups"], run["optimizer"]["state"]
    keys = map(str, state) if form == "text" else group["param_names"]
    run["optimizer"]["state"] = dict(reversed(list(zip(keys, state.values()))))
    if form == "name alone":
        del group["param_names"]
    if form == "name and list":
        group["params"] = group.pop("param_names")
    from_torch(run, "AdamW", path)
    assert_holds(path, model, optimizer)


def test_state_that_would_be_dropped_is_refused(path):
    model = twins()
    run, _ = stepped(model, model.named_parameters())
    state = run["optimizer"]["state"]
    state[0]["slow_buffer"] = torch.zeros(2, 2)
    with pytest.raises(ValueError, match="has the state .*slow_buffer"):
        from_torch(run, "adamw", path)
    state[9] = state.pop(0)
    with pytest.raises(ValueError, match="belongs to no parameter"):
        from_torch(run, "adamw", path)


def test_without_names_only_tensors_that_cannot_be_swapped_are_matched(path):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    run, optimizer = stepped(model, list(model.parameters())[::-1])
    from_torch(run, None, path)
    assert_holds(path, model, optimizer)

    model = twins()
    run, optimizer = stepped(model, [*model[1].parameters(), *model[0].parameters()])
    with pytest.raises(
        ValueError, match="'0.weight' and '1.weight' have the same shape"
    ):
        from_torch(run, None, path)
    from_torch(run, None, path, ["1.weight", "1.bias", "0.weight", "0.bias"])
    assert_holds(path, model, optimizer)


def test_the_models_order_passes_over_buffers_and_ties_but_never_guesses(path):
    model = nn.Sequential(*twins(), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model[3].weight = model[0].weight
    params = list(model.parameters())
    groups = [{"params": [x for x in params if x.dim() == dim]} for dim in (2, 1)]
    run, optimizer = stepped(model, groups)
    from_torch(run, None, path, model_order=True)
    assert_holds(path, model, optimizer)

    model = twins()
    run, _ = stepped(model, model[1].parameters())
    with pytest.raises(ValueError, match="could be '0.weight' or '1.weight'"):
        from_torch(run, None, path, model_order=True)


def test_wrong_names_and_values_are_refused(path):
    model = {name: torch.zeros(2) for name in ("frozen", "a", "b")}
    run = {
        "model": model,
        "optimizer": optim.Adam([model["a"], model["b"]]).state_dict(),
    }
    for names in (["frozen", "a", "b"], ["a", "a"], ["a"]):
        with pytest.raises(ValueError, match="one name for each of the 2"):
            from_torch(run, "adam", path, names)
    model["b"][1] = torch.nan
    with pytest.raises(ValueError, match="'b' has .* in its weights"):
        from_torch(run, "adam", path, ["a", "b"])
    run["optimizer"]["param_groups"][0]["param_names"] = ["b", "a"]
    with pytest.raises(ValueError, match="differ from those in the file"):
        from_torch(run, "adam", path, ["a", "b"])
    assert not path.exists()


@pytest.mark.parametrize(
    ("in_model", "in_optimizer"),
    [("_orig_mod.", ""), ("", "_orig_mod."), ("_orig_mod.",) * 2, ("", "module.")],
)
def test_wrappers_prefixes_are_taken_off(in_model, in_optimizer, path):
    model = twins()
    named = [(in_optimizer + name, x) for name, x in model.named_parameters()]
    run, optimizer = stepped(model, named)
    weights = {in_model + name: x for name, x in run["model"].items()}
    saved = {"model_state_dict": weights, "optimizer_state_dict": run["optimizer"]}
    from_torch(saved | {"epoch": 3, "loss": torch.ones(())}, None, path)
    assert_holds(path, model, optimizer)


def test_parameters_that_were_frozen_stay_so(path):
    model = twins()
    model[0].requires_grad_(False)
    run, optimizer = stepped(model, model.named_parameters())
    from_torch(run, None, path)
    assert frozen_in(path) == ["0.weight", "0.bias"]

    model[1].bias.requires_grad_(False)
    train(optimizer, list(model.parameters()), range(1))
    run["optimizer"] = optimizer.state_dict()
    with pytest.raises(ValueError, match="'1.bias' has taken 2 of 3 steps"):
        from_torch(run, None, path)
    from_torch(run, None, path, frozen=["1.bias"])
    assert frozen_in(path) == ["1.bias"]
    from_torch(run | {"model": model.state_dict(keep_vars=True)}, None, path)
    assert frozen_in(path) == ["0.weight", "0.bias", "1.bias"]


@pytest.mark.parametrize("rule", [optim.AdamW, optim.SGD])
def test_the_rate_before_the_schedule_the_position_and_the_scaler_travel(rule, path):
    model = twins()
    optimizer = rule(model.named_parameters(), lr=0.1)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    train(optimizer, list(model.parameters()), range(6), scheduler)
    scaler = torch.amp.GradScaler("cpu", init_scale=512, growth_interval=7).state_dict()
    run = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    run |= {"sched": scheduler.state_dict(), "amp": scaler | {"_growth_tracker": 3}}
    from_torch(run, None, path)

    [group], progress = manifest(path)["groups"], fusestep("inspect", path)["progress"]
    assert group["initial_lr"] == 0.1
    assert group["rule"]["lr"] == pytest.approx(0.0146447, rel=1e-5)
    assert (progress["applied_steps"], progress["schedule_steps"]) == (6, 6)
    assert (progress["loss_scale"], progress["good_steps"]) == (512, 3)
    assert manifest(path)["scaler"]["growth_interval"] == 7


def touch(path):
    path.touch()


class Touch:
    """Unpickling this in full creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return touch, (self.path,)


class AttributeDict(dict):
    pass


def test_a_lightning_file_converts_without_running_its_pickles(path, tmp_path, capsys):
    model = nn.ModuleDict({"net": twins()})
    run, optimizer = stepped(model, model["net"].named_parameters())
    settings = AttributeDict(args=argparse.Namespace(data=tmp_path), lr=0.1)
    saved = {
        "global_step": 2,
        "pytorch-lightning_version": "2.6.6",
        "state_dict": run["model"],
        "optimizer_states": [run["optimizer"]],
        "lr_schedulers": [],
        "hyper_parameters": settings,
        "callbacks": {"touch": Touch(tmp_path / "touched")},
    }
    ckpt, back = str(tmp_path / "last.ckpt"), str(tmp_path / "back.ckpt")
    torch.save(saved, ckpt)
    main(["from-torch", ckpt, str(path)])
    assert_holds(path, model, optimizer)

    with pytest.raises(SystemExit):
        main(["to-torch", str(path), back, "--like", ckpt])
    assert "--trust-pickle" in capsys.readouterr().err
    assert sorted(x.name for x in tmp_path.iterdir()) == ["last.ckpt", path.name]
    main(["to-torch", str(path), back, "--like", ckpt, "--trust-pickle"])
    assert torch.load(back, weights_only=False)["hyper_parameters"] == settings


def test_the_input_is_never_overwritten(tmp_path, capsys):
    model, file = twins(), tmp_path / "run.pt"
    torch.save(stepped(model, model.named_parameters())[0], file)
    before = file.read_bytes()
    with pytest.raises(SystemExit):
        main(["from-torch", str(file), str(file), "--rule", "AdamW"])
    assert "overwrite" in capsys.readouterr().err
    assert file.read_bytes() == before
