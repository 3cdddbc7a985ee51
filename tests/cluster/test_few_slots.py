"""Every level is served with two slots or three, however fast the saves come."""

import pytest
import restart_rig
from cluster_rig import eventually
from fault_jobs import steps_in
from restart_rig import slot_ids

cluster_server = restart_rig.cluster_server

LEVELS = ["memory", "peers", "disk", "store"]


@pytest.mark.parametrize("slots", [2, 3])
def test_each_save_that_is_waited_for_commits_at_that_level(cluster, slots):
    nodes = cluster.start(2, slots=slots, disk=True)
    job = cluster.open([*nodes, "n0"], keep=1, timeout=20)
    for index, level in enumerate(LEVELS):
        steps = list(range(10 * index, 10 * index + 10))
        assert job.call("save_all", steps, level) == steps
    assert all(len(slot_ids(rank.pid)) <= slots for rank in job)
    assert job.call("restore") == (39, 39, "memory")


@pytest.mark.parametrize("slots", [2, 3])
def test_each_required_save_commits_in_a_tight_loop(cluster, slots):
    nodes = cluster.start(2, slots=slots, disk=True)
    job = cluster.open(nodes, keep=100, timeout=20)
    for index, level in enumerate(LEVELS):
        job.call("save_all", range(10 * index, 10 * index + 8), require=level)
    job.call("close")
    assert set(range(30, 38)) <= set(steps_in(cluster.root))


@pytest.mark.parametrize("slots", [2, 3])
def test_the_last_save_of_a_tight_loop_is_in_the_store_after_the_close(cluster, slots):
    nodes = cluster.start(2, slots=slots, disk=True)
    skipped = []
    for last in range(20, 101, 20):
        job = cluster.open(nodes * 2, keep=1, timeout=20)
        job.call("save_all", range(last - 19, last + 1), lazy=last % 40 == 0)
        errors = job.outcomes("close")
        (stored,) = steps_in(cluster.root)
        if stored == last:
            assert not any(errors), errors
        else:
            assert all(f"of step {last}, was skipped" in str(error) for error in errors), errors
            skipped.append(last)
    # A save waits a second at most for a slot, so an agent's stall can cost a loop its last.
    assert len(skipped) <= 2, skipped
    assert cluster.open([None]).call("restore") == (stored, stored, "store")


@pytest.mark.parametrize("slots", [2, 3])
def test_the_last_save_is_not_lost_behind_slow_writes(cluster, slots):
    nodes = cluster.start(2, slots=slots, disk=True, store_rate="1MiB", disk_rate="2MiB")
    job = cluster.open(nodes, keep=1, timeout=20)
    for step in range(1, 6):
        job.call("save_all", [step], "peers")
    job.call("save_all", range(6, 11))
    # This returns at once, and gives the next save 5 s to find a slot.
    assert all(5 <= step <= 10 for step in job.outcomes("wait", 5, "memory"))
    job.call("save", 11)
    job.call("close")
    assert steps_in(cluster.root) == [11]


@pytest.mark.parametrize("slots", [2, 3, 4])
def test_saving_as_fast_as_possible_starves_no_level(cluster, slots):
    nodes = cluster.start(2, slots=slots, disk=True)
    job = cluster.open(nodes, keep=1)
    seen = {level: set() for level in LEVELS}
    (board := cluster.folder / "board").write_bytes(bytes(8 * len(job)))
    for rank in job:
        rank.start("save_abreast", board)

    def all_advance():
        for name, level in (cluster.run_status() or {"levels": {}})["levels"].items():
            seen[name].add(level.get("step"))
        return all(len(steps - {None}) >= 3 for steps in seen.values())

    try:
        eventually(all_advance, "three commits at each level")
    finally:
        print(seen)


def test_saves_that_stop_at_the_peers_do_not_starve_one_that_must_reach_the_disk(cluster):
    nodes = cluster.start(2, disk=True, net_rate="4MiB", slots=6)
    job = cluster.open(nodes, rows=512)
    job.call("commit", 1, "peers")
    job.call("save", 2, level="peers")
    job.call("save", 3, require="disk")

    def is_on_disk():
        job.call("save", 4, level="peers")
        return cluster.run_status()["levels"]["disk"]["step"] == 3

    eventually(is_on_disk, "the required save")
