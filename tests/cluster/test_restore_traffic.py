"""A restore moves the bytes that it needs, once, from the nearest place."""

import os
import re
from pathlib import Path

import cluster_trainer
import pytest
from cluster_rig import Cluster
from fault_jobs import ForkServer, program
from loss_rig import BLOCK, MIB, ROW, flip, leave_saved, lose, relayed, slots_of, stored_parts

# The kernel counts a process's reads of files, unless they go through io_uring.
COUNTED = {"env": os.environ | {"CKPT_IO": "pwrite"}}


@pytest.fixture(scope="module")
def counted_server(fault_shim):
    server = ForkServer(fault_shim, launcher=("env", "CKPT_IO=pwrite"), trainer=cluster_trainer)
    yield server
    server.close()


@pytest.fixture
def cluster(counted_server, root, tmp_path):
    rig = Cluster(tmp_path.resolve() / "cluster", root, counted_server)
    # Without a key, agents read /proc to see who calls them, and that would be counted.
    rig.key = tmp_path / "key"
    assert program("keygen", rig.key)[0] == 0
    yield rig
    rig.close()


def restore_counting(cluster, job):
    """The restore's result, and the bytes that ranks and agents read from files meanwhile."""
    processes = [*job, *(agent for agent in cluster.agents.values() if agent.running())]

    def total():
        # What sendfile passes from a slot to a socket counts as both read and written.
        text = "".join(Path(f"/proc/{process.pid}/io").read_text() for process in processes)
        read, written = (sum(map(int, re.findall(rf"{way}char: (\d+)", text))) for way in "rw")
        return read - written

    before = total()
    return job.call("restore"), total() - before


def open_shares(cluster, nodes, shares, **options):
    """Each rank wants its own range of rows, and these may overlap."""
    job = cluster.launch(nodes)
    for index, (rank, share) in enumerate(zip(job, shares, strict=True)):
        rank.start("open", cuts=[0] * index + list(share), **options)
    assert [rank.outcome() for rank in job] == [None] * len(job)
    return job


def test_eight_replicas_on_one_node_or_several_read_one_model_from_the_store(cluster):
    size = {"rows": 8, "replicated_rows": 64 * MIB // ROW}
    leave_saved(cluster, [None] * 2, 1, "store", **size)
    nodes = cluster.start(4, popen=COUNTED)
    for where in (["n0"] * 8, nodes * 2):
        job = cluster.open(where, **size)
        restored, read = restore_counting(cluster, job)
        assert restored == (1, 1, "store")
        assert 63 * MIB < read < 68 * MIB
        job.kill()


def test_replicas_of_each_shard_share_its_reading(cluster):
    rows = 32 * MIB // ROW
    leave_saved(cluster, [None] * 3, 1, "store", rows=rows)
    nodes = cluster.start(4, popen=COUNTED)
    halves = [(0, rows // 2), (rows // 2, rows)]
    job = open_shares(cluster, sorted(nodes * 2), halves * 4, rows=rows)
    restored, read = restore_counting(cluster, job)
    assert restored == (1, 1, "store")
    assert 31 * MIB < read < 40 * MIB


def test_replicas_fall_back_together_from_a_damaged_stored_step(cluster):
    size = {"rows": 8, "replicated_rows": 8 * MIB // ROW}
    job = cluster.open([None], **size)
    for step in (1, 2):
        job.call("commit", step)
    job.kill()
    flip(stored_parts(cluster.root)[-1], 3 * MIB)
    job = cluster.open(cluster.start(2) * 2, **size)
    assert job.call("restore") == (1, 1, "store")
    assert "fails its checksum" in job[3].call("warnings")


def test_the_store_gives_only_what_memory_and_parity_cannot(cluster):
    rows = 16 * MIB // ROW
    nodes = cluster.start(4, popen=COUNTED)
    job = cluster.open(nodes, rows=rows)
    job.call("save", 1)
    for level in ("peers", "store"):
        job.call("wait", 1, level)
    job.kill()
    for lost, level, stored in [("n3", "peers", 0), ("n2", "store", 8 * MIB)]:
        lose(cluster, lost)
        job = cluster.open(["n1", "n0"], rows=rows)
        restored, read = restore_counting(cluster, job)
        assert restored == (1, 1, level)
        assert stored // 2 - MIB < read < stored + MIB
        job.kill()


def test_the_store_fills_in_for_damaged_memory_of_the_same_step(cluster):
    rows = 16 * MIB // ROW
    nodes = cluster.start(2, parity=0, popen=COUNTED)
    job = cluster.open(nodes, rows=rows)
    job.call("commit", 1, "store")
    (part,), _ = slots_of(cluster, job, "n1", 1)
    flip(part, 3 * MIB)
    restored, read = restore_counting(cluster, job)
    assert restored == (1, 1, "store")
    assert MIB < read < 4 * MIB


def test_a_degraded_read_decodes_only_the_ranges_wanted(cluster):
    rows = 24 * MIB // ROW
    with relayed(cluster, 6, parity=2) as relays:
        leave_saved(cluster, list(relays), 1, "peers", rows=rows)
        lose(cluster, "n2")
        first = rows * 2 // 6 + 100
        job = cluster.open(["n0"], rows=rows, cuts=[first, first + 4 * BLOCK // ROW])
        before = sum(relay.sent for relay in relays.values())
        assert job.call("restore") == (1, 1, "peers")
        moved = sum(relay.sent for relay in relays.values()) - before
        # Five blocks and an index from at most four nodes, and a few small entries.
        assert 3 * 4 * BLOCK < moved < (4 * 7 + 6) * BLOCK


def test_ranks_that_stay_on_their_nodes_move_no_tensor_bytes(cluster):
    rows = 12 * MIB // ROW
    with relayed(cluster, 3, parity=1) as relays:
        leave_saved(cluster, list(relays), 1, "peers", rows=rows)
        job = cluster.open(list(relays), rows=rows)
        before = sum(relay.sent for relay in relays.values())
        assert job.call("restore") == (1, 1, "memory")
        assert sum(relay.sent for relay in relays.values()) - before < MIB
