"""One coordinator: training outlasts it, and it learns all it knew from the agents."""

import signal

import pytest
from cluster_commands import finish
from cluster_rig import eventually, free_address
from fault_jobs import program, steps_in


@pytest.mark.parametrize(("state", "epoch"), [("coordinator", 2), ("new", 1)])
def test_a_restarted_coordinator_rebuilds_from_the_inventories(cluster, state, epoch):
    nodes = cluster.start(3, disk=True)
    job = cluster.open(nodes)
    job.call("commit", 1, "disk")
    before = cluster.step_status(1)
    assert before["levels"] == ["memory", "peers", "disk"]
    cluster.coordinator.kill()
    cluster.start_coordinator(state=cluster.folder / state)
    eventually(lambda: cluster.step_status(1) == before, "the same status")
    assert cluster.status()["epoch"] == epoch

    for step in range(2, 10):
        job.call("save", step)
    cluster.coordinator.kill()
    job.call("save", 10, require="memory")
    cluster.start_coordinator()
    for level in ("peers", "disk", "store"):
        assert job.call("wait", 10, level) == 10
    assert program("verify", cluster.root, "--all")[0] == 0
    job.kill()
    cluster.agents["n0"].kill()
    assert cluster.open(nodes[1:]).call("restore") == (10, 10, "peers")


def test_with_no_coordinator_saving_and_resuming_go_on(cluster):
    nodes = cluster.start(2, disk=True)
    cluster.coordinator.kill()
    for agent in cluster.agents.values():
        agent.await_log("no coordinator leads")
    job = cluster.open(nodes)
    for step in range(1, 10):
        assert job.call("commit", step, "memory") == step
    job.call("add_tensors", 3, 100_000)
    assert job.call("commit", 10, "memory") == 10
    job.call("drop_tensors")
    job.call("save", 11)
    assert job.call("wait", 11, "memory") == 11
    job.kill()

    job = cluster.open(nodes)
    assert job.call("restore") == (11, 11, "memory")
    job.call("save", 12)
    assert steps_in(cluster.root) == []
    cluster.start_coordinator()
    assert job.call("wait", 12, "store") == 12


def test_with_no_coordinator_a_wait_for_another_level_ends_and_says_why(cluster):
    cluster.start_agent("n0", disk=True)
    levels = ("peers", "disk", "store")
    ranks = [cluster.open(["n0"], root=cluster.folder / level, timeout=3)[0] for level in levels]
    for rank, level in zip(ranks, levels, strict=True):
        rank.start("commit", 1, level)
    for rank, level in zip(ranks, levels, strict=True):
        error = rank.outcome()
        assert error.code == "timeout"
        assert f"has not reached the level '{level}'" in str(error)
        assert "no coordinator leads; step 1 is safe at the level 'memory'" in str(error)
    ranks[0].start("wait", 1, "peers", timeout=0.25)
    assert "may yet be: no coordinator leads" in str(ranks[0].outcome())


def test_a_frozen_coordinator_holds_up_no_save_and_carries_on_when_it_wakes(cluster):
    job = cluster.open(cluster.start(2, node_timeout=1.5))
    job.call("commit", 1, "peers")
    cluster.coordinator.signal(signal.SIGSTOP)
    cluster.agents["n0"].await_log("no coordinator leads")
    for step in range(2, 10):
        job.call("save", step)
        assert job.call("wait", step, "memory") == step
    cluster.coordinator.signal(signal.SIGCONT)
    assert job.call("wait", 9, "peers") == 9
    assert job.call("wait", 9, "store") == 9


def test_a_second_agent_of_one_name_is_refused_until_the_first_has_gone(cluster):
    job = cluster.open(cluster.start(2))
    first = cluster.agents["n0"]
    flags = ["--coordinator", cluster.address, "--socket", cluster.socket_of("twin"), "--node=n0"]
    twin = cluster.spawn("twin", ["ckpt-agent", *flags])
    twin.await_log("refuses this agent: .*give each its own --node")
    cluster.coordinator.await_log("refused .*another agent, at .* is the node 'n0'")
    assert job.call("commit", 1, "peers") == 1
    assert cluster.status()["nodes"][0]["address"] == first.bulk_address
    first.kill()
    address = twin.await_log(r"peers at (\S+),").group(1)
    eventually(lambda: cluster.status()["nodes"][0]["address"] == address, "the twin to join")


def test_an_agent_that_replaces_a_silent_one_joins_without_being_called_a_duplicate(cluster):
    cluster.start(1, node_timeout=600)
    old = cluster.agents["n0"]
    old.signal(signal.SIGSTOP)
    new = cluster.start_agent("n0", socket=cluster.socket_of("new"))
    new.await_log("following")
    old.kill()
    eventually(lambda: cluster.status()["nodes"][0]["address"] == new.bulk_address, "the new one")
    assert "another agent" not in cluster.coordinator.log() + new.log()


def test_a_second_daemon_on_one_socket_disk_state_or_port_ends_and_harms_nothing(cluster):
    job = cluster.open(cluster.start(2, disk=True))
    job.call("commit", 1, "disk")
    agent = ["ckpt-agent", "--coordinator", cluster.address, "--node=other", "--socket"]
    coordinator = ["ckpt-coordinator", "--state", cluster.folder / "coordinator", "--listen"]
    rivals = [
        ([*agent, cluster.socket_of("n0")], "another agent is running"),
        ([*agent, cluster.socket_of("x"), "--disk", cluster.disk_of("n0")], "another agent is"),
        ([*coordinator, free_address()], "another coordinator is running"),
        ([*coordinator, cluster.address], "Address already in use"),
    ]
    started = [cluster.spawn(f"rival{i}", command) for i, (command, _) in enumerate(rivals)]
    for rival, (_, words) in zip(started, rivals, strict=True):
        rival.await_log(words)
        assert rival.process.wait() == 1
    job.kill()
    job = cluster.open(["n0", "n1"])
    assert job.call("restore") == (1, 1, "memory")
    assert job.call("commit", 2, "disk") == 2
    assert cluster.status()["epoch"] == 1


def test_a_damaged_epoch_file_is_named_with_its_remedy(tmp_path):
    (tmp_path / "epoch").write_text("?")
    said = finish("ckpt-coordinator", "--listen=127.0.0.1:0", "--state", tmp_path, code=1)
    assert f"{tmp_path}/epoch is damaged" in said
    assert "remove it" in said
