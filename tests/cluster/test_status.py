"""`ckpt status`, for people and for programs."""

import re
import signal

from cluster_commands import finish
from cluster_rig import eventually, free_address
from fault_jobs import program


def text_of(cluster):
    return finish("ckpt", "status", "--coordinator", cluster.address, code=0)


def test_status_shows_nodes_memory_levels_and_what_a_step_survives(cluster):
    nodes = cluster.start(3, parity=2, disk=True, disk_limit="1GiB")
    job = cluster.open(nodes)
    job.call("commit", 7, "disk")
    found = cluster.status()
    assert (found["leading"], found["parity"], found["peers_lacking"]) == (True, 2, None)
    for name, node in zip(nodes, found["nodes"], strict=True):
        assert (node["name"], node["address"]) == (name, cluster.agents[name].bulk_address)
        assert 2 * 64 * 4096 < node["memory_used_bytes"] < node["memory_limit_bytes"] == 256 << 20
        assert 64 * 4096 < node["disk_used_bytes"] < node["disk_limit_bytes"] == 1 << 30
    (run,) = found["runs"]
    assert (run["root"], run["attempt"], run["ranks"]) == (str(cluster.root), 1, 3)
    assert [level["step"] for level in run["levels"].values()] == [7, 7, 7, None]
    (step,) = run["steps"]
    assert (step["step"], step["level"], step["survives"]) == (7, "disk", 2)
    text = text_of(cluster)
    assert re.search(r"^n1 +alive +n1 +127.0.0.1:\d+ .* of 256.* MiB .* of 1.* GiB$", text, re.M)
    assert re.search(r"^ *7 +1 .* memory, peers, disk +2 more node losses$", text, re.M), text

    job.kill()
    for lost, survives in [("n0", 1), ("n1", 0)]:
        cluster.agents[lost].kill()
        eventually(lambda s=survives: cluster.step_status(7)["survives"] == s, "less protection")
        assert re.search(f"^{lost} +lost ", text_of(cluster), re.M)


def test_status_names_the_node_that_a_commit_waits_for(cluster):
    cluster.start(2, node_timeout=600)
    job = cluster.open(["n0"])
    eventually(cluster.run_status, "the coordinator to hear of the run")
    cluster.agents["n1"].signal(signal.SIGSTOP)
    job.call("save", 2, level="peers")
    eventually(lambda: "n1" in (cluster.run_status()["levels"]["peers"]["waiting"] or ""), "why")
    assert re.search("^peers: .*n1", text_of(cluster), re.M)
    cluster.agents["n1"].signal(signal.SIGCONT)
    assert job.call("wait", 2, "peers") == 2


def test_odd_names_stay_text_and_too_few_nodes_are_said_to_be(cluster):
    cluster.start_coordinator(parity=4)
    assert "no nodes" in text_of(cluster)
    names = ["007", "true", 'a "b" {c} %s', "nœud"]
    for index, name in enumerate(names):
        flags = ["--coordinator", cluster.address, "--socket", cluster.socket_of(index)]
        cluster.spawn(f"n{index}", ["ckpt-agent", *flags, "--node", name])
    cluster.await_alive(names)
    text = text_of(cluster)
    assert all(f"\n{name} " in text for name in names)
    assert "no protection by peers: parity 4 needs at least 5 nodes" in text


def test_a_root_with_control_characters_cannot_steer_the_terminal(cluster):
    root = cluster.folder / "a\x1b[2J\nb"
    cluster.open(cluster.start(1), root=root).call("commit", 1, "store")
    assert cluster.step_status(1, root)["levels"] == ["memory", "store"]
    assert "\x1b" not in text_of(cluster)


def test_status_fails_with_no_coordinator_and_is_wrong_usage_with_no_address(monkeypatch):
    monkeypatch.delenv("CKPT_COORDINATOR", raising=False)
    assert "--coordinator" in finish("ckpt", "status", code=2)
    assert "not HOST:PORT" in finish("ckpt", "status", "--coordinator=nowhere", code=2)
    monkeypatch.setenv("CKPT_COORDINATOR", address := free_address())
    code, found = program("status")
    assert (code, found["ok"]) == (1, False)
    assert f"no coordinator answers at {address}" in found["error"]
