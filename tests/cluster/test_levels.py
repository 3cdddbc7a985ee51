"""Each level keeps its promise."""

import shutil

import pytest
from cluster_rig import eventually
from fault_jobs import program, steps_in

import ckpt


def stored_parts(cluster):
    return list(cluster.root.glob("objects/*.part"))


def test_memory_survives_the_trainers_death(cluster):
    nodes = cluster.start(2)
    job = cluster.open(nodes * 2)
    assert job.call("restore") is None
    for step in (1, 2, 3):
        assert job.call("commit", step, "memory") == step
    job.kill()
    assert cluster.open(nodes * 2).call("restore") == (3, 3, "memory")
    assert stored_parts(cluster) == []


def test_fewer_nodes_resume_under_another_layout_from_memory_and_parity(cluster):
    nodes = cluster.start(4)
    job = cluster.open(nodes, rows=1000, cuts=[0, 1, 400, 400, 1000], replicated_rows=100)
    job.call("commit", 7, "peers")
    job.kill()
    cluster.agents["n3"].kill()
    job = cluster.open(["n2", "n0", "n1"], rows=1000, axis=1, replicated_rows=100)
    assert job.call("restore") == (7, 7, "peers")
    assert stored_parts(cluster) == []
    job.call("commit", 8, "peers")
    assert job.call("restore") == (8, 8, "memory")


def test_disk_survives_a_reboot_with_a_node_gone_for_good(cluster):
    nodes = cluster.start(3, disk=True)
    job = cluster.open(nodes)
    for step in (1, 2):
        job.call("commit", step, "disk")
    job.kill()
    for daemon in [cluster.coordinator, *cluster.agents.values()]:
        daemon.kill()
    shutil.rmtree(cluster.disk_of("n1"))
    cluster.start_coordinator()
    for node in ("n0", "n2"):
        cluster.start_agent(node)
    assert cluster.open(["n2", "n0"]).call("restore") == (2, 2, "disk")
    assert stored_parts(cluster) == []


def test_closing_leaves_the_last_save_in_the_store_for_any_reader(cluster):
    nodes = cluster.start(3, disk=True)
    job = cluster.open(nodes, keep=2)
    for step in range(1, 31):
        job.call("save", step, lazy=True, require="memory" if step == 30 else None)
    job.call("close")
    assert job.call("committed") == 30
    assert steps_in(cluster.root)[-1] == 30
    assert len(steps_in(cluster.root)) <= 2
    assert program("verify", cluster.root, "--all")[0] == 0
    assert cluster.open([None, None]).call("restore") == (30, 30, "store")


def test_every_level_is_reached_after_the_trainer_has_died(cluster):
    nodes = cluster.start(3, disk=True)
    cluster.coordinator.kill()
    job = cluster.open(nodes)
    job.call("save", 5)
    job.call("wait", 5, "memory")
    job.kill()
    assert steps_in(cluster.root) == []
    cluster.start_coordinator()
    everywhere = ["memory", "peers", "disk", "store"]
    eventually(lambda: cluster.step_status(5).get("levels") == everywhere, "all levels")
    assert steps_in(cluster.root) == [5]


def test_a_new_attempt_takes_over_the_flush_and_still_restores_from_memory(cluster):
    nodes = cluster.start(2)
    cluster.coordinator.kill()
    job = cluster.open(nodes)
    job.call("save", 5)
    job.call("wait", 5, "memory")
    job.kill()
    job = cluster.open(nodes)
    cluster.start_coordinator()
    eventually(lambda: steps_in(cluster.root) == [5], "the flush")
    (listed,) = program("ls", cluster.root)[1]["steps"]
    assert (listed["attempt"], listed["sequence"]) == (2, 0)
    assert program("verify", cluster.root)[0] == 0
    assert job.call("restore") == (5, 5, "memory")


def test_required_saves_and_milestones_are_never_skipped(cluster):
    nodes = cluster.start(2, slots=2)
    job = cluster.open(nodes, keep_every=10, store_interval=3600)
    for step in range(1, 36):
        job.call("save", step, require="store" if step in (3, 4, 5, 35) else None)
    job.call("close")
    assert {3, 4, 5, 10, 20, 30, 35} <= set(steps_in(cluster.root))


def test_each_level_has_its_own_cadence(cluster):
    nodes = cluster.start(2, disk=True)
    job = cluster.open(nodes, disk_interval=3600, store_interval=3600)

    def reached():
        return {name: level["step"] for name, level in cluster.run_status()["levels"].items()}

    job.call("save", 1)
    eventually(cluster.run_status, "the coordinator to hear of the run")
    eventually(lambda: set(reached().values()) == {1}, "the first save")
    for step in (2, 3):
        job.call("save", step)
    eventually(lambda: reached() == {"memory": 3, "peers": 3, "disk": 1, "store": 1}, "peers")
    assert "interval" in cluster.run_status()["levels"]["store"]["waiting"]
    assert job.call("wait", 3, "disk") == 3
    assert reached()["store"] == 1


def test_a_level_that_is_not_there_is_refused_at_once_and_never_reported(cluster):
    nodes = cluster.start(2, parity=2)
    job = cluster.open(nodes, timeout=3600)
    job.call("save", 1)
    for level, words in [("peers", "needs at least 3 nodes"), ("disk", "no --disk")]:
        with pytest.raises(ckpt.Error, match=words) as caught:
            job.call("wait", 1, level)
        assert caught.value.code == "unsupported"
        with pytest.raises(ckpt.Error, match=words):
            job.call("save", 2, require=level)
    assert job.call("wait", 1, "store") == 1
    assert cluster.step_status(1)["levels"] == ["memory", "store"]
    assert cluster.step_status(1)["survives"] == 0
    job.call("save", 3, level="memory")
    with pytest.raises(ckpt.Error, match="no further than the level 'memory'"):
        job.call("wait", 3, "store")
