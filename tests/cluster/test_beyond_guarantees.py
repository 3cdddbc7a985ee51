"""Where a committed step is lost or out of reach, the restore does what docs/guarantees.md says."""

import restart_rig
from cluster_rig import eventually
from loss_rig import leave_saved

cluster_server = restart_rig.cluster_server


def test_a_trainer_that_dies_while_overwriting_its_last_commit_is_told_of_the_loss(cluster):
    nodes = cluster.start(2, slots=2)
    job = cluster.open(nodes, store_interval=3600, peers_interval=3600)
    for level in ("peers", "store"):
        job.call("save_all", [1], level, require=level)
    job.call("save_all", [2], "memory")
    eventually(lambda: cluster.step_status(2), "the coordinator to hear of step 2")
    job.call("save_half", 3)
    eventually(lambda: not cluster.step_status(2), "step 2 to be overwritten")
    job.kill()
    journal = cluster.folder / "journal"
    job = cluster.launch(nodes, CKPT_DRILL_JOURNAL=str(journal))
    job.call("open")
    assert job.call("restore")[:2] == (1, 1)
    assert "step 2 is lost" in job.call("warnings")
    assert [line.split()[::2] for line in journal.read_text().splitlines()] == [["1", "1"]] * 2


def test_with_no_coordinator_a_job_on_other_nodes_takes_the_store_or_fails(cluster):
    cluster.start(2)
    unstored = cluster.root.with_name("unstored")
    leave_saved(cluster, ["n0"], 1, "store")
    cluster.coordinator.kill()
    for root in (cluster.root, unstored):
        leave_saved(cluster, ["n0"], 2, "memory", root=root)
    (warned,), (refused,) = (cluster.open(["n1"], root=root) for root in (cluster.root, unstored))
    for rank in (warned, refused):
        rank.start("restore")
    assert warned.outcome()[:2] == (1, 1)
    assert "no coordinator answered" in warned.call("warnings")
    assert "no coordinator says what other nodes have" in str(refused.outcome())


def test_a_run_of_which_no_daemon_disk_or_store_has_a_trace_looks_new(cluster):
    nodes = cluster.start(2)
    leave_saved(cluster, nodes, 1, "peers")
    for daemon in [cluster.coordinator, *cluster.agents.values()]:
        daemon.kill()
    cluster.start(2)
    assert cluster.open(nodes).call("restore") is None
