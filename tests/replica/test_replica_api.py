"""ckpt.ReplicaGroup as a trainer meets it: state, options, errors and the end of a process."""

import ctypes
import os
import random
import signal
import subprocess
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from fault_jobs import steps_in
from fault_trainer import PATIENCE, wait_until
from replica_scripts import counter
from replica_threads import (
    BATCH,
    Learner,
    assert_follows,
    assert_identical,
    run_script,
    together,
    train_together,
)
from thread_ranks import as_ranks
from torch import nn

import ckpt
from ckpt._replica import native
from ckpt._replica.callbacks import Callbacks


def test_groups_seeded_apart_follow_one_process_and_hold_identical_bits(where):
    learners = [Learner(seed) for seed in range(3)]
    train_together(learners, 6, **where, bucket_bytes=64, compare_every=2)
    assert_follows(learners[0], Learner().train_alone(6))
    assert_identical(*learners)
    for index, group in enumerate(learner.group for learner in learners):
        assert (group.step, group.samples, group.loads) == (6, 6 * BATCH, min(index, 1))
        assert sorted(group.members) == ["g0", "g1", "g2"]
        assert group.divergence is None and not group.catching_up


def test_a_joiner_gets_exactly_the_donors_state_and_keeps_what_is_per_rank(where):
    class Partly(Learner):
        def __init__(self, seed):
            super().__init__(seed)
            self.generator = random.Random(seed)
            self.state["own"] = [ckpt.PerRank({"seed": seed, "mark": torch.tensor(seed)}), 1]
            self.state |= {"rng": ckpt.RNG(self.generator), "notes": {f"by{seed}": seed}}

        def build(self):
            model = super().build()
            model.spare = nn.Parameter(torch.ones(2))
            return model

    donor, stale = Partly(0), Partly(1)
    stale.model.spare.grad = torch.ones(2, dtype=torch.float64)
    stale.train_alone(2)
    stale.optimizer.state["count"] = 2
    stale.optimizer.param_groups[0]["note"] = "stale"
    assert stale.model.spare in stale.optimizer.state
    train_together([donor, stale], 3, **where, compare_every=1)
    assert_identical(donor, stale)
    assert (
        stale.optimizer.state_dict()["param_groups"] == donor.optimizer.state_dict()["param_groups"]
    )
    assert stale.state["notes"] == {"by0": 0}
    assert stale.state["own"][0].value == {"seed": 1, "mark": torch.tensor(1)}
    assert stale.generator.random() == random.Random(1).random()


def test_a_run_resumes_from_its_root_with_per_rank_state(where, root):
    def learner(seed):
        made = Learner(seed)
        made.state["own"] = ckpt.PerRank(seed)
        return made

    first, second = learner(0), learner(1)
    with first.join(**where, root=root, save_every=1, checkpoint={"keep": 1}):
        first.train(3)
    assert steps_in(root) == [3]
    with second.join(**where | {"run": where["run"] + "b"}, root=root) as group:
        assert (group.step, group.samples, second.state["own"].value) == (3, 3 * BATCH, 0)
        second.train(5)
    assert_follows(second, Learner().train_alone(5))


def test_a_bindings_warning_is_a_checkpoint_warning(where, root):
    def join(**options):
        state, gradients = {"w": np.zeros(1), "rng": ckpt.RNG()}, {"w": np.zeros(1)}
        settings = where | {"batch": 2, "gradients": gradients, "root": root} | options
        return ckpt.ReplicaGroup("g", state, lambda: None, **settings)

    def rank(ranks):
        with join(group=ranks) as group:
            return group.begin(), group.commit()

    assert as_ranks(2, rank) == [([0, 1], True)] * 2
    with pytest.warns(ckpt.CheckpointWarning, match="reseeded"), join(run="resized") as group:
        assert group.step == 1


@pytest.mark.parametrize("shuffle", [True, False])
def test_indices_run_through_the_samplers_order_epoch_after_epoch(where, shuffle):
    sampler = ckpt.Sampler(5, 5, seed=3, shuffle=shuffle)
    expected = [index for _ in range(5) for batch in sampler.batches() for index in batch]
    used = []
    with Learner().join(**where, batch=12, size=5, seed=3, shuffle=shuffle) as group:
        while group.step < 2:
            used += group.begin()
            group.commit()
    assert used == expected[:24]


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1, dtype=torch.float64)])
@pytest.mark.parametrize(("scaling", "factor"), [("linear", 1 / 3), ("sqrt", (1 / 3) ** 0.5)])
def test_the_learning_rate_is_scaled_during_the_step_only(where, scaling, factor, rate):
    weight = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer, seen = torch.optim.SGD([weight], lr=rate), []

    def update():
        optimizer.step(None if group.step == 0 else lambda: 1 / 0)
        seen.append((optimizer.param_groups[0]["lr"] is rate, group.lr_factor))

    options = {"group_batch": 2, "lr_scaling": scaling, "nominal_groups": 3}
    group = ckpt.ReplicaGroup("g", {"w": weight, "optim": optimizer}, update, **where, **options)
    (weight * len(group.begin())).backward()
    assert group.commit()
    assert weight.item() == pytest.approx(-0.1 * factor, rel=1e-12)
    assert seen == [(True, pytest.approx(factor))]
    group.begin()
    with pytest.raises(ZeroDivisionError):
        group.commit()
    assert optimizer.param_groups[0]["lr"] is rate and float(rate) == 0.1


