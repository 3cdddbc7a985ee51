"""When state may change after a save, and the plan that is kept between saves."""

import gc

import pytest
import torch
from torch import nn, optim
from training import bits, frozen, small_model, train_step

import ckpt

# Large enough that an unfenced step would overtake the copy.
BIG = 8 << 20


class Big(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(BIG))
        self.last = nn.Parameter(torch.zeros(BIG // 16))
        self.last.grad = torch.full_like(self.last, -1)


@pytest.mark.parametrize("stepper", ["own", "foreign", "compiled"])
def test_an_optimizer_step_fences_by_itself(tmp_path, stepper):
    model = Big()
    optimizer = optim.SGD(model.parameters(), lr=1)
    step = (optim.SGD(model.parameters(), lr=1) if stepper == "foreign" else optimizer).step
    if stepper == "compiled":
        step = torch.compile(step, backend="eager")
        step()
        model.last.data.zero_()
    # The check makes a missing fence certain to show.
    with ckpt.Checkpointer(tmp_path, check=True) as cp:
        for number in range(3):
            cp.save(number, {"model": model, "optim": optimizer}, require="store")
            step()
    for number in range(3):
        assert ckpt.load(tmp_path, step=number)["model"]["last"].unique().tolist() == [number]


def test_what_a_forward_changes_is_copied_at_once(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 6, max_norm=0.1), nn.BatchNorm1d(6))
    optimizer = optim.Adam(model.parameters())
    ema, bare, log = small_model(0), torch.zeros(BIG), [1]
    state = {"model": model, "optim": optimizer, "ema": ema, "bare": bare, "log": log}
    before = frozen({"model": model, "ema": ema, "bare": bare, "log": log})
    with ckpt.Checkpointer(tmp_path, check=True) as cp:
        cp.save(1, state)
        bare[-1] = 1
        model(torch.arange(6))
        ema[0].weight.data.add_(1)
        log.append(2)
        cp.fence()
    loaded = ckpt.load(tmp_path)
    del loaded["optim"]
    assert frozen(loaded) == before
    assert frozen(model) != before[str, "model"]


def test_check_names_the_tensor_that_changed_and_the_step_does_not_commit(tmp_path):
    model = small_model(0)
    state = {"model": model, "optim": optim.Adam(model.parameters())}
    with ckpt.Checkpointer(tmp_path, check=True) as cp:
        cp.save(1, state).wait()
        ticket = cp.save(2, state)
        model[4].bias.data.add_(1)
        with pytest.raises(ckpt.Error, match=r"step 2(?s:.*)'model.4.bias'") as caught:
            train_step(model, state["optim"])
        assert caught.value.code == "modified"
        assert "weight" not in str(caught.value)
        with pytest.raises(ckpt.Error, match="step 2"):
            ticket.wait()
        assert cp.save(3, state).wait() == 3
    with pytest.raises(ckpt.Error, match="no step 2"):
        ckpt.load(tmp_path, step=2)


def test_lazy_bare_tensors_outlive_their_owner_and_obey_the_fence(tmp_path):
    kept = torch.ones(BIG)
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, {"kept": kept, "dropped": torch.full((2 * BIG,), 7.0)}, lazy=True)
        gc.collect()
        cp.fence()
        kept.zero_()
    loaded = ckpt.load(tmp_path)
    assert loaded["kept"].eq(1).all()
    assert loaded["dropped"].eq(7).all()


def test_each_save_holds_the_live_state_however_it_changed(tmp_path):
    model = small_model(0)
    optimizer = optim.Adam(model.parameters())
    square = torch.arange(4.0).reshape(2, 2)
    state = {"model": model, "optim": optimizer, "square": square, "extra": {}}
    changes = [
        lambda: None,
        lambda: train_step(model, optimizer),
        lambda: setattr(model[0].weight, "data", model[0].weight.data + 1),
        lambda: setattr(model[1], "running_mean", torch.ones(8)),
        lambda: model[4].register_buffer("added", torch.ones(2)),
        lambda: model.append(nn.Linear(3, 3)),
        lambda: optimizer.add_param_group({"params": model[5].parameters()}),
        lambda: optimizer.param_groups[0].update(lr=0.5),
        lambda: optimizer.state[model[0].bias].update(exp_avg=torch.ones(8)),
        lambda: state["extra"].update(key=1),
        lambda: state.update(new=torch.ones(1)),
        square.t_,
        lambda: state.update(square=square.view(torch.int32)),
        lambda: state.update(renamed=state.pop("new")),
        lambda: model.__delitem__(5),
    ]
    with ckpt.Checkpointer(tmp_path) as cp:
        for step, change in enumerate(changes):
            cp.fence()
            change()
            assert cp.save(step, state).wait() == step
            loaded = ckpt.load(tmp_path)
            saved = loaded.pop("optim")
            assert frozen(loaded) == frozen({k: v for k, v in state.items() if k != "optim"})
            assert [g["lr"] for g in saved["param_groups"]] == [
                g["lr"] for g in optimizer.param_groups
            ]
            if step > 0:
                live = optimizer.state[model[0].bias]["exp_avg"]
                assert bits(saved["state"]["0.bias"]["exp_avg"]) == bits(live)
