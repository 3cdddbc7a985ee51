"""States that silently differ are found, and the tensor is named."""

import time

import pytest
from fault_jobs import steps_in
from replica_rig import (
    assert_one_history,
    assert_saves_are_of,
    await_save,
    await_together,
    close,
    finish,
    patiently,
    stop,
)
from replica_trainer import HOLD


def corrupt(group):
    step = group.hold()
    group.call("corrupt", "weights")
    group.resume()
    return step


@pytest.mark.parametrize("odd", [0, 2])
def test_the_odd_one_of_three_is_healed_and_a_sound_state_is_saved_at_once(replicas, root, odd):
    replicas.options = {"compare_every": 5, "root": root, "save_every": 10**6}
    groups = replicas.train_together(3)
    loads = [group.commits()[-1].loads for group in groups]
    step = corrupt(groups[odd])
    groups[odd].until(lambda: groups[odd].commits()[-1].loads > loads[odd], "to be healed")
    await_together(groups, 6)
    await_save(root, step - 1)
    named = replicas.replica_status()["divergence"]
    assert "weights" in named
    assert f"g{odd}" in named
    assert "momentum" not in named

    stop(groups)
    for index, end in enumerate(close(groups)):
        assert end.loads == loads[index] + (index == odd)
        assert "weights" in end.divergence
    assert len({group.events("update")[-1].digest for group in groups}) == 1
    sound = [group for group in groups if group is not groups[odd]]
    assert_one_history(sound)
    assert_saves_are_of(root, sound, [each for each in steps_in(root) if each >= step])


def test_a_plain_value_that_differs_on_one_rank_is_named_and_its_group_healed(replicas):
    replicas.options = {"compare_every": 3}
    groups = replicas.train_together(3, ranks=2)
    groups[1].hold()
    groups[1][1].call("corrupt_value")
    groups[1].resume()
    groups[1].until(lambda: groups[1].commits()[-1].loads == 2, "to be healed")
    assert all("settings" in end.divergence for end in finish(groups))


@pytest.mark.parametrize("count", [2, 4])
def test_without_a_majority_every_group_raises(replicas, count):
    replicas.options = {"compare_every": 5}
    groups = replicas.train_together(count)
    end = stop(groups)
    for group in groups[: count // 2]:
        group.call("corrupt", "weights")
    for group in groups:
        group.call("train")
    for group in groups:
        assert "weights" in group.await_error().message
        assert group.step() <= end + 5 + 1


def join_with_drift(replicas, donor):
    """A group that is held while it loads, and that has steps to replay when it is resumed."""
    joiner = replicas.join("g1", model={"drifts": True})
    joiner.trap("load", HOLD)
    joiner.call("train")
    joiner.await_fault()
    donor.advance()
    return joiner


def await_level(replicas, step):
    def steps():
        return [each["step"] for each in replicas.replica_status()["groups"]]

    patiently(lambda: steps() == [step, step], f"both groups to stand at step {step}")


def assert_refused_with_no_step_taken(joiner, donor):
    message = joiner.await_error().message
    assert "weights" in message
    assert "deterministic" in message
    finish([donor])
    taken = [each for each in donor.commits() if each.done and each.share]
    assert all(each.members == ["g0"] and len(each.share) == 12 for each in taken)
    assert all(each.catching_up for each in joiner.commits() if each.done)


def test_a_group_whose_update_is_not_deterministic_is_refused_after_its_catch_up(replicas):
    (donor,) = replicas.train_together(1)
    joiner = join_with_drift(replicas, donor)
    joiner.resume()
    assert_refused_with_no_step_taken(joiner, donor)


def test_the_samples_of_a_quick_joiner_that_differs_are_given_out_again(replicas):
    (donor,) = replicas.train_together(1)
    joiner = join_with_drift(replicas, donor)
    began = time.monotonic()
    step = donor.hold()
    joiner.resume()
    await_level(replicas, step)
    # So it did that in the first quarter of the donor's step, and has samples at once.
    time.sleep(4 * (time.monotonic() - began))
    donor.resume()
    assert_refused_with_no_step_taken(joiner, donor)
    (lost,) = [each for each in joiner.events("begin") if each.share]
    again = next(each for each in donor.commits() if each.done and each.began_at == lost.step)
    assert set(lost.share) < set(again.share)


def test_a_new_coordinator_compares_a_joiner_that_the_last_one_seated(replicas):
    (donor,) = replicas.train_together(1)
    joiner = join_with_drift(replicas, donor)
    step = donor.hold()
    joiner.resume()
    await_level(replicas, step)
    donor.call("train", step + 1)
    donor.resume()
    joiner.until(lambda: joiner.events("begin")[-1].epoch > 0, "to have a seat")
    replicas.coordinator.kill()
    replicas.start_coordinator()
    donor.call("train")
    assert_refused_with_no_step_taken(joiner, donor)
