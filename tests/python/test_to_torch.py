"""The way back gives PyTorch the optimizer that it had."""

import pytest
import torch
from conversion.checkpoint import Checkpoint
from convert_checkpoint import from_torch, load_into, main, to_torch
from support import case_tensors, fusestep, resume, train
from torch import nn, optim
from torch.optim import lr_scheduler

SCHEDULERS = {
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 12),
    "restarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 2, 2),
    "sequence": lambda x: lr_scheduler.SequentialLR(
        x,
        [
            lr_scheduler.LinearLR(x, 0.25, 1, 3),
            lr_scheduler.CosineAnnealingWarmRestarts(x, 3),
        ],
        [4],
    ),
    "chain": lambda x: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ExponentialLR(x, 0.9), lr_scheduler.MultiStepLR(x, [4, 8])]
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def state_dicts(**parts):
    return {key: part.state_dict() for key, part in parts.items()}


def test_groups_come_back_as_they_were_even_after_a_detour(path):
    def start():
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4).bfloat16())
        groups = [{"params": []}, {"params": model.parameters(), "name": "mixed"}]
        optimizer = optim.AdamW(groups, lr=0.1, fused=True)
        return model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.5)

    model, optimizer, scheduler = start()
    train(optimizer, list(model.parameters()), range(2), scheduler)
    from_torch(state_dicts(model=model, optimizer=optimizer), None, path)
    direct = to_torch(path)
    tensors = case_tensors(model.state_dict())
    case = {
        "optimizer": {"rule": "adamw", "lr": 0.025},
        "tensors": tensors,
        "steps": [],
    }
    resume(path, case)

    for run in (direct, to_torch(path)):
        groups = run["optimizer"]["param_groups"]
        assert [
            {key: x for key, x in group.items() if key != "param_names"}
            for group in groups
        ] == optimizer.state_dict()["param_groups"]
        model, resumed, _ = start()
        resumed.load_state_dict(run["optimizer"])
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model[0](torch.ones(2)).sum()).backward()
        scaler.step(resumed)
        assert resumed.state[model[0].weight]["step"] == 3