def test_an_optimizer_steps_only_in_update_until_the_group_is_closed(where):
    learner = Learner()
    with learner.join(**where) as group:
        learner.backward(group.begin(), 0)
        with pytest.raises(ckpt.Error, match="'optim' may step only inside"):
            learner.optimizer.step()
        assert not learner.optimizer.state
    learner.optimizer.step()
    assert learner.optimizer.state


@pytest.mark.parametrize("error", [KeyError("mine"), StopIteration(), KeyboardInterrupt()])
def test_what_update_raises_comes_out_of_commit_and_the_group_leaves(where, error):
    class Failing(Learner):
        def update(self):
            raise error

    learner = Failing()
    group = learner.join(**where)
    learner.backward(group.begin(), 0)
    with pytest.raises(type(error)) as caught:
        group.commit()
    assert caught.value is error and group.step == 0
    assert all(parameter.grad is None for parameter in learner.model.parameters())
    with pytest.raises(ckpt.Error, match="has left"):
        group.begin()
    group.close()


@pytest.mark.parametrize("method", ["state_dict", "load_state_dict"])
def test_what_an_object_of_the_state_raises_comes_out_as_itself(where, root, method):
    class Moody:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    learner = Learner()
    moody = learner.state["moody"] = Moody()
    with learner.join(**where, root=root):
        learner.train(1)
    with pytest.raises(ZeroDivisionError):
        if method == "load_state_dict":
            moody.load_state_dict = lambda _: 1 / 0
        with learner.join(**where | {"run": where["run"] + "b"}, root=root):
            moody.state_dict = lambda: 1 / 0
            learner.train(2)
    assert steps_in(root) == [1]


def test_calls_out_of_order_are_refused_and_harm_nothing(where):
    class Reentrant(Learner):
        def update(self):
            for call in (self.group.begin, self.group.commit, self.group.close):
                with pytest.raises(ckpt.Error, match="in another call"):
                    call()
            super().update()

    learner = Reentrant()
    with learner.join(**where) as group:
        with pytest.raises(ckpt.Error, match="needs a begin"):
            group.commit()
        learner.backward(group.begin(), 0)
        with pytest.raises(ckpt.Error, match="commit comes first"):
            group.begin()
        assert group.commit(last=True)
        with pytest.raises(ckpt.Error, match="last step"):
            group.begin()
    assert group.final_step == 1
    assert_follows(learner, Learner().train_alone(1))


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda handler: signal.signal(signal.SIGUSR1, handler)
    signal.signal(signal.SIGUSR1, before)


def test_signal_handlers_run_during_a_wait_and_what_they_raise_ends_it(where, on_signal):
    group, _ = counter(**where, min_replicas=2)
    handled, main = [], threading.get_ident()

    def handler(*_):
        handled.append(True)
        if len(handled) == 2:
            raise KeyboardInterrupt

    def send():
        wait_until(group._member._lock.locked, "the wait")
        signal.pthread_kill(main, signal.SIGUSR1)
        wait_until(lambda: handled, "the handler")
        signal.pthread_kill(main, signal.SIGUSR1)

    on_signal(handler)
    sender = threading.Thread(target=send)
    sender.start()
    with pytest.raises(KeyboardInterrupt), group:
        group.begin()
    sender.join()


def test_a_signal_that_is_pending_as_a_callback_starts_is_not_lost(on_signal):
    callbacks, entered = Callbacks(), []
    call = native.Call(result=-1)
    callback = callbacks.wrap(native.Call, entered.append)
    on_signal(signal.default_int_handler)
    # No Python runs between the two.
    steps = [
        partial(ctypes.CDLL(None)["raise"], int(signal.SIGUSR1)),
        partial(callback, ctypes.addressof(call)),
    ]
    list(map(partial.__call__, steps))
    assert isinstance(callbacks.failure, KeyboardInterrupt)
    assert not entered and call.result == -1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"coordinator": ""}, "needs coordinator"),
        ({"batch": None}, "either batch"),
        ({"batch": 4, "group_batch": 2}, "either batch"),
        ({"batch": 0}, "batch must be"),
        ({"lr_scaling": "linear"}, "needs group_batch"),
        ({"lr_scaling": "cubic"}, "lr_scaling must be"),
        ({"backend": "mpi"}, "backend must be"),
        ({"checkpoint": {"keep": 1}}, "need a root"),
        ({"checkpoint": {"kep": 1}, "root": "unused"}, "no option 'kep'"),
        ({"gradients": [np.zeros(1)]}, "dict of arrays"),
        ({"gradients": {"g": np.zeros(4, np.int32)}}, "int32"),
        ({"gradients": {"g": np.zeros(4)[::2]}}, "gaps"),
    ],
)
def test_a_wrong_option_is_named_and_leaves_no_hook_behind(where, options, complaint):
    learner = Learner()
    with pytest.raises(ckpt.Error, match=complaint):
        learner.join(**where | options)
    learner.train_alone(1)


