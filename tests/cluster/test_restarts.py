"""An agent and its trainers each outlive the other."""

import os
import signal

import pytest
import restart_rig
from cluster_rig import eventually
from cluster_trainer import table
from fault_jobs import program, steps_in
from restart_rig import (
    MIB,
    ROWS_PER_MIB,
    await_levels,
    is_half_copied,
    restart,
    slot_bytes,
    slot_ids,
)

import ckpt

cluster_server = restart_rig.cluster_server


def stop_in_mid_copy(cluster, job, step, rows):
    job[0].start("save_half", step)
    for rank in job[1:]:
        rank.start("save", step, lazy=True)
    assert [rank.outcome() for rank in job] == [None] * len(job)
    first_row = table(rows, step)[0].tobytes()
    eventually(lambda: is_half_copied(cluster.agents["n0"].pid, first_row), "half a copy")


@pytest.mark.parametrize("slots", [2, 4])
def test_a_restarted_agent_is_handed_back_the_step_before_its_death(cluster, slots):
    nodes = cluster.start(2, slots=slots)
    job = cluster.open(nodes * 2)
    job.call("save_all", [1, 2, 3], "memory", level="memory")
    before = slot_ids(job[0].pid)
    for node in nodes:
        cluster.agents[node].kill()
    for node in nodes:
        cluster.start_agent(node)
    assert job.call("restore") == (3, 3, "memory")
    assert before <= slot_ids(cluster.agents["n0"].pid)
    job.kill()
    assert cluster.open(nodes).call("restore") == (3, 3, "memory")


def test_each_save_equals_the_live_state_across_changes_a_failure_and_a_restart(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes, keep=10)
    job.call("commit", 1)
    job.call("resize", 192)  # new storage of the same shape
    job.call("commit", 2)
    job.call("resize", 500)
    job.call("commit", 3)
    job[0].start("commit", 4)
    job[1].start("commit", 44)
    assert [rank.outcome().code for rank in job] == ["mismatch"] * 2
    restart(cluster, "n0")
    assert job.call("commit", 5) == 5
    assert job.call("restore") == (5, 5, "memory")
    assert steps_in(cluster.root) == [1, 2, 3, 5]
    for step, rows in [(1, 192), (2, 192), (3, 500), (5, 500)]:
        assert (ckpt.load(cluster.root, step=step)["w"] == table(rows, step)).all()


@pytest.mark.parametrize(("fate", "slots"), [("killed", 2), ("killed", 4), ("frozen", 2)])
def test_saves_go_on_without_the_agent_and_the_last_commits_when_it_is_back(cluster, fate, slots):
    nodes = cluster.start(2, slots=slots)
    job = cluster.open(nodes)
    job.call("commit", 1, "peers")
    agent = cluster.agents["n1"]
    agent.kill() if fate == "killed" else agent.signal(signal.SIGSTOP)
    job.call("save_all", range(2, 12))
    assert [error.code for error in job.outcomes("wait", 11, "memory", 0.2)] == ["timeout"] * 2
    cluster.start_agent("n1") if fate == "killed" else agent.signal(signal.SIGCONT)
    job.call("save", 12, require="memory")
    assert job.call("wait", 12, "store") == 12
    assert set(job.outcomes("wait", 11, "peers")) <= {11, 12}
    assert job.call("restore") == (12, 12, "memory")


def test_an_agent_that_is_away_at_the_first_save_gives_it_a_slot_later(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes)
    cluster.agents["n0"].kill()
    for rank in job:
        rank.start("commit", 1, "peers")
    eventually(lambda: "is gone" in job[0].stderr(), "the warning")
    cluster.start_agent("n0")
    assert [rank.outcome() for rank in job] == [1, 1]
    assert job.call("restore") == (1, 1, "memory")


def test_an_agent_that_stays_away_fails_the_close_and_is_named(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes, timeout=4)
    job.call("commit", 1)
    cluster.agents["n1"].kill()
    job.call("save", 2)
    for error in job.outcomes("close"):
        assert error.code == "timeout"
        assert "rank 1" in str(error)
    assert steps_in(cluster.root) == [1]


