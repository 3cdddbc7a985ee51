"""PyTorch models, with their optimizers and schedulers, through failures."""

import random
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from fault_jobs import ForkServer
from replica_rig import await_together, finish, indices_by_step, shares_by_step
from replica_trainer import HOLD

TORCH_PATIENCE = 240
GPT, SLOPE = {"REPLICA_MODEL": "Gpt"}, {"REPLICA_MODEL": "Slope"}
IN_A_STEP, IN_A_CATCH_UP = ["forward", "exchange", "vote", "update"], ["load", "replay"]


@pytest.fixture(scope="module")
def replica_server(replica_shims):
    script = SimpleNamespace(__file__=Path(__file__).with_name("replica_models.py"))
    server = ForkServer(replica_shims, trainer=script)
    server.control.settimeout(TORCH_PATIENCE)
    yield server
    server.close()


def kill_in_a_catch_up(joiner, point, donor):
    joiner.trap("load", signal.SIGKILL if point == "load" else HOLD)
    joiner.call("train")
    if point == "replay":
        joiner.await_fault()
        donor.advance()
        joiner.trap("replay", signal.SIGKILL)
        joiner[0].start("release")
    joiner.await_death()


def test_three_groups_train_a_gpt_through_20_kills_as_if_nothing_had_happened(replicas):
    batch, chance = 7, random.Random(20)
    replicas.options = {"batch": batch, "compare_every": 10, "bucket_bytes": 32 << 10}

    def join(name):
        return replicas.join(name, environment=GPT, model={"seed": len(replicas.groups)})

    def revive(name):
        live[name] = join(name)
        live[name].call("train")

    live, behind = {}, set()
    for name in ("g0", "g1", "g2"):
        revive(name)
    await_together(live.values())

    rounds = [[point] for point in IN_A_STEP * 2]
    rounds += [[chance.choice(IN_A_STEP), point] for point in IN_A_CATCH_UP * 3]
    chance.shuffle(rounds)
    for point, *then in rounds:
        name, donor = chance.sample(sorted(live.keys() - behind), 2)
        live[name].trap(point, signal.SIGKILL, after=chance.randrange(40_000))
        live[name].await_death()
        for later in then:
            kill_in_a_catch_up(join(name), later, live[donor])
        revive(name)
        # At times the next kill does not wait for this catch-up, and may hit a donor.
        behind = {name} if not behind and chance.random() < 0.4 else set()
        if not behind:
            await_together(live.values(), 1)

    dead = [group for group in replicas.groups if group not in live.values()]
    assert [group[0].exit_code() for group in dead] == [-signal.SIGKILL] * 20
    ends = finish(list(live.values()), *dead)
    assert [end.divergence for end in ends] == [None] * 3
    steps = ends[0].step
    wanted = [list(range(step * batch, (step + 1) * batch)) for step in range(steps)]
    assert indices_by_step(replicas.groups, steps) == wanted

    shares = shares_by_step(replicas.groups)
    losses = [sum(begin.loss for begin in shares[step]) / batch for step in range(steps)]
    unbroken = replicas.launch_group("plain", environment=GPT).call("unbroken_losses", steps, batch)
    assert losses == pytest.approx(unbroken, rel=2e-5)
    assert max(losses[-5:]) < 0.85 * losses[0]


@pytest.mark.parametrize(("scaling", "power"), [(None, 0), ("linear", 1), ("sqrt", 0.5)])
def test_the_rate_is_scaled_by_the_groups_that_took_part_also_in_a_replay(replicas, scaling, power):
    replicas.options = {"group_batch": 3}
    replicas.options |= {"lr_scaling": scaling, "nominal_groups": 2} if scaling else {}
    first = replicas.train("g0", environment=SLOPE)
    first.advance()
    joiner = replicas.join("g1", environment=SLOPE)
    joiner.trap("load", HOLD)
    joiner.call("train")
    joiner.await_fault()
    first.advance()
    joiner.resume()
    await_together([first, joiner])
    ends = finish([first, joiner, replicas.train("g2", environment=SLOPE)])
    assert ends[1].replayed >= 3

    shares = shares_by_step(replicas.groups)
    assert {len(shares[step]) for step in range(ends[0].step)} == {1, 2, 3}
    for update in (each for group in replicas.groups for each in group.events("update")):
        rate = 10 / (10 + update.step - 1)
        assert update.shown == rate
        assert update.moved == pytest.approx(rate * (len(shares[update.step - 1]) / 2) ** power)


def test_buffers_start_from_a_donors_and_per_rank_state_stays_as_it_is(replicas):
    groups = replicas.train_together(2, environment=SLOPE, compare_every=1)
    assert [end.divergence for end in finish(groups)] == [None, None]
    donor, joiner = (group.call("local_state") for group in groups)
    assert donor["author"] == joiner["author"] == groups[0][0].pid
    assert donor["seen"] != joiner["seen"]
    assert joiner["own"] == groups[1][0].pid
    assert joiner["same generator"]