def test_a_state_cannot_use_the_key_of_the_groups_own_entry(where):
    learner = Learner()
    learner.state["replica_group"] = 1
    with pytest.raises(ckpt.Error, match="can begin with 'replica_group'"):
        learner.join(**where)


def test_a_group_that_differs_is_refused_with_the_cause(where):
    def other_shape(learner):
        learner.model.fixed = nn.Parameter(torch.ones(3), requires_grad=False)

    def other_optimizer(learner):
        learner.state["optim"] = torch.optim.SGD(learner.model.parameters())

    changes = {
        "model.fixed": other_shape,
        "SGD": other_optimizer,
        "extra": lambda learner: learner.state.update(extra=1),
    }
    first = Learner()
    with first.join(**where):
        for cause, change in changes.items():
            change(other := Learner())
            with pytest.raises(ckpt.Error, match=cause):
                other.join("other", **where)
        with pytest.raises(ckpt.Error, match="size 9"):
            Learner().join("other", **where, size=9)
        assert_follows(first.train(2), Learner().train_alone(2))


def test_an_exception_in_the_block_leaves_without_saving(where, root):
    group, train = counter(**where, root=root)
    with pytest.raises(KeyError), group:
        train(3)
        raise KeyError
    assert 3 not in steps_in(root)


def test_a_script_without_torch_that_just_ends_saves_and_its_children_keep_off(where, root):
    done = run_script("just_ends", **where, root=root)
    assert (done.returncode, done.stderr) == (0, "")
    assert "a forked process cannot use" in done.stdout
    assert ckpt.load(root)["total"] == 3


def test_a_group_that_is_dropped_closes(where, root):
    counter(**where, root=root)[1](3)
    assert ckpt.load(root)["total"] == 3


def test_a_script_that_raises_leaves_without_saving(where, root):
    done = run_script("raises", **where, root=root)
    assert done.returncode == 1 and "KeyError: 'uncaught'" in done.stderr
    assert 3 not in steps_in(root)


def test_a_script_ends_though_a_daemon_thread_waits_in_its_group(where):
    assert run_script("waits_on_a_daemon_thread", **where).returncode == 0


def test_fsdp_ranks_follow_one_process_and_close_at_exit_if_they_still_can(where, root, tmp_path):
    class Clipping(Learner):
        def update(self):
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            super().update()

    done = run_script("sharded", **where, root=root, folder=tmp_path)
    assert done.stdout == "[0, 0]\n"
    assert done.stderr.count("the process group was destroyed before") == 2
    expected = Clipping().train_alone(5).model.state_dict()
    torch.testing.assert_close(ckpt.load(root)["model"], dict(expected), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("in_step", [True, False])
def test_a_rank_that_exits_alone_leaves_the_others_no_wait(where, tmp_path, in_step):
    done = run_script("lone_exit", **where | {"timeout": 3600}, folder=tmp_path, in_step=in_step)
    assert done.stdout == "[1, 3]\n"
    assert in_step or "rank 1 is closing, and others are not" in done.stderr


def test_ranks_that_close_at_exit_do_not_abort_though_gloo_is_slow(where, tmp_path):
    assert run_script("slow_gloo", **where, folder=tmp_path).stdout == "{0}\n"


def test_c_trainers_train_together_and_a_callback_without_a_result_fails(where, root, tmp_path):
    here, library, program = Path(__file__).parent, ckpt._native.lib._name, tmp_path / "trainer"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{here.parents[1] / 'include'}"]
    build = ["cc", *flags, here / "replica_c_trainer.c", library, "-o", program]
    subprocess.run(build, check=True, timeout=PATIENCE)

    def run(name, run=where["run"], root=root):
        command = [program, where["coordinator"], run, name, root]
        environment = os.environ | {"LD_PRELOAD": library}
        return subprocess.run(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
            timeout=PATIENCE,
            check=False,
        ).stdout

    assert together(lambda: run("a"), lambda: run("b")) == ["5 steps, 20 samples\n"] * 2
    saved = ckpt.load(root)
    assert saved["updates"] == 5 and saved["uses"].tolist() == [1] * 20
    assert "the update callback gave no result" in run("forgetful", "other", tmp_path / "other")
