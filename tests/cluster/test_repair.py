"""What a save has lost is made again, and `survives` follows."""

import itertools
import shutil

from cluster_rig import eventually
from fault_jobs import program, steps_in
from loss_rig import (
    BLOCK,
    await_survives,
    disk_file,
    flip,
    leave_saved,
    lose,
    revive,
    slots_of,
    stored_parts,
    zero,
)

ROWS = 600
CUTS = [0, 200, 230, 230, 400, 520, 600]


def waiting(cluster, level):
    return cluster.run_status()["levels"][level]["waiting"] or ""


def test_after_each_repair_of_restarted_nodes_two_more_can_be_lost(cluster):
    nodes = cluster.start(6, parity=2)
    leave_saved(cluster, nodes, 1, "peers", rows=ROWS, cuts=CUTS)
    for first, second in [nodes[:2], nodes[2:4]]:
        await_survives(cluster, 1, 2)
        lose(cluster, first)
        assert cluster.step_status(1)["survives"] == 1
        lose(cluster, second)
        assert cluster.step_status(1)["survives"] == 0
        assert cluster.step_status(1)["levels"] == ["peers"]
        revive(cluster, first, second)
    await_survives(cluster, 1, 2)
    assert cluster.step_status(1)["levels"] == ["memory", "peers"]
    lose(cluster, *nodes[4:])
    assert cluster.open(nodes[:4], rows=ROWS).call("restore") == (1, 1, "peers")
    assert stored_parts(cluster.root) == []


def test_replacement_nodes_take_over_memory_and_disk(cluster):
    nodes = cluster.start(4, parity=2, disk=True)
    leave_saved(cluster, nodes, 1, "disk", rows=ROWS)
    lose(cluster, "n0", "n1")
    assert cluster.step_status(1)["survives"] == 0
    eventually(lambda: "in place of n0, n1" in waiting(cluster, "peers"), "the reason")
    spares = ["spare0", "spare1"]
    revive(cluster, *spares, disk=True)
    await_survives(cluster, 1, 2)
    eventually(lambda: "memory" in cluster.step_status(1)["levels"], "the repair in memory")
    for spare in spares:
        disk_file(cluster, spare, ".record")

    lose(cluster, "n2", "n3")
    job = cluster.open(spares, rows=ROWS)
    assert job.call("restore")[:2] == (1, 1)
    job.kill()
    lose(cluster, *spares)
    revive(cluster, *spares)
    assert cluster.open(spares, rows=ROWS).call("restore") == (1, 1, "disk")


def test_a_wiped_disk_is_filled_again_after_a_reboot(cluster):
    nodes = cluster.start(3, disk=True)
    leave_saved(cluster, nodes, 1, "disk", rows=ROWS)
    for wiped in nodes[:2]:
        await_survives(cluster, 1, 1)
        cluster.coordinator.kill()
        for node in nodes:
            cluster.agents[node].kill()
        shutil.rmtree(cluster.disk_of(wiped))
        cluster.start_coordinator()
        revive(cluster, *nodes)
    assert cluster.open(nodes, rows=ROWS).call("restore") == (1, 1, "disk")


def test_a_node_with_two_members_keeps_both_and_counts_as_one(cluster):
    nodes = cluster.start(3, disk=True)
    leave_saved(cluster, nodes, 1, "disk", rows=ROWS)
    lose(cluster, "n1")
    revive(cluster, "spare")
    await_survives(cluster, 1, 1)
    lose(cluster, "n2")
    revive(cluster, "n1")  # with its own member on disk, it takes that of n2 into memory
    eventually(lambda: "memory" in cluster.step_status(1)["levels"], "the repair")
    await_survives(cluster, 1, 1)
    lose(cluster, "spare")
    eventually(lambda: "in place of n1" in waiting(cluster, "peers"), "the reason")
    assert cluster.step_status(1)["survives"] == 0
    assert cluster.open(["n0"], rows=ROWS).call("restore")[:2] == (1, 1)
    lose(cluster, "n1")
    assert cluster.step_status(1) == {}


