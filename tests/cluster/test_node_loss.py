"""Up to m lost nodes cost nothing, and more are never passed over in silence."""

import itertools
import signal
import subprocess

import pytest
from cluster_rig import eventually
from fault_trainer import PATIENCE
from loss_rig import await_survives, leave_saved, lose, relayed, revive, stored_parts

import ckpt

# Ranks 0, 1 and 2 share a node, as do 5 and 6. Rank 3 has no row, and rank 4 has one.
UNEVEN_NODES = ["n0", "n0", "n0", "n1", "n2", "n3", "n3", "n4", "n5"]
UNEVEN = {"rows": 900, "cuts": [0, 100, 117, 300, 300, 301, 380, 500, 850, 900]}


def test_every_loss_of_one_or_two_of_six_uneven_nodes_restores_equal_bytes(cluster):
    nodes = cluster.start(6, parity=2)
    losses = [*itertools.combinations(nodes, 1), *itertools.combinations(nodes, 2)]
    assert len(losses) == 21
    for step, lost in enumerate(losses, 1):
        leave_saved(cluster, UNEVEN_NODES, step, "peers", **UNEVEN)
        lose(cluster, *lost)
        await_survives(cluster, step, 2 - len(lost))
        left = [node for node in nodes if node not in lost]
        job = cluster.open(left[step % 3 :], rows=900, axis=step % 2)
        *save, level = job.call("restore")
        assert save == [step, step], lost
        assert level == "peers" or lost == ("n1",), lost
        assert job.call("warnings") == ""
        job.kill()
        revive(cluster, *lost)
    assert stored_parts(cluster.root) == []


def test_three_parity_blocks_survive_three_losses(cluster):
    nodes = cluster.start(7, parity=3)
    cuts = [0, 200, 210, 210, 330, 400, 401, 600]
    for step, lost in enumerate([("n0", "n1", "n2"), ("n0", "n3", "n6"), ("n4", "n5", "n6")], 1):
        leave_saved(cluster, nodes, step, "peers", rows=600, cuts=cuts)
        await_survives(cluster, step, 3)
        lose(cluster, *lost)
        job = cluster.open([node for node in nodes if node not in lost], rows=600)
        assert job.call("restore") == (step, step, "peers")
        job.kill()
        revive(cluster, *lost)


def test_one_loss_too_many_falls_to_disk_then_to_the_store_and_says_so(cluster):
    nodes = cluster.start(6, parity=2, disk=True)
    job = cluster.open(nodes, rows=600)
    for step, level in [(1, "store"), (2, "disk"), (3, "peers")]:
        job.call("commit", step, level)
    job.kill()

    lose(cluster, "n1", "n3", "n4")
    job = cluster.open(["n0", "n2"], rows=600)
    assert job.call("restore") == (1, 1, "store")
    for words in ["step 3 is lost", "n1, n3, n4", "Step 1 was restored instead", "'store'"]:
        assert words in job[0].call("warnings")
    job.kill()

    revive(cluster, "n3")
    job = cluster.open(["n0", "n2"], rows=600)
    assert job.call("restore") == (2, 2, "disk")
    for words in ["step 3 is lost", "Step 2 was restored instead", "'disk'"]:
        assert words in job[0].call("warnings")


def test_a_step_that_only_the_disks_can_give_is_said_to_come_from_there(cluster):
    nodes = cluster.start(3, disk=True)
    leave_saved(cluster, nodes, 1, "disk")
    lose(cluster, *nodes)
    revive(cluster, *nodes)
    job = cluster.open(nodes)
    for _ in range(10):  # meanwhile nothing may copy it to memory, and pass it off as parity's work
        assert cluster.step_status(1)["levels"] == ["disk"]
        assert job.call("restore") == (1, 1, "disk")


@pytest.mark.parametrize("lost", [("n0", "n2"), ("n0", "n1", "n2")])
def test_with_nothing_left_restore_fails_rather_than_start_afresh(cluster, lost):
    nodes = cluster.start(3)
    leave_saved(cluster, nodes, 4, "peers")
    lose(cluster, *lost)
    revive(cluster, *lost)
    for outcome in cluster.open(nodes).outcomes("restore"):
        assert isinstance(outcome, ckpt.Error), outcome
        assert "step 4 is lost" in str(outcome)
    assert cluster.step_status(4) == {}


