"""A joiner takes the state of one step from the others, which do not wait for it."""

import signal

import pytest
from replica_rig import assert_one_history, await_together, close, finish, set_end
from replica_trainer import FLIP, HOLD, SLOTS

BALLAST = 8 << 20
HEAVY = {"model": {"ballast": BALLAST}}
STEP_BYTES = 8 * SLOTS


def hold_snapshots(donors):
    for donor in donors:
        donor.trap("snapshot", HOLD, after=1 << 16)


def test_a_group_that_died_rejoins_with_the_whole_state_of_the_others(replicas):
    *survivors, victim = replicas.train_together(3)
    victim.trap("update", signal.SIGKILL, step=5)
    victim.await_death()
    replicas.coordinator.await_log("the group 'g2' of the run 'default' is lost")
    await_together(survivors, 3)
    joiner = replicas.train("g2")
    await_together([*survivors, joiner], 10)

    commits = joiner.commits()
    first = next(index for index, each in enumerate(commits) if each.share)
    seated = next(index for index, each in enumerate(commits) if not each.catching_up)
    assert seated > 0
    assert all(each.members == [] for each in commits[:seated])
    # One that was slow to draw level takes a step without samples first.
    assert first in (seated, seated + 1)
    for each in commits[seated : first + 1]:
        assert (each.done, each.catching_up, each.members) == (True, False, ["g0", "g1", "g2"])
    assert replicas.states() == dict.fromkeys(["g0", "g1", "g2"], "training")
    end = finish([*survivors, joiner], victim)[-1]
    assert (end.loads, end.restarts, end.divergence) == (1, 0, None)


def test_all_donors_serve_the_snapshot_and_take_steps_while_it_is_held_up(replicas):
    replicas.options = HEAVY
    donors = replicas.train_together(2)
    before = [len(donor.commits()) for donor in donors]
    hold_snapshots(donors)
    joiner = replicas.train("g2")
    for donor in donors:
        donor.await_fault()
    await_together(donors, 12)
    assert replicas.states()["g2"] == "catching up"
    assert joiner.step() == 0
    for donor in donors:
        donor.resume()
    end = finish([*donors, joiner])[-1]
    assert (end.loads, end.restarts) == (1, 0)
    assert end.replayed >= 12
    assert [donor.repeats(since) for donor, since in zip(donors, before)] == [[], []]


