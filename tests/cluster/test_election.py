"""Standbys are elected through a real etcd, and agents fence a leader that has been replaced."""

import re
import shutil
import signal
import socket

import pytest
import zmq
from cluster_rig import eventually
from cluster_wire import STANDING, await_message, encode, run_called
from election_rig import Standbys, other_than
from fault_jobs import program


class Elected(Standbys):
    """With a job on two nodes, and a lease that a stall of 2 s does not end."""

    def __init__(self, cluster, other_urls=()):
        super().__init__(cluster, other_urls, lease=4)
        for node in ("n0", "n1"):
            cluster.start_agent(node)
        cluster.await_alive(["n0", "n1"])
        self.job, self.step = cluster.open(["n0", "n1"]), 0
        self.assert_commits()

    def assert_commits(self):
        self.step += 1
        self.job.call("save", self.step)
        for level in ("peers", "store"):
            assert self.job.call("wait", self.step, level) == self.step


def test_a_standby_takes_over_after_kill_9_and_after_sigterm(cluster):
    rig = Elected(cluster)
    first, epoch = rig.await_leader()
    second = other_than(first)
    assert rig.status_of(second)["leading"] is False
    eventually(
        lambda: [node["alive"] for node in rig.status_of(second)["nodes"]] == [True, True],
        "the standby to hear of both nodes",
    )
    rig.daemons[first].kill()
    rig.assert_commits()
    _, epoch = rig.await_leader(second, above=epoch)

    cluster.start_coordinator(first)
    eventually(lambda: rig.status_of(first).get("leading") is False, "a standby")
    assert rig.daemons[second].terminate() == 0
    rig.assert_commits()
    rig.await_leader(first, above=epoch)
    rig.assert_no_epoch_had_two_leaders()
    assert program("verify", cluster.root, "--all")[0] == 0


def test_a_frozen_leader_wakes_as_a_standby(cluster):
    rig = Elected(cluster)
    frozen, epoch = rig.await_leader()
    rig.daemons[frozen].signal(signal.SIGSTOP)
    rig.assert_commits()
    successor = rig.await_leader(other_than(frozen), above=epoch)
    rig.daemons[frozen].signal(signal.SIGCONT)
    rig.daemons[frozen].await_log(f"(?s)leading, in epoch {epoch}.*standing by")
    rig.assert_commits()
    assert rig.await_leader(above=epoch)[1] >= successor[1]
    rig.assert_no_epoch_had_two_leaders()
    for agent in cluster.agents.values():
        followed = [int(each) for each in re.findall(r"following .* epoch (\d+)", agent.log())]
        assert followed == sorted(followed)


def test_nobody_leads_without_etcd_and_one_does_once_it_is_restarted_or_wiped(cluster):
    rig = Elected(cluster)
    rig.daemons[rig.await_leader()[0]].signal(signal.SIGSTOP)
    eventually(lambda: all("leading" in each.log() for each in rig.daemons.values()), "a change")
    for daemon in rig.daemons.values():
        daemon.signal(signal.SIGCONT)
    rig.assert_commits()
    _, epoch = rig.await_leader()

    rig.etcd.kill()
    eventually(lambda: all(rig.status_of(n).get("leading") is False for n in "ab"), "no leader")
    for daemon in rig.daemons.values():
        daemon.await_log("cannot use etcd")
    rig.step += 1
    assert rig.job.call("commit", rig.step, "memory") == rig.step
    rig.start_etcd()
    rig.assert_commits()

    rig.etcd.kill()
    shutil.rmtree(cluster.folder / "etcd")
    rig.start_etcd()
    eventually(lambda: rig.await_leader()[1] < epoch, "revisions that are counted anew")
    rig.assert_commits()


def test_members_of_etcd_that_are_dead_or_silent_are_passed_over(cluster):
    with socket.create_server(("127.0.0.1", 0)) as silent, socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (dead, silent)]
        rig = Elected(cluster, urls)
        leader, _ = rig.await_leader()
        assert all(f"cannot use etcd: {url}" in rig.daemons[leader].log() for url in urls)


@pytest.fixture
def mocks(cluster):
    """An agent, and for each of its two coordinators a socket and the agent's name on it."""
    with zmq.Context() as context:
        routers = [context.socket(zmq.ROUTER) for _ in range(2)]
        try:
            ports = [router.bind_to_random_port("tcp://127.0.0.1") for router in routers]
            agent = cluster.start_agent("n0", coordinator=",".join(f"127.0.0.1:{p}" for p in ports))
            yield agent, *((router, await_message(router, "Report")[0]) for router in routers)
        finally:
            context.destroy(linger=0)


def tell(mock, message):
    router, caller = mock
    router.send_multipart([*caller, message])


def orders(digit, realm, epoch):
    """An agent that obeys them has that run in its next report."""
    return encode("Orders", realm=realm, epoch=epoch, run=run_called(digit), standing=STANDING)


def runs_once_it_has(mock, digit):
    while True:
        runs = {run["run"]["id"][0] for run in await_message(mock[0], "Report")[1]["runs"]}
        if digit in runs:
            return runs


def test_an_agent_obeys_no_older_epoch_even_when_the_leader_is_silent(mocks):
    agent, old, new = mocks
    tell(old, orders("a", 1, 5))
    assert runs_once_it_has(new, "a") == {"a"}
    tell(new, orders("b", 1, 6))
    runs_once_it_has(new, "b")
    tell(old, orders("c", 1, 5))
    agent.await_log("is fenced: its epoch 5 is older than 6")
    agent.await_log("no coordinator leads")
    tell(old, orders("d", 1, 4))
    agent.await_log("is fenced: its epoch 4 is older than 6")
    tell(new, orders("e", 1, 6))
    assert not runs_once_it_has(new, "e") & {"c", "d"}


def test_an_agent_passes_over_a_second_leader_that_is_foreign_or_not_understood(mocks):
    agent, first, second = mocks
    messages = [orders("a", 1, 5), orders("b", 2, 9), orders("c", 1, 5)]
    tell(second, b"?" * 99)
    agent.await_log("cannot be understood: a message is malformed")
    tell(second, encode("Pulse", version=2, leading=True))
    agent.await_log("cannot be understood: .*version 2")
    tell(first, messages[0])
    agent.await_log("following")
    tell(second, messages[1])
    agent.await_log("is ignored: it shares no etcd")
    tell(first, messages[2])
    assert runs_once_it_has(first, "c") == {"a", "c"}
