"""A write that fails on one node commits nothing at its level, and every rank hears of it."""

import errno
import os

import pytest
import restart_rig
from cluster_rig import eventually
from fault_jobs import assert_only_one_step_is_stored, program, steps_in
from fault_trainer import PAUSE
from restart_rig import await_levels, await_one_step_on_each_disk, files_on_disk, start_with_faults

import ckpt

cluster_server = restart_rig.cluster_server

PLACES = {"disk": "./cluster/{}.disk/*", "store": "./run/objects/*"}
FAULTS = {
    "full": ("pwrite*", errno.ENOSPC),
    "denied": ("create", errno.EACCES),
    "fsync": ("fsync", errno.EIO),
    "stuck": ("pwrite*", PAUSE),
}


def assert_explains(error, cluster, node, level, action):
    place = cluster.root if level == "store" else cluster.disk_of(node)
    cause = "no progress" if action == PAUSE else os.strerror(action)
    for words in (f"step 20 has not reached the level '{level}'", f"{node}: ", str(place), cause):
        assert words in str(error)


def errors_of_next_saves(job, step):
    """A rank hears through its own agent, so one may learn a save later than another."""
    errors = [None] * len(job)

    def all_have_heard():
        for rank, outcome in enumerate(job.outcomes("save", step, level="memory")):
            assert not (outcome and errors[rank]), "a failure was reported twice"
            errors[rank] = errors[rank] or outcome
        return all(errors)

    eventually(all_have_heard, "every rank to hear of the failure")
    return errors


def test_a_disk_keeps_an_earlier_leaders_unfinished_save_and_drops_this_ones(cluster, fault_shim):
    nodes, faults = start_with_faults(cluster, fault_shim, 3, "n1", disk=True)
    job = cluster.open(nodes, timeout=4)

    def saves_on_disk():
        records = [path for path in files_on_disk(cluster, "n0") if path.suffix == ".record"]
        return [int(path.name.split("-")[1]) for path in records]

    def write_but_for_n1(step):
        before = max(saves_on_disk())
        job.outcomes("save", step, level="disk")  # it may report the last one's failure
        eventually(lambda: max(saves_on_disk()) > before, f"n0 to write step {step}")
        return max(saves_on_disk())

    job.call("commit", 10, "disk")
    (committed,) = saves_on_disk()
    faults.arm(f"pwrite* {PLACES['disk'].format('n1')}", PAUSE)
    doubtful = write_but_for_n1(20)
    faults.await_fault()
    cluster.coordinator.kill()
    cluster.start_coordinator()
    abandoned = write_but_for_n1(30)
    eventually(lambda: saves_on_disk() == [committed, doubtful, abandoned], "step 20 to stay")
    last = write_but_for_n1(40)
    eventually(lambda: saves_on_disk() == [committed, doubtful, last], "step 30 to go")
    assert cluster.run_status()["levels"]["disk"]["step"] == 10


@pytest.mark.parametrize(
    ("level", "fault"),
    [("store", fault) for fault in FAULTS] + [("disk", "denied"), ("disk", "stuck")],
)
def test_a_failed_write_reaches_every_ranks_next_save_and_spares_the_other_levels(
    cluster, fault_shim, level, fault
):
    nodes, faults = start_with_faults(cluster, fault_shim, 3, "n1", disk=True)
    job = cluster.open([*nodes, "n0"], keep=1, timeout=3 if fault == "stuck" else 60)
    job.call("commit", 10)
    job.call("wait", 10, "disk")
    operation, action = FAULTS[fault]
    faults.arm(f"{operation} {PLACES[level].format('n1')}", action)
    job.call("save", 20)
    faults.await_fault()
    await_levels(cluster, 20, "peers", *(set(PLACES) - {level}))
    for error in errors_of_next_saves(job, 21):
        assert_explains(error, cluster, "n1", level, action)
    assert cluster.run_status()["levels"][level]["step"] == 10
    assert steps_in(cluster.root) == [10 if level == "store" else 20]

    faults.disarm()
    faults.release()
    assert job.call("commit", 30) == 30
    assert job.call("wait", 30, "disk") == 30
    job.call("close")
    assert_only_one_step_is_stored(cluster.root, 4)
    await_one_step_on_each_disk(cluster, nodes)
    assert program("verify", cluster.root)[0] == 0


