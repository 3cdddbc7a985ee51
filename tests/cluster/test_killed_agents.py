"""No partial step passes as complete, wherever an agent or a trainer is stopped."""

import signal
import time

import pytest
import restart_rig
from cluster_rig import eventually
from fault_jobs import Died, program, steps_in
from fault_trainer import PATIENCE, PAUSE
from restart_rig import await_levels, start_with_faults

import ckpt

cluster_server = restart_rig.cluster_server


def tag_in_store(root):
    assert program("verify", root, "--all")[0] == 0
    return ckpt.load(root)["tags"][0]


@pytest.mark.parametrize("operation", ["pwrite* ./run/objects/*.part", "create ./run/steps/*"])
def test_a_flush_that_loses_its_agent_and_trainers_is_finished_from_parity(
    cluster, fault_shim, operation
):
    nodes, faults = start_with_faults(cluster, fault_shim, 3, "n0")
    job = cluster.open(nodes, keep=1, store_interval=3600)
    job.call("commit", 10)
    faults.arm(operation, PAUSE)
    job.call("save", 20)
    job.call("wait", 20, "peers")
    job.outcomes("wait", 20, "store", 0.01)
    faults.await_fault()
    job.kill()
    cluster.agents["n0"].kill()
    eventually(lambda: steps_in(cluster.root) == [20], "the flush")
    assert cluster.open([None]).call("restore") == (20, 20, "store")


def test_sigterm_on_trainers_waits_for_the_store_and_names_the_durable_step(cluster, fault_shim):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n1")
    job = cluster.open(nodes, store_interval=3600)
    job.call("commit", 10)
    faults.arm("pwrite* ./run/*", PAUSE)
    job.call("save", 20)
    for rank in job:
        rank.signal(signal.SIGTERM)
    faults.await_fault()
    assert all(rank.running() for rank in job)
    faults.release()
    assert [rank.exit_code() for rank in job] == [-signal.SIGTERM] * 2
    assert all("step 20 is durable" in rank.stderr() for rank in job)
    assert tag_in_store(cluster.root) == 20


def test_sigterm_on_trainers_ends_at_the_deadline_and_the_agents_finish_alone(cluster, fault_shim):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n1")
    job = cluster.open(nodes, drain_timeout=0.5)
    job.call("commit", 10)
    faults.arm("pwrite* ./run/*", PAUSE)
    job.call("save", 20)
    job.call("wait", 20, "memory")  # the flush can begin before every rank has heard of this
    faults.await_fault()
    for rank in job:
        rank.signal(signal.SIGTERM)
    for rank in job:
        assert rank.exit_code() == -signal.SIGTERM
        assert "step 20 has not reached the level 'store'" in rank.stderr()
        assert "step 10 is safe at the level 'store'" in rank.stderr()
    faults.release()
    await_levels(cluster, 20, "store")
    assert tag_in_store(cluster.root) == 20


def draining_step_20(cluster, fault_shim):
    """Only rank 0 has had SIGTERM."""
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n1")
    job = cluster.open(nodes, store_interval=3600)
    job.call("commit", 10)
    job.call("save", 20)
    job.call("wait", 20, "memory")
    faults.arm("pwrite* ./run/*", PAUSE)
    job[0].signal(signal.SIGTERM)
    faults.await_fault()
    return job, faults


def test_after_sigterm_no_save_begins_that_the_drain_would_leave_behind(cluster, fault_shim):
    job, faults = draining_step_20(cluster, fault_shim)
    job[0].start("save", 30)
    time.sleep(0.3)
    faults.release()
    assert isinstance(job[0].outcome(), Died)
    assert "step 20 is durable" in job[0].stderr()
    assert tag_in_store(cluster.root) == 20


def test_after_sigterm_a_rank_joins_and_drains_the_save_that_another_has_begun(cluster, fault_shim):
    job, faults = draining_step_20(cluster, fault_shim)
    job.call("save", 30, require="memory")
    assert job.call("wait", 30, "memory") == 30
    job[1].signal(signal.SIGTERM)
    faults.release()
    assert [rank.exit_code() for rank in job] == [-signal.SIGTERM] * 2
    assert all("step 30 is durable" in rank.stderr() for rank in job)
    assert tag_in_store(cluster.root) == 30


@pytest.mark.parametrize("stopped", [["n1"], ["n0", "n1", "n2"]], ids=["one", "all"])
def test_sigterm_on_agents_drains_the_last_save_to_the_store(cluster, stopped):
    nodes = cluster.start(3)
    job = cluster.open(nodes, store_interval=3600)
    job.call("commit", 10)
    job.call("save", 20)
    job.call("wait", 20, "memory")
    job.kill()
    assert steps_in(cluster.root) == [10]
    for node in stopped:
        cluster.agents[node].signal(signal.SIGTERM)
    for node in stopped:
        assert cluster.agents[node].process.wait(PATIENCE) == 0
        assert "step 20 is safe at the level 'store'" in cluster.agents[node].log()
        assert not cluster.socket_of(node).exists()
    assert tag_in_store(cluster.root) == 20


def test_agents_drained_one_by_one_under_a_busy_trainer_lose_nothing(cluster):
    nodes = cluster.start(2, slots=2)
    job = cluster.open(nodes, store_interval=3600)
    job.call("commit", 1)
    for first, node in zip((100, 200), nodes, strict=True):
        job.call("save_all", [first], "memory", require="memory")
        for rank in job:
            rank.start("save_all", range(first + 1, first + 40))
        assert cluster.agents[node].terminate() == 0
        assert steps_in(cluster.root)[-1] >= first
        cluster.start_agent(node)
        assert [rank.outcome() for rank in job] == [[], []]
    # Until a rank has found its new agent, an ordinary save may be skipped.
    job.call("save", 300, require="store")
    job.call("wait", 300)
    assert tag_in_store(cluster.root) == 300


def test_a_drain_waits_for_the_save_that_is_being_written_over_the_last_one(cluster):
    job = cluster.open(cluster.start(2, slots=2), store_interval=3600, peers_interval=3600)
    for level in ("peers", "store"):
        job.call("save_all", [1], level, require=level)
    job.call("save_all", [2], "memory")
    job.call("save_half", 3)
    eventually(lambda: not cluster.step_status(2), "step 2 to be overwritten")
    agent = cluster.agents["n0"]
    agent.signal(signal.SIGTERM)
    eventually(lambda: cluster.status()["nodes"][0]["draining"], "the drain")
    job.call("finish_copy")
    assert agent.process.wait(PATIENCE) == 0
    assert tag_in_store(cluster.root) == 3


@pytest.mark.parametrize("obstacle", ["stuck", "full", "no_coordinator"])
def test_a_drain_that_cannot_finish_fails_and_says_why(cluster, fault_shim, obstacle):
    patience = 60 if obstacle == "full" else 2.5
    nodes, faults = start_with_faults(cluster, fault_shim, 1, "n0", drain_timeout=patience)
    job = cluster.open(nodes, store_interval=3600)
    job.call("commit", 10)
    job.call("save_all", [20], "memory")
    faults.arm("pwrite* ./run/*", PAUSE if obstacle == "stuck" else 28)
    if obstacle == "no_coordinator":
        cluster.coordinator.kill()
    assert cluster.agents["n0"].terminate() == 1
    why = {"stuck": "being written by n0", "full": "No space", "no_coordinator": "no coordinator"}
    said = cluster.agents["n0"].log().partition("the drain is incomplete")[2]
    assert "step 20 has not reached the level 'store'" in said
    assert why[obstacle] in said
    assert tag_in_store(cluster.root) == 10