def test_when_a_donor_dies_halfway_the_other_serves_its_part(replicas):
    replicas.options = HEAVY
    victim, donor = replicas.train_together(2)
    victim.trap("snapshot", signal.SIGKILL, after=BALLAST // 4)
    hold_snapshots([donor])
    joiner = replicas.train("g2")
    victim.await_death()
    donor.resume()
    end = finish([donor, joiner], victim)[-1]
    assert (end.loads, end.restarts) == (1, 0)


def test_when_a_donor_freezes_halfway_the_other_serves_its_part(replicas):
    replicas.start_coordinator(node_timeout=1)
    replicas.options = HEAVY
    frozen, donor = replicas.train_together(2)
    frozen.trap("snapshot", signal.SIGSTOP, after=1 << 16)
    hold_snapshots([donor])
    joiner = replicas.train("g2")
    frozen.await_fault()
    donor.resume()
    await_together([donor, joiner])
    frozen.signal(signal.SIGCONT)
    finish([frozen, donor, joiner])


@pytest.mark.parametrize("count", [1, 2])
def test_a_bit_that_flips_in_the_transfer_never_reaches_the_state(replicas, count):
    replicas.options = HEAVY
    donors = replicas.train_together(count)
    donors[0].trap("snapshot", FLIP, after=100_000)
    hold_snapshots(donors[1:])
    joiner = replicas.train("late")
    donors[0].await_fault()
    donors[-1].resume()
    assert finish([*donors, joiner])[-1].divergence is None


@pytest.mark.parametrize("point", ["load", "replay"])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_loss_of_a_joiner_costs_the_others_no_step(replicas, blow, point):
    replicas.options = HEAVY
    donors = replicas.train_together(2)
    epoch, before = donors[0].advance().epoch, [len(donor.commits()) for donor in donors]
    hold_snapshots(donors)
    joiner = replicas.join("g2")
    joiner.trap(point, blow)
    joiner.call("train")
    donors[0].await_fault()
    await_together(donors, 8)
    for donor in donors:
        donor.resume()
    joiner.await_fault()
    assert donors[0].advance(10).epoch == epoch
    assert [donor.repeats(since) for donor, since in zip(donors, before)] == [[], []]
    if blow == signal.SIGKILL:
        joiner = replicas.train("g2")
    joiner.signal(signal.SIGCONT)
    finish([*donors, joiner])


def test_a_joiner_whose_gradients_outgrow_their_room_starts_over(replicas):
    replicas.options = HEAVY | {"replay_bytes": 10 * STEP_BYTES}
    (donor,) = replicas.train_together(1)
    hold_snapshots([donor])
    joiner = replicas.train("g1")
    donor.await_fault()
    donor.advance(15)
    donor.resume()
    assert finish([donor, joiner])[-1].restarts >= 1
    assert "replay_bytes" in joiner.stderr()
    assert donor.repeats() == []


def test_a_joiner_that_never_catches_up_fails_after_its_timeout(replicas):
    replicas.options = HEAVY | {"replay_bytes": 4 * STEP_BYTES}
    (donor,) = replicas.train_together(1, pace=0.05)
    hold_snapshots([donor])
    joiner = replicas.join_briefly("g1", timeout=3)
    joiner.call("train")
    assert joiner.await_error().code == "timeout"
    assert joiner.step() == 0
    donor.resume()
    finish([donor])
    assert donor.repeats() == []


def test_several_join_at_once_and_another_while_they_catch_up(replicas):
    replicas.options = HEAVY
    (donor,) = replicas.train_together(1)
    hold_snapshots([donor])
    joiners = [replicas.train(name) for name in ("g1", "g2")]
    donor.await_fault()
    donor.advance()
    joiners.append(replicas.train("g3"))
    donor.advance()
    donor.resume()
    finish([donor, *joiners])


def test_the_last_group_to_leave_hands_its_state_to_a_joiner(replicas):
    leaver = replicas.train("g0", until=7)
    leaver.await_step(7)
    joiner = replicas.join("g1")
    leaver[0].start("close")
    replicas.await_state("g0", "leaving")
    joiner.call("train")
    assert leaver[0].outcome()["final_step"] == 7
    joiner.advance()
    assert next(each for each in joiner.events("begin") if each.share).step >= 7
    finish([joiner], leaver)


def test_the_last_group_to_leave_does_not_wait_for_a_joiner_that_dies(replicas):
    leaver = replicas.train("g0", until=3)
    leaver.await_step(3)
    joiner = replicas.join("g1")
    leaver[0].start("close")
    replicas.await_state("g0", "leaving")
    joiner.kill()
    assert leaver[0].outcome()["final_step"] == 3


def test_a_joiner_finishes_with_groups_that_reach_their_last_step_meanwhile(replicas):
    replicas.options = HEAVY
    donors = replicas.train_together(2)
    joiner = replicas.join("g2")
    joiner.trap("load", HOLD)
    joiner.call("train")
    joiner.await_fault()
    end = set_end([*donors, joiner], 5)
    for donor in donors:
        donor.await_step(end)
        donor[0].start("close")
    joiner.resume()
    assert close([joiner])[0].step == end
    assert [donor[0].outcome()["final_step"] for donor in donors] == [end, end]
    joiner.assert_sound()
    assert_one_history(replicas.groups)


def test_groups_of_two_ranks_lose_and_regain_a_whole_group(replicas):
    replicas.options = {"model": {"ballast": 1 << 20}}
    survivor, victim = replicas.train_together(2, ranks=2)
    victim[1].kill()
    survivor.advance(among=["g0"])
    victim.kill()
    assert finish([survivor, replicas.train("g1", ranks=2)], victim)[-1].loads == 1
