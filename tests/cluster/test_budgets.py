"""An agent stays within what it is given, and shares that out."""

import re
import shutil
import time

import pytest
import restart_rig
from cluster_rig import eventually
from fault_jobs import steps_in
from fault_trainer import PAUSE
from restart_rig import (
    MIB,
    ROWS_PER_MIB,
    Faults,
    await_one_step_on_each_disk,
    bytes_on_disk,
    files_on_disk,
    slot_bytes,
    slot_ids,
    usage_of,
)

import ckpt

cluster_server = restart_rig.cluster_server


def test_a_state_too_large_is_refused_on_every_rank_with_the_bytes_needed_and_free(cluster):
    cluster.start(1)
    cluster.start_agent("small", memory="8MiB")
    job = cluster.open(["n0", "small"])
    job.call("commit", 1, "memory")
    job.call("resize", 10 * ROWS_PER_MIB)
    for error in job.outcomes("commit", 2, "memory"):
        assert error.code == "no_memory"
        needed, free = re.search(
            r"rank 1: .*need (\d+) bytes.* (\d+) bytes free", str(error)
        ).groups()
        assert 10 * MIB < int(needed) < 11 * MIB
        assert int(free) == 8 * MIB
    job.call("resize", 192)
    assert job.call("restore") == (1, 1, "memory")
    assert job.call("commit", 3) == 3


def test_parity_that_does_not_fit_is_never_reported_and_the_store_goes_on(cluster):
    nodes = cluster.start(2, memory="9MiB")
    job = cluster.open(nodes, rows=8 * ROWS_PER_MIB)
    for error in job.outcomes("commit", 1, "peers"):
        assert error.code == "no_memory"
        assert "no room for the parity" in str(error)
    job.call("save", 2)
    assert job.call("wait", 2, "store") == 2
    assert cluster.step_status(2)["survives"] == 0
    assert all(slot_bytes(agent.pid) <= 9 * MIB for agent in cluster.agents.values())


def test_200_saves_and_20_killed_trainers_leave_the_agents_usage_flat(cluster):
    nodes = cluster.start(2, memory="16MiB", disk=True)
    pid, rows, seen = cluster.agents["n0"].pid, 4 * ROWS_PER_MIB, []
    for first in range(1, 201, 10):
        job = cluster.open(nodes, rows=rows, keep=2)
        restored = job.call("restore")
        assert first == 1 or first - 3 <= restored[0] == restored[1] < first
        job.call("save_burst", range(first, first + 8), lazy=True)
        assert slot_bytes(pid) <= 16 * MIB
        for level in ("peers", "disk", "store"):
            job.call("wait", first + 7, level)
        await_one_step_on_each_disk(cluster, nodes)
        seen.append(usage_of(pid))
        job.call("save_all", [first + 8, first + 9], lazy=True)
        job.kill()
    early, late = seen[2:8], seen[-6:]
    slack = {"slots": 3 * MIB, "shared": 3 * MIB, "heap": 8 * MIB, "threads": 2, "descriptors": 4}
    for name, more in slack.items():
        assert min(u[name] for u in late) <= max(u[name] for u in early) + more, (name, seen)
    assert max(max(u["slots"], u["shared"]) for u in seen) <= 16 * MIB
    assert max(u["heap"] for u in seen) <= 128 * MIB
    eventually(lambda: len(list(cluster.root.glob("objects/*.part"))) == 4, "two steps' parts")


def test_a_node_never_has_more_than_two_generations_of_parity(cluster):
    cluster.start(2)  # n1 has no rank, so all that it holds is parity
    job = cluster.open(["n0"], rows=2 * ROWS_PER_MIB)
    pid, ever = cluster.agents["n1"].pid, set()
    for first in range(0, 60, 6):
        job.call("save_burst", range(first, first + 6), level="peers")
        ever |= slot_ids(pid)
        job.call("wait", first + 5, "peers")
    assert len(ever) == 2
    assert slot_bytes(pid) < 5 * MIB


def test_extra_slots_are_given_up_for_another_run(cluster, tmp_path):
    nodes = cluster.start(1, memory="20MiB")
    rows = 4 * ROWS_PER_MIB
    first = cluster.open(nodes * 2, rows=rows)
    first.call("commit", 1)
    eventually(lambda: [len(slot_ids(rank.pid)) for rank in first] == [4, 4], "four slots each")
    second = cluster.open(nodes, root=tmp_path / "second", rows=rows)
    for step in (2, 3, 4):
        assert second.call("commit", step, tag=50 + step) == step
        assert first.call("commit", step) == step
        assert slot_bytes(cluster.agents["n0"].pid) <= 20 * MIB
    third = cluster.open(nodes, root=tmp_path / "third", rows=rows)
    with pytest.raises(ckpt.Error, match="bytes free of other ranks"):
        third.call("save", 1)
    assert first.call("restore") == (4, 4, "memory")
    assert second.call("restore") == (4, 54, "memory")


