"""Kills one node of a cluster, agent and rank, and resumes on the others from memory and parity."""

import os
import signal
import textwrap
from pathlib import Path
from typing import Any

from demo_run.launch import Run, train
from demo_run.output import DemoError, cli, heading, show
from local_cluster import Cluster, local_cluster

KILL_WHEN_PROTECTED = 3
MOST_STEPS = 1000


def _steps(cluster: Cluster) -> list[dict[str, Any]]:
    return [step for run in cluster.status()["runs"] for step in run["steps"]]


def _newest(cluster: Cluster, level: str) -> int:
    return max((step["step"] for step in _steps(cluster) if level in step["levels"]), default=0)


def _show_status(cluster: Cluster) -> None:
    show(f"\n$ ckpt status --coordinator {cluster.address}\n{cluster.status_text()}")


def _sockets(cluster: Cluster) -> list[str]:
    return [cluster.socket_of(node) for node in cluster.nodes]


def _lose_a_node(cluster: Cluster, command: list[str]) -> Run:
    rank, node = len(cluster.nodes) - 1, cluster.nodes[-1]

    def strike(run: Run, _torchrun: int) -> None:
        if _newest(cluster, "peers") < KILL_WHEN_PROTECTED:
            return
        _show_status(cluster)
        run.killed = [cluster.pid_of(node), run.workers[rank]]
        cluster.kill(node)
        os.kill(run.workers[rank], signal.SIGKILL)

    arguments = [*command, "--steps", str(MOST_STEPS)]
    run = train(len(cluster.nodes), arguments, agents=_sockets(cluster), strike=strike)
    show(f"\n$ kill -9 {' '.join(map(str, run.killed))}    (the agent and the rank of {node})")
    show(f"The job died after step {max(run.losses)}, and that node's memory is gone.")
    return run


def _empty_the_store(cluster: Cluster, root: Path) -> int:
    """Gives the last protected step."""
    cluster.wait_for_nodes()
    # The agents write a dead job's last step to the store by themselves.
    cluster.wait_for("the flush", lambda: _newest(cluster, "store") >= _newest(cluster, "peers"))
    _show_status(cluster)
    parts = list(root.glob("objects/*.part"))
    if not parts:
        raise DemoError(f"found no tensor data to delete in {root}")
    for part in parts:
        part.unlink()
    show(f"\n$ rm {root}/objects/*.part    ({len(parts)} files)")
    show("The store now has no tensor bytes at all, so nothing can come from there.")
    return _newest(cluster, "peers")


def check_resumption(killed: Run, resumed: Run, protected: int) -> None:
    if (resumed.restored, resumed.level) != (protected, "peers"):
        raise DemoError(
            f"it restored step {resumed.restored} from the level {resumed.level!r}, "
            f"and not step {protected} from 'peers'"
        )
    show(f"It restored step {protected}, the last protected one, from the level 'peers'.")
    saved, restored = killed.digests[protected], resumed.digests[protected]
    show("\nSHA-256 of all weights and optimizer state, as the trainers themselves computed it")
    show(f"before the save    {saved}\nafter the restore  {restored}")
    if saved != restored:
        raise DemoError(f"the tensors of step {protected} differ from those that were saved")
    show(f"The tensors of step {protected} are identical.")


def demonstrate(root: Path, nodes: int, model: list[str], first_part: int) -> None:
    command = [str(root), "--store-interval", "3600", "--digests", *model]
    # A model of unknown size gets the default budget. An agent takes only what its slots need.
    with local_cluster(nodes, parity=1, slots=3, memory=None if model else "256MiB") as cluster:
        heading(
            f"{first_part}. The same program on {nodes} nodes with agents, and one node is lost"
        )
        show(
            "Each rank finds its node's agent in CKPT_AGENT. Every step goes to memory and parity,"
        )
        show("and one an hour to the store.")
        killed = _lose_a_node(cluster, command)
        protected = _empty_the_store(cluster, root)

        heading(f"{first_part + 1}. It resumes on {nodes - 1} nodes, from their memory and parity")
        arguments = [*command, "--steps", str(protected + 2)]
        resumed = train(nodes - 1, arguments, agents=_sockets(cluster))
        for warning in resumed.warnings:
            show(textwrap.fill(f"It warns: {warning}", 96))
        check_resumption(killed, resumed, protected)
        show(", ".join(f"step {step}: loss {loss:.4f}" for step, loss in resumed.losses.items()))
        show(f"\n$ ckpt verify {root}\n{cli('verify', root)}")
    heading("The run lost a node, and went on from the memory of the others.")
