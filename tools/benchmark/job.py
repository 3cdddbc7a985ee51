"""Starts ranks alone or on a local cluster's nodes, makes them act together, and kills them."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmark.settings import Settings, Size
from local_cluster import Cluster, ClusterError

PATIENCE_S = 300


class Job:
    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lines: list[Connection] = []

    def add_rank(self, agent: str, *preparation: object) -> None:
        ours, theirs = multiprocessing.Pipe()
        path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmark.rank", str(theirs.fileno())],
                env=os.environ | {"CKPT_AGENT": agent, "PYTHONPATH": os.pathsep.join(path)},
                pass_fds=[theirs.fileno()],
            )
        self._processes.append(process)
        self._lines.append(ours)
        ours.send(("prepare", preparation))

    def _answer(self, rank: int) -> tuple[str, Any]:
        if not self._lines[rank].poll(PATIENCE_S):
            raise ClusterError(f"rank {rank} said nothing for {PATIENCE_S} s")
        try:
            kind, value = self._lines[rank].recv()
        except (EOFError, ConnectionError):
            raise ClusterError(f"rank {rank} died") from None
        if kind == "failed":
            raise ClusterError(f"rank {rank}: {value}")
        return kind, value

    def results(self) -> list[Any]:
        while True:
            answers = [self._answer(rank) for rank in range(len(self._lines))]
            values = [value for _, value in answers]
            if all(kind == "done" for kind, _ in answers):
                return values
            for line in self._lines:  # they are in an all-gather
                line.send(values)

    def call(self, method: str, *arguments: object) -> list[Any]:
        """A method of benchmark.rank.Rank, on all ranks at once."""
        for line in self._lines:
            line.send((method, arguments))
        return self.results()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process, line in zip(self._processes, self._lines):
            process.wait(PATIENCE_S)
            line.close()


@contextlib.contextmanager
def _job(
    settings: Settings, root: Path, size: Size, agents: Sequence[str], peers_interval: float
) -> Iterator[Job]:
    job = Job()
    try:
        for rank, agent in enumerate(agents):
            job.add_rank(agent, rank, len(agents), size)
        job.results()
        job.call("open", str(root), settings.threads, peers_interval)
        yield job
    finally:
        job.kill()


def doomed_job(
    settings: Settings,
    cluster: Cluster,
    root: Path,
    size: Size,
    nodes: Sequence[str],
    peers_interval: float = 0,
) -> contextlib.AbstractContextManager[Job]:
    """A rank with a share of `size` on each node named. Leaving the block sends them SIGKILL."""
    return _job(settings, root, size, [cluster.socket_of(node) for node in nodes], peers_interval)


def embedded_job(
    settings: Settings, root: Path, size: Size, ranks: int
) -> contextlib.AbstractContextManager[Job]:
    """The same with no agents."""
    return _job(settings, root, size, [""] * ranks, peers_interval=0)