def leave_an_orphan(cluster, level, **options):
    """It takes so much that a second run of its size has room only in its place."""
    nodes = cluster.start(1, memory="10MiB", **options)
    job = cluster.open(nodes, rows=4 * ROWS_PER_MIB)
    job.call("commit", 1, level)
    eventually(cluster.run_status, "the coordinator to hear of the run")
    job.kill()
    eventually(lambda: cluster.run_status()["ranks"] == 0, "the death to be seen")
    return cluster.open(nodes, root=cluster.root.with_name("next"), rows=4 * ROWS_PER_MIB)


def test_an_orphan_that_is_in_the_store_makes_room(cluster):
    assert leave_an_orphan(cluster, "store").call("save_all", [1, 2], "memory") == [1, 2]
    assert cluster.open([None], rows=4 * ROWS_PER_MIB).call("restore") == (1, 1, "store")


def test_an_orphans_only_snapshot_stays_and_the_newcomer_is_told_who_holds_the_memory(cluster):
    newcomer = leave_an_orphan(cluster, "memory")
    with pytest.raises(ckpt.Error, match=f"{cluster.root} holds") as caught:
        newcomer.call("save", 1)
    assert caught.value.code == "no_memory"
    newcomer.kill()
    job = cluster.open(["n0"], rows=4 * ROWS_PER_MIB)
    assert job.call("restore") == (1, 1, "memory")
    assert job.call("save_all", [2, 3], "memory") == [2, 3]


def test_an_orphan_whose_root_is_deleted_makes_room(cluster):
    newcomer = leave_an_orphan(cluster, "memory")
    shutil.rmtree(cluster.root)
    eventually(lambda: newcomer.outcomes("commit", 1, "memory") == [1], "room")


def test_an_orphan_leaves_memory_and_disk_after_the_time_to_retain(cluster):
    nodes = cluster.start(2, disk=True, retain=0.5)
    job = cluster.open(["n0"])
    job.call("commit", 1, "disk")
    time.sleep(1)  # n1 has no trainer either, but the run does
    assert cluster.step_status(1)["levels"] == ["memory", "peers", "disk"]
    job.kill()
    for node in nodes:
        agent = cluster.agents[node]
        agent.await_log("which has had no trainer")
        eventually(lambda a=agent: not slot_ids(a.pid), "the memory to be freed")
        eventually(lambda node=node: not files_on_disk(cluster, node), "the disk to be freed")


def test_the_disk_limit_holds_and_the_last_step_stays(cluster, tmp_path):
    nodes = cluster.start(1, disk=True, disk_limit="5MiB")
    job = cluster.open(nodes, rows=2 * ROWS_PER_MIB)
    for step in range(1, 6):
        assert job.call("commit", step, "disk") == step
        assert bytes_on_disk(cluster, "n0") <= 5 * MIB
    job.call("resize", 4 * ROWS_PER_MIB)
    with pytest.raises(ckpt.Error, match=r"more is needed on disk.*--disk-limit 5(\.0*)? MiB"):
        job.call("commit", 6, "disk")
    assert cluster.step_status(5)["levels"][-1] == "disk"
    job.call("commit", 7, "store")
    job.kill()
    eventually(lambda: cluster.run_status()["ranks"] == 0, "the death to be seen")
    other = cluster.open(nodes, root=tmp_path / "other", rows=4 * ROWS_PER_MIB)
    assert other.call("commit", 1, "disk") == 1
    assert bytes_on_disk(cluster, "n0") <= 5 * MIB
    assert steps_in(cluster.root) == [7]


@pytest.mark.parametrize(
    ("level", "limit"), [("memory", {"memory": "10MiB"}), ("disk", {"disk_limit": "5MiB"})]
)
def test_a_newcomer_waits_for_a_write_of_an_orphan_that_will_then_make_room(
    cluster, fault_shim, level, limit
):
    cluster.start_coordinator()
    faults = Faults(cluster, fault_shim, "n0", disk=True, **limit)
    faults.arm("pwrite* ./cluster/n0.disk/*", PAUSE)
    job = cluster.open(["n0"], rows=4 * ROWS_PER_MIB)
    job.call("commit", 1, "store")
    faults.await_fault()
    job.kill()
    eventually(lambda: cluster.run_status()["ranks"] == 0, "the death to be seen")
    newcomer = cluster.open(["n0"], root=cluster.root.with_name("next"), rows=4 * ROWS_PER_MIB)
    newcomer[0].start("commit", 1, level)
    time.sleep(1)  # in which it finds no room
    faults.release()
    assert newcomer[0].outcome() == 1
    assert steps_in(cluster.root) == [1]


@pytest.mark.parametrize(
    ("rate", "level"), [("net", "peers"), ("disk", "disk"), ("store", "store")]
)
def test_a_rate_limit_slows_its_level(cluster, rate, level):
    nodes = cluster.start(2, disk=rate == "disk" or None, **{f"{rate}_rate": "4MiB"})
    job = cluster.open(nodes, rows=8 * ROWS_PER_MIB)
    began = time.monotonic()
    job.call("commit", 1, level)
    assert time.monotonic() - began > 0.9  # each node moves 4 MiB at least
