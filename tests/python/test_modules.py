"""Modules and optimizers on one rank."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from training import bits, frozen, restore, save, small_model, train_step

import ckpt

OPTIMIZERS = {
    "adamw": lambda p: optim.AdamW(p, lr=0.01),
    "fused": lambda p: optim.AdamW(p, lr=0.01, fused=True),
    "foreach": lambda p: optim.Adam(p, lr=0.01, foreach=True, amsgrad=True),
    "tensor lr": lambda p: optim.Adam(p, lr=torch.tensor(0.01)),
    "sgd": lambda p: optim.SGD(p, lr=0.01, momentum=0.9),
    "adafactor": optim.Adafactor,
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "asgd": optim.ASGD,
    "muon": lambda p: optim.Muon([x for x in p if x.ndim == 2]),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    def run(root, seed, last):
        model = small_model(seed)
        optimizer = OPTIMIZERS[kind](model.parameters())
        scheduler = optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
        state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": ckpt.RNG()}
        losses = []
        with ckpt.Checkpointer(root, keep=1) as cp:
            for step in range((cp.restore(state) or 0) + 1, last + 1):
                losses.append(train_step(model, optimizer))
                scheduler.step()
                cp.save(step, state)
        return losses, frozen([model, optimizer])

    losses, final = run(tmp_path / "unbroken", 0, 7)
    run(tmp_path / "broken", 0, 3)
    assert run(tmp_path / "broken", 99, 7) == (losses[3:], final)


class Three(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.trained, self.unused, self.retired = (nn.Parameter(torch.randn(4)) for _ in range(3))

    def optimizer(self, reordered=False, lr=0.1):
        groups = [
            {"params": [self.trained, self.unused], "lr": lr, "weight_decay": lr / 10},
            {"params": [self.retired], "lr": lr * 2},
        ]
        if reordered:
            groups = [{**group, "params": group["params"][::-1]} for group in groups[::-1]]
        return optim.Adam(groups)

    def train_steps(self, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            self.retired.requires_grad_(step < 3)
            ((self.trained * self.retired).square().sum() * step).backward()
            optimizer.step()


@pytest.mark.parametrize("reordered", [False, True])
def test_optimizer_state_follows_parameter_names_with_no_dummy_step(tmp_path, reordered):
    model = Three(0)
    optimizer = model.optimizer()
    model.train_steps(optimizer, range(1, 4))
    save(tmp_path, {"model": model, "optim": optimizer})

    other = Three(1)
    fresh = other.optimizer(reordered, lr=9.0)
    other.unused.grad = torch.ones(4)
    steps = []
    fresh.register_step_pre_hook(lambda *_: steps.append(1))
    restore(tmp_path, {"model": other, "optim": fresh})
    assert not steps
    assert other.unused.grad.tolist() == [1] * 4
    assert other.unused not in fresh.state
    assert [fresh.state[p]["step"].item() for p in (other.trained, other.retired)] == [3, 2]
    model.train_steps(optimizer, range(4, 7))
    other.train_steps(fresh, range(4, 7))
    assert frozen(other) == frozen(model)
    assert frozen(fresh.state[other.trained]) == frozen(optimizer.state[model.trained])

    loaded = ckpt.load(tmp_path)["optim"]
    assert set(loaded["state"]) == {"trained", "retired"}
    assert [(g["params"], g["lr"]) for g in loaded["param_groups"]] == [
        (["trained", "unused"], 0.1),
        (["retired"], 0.2),
    ]


def test_groups_that_cannot_be_matched_are_refused(tmp_path):
    model = Three(0)
    optimizer = model.optimizer()
    state = {"model": model, "optim": optimizer, "sched": optim.lr_scheduler.StepLR(optimizer, 1)}
    save(tmp_path, state)
    for other, cause in (
        (model.optimizer(reordered=True), "'sched' knows them only by position"),
        (optim.Adam(model.parameters()), "saved with different options"),
        (optim.SGD([{"params": g["params"]} for g in optimizer.param_groups]), "momentum"),
    ):
        state |= {"optim": other, "sched": optim.lr_scheduler.StepLR(other, 1)}
        with pytest.raises(ckpt.Error, match=cause):
            restore(tmp_path, state)


def test_rolling_back_reuses_optimizer_tensors_and_drops_newer_state(tmp_path):
    model = Three(0)
    optimizer = model.optimizer()
    state = {"model": model, "optim": optimizer}
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(0, state).wait()
        model.train_steps(optimizer, [1])
        cp.save(1, state)
        after_one, moment = frozen(state), optimizer.state[model.trained]["exp_avg"]
        model.train_steps(optimizer, [2])
        assert cp.restore(state) == 1
        assert frozen(state) == after_one
        assert optimizer.state[model.trained]["exp_avg"] is moment
        assert cp.restore(state, step=0) == 0
        assert not optimizer.state


def test_fp32_state_of_bf16_parameters_is_not_cast(tmp_path):
    def make():
        model = nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)
        return {"model": model, "optim": optim.SGD(model.parameters())}

    state, master = make(), torch.full((2, 2), 1 + 2**-20)
    state["optim"].state[state["model"].weight] = {"master": master, "count": 2**53 + 1}
    save(tmp_path, state)
    fresh = make()
    restore(tmp_path, fresh)
    got = fresh["optim"].state[fresh["model"].weight]
    assert (bits(got["master"]), got["count"]) == (bits(master), 2**53 + 1)


def test_optimizers_without_one_module_resume(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        first, second, bare = nn.Linear(6, 6), nn.Linear(6, 3), nn.Parameter(torch.randn(3))
        optimizer = optim.LBFGS([*first.parameters(), *second.parameters(), bare], max_iter=3)
        return {"first": first, "second": second, "bare": bare, "optim": optimizer}

    def step(state):
        def closure():
            state["optim"].zero_grad()
            out = state["second"](state["first"](torch.eye(6))) + state["bare"]
            (loss := (out - 1).pow(4).sum()).backward()
            return loss

        state["optim"].step(closure)

    state, fresh = make(0), make(1)
    step(state)
    save(tmp_path, state)
    restore(tmp_path, fresh)
    assert "first.weight" in ckpt.load(tmp_path)["optim"]["state"]
    step(state)
    step(fresh)
    assert frozen(fresh) == frozen(state)


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.module = nn.Embedding(8, 4), nn.Sequential(nn.BatchNorm1d(4))
        self.head = nn.Linear(4, 8, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(3, 2).t(), requires_grad=False)
        self.register_buffer("cache", torch.randn(2), persistent=False)
        self.module(torch.randn(5, 4))


WRAPPERS = {"compile": torch.compile, "recompute": checkpoint_wrapper, "parallel": nn.DataParallel}


@pytest.mark.parametrize(
    "order", [(), ("compile", "recompute"), ("recompute", "parallel", "compile")], ids="+".join
)
def test_wrappers_never_affect_names(tmp_path, order):
    def wrapped(model):
        for name in order:
            model.module[0] = WRAPPERS[name](model.module[0])
        for name in order:
            model = WRAPPERS[name](model)
        return model

    model = wrapped(Tied(0))
    save(tmp_path, {"model": model, "optim": optim.Adagrad(model.parameters())})
    loaded = ckpt.load(tmp_path)
    assert frozen(loaded["model"]) == frozen(Tied(0))
    assert set(loaded["optim"]["state"]) == set(dict(Tied(0).named_parameters()))
    for wrap in (wrapped, lambda bare: bare):
        into = Tied(1)
        restore(tmp_path, {"model": wrap(into)}, strict=False)
        assert list(frozen(into).values()) == list(frozen(Tied(0)).values())
        assert into.head.weight is into.embed.weight


class Custom(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.weight, self.n = nn.Parameter(torch.full((2,), float(n))), n
        self.register_load_state_dict_post_hook(lambda module, _: module.refresh())
        self.refresh()

    def refresh(self):
        self.total = self.weight.sum().item()

    def get_extra_state(self):
        return {"n": self.n, "history": [torch.tensor(i) for i in range(self.n)]}

    def set_extra_state(self, state):
        self.n, self.history = state["n"], state["history"]


def test_extra_state_and_load_hooks_are_honoured(tmp_path):
    model = nn.Sequential(Custom(1))
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, {"model": model}).wait()
        model[0].n = 2
        cp.save(2, {"model": model})
    fresh = nn.Sequential(Custom(0))
    restore(tmp_path, {"model": torch.compile(fresh)})
    assert (fresh[0].n, fresh[0].history, fresh[0].total) == (2, [0, 1], 2.0)


def test_a_module_and_its_state_dict_are_interchangeable(tmp_path):
    model, other = small_model(0), small_model(1)
    save(tmp_path / "a", {"model": copy.deepcopy(model.state_dict())})
    restore(tmp_path / "a", {"model": other})
    save(tmp_path / "b", {"model": other})
    into = small_model(2).state_dict()
    restore(tmp_path / "b", {"model": into})
    assert frozen(into) == frozen(model)


def test_parameters_are_named_through_a_state_dict_too(tmp_path):
    model, other = Three(0), Three(1)
    optimizer, fresh = model.optimizer(), other.optimizer(reordered=True)
    model.train_steps(optimizer, [1, 2])
    save(tmp_path, {"model": model.state_dict(), "optim": optimizer})
    restore(tmp_path, {"model": other, "optim": fresh})
    assert frozen(fresh.state[other.retired]) == frozen(optimizer.state[model.retired])


def test_a_parameters_name_does_not_depend_on_the_rest_of_the_state(tmp_path):
    a, b = nn.Linear(2, 2), nn.Linear(2, 2)
    both = nn.Sequential(a, b)
    save(tmp_path / "a", {"a": a, "b": b, "optim": optim.Adagrad(a.parameters())})
    assert set(ckpt.load(tmp_path / "a")["optim"]["state"]) == {"a.weight", "a.bias"}
    with pytest.raises(ckpt.Error, match=r"'optim.state.b.weight' is in the state"):
        restore(tmp_path / "a", {"a": a, "b": b, "optim": optim.Adagrad(b.parameters())})
    save(tmp_path / "b", {"a": a, "model": both, "optim": optim.Adagrad(both.parameters())})
    assert set(ckpt.load(tmp_path / "b")["optim"]["state"]) == set(both.state_dict())


def test_groups_and_schedulers_that_start_out_sharing_a_tensor_rate_resume(tmp_path):
    def make():
        model = Three(0)
        optimizer = optim.Adam([{"params": p} for p in model.parameters()], lr=torch.tensor(0.1))
        phases = [optim.lr_scheduler.StepLR(optimizer, 1, gamma) for gamma in (0.5, 0.9)]
        scheduler = optim.lr_scheduler.SequentialLR(optimizer, phases, [2])
        return {"model": model, "optim": optimizer, "sched": scheduler}

    state, fresh = make(), make()
    for step in range(4):
        state["model"].train_steps(state["optim"], [step])
        state["sched"].step()
    state["optim"].param_groups[1]["lr"] = torch.tensor(0.25)
    save(tmp_path, state)
    with torch.inference_mode():
        restore(tmp_path, fresh)
    for each in (state, fresh):
        each["model"].train_steps(each["optim"], [4])
    assert frozen([fresh["model"], fresh["optim"]]) == frozen([state["model"], state["optim"]])


def test_modules_and_optimizers_without_state_keep_their_places(tmp_path):
    def make():
        layers = [nn.ReLU(), nn.Linear(1, 1)]
        return {"layers": layers, "optim": optim.Adam(layers[1].parameters())}

    save(tmp_path, make())
    loaded = ckpt.load(tmp_path)
    assert [set(layer) for layer in loaded["layers"]] == [set(), {"weight", "bias"}]
    assert loaded["optim"]["state"] == {}
    assert restore(tmp_path, make()).step == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_module_saves_and_restores(tmp_path):
    save(tmp_path, {"model": torch.jit.script(small_model(0))})
    restore(tmp_path, {"model": (fresh := torch.jit.script(small_model(1)))})
    assert frozen(fresh) == frozen(small_model(0))