def test_a_disk_that_can_have_no_parity_is_written_once(cluster):
    job = cluster.open(cluster.start(1, disk=True))
    job.call("commit", 1, "disk")
    written = disk_file(cluster, "n0", ".data")
    for _ in range(20):
        assert waiting(cluster, "disk") == ""
    assert disk_file(cluster, "n0", ".data") == written


def test_a_scrub_finds_and_mends_damage_in_parts_and_parity(cluster):
    nodes = cluster.start(3, scrub_every=0.1)
    job = cluster.open(nodes, rows=ROWS)
    job.call("commit", 1, "peers")
    (part,), (parity,) = slots_of(cluster, job, "n1", 1)
    job.kill()

    def contents():
        return [slot.read_bytes()[: 4 * BLOCK] for slot in (part, parity)]

    sound = contents()
    for slot, (harm, offset) in itertools.product([part, parity], [(flip, 5), (zero, 3 * BLOCK)]):
        harm(slot, offset)
        eventually(lambda: contents() == sound, "the mending")
    assert "found damage" in cluster.agents["n1"].log()
    await_survives(cluster, 1, 1)
    lose(cluster, "n0")
    assert cluster.open(["n2"], rows=ROWS).call("restore") == (1, 1, "peers")


def test_a_scrub_finds_and_mends_damage_on_disk(cluster):
    nodes = cluster.start(3, disk=True, scrub_every=0.1)
    leave_saved(cluster, nodes, 1, "disk", rows=ROWS)
    damaged = disk_file(cluster, "n1", ".data")
    sound = damaged.read_bytes()
    flip(damaged, len(sound) - 1)
    cluster.agents["n1"].await_log("found damage")
    eventually(lambda: not damaged.exists(), "the mending")
    assert disk_file(cluster, "n1", ".data").read_bytes() == sound


def test_damage_that_cannot_be_mended_is_not_counted_as_protection(cluster):
    nodes = cluster.start(3, scrub_every=0.1)
    job = cluster.open(nodes, rows=ROWS)
    job.call("commit", 1, "peers")
    await_survives(cluster, 1, 1)
    slots = [slot for node in nodes for some in slots_of(cluster, job, node, 1) for slot in some]
    cluster.coordinator.kill()  # so that nothing is mended before all is damaged
    for slot in slots:
        for block in range(4):
            zero(slot, block * BLOCK)
    cluster.start_coordinator()
    eventually(
        lambda: "repair failed" in str((cluster.run_status() or {}).get("levels")), "the reason"
    )
    assert cluster.step_status(1)["survives"] == 0


def test_the_flush_completes_from_parity_when_its_writer_is_lost(cluster):
    nodes, lost = cluster.start(3), "n0"
    lose(cluster, lost)
    revive(cluster, lost, store_rate="1KiB")
    job = cluster.open(nodes, rows=ROWS)
    job.call("save", 1)
    job.call("wait", 1, "peers")
    eventually(lambda: len(stored_parts(cluster.root)) == 3, "the flush to begin")
    job.kill()
    assert steps_in(cluster.root) == []
    cluster.agents[lost].kill()
    eventually(lambda: steps_in(cluster.root) == [1], "the flush")
    assert program("verify", cluster.root)[0] == 0
    assert cluster.open([None], rows=ROWS).call("restore") == (1, 1, "store")


def test_an_unfinished_flush_goes_on_from_the_disks_after_a_reboot(cluster):
    nodes = cluster.start(3, disk=True, store_rate="1KiB")
    job = cluster.open(nodes, rows=ROWS)
    job.call("save", 1)
    job.call("wait", 1, "disk")
    job.kill()
    for daemon in [cluster.coordinator, *cluster.agents.values()]:
        daemon.kill()
    assert steps_in(cluster.root) == []
    cluster.start_coordinator()
    revive(cluster, "n1", "n2", store_rate=None)
    eventually(lambda: steps_in(cluster.root) == [1], "the flush")
    assert cluster.open([None], rows=ROWS).call("restore") == (1, 1, "store")