@pytest.mark.parametrize(
    "decay",
    [
        "constant",
        {"linear": {"steps": 5, "end_factor": 0.1}},
        {"cosine": {"steps": 5, "end_factor": 0.1}},
        {"exponential": {"gamma": 0.7}},
    ],
)
def test_the_rate_is_the_one_of_fusesteps_next_step(decay, path):
    model = nn.Linear(1, 2)
    from_torch(
        state_dicts(model=model, optimizer=optim.SGD(model.parameters())), None, path
    )
    case = {
        "optimizer": {"rule": "sgd", "lr": 0.1},
        "schedule": {"warmup_steps": 3, "decay": decay},
        "tensors": case_tensors(model.state_dict()),
        "steps": [{}],
    }
    resume(path, case)
    for _ in range(9):
        [group] = to_torch(path)["optimizer"]["param_groups"]
        as_in_version_1 = Checkpoint.read(path)
        del as_in_version_1.manifest["schedule_factor"]
        assert group["lr"] == pytest.approx(0.1 * as_in_version_1.rate_factor())
        assert group["lr"] == pytest.approx(resume(path, case)["report"]["lr"])
        assert group["initial_lr"] == 0.1


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("way", ["like", "load_into"])
def test_a_scheduler_is_moved_on_to_the_checkpoint(kind, way, path, tmp_path):
    def run_for(steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        optimizer = optim.AdamW(model.named_parameters(), lr=0.1)
        scheduler = SCHEDULERS[kind](optimizer)
        train(optimizer, list(model.parameters()), range(steps), scheduler)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    from_torch(state_dicts(**run_for(6)), None, path)
    parts = run_for(0)
    if way == "like":
        early, back = str(tmp_path / "early.pt"), str(tmp_path / "back.pt")
        torch.save(state_dicts(**run_for(2)), early)
        main(["to-torch", str(path), back, "--like", early])
        for key, state in torch.load(back).items():
            parts[key].load_state_dict(state)
    else:
        load_into(path, **parts)
    model, optimizer, scheduler = parts.values()
    train(optimizer, list(model.parameters()), range(6, 11), scheduler)
    expected = run_for(11)["model"].state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_load_into_goes_by_name_and_keeps_the_optimizers_own_switches(path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = optim.AdamW(model.named_parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=5)
    train(optimizer, list(model.parameters()), range(2))
    from_torch(state_dicts(model=model, optimizer=optimizer, scaler=scaler), None, path)

    other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    swapped = optim.AdamW([*other[1].parameters(), *other[0].parameters()], fused=True)
    resumed_scaler = torch.amp.GradScaler("cpu")
    load_into(path, nn.ModuleDict({"_orig_mod": other}), swapped, scaler=resumed_scaler)
    for old, new in zip(model.parameters(), other.parameters()):
        assert new.equal(old)
        torch.testing.assert_close(swapped.state[new], optimizer.state[old])
    assert swapped.param_groups[0]["fused"]
    assert resumed_scaler.state_dict() == scaler.state_dict()

    with pytest.raises(ValueError, match=r"only one of the two has \['0.bias'"):
        load_into(path, other, optim.AdamW(other[1].parameters()))
    with pytest.raises(ValueError, match="not adamw"):
        load_into(path, other, optim.RMSprop(other.parameters()))
    with pytest.raises(ValueError, match="not adamw"):
        load_into(path, other, optim.RAdam(other.parameters()))
    checkpoint = Checkpoint.read(path)
    del checkpoint.arrays["weights/1.bias"]
    checkpoint.write(path)
    with pytest.raises(ValueError, match="lacks the weights of '1.bias'"):
        load_into(path, other, swapped)
    load_into(path, other, swapped, weights=False)


def test_a_tensors_factor_on_the_rate_reaches_pytorch_or_is_refused(path):
    model = nn.Linear(2, 2)
    optimizer = optim.AdamW(model.named_parameters(), lr=0.1)
    from_torch(state_dicts(model=model, optimizer=optimizer), None, path)
    checkpoint = Checkpoint.read(path)
    # A removed group leaves a gap.
    checkpoint.manifest["groups"] += [None, checkpoint.manifest["groups"][0]]
    checkpoint.manifest["tensors"][1] |= {"lr_scale": 0.5, "group": 2}
    checkpoint.write(path)
    assert fusestep("inspect", path)["parameters"] == 6

    groups = to_torch(path)["optimizer"]["param_groups"]
    rates = [(x["param_names"], x["lr"], x["initial_lr"]) for x in groups]
    assert rates == [(["weight"], 0.1, 0.1), (["bias"], 0.05, 0.05)]
    with pytest.raises(ValueError, match="'weight' and 'bias' share a group"):
        load_into(path, model, optimizer)
    apart = optim.AdamW([{"params": [x]} for x in model.parameters()])
    load_into(path, model, apart)
    assert [group["lr"] for group in apart.param_groups] == [0.1, 0.05]
    with pytest.raises(ValueError, match="'bias' has an lr_scale"):
        load_into(path, model, apart, lr_scheduler.ExponentialLR(apart, 0.5))


@pytest.mark.parametrize(
    ("saved", "live"),
    [
        (optim.RAdam, optim.Adam),
        (optim.Adamax, optim.RAdam),
        (optim.RAdam, optim.Adamax),
    ],
)
def test_a_rule_is_not_taken_for_one_with_the_same_options(saved, live, path):
    model = nn.Linear(2, 2)
    optimizer = saved(model.named_parameters())
    train(optimizer, list(model.parameters()), range(2))
    from_torch(state_dicts(model=model, optimizer=optimizer), None, path)
    with pytest.raises(ValueError, match=f"not {saved.__name__.lower()}"):
        load_into(path, model, live(model.parameters()))