def test_a_copy_that_spans_the_agents_restart_commits(cluster):
    nodes = cluster.start(2, slots=2)
    job = cluster.open(nodes, rows=2048)
    job.call("commit", 1, "peers")
    stop_in_mid_copy(cluster, job, 2, 2048)
    restart(cluster, "n0")
    await_levels(cluster, 1, "memory")
    job[0].call("finish_copy")
    assert job.call("wait", 2, "peers") == 2
    job.kill()
    assert cluster.open(nodes, rows=2048).call("restore") == (2, 2, "memory")


@pytest.mark.parametrize("level", ["memory", "peers"])
def test_a_trainer_killed_in_mid_copy_leaves_the_step_before_with_two_slots(cluster, level):
    nodes = cluster.start(2, slots=2)
    job = cluster.open(nodes, rows=2048)
    for step in (1, 2, 3):
        job.call("commit", step, level)
        stop_in_mid_copy(cluster, job, 100 + step, 2048)
        job.kill()
        job = cluster.open(nodes, rows=2048)
        assert job.call("restore") == (step, step, "memory")


def test_a_forked_child_that_outlives_its_trainer_holds_up_nothing(cluster):
    nodes = cluster.start(1, slots=2, memory="20MiB")
    job = cluster.open(nodes, rows=2048)
    job.call("commit", 1, "memory")
    eventually(cluster.run_status, "the coordinator to hear of the run")
    child = job.call("fork_worker")
    try:
        stop_in_mid_copy(cluster, job, 2, 2048)
        job.kill()
        eventually(lambda: cluster.run_status()["ranks"] == 0, "the death to be seen")
        again = cluster.open(nodes, rows=2048)
        assert again.call("restore") == (1, 1, "memory")
        assert again.call("save_all", [2, 3, 4], "store") == [2, 3, 4]
        assert slot_bytes(cluster.agents["n0"].pid, child) <= 20 * MIB
        os.kill(child, 0)
    finally:
        job.release()


def test_a_superseded_trainer_that_goes_on_writing_harms_nothing_and_is_told(cluster):
    nodes = cluster.start(2, slots=2)
    old = cluster.open(nodes, rows=2048)
    old.call("commit", 1, "peers")
    stop_in_mid_copy(cluster, old, 2, 2048)
    new = cluster.open(nodes, rows=2048)
    assert new.call("restore") == (1, 1, "memory")
    for step in (2, 3):
        new.call("commit", step, "peers", tag=50 + step)
    old[0].start("finish_copy")
    old[0].outcome()
    for error in old.outcomes("commit", 9, "memory"):
        assert error.code == "superseded", error
    assert new.call("restore") == (3, 53, "memory")
    new.call("commit", 4)
    assert steps_in(cluster.root) == [4]


@pytest.mark.parametrize("slots", [2, 4])
def test_a_state_that_grows_and_shrinks_is_saved_and_gives_its_memory_back(cluster, slots):
    nodes = cluster.start(2, slots=slots)
    job = cluster.open(nodes)
    for step, mebibytes in enumerate([1, 4, 16, 17, 2, 12, 1, 1], 1):
        job.call("resize", mebibytes * ROWS_PER_MIB)
        assert job.call("commit", step, "peers") == step
        assert job.call("restore") == (step, step, "memory")
    pid = cluster.agents["n0"].pid
    eventually(lambda: slot_bytes(pid) < 8 * MIB, "the large slots to go")
    eventually(lambda: slot_bytes(job[0].pid) < 8 * MIB, "the trainer to let go of them")


@pytest.mark.parametrize(
    ("before", "after", "stored"), [(1, 4, False), (4, 1, False), (3, 2, False), (2, 3, True)]
)
def test_a_new_attempt_with_other_sizes_saves_within_a_tight_budget(cluster, before, after, stored):
    """The budget has room for two generations, and the old attempt's last is one of them."""
    nodes = cluster.start(1, memory="26MiB")
    rows = 12 * ROWS_PER_MIB
    job = cluster.open(nodes * before, rows=rows, store_interval=0 if stored else 3600)
    job.call("commit", 1)
    job.call("save", 2)
    job.call("wait", 2, "store" if stored else "memory")
    job.kill()
    job = cluster.open(nodes * after, rows=rows, store_interval=3600, timeout=10)
    assert job.call("restore") == (2, 2, "memory")
    assert job.call("save_all", [3, 4, 5], "memory") == [3, 4, 5]
    assert slot_bytes(cluster.agents["n0"].pid) <= 26 * MIB
    job.call("close")
    assert steps_in(cluster.root)[-1] == 5
    assert program("verify", cluster.root)[0] == 0