def status_text(cluster):
    command = ["ckpt", "status", "--coordinator", cluster.address]
    return subprocess.check_output(command, text=True, timeout=PATIENCE)


def start_in_racks(cluster, racks, **policy):
    cluster.start_coordinator(**policy)
    nodes = [f"n{index}" for index in range(len(racks))]
    for node, rack in zip(nodes, racks, strict=True):
        cluster.start_agent(node, domain=rack)
    cluster.await_alive(nodes)
    return nodes


def test_groups_are_spread_so_that_a_whole_domain_can_be_lost(cluster):
    nodes = start_in_racks(cluster, "aabbcc", parity=1, group_size=3)
    for step, lost in enumerate([nodes[:2], nodes[2:4], nodes[4:]], 1):
        leave_saved(cluster, nodes, step, "peers", rows=600)
        await_survives(cluster, step, 1)
        assert cluster.step_status(step)["survives_domain"]
        lose(cluster, *lost)
        assert not cluster.step_status(step)["survives_domain"]
        job = cluster.open([node for node in nodes if node not in lost], rows=600)
        assert job.call("restore") == (step, step, "peers")
        job.kill()
        revive(cluster, *lost)


def test_status_admits_that_a_domain_with_too_many_members_cannot_be_lost(cluster):
    nodes = start_in_racks(cluster, "aab", parity=1)
    leave_saved(cluster, nodes, 1, "peers")
    await_survives(cluster, 1, 1)
    assert not cluster.step_status(1)["survives_domain"]
    assert "1 more node loss, but not a whole domain's" in status_text(cluster)
    lose(cluster, "n0", "n1")
    assert "no step can be restored" in status_text(cluster)


def test_idle_nodes_protect_a_job_on_one_node(cluster):
    cluster.start(3, parity=2)
    leave_saved(cluster, ["n0", "n0"], 1, "peers")
    await_survives(cluster, 1, 2)
    lose(cluster, "n0", "n2")
    assert cluster.open(["n1"]).call("restore") == (1, 1, "peers")


def test_a_frozen_node_is_decoded_around_before_the_coordinator_gives_it_up(cluster):
    nodes = cluster.start(3, node_timeout=3600)
    leave_saved(cluster, nodes, 1, "peers", rows=3000)
    job = cluster.open(["n0", "n2"], rows=3000, axis=1)
    cluster.agents["n1"].signal(signal.SIGSTOP)
    assert job.call("restore") == (1, 1, "peers")
    assert all(node["alive"] for node in cluster.status()["nodes"])


@pytest.mark.parametrize(
    ("lost", "expected"), [(["n1"], (2, 2, "peers")), (["n1", "n2"], (1, 1, "store"))]
)
def test_nodes_lost_in_the_middle_of_a_restore_leave_one_whole_step(cluster, lost, expected):
    with relayed(cluster, 3, parity=1) as relays:
        job = cluster.open(list(relays), rows=6000)
        job.call("commit", 1, "store")
        job.call("commit", 2, "peers")
        job.kill()
        job = cluster.open(["n0", "n0"], rows=6000)
        relays["n1"].hold_after = relays["n1"].sent + (2 << 20)
        for rank in job:
            rank.start("restore")
        eventually(relays["n1"].holding.is_set, "the transfer")
        for node in lost:
            cluster.agents[node].kill()
        relays["n1"].released.set()
        assert [rank.outcome() for rank in job] == [expected] * 2
        assert ("Step 1 was restored instead" in job[0].call("warnings")) == (expected[0] == 1)


def test_losing_its_own_agent_fails_a_restore_and_does_not_roll_the_run_back(cluster):
    with relayed(cluster, 3, parity=1) as relays:
        job = cluster.open(list(relays), rows=6000)
        job.call("commit", 1, "store")
        job.call("commit", 2, "peers")
        job.kill()
        job = cluster.open(["n0", "n2"], rows=6000, cuts=[0, 5000, 6000])
        relays["n1"].hold_after = relays["n1"].sent + (2 << 20)
        for rank in job:
            rank.start("restore")
        eventually(relays["n1"].holding.is_set, "the transfer")
        cluster.agents["n0"].kill()
        relays["n1"].released.set()
        for rank in job:
            outcome = rank.outcome()
            assert isinstance(outcome, ckpt.Error), outcome
            assert "The state was modified" in str(outcome)
        revive(cluster, "n0")
        assert job.call("restore") == (2, 2, "peers")