@pytest.mark.parametrize(
    ("level", "fault"), [("disk", "full"), ("disk", "fsync"), ("store", "full"), ("store", "stuck")]
)
def test_a_failed_write_of_the_last_save_fails_every_ranks_close_and_leaves_nothing(
    cluster, fault_shim, level, fault
):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n0", disk=True)
    job = cluster.open(nodes, keep=1, timeout=3 if fault == "stuck" else 60)
    job.call("commit", 10, level)
    job.call("wait", 10, "disk")
    before = files_on_disk(cluster, "n0")
    operation, action = FAULTS[fault]
    faults.arm(f"{operation} {PLACES[level].format('n0')}", action)
    job.call("save", 20, level=level)
    for error in job.outcomes("close"):
        assert_explains(error, cluster, "n0", level, action)
        assert "step 10 is safe" in str(error)
    assert faults.fired()
    if fault == "stuck":
        faults.arm("pwrite*", errno.EIO)  # for the next try
        faults.release()
    if level == "disk":
        eventually(lambda: files_on_disk(cluster, "n0") == before, "the leftovers to go")
    else:
        eventually(lambda: len(list(cluster.root.glob("objects/*.part"))) == 2, "that too")
        assert steps_in(cluster.root) == [10]


def test_a_failed_manifest_commits_nothing_and_leaves_no_parts(cluster, fault_shim):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n0")
    job = cluster.open(nodes, keep=1)
    job.call("commit", 10)
    faults.arm("fsync ./run/steps/*", errno.ENOSPC)
    for error in job.outcomes("commit", 20):
        assert_explains(error, cluster, "n0", "store", errno.ENOSPC)
    eventually(lambda: len(list(cluster.root.glob("objects/*.part"))) == 2, "the parts to go")
    assert steps_in(cluster.root) == [10]
    faults.disarm()
    assert job.call("commit", 20, tag=21) == 20
    assert cluster.open([None]).call("restore") == (20, 21, "store")


def test_what_a_wholly_full_store_kept_from_being_discarded_goes_with_the_next(cluster, fault_shim):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n0")
    job = cluster.open(nodes, keep=1)
    job.call("commit", 10)
    faults.arm("create ./run/steps/*", errno.ENOSPC)
    assert all(isinstance(error, ckpt.Error) for error in job.outcomes("commit", 20))
    cluster.agents["n0"].await_log(r"\.discarding: No space")
    assert len(list(cluster.root.glob("objects/*.part"))) == 4
    faults.arm("create ./run/steps/*.staged", errno.ENOSPC)
    assert all(isinstance(error, ckpt.Error) for error in job.outcomes("commit", 30))
    eventually(lambda: len(list(cluster.root.glob("objects/*.part"))) == 2, "the parts to go")
    assert cluster.open([None]).call("restore") == (10, 10, "store")


@pytest.mark.parametrize(("level", "slots"), [("store", 2), ("disk", 3)])
def test_a_write_that_never_returns_does_not_keep_saves_from_memory_and_peers(
    cluster, fault_shim, level, slots
):
    nodes, faults = start_with_faults(cluster, fault_shim, 2, "n1", disk=True, slots=slots)
    job = cluster.open(nodes, timeout=4)
    job.call("commit", 10)
    job.call("wait", 10, "disk")
    faults.arm(f"pwrite* {PLACES[level].format('n1')}", PAUSE)
    job.call("save", 20, level=level)
    faults.await_fault()
    for error in job.outcomes("wait", 20, level):
        assert_explains(error, cluster, "n1", level, PAUSE)
    assert job.call("save_all", range(21, 26), "peers", level="peers") == list(range(21, 26))
    assert job.call("restore") == (25, 25, "memory")
