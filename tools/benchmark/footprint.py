"""The memory that agents really hold, as the kernel sees it."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from local_cluster import Cluster

SAMPLE_EVERY_S = 0.01


@dataclass(frozen=True)
class Footprint:
    memfds: tuple[int, ...] = ()  # the bytes in each one's pages, whether mapped or not
    other_bytes: int = 0  # resident, and not shared memory

    @property
    def bytes(self) -> int:
        return sum(self.memfds) + self.other_bytes


def footprint_of(pid: int) -> Footprint:
    memfds = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it was closed meanwhile
            if os.readlink(link).startswith("/memfd:"):
                found = link.stat()
                memfds[found.st_ino] = found.st_blocks * 512
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    other = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssFile")))
    return Footprint(tuple(memfds.values()), other * 1024)


class Watch:
    """Keeps the largest footprint that any one agent has had."""

    def __init__(self, cluster: Cluster) -> None:
        self.peak = Footprint()
        self._cluster = cluster

    def sample(self) -> None:
        now = [footprint_of(self._cluster.pid_of(node)) for node in self._cluster.nodes]
        self.peak = max(self.peak, *now, key=lambda footprint: footprint.bytes)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """This takes processor time, so nothing is timed inside it."""
        done = threading.Event()

        def keep_sampling() -> None:
            while not done.wait(SAMPLE_EVERY_S):
                self.sample()

        with ThreadPoolExecutor(1) as pool:
            sampler = pool.submit(keep_sampling)
            try:
                yield
            finally:
                done.set()
            sampler.result()
        self.sample()
