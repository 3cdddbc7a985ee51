"""One rank of a job, in a process of its own. It uses NumPy, so that many of them start quickly."""

import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import ckpt
from benchmark.settings import Size

Words = np.ndarray[Any, np.dtype[np.uint32]]


def contents(size: Size, share: int, index: int, step: int) -> Words:
    """Of one share of one tensor. Within a step, no two words of the state are equal."""
    count = size.tensor_bytes // 4
    first = (share * size.tensors + index) * count
    words = np.arange(first, first + count, dtype=np.uint32)
    words *= np.uint32(2654435761)
    words ^= np.uint32(0x01010101 * (step % 255 + 1))  # changes every byte
    return words


def name_of(index: int) -> str:
    return f"t{index:05}"


class Rank:
    """Holds an equal share of each tensor."""

    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def _all_gather(self, mine: bytes) -> Sequence[bytes]:
        self._parent.send(("gather", mine))
        return list(self._parent.recv())

    def prepare(self, rank: int, world_size: int, size: Size) -> None:
        self._ranks = ckpt.Ranks(rank, world_size, self._all_gather)
        self._size, self._share = size, rank
        count = size.tensor_bytes // 4
        # Filled, so that their pages are there.
        self._tensors = [np.full(count, 0, np.uint32) for _ in range(size.tensors)]
        self._state = {
            name_of(index): ckpt.Shard(
                words.view(np.float32), (world_size * count,), (rank * count,)
            )
            for index, words in enumerate(self._tensors)
        }

    def open(self, root: str, threads: int, peers_interval: float) -> None:
        self._root = root
        self._checkpointer = ckpt.Checkpointer(
            root, group=self._ranks, threads=threads, peers_interval=peers_interval, timeout=120
        )

    def fill(self, step: int) -> None:
        for index, words in enumerate(self._tensors):
            words[:] = contents(self._size, self._share, index, step)

    def store(self, step: int) -> bool:
        """Saves the tensors as they are, and returns when they are in the store."""
        self._ticket = self._checkpointer.save(step, self._state, lazy=True)
        return self.wait("store")

    def save(self, step: int, level: str) -> bool:
        """Returns when it is in memory, or False if it was skipped."""
        self.fill(step)
        self._ticket = self._checkpointer.save(step, self._state, level=level, require="memory")
        return self.wait("memory")

    def save_changes(self, step: int, share: float) -> None:
        """After that share has changed, in one run that starts anywhere. It goes to every level."""
        if step == 0:
            for index, words in enumerate(self._tensors):
                words[:] = contents(self._size, self._share, index, step)
        chance = np.random.default_rng([step, self._share])
        words, count = (
            self._tensors[chance.integers(self._size.tensors)],
            int(share * self._size.bytes / 4),
        )
        words[chance.integers(len(words) - count) :][:count] += 1
        self._ticket = self._checkpointer.save(step, self._state, require="store")

    def restores_equal(self) -> bool:
        """Whether the store has what the tensors hold."""
        saved = [words.copy() for words in self._tensors]
        for words in self._tensors:
            words[:] = 0
        self._checkpointer.restore(self._state, source=self._root)
        return all(map(np.array_equal, self._tensors, saved))

    def wait(self, level: str) -> bool:
        ticket = self._ticket
        return not ticket.skipped and ticket.wait(level) == ticket.step and not ticket.skipped

    def restore(self) -> tuple[int, str] | None:
        self._checkpointer.restore(self._state)
        restored = self._checkpointer.restored
        return None if restored is None else (restored.step, restored.level)

    def holds(self, step: int) -> bool:
        return all(
            np.array_equal(words, contents(self._size, self._share, index, step))
            for index, words in enumerate(self._tensors)
        )


def serve(parent: Connection) -> None:
    rank = Rank(parent)
    while True:
        try:
            method, arguments = parent.recv()
        except EOFError:
            return
        try:
            parent.send(("done", getattr(rank, method)(*arguments)))
        except ckpt.Error as error:
            parent.send(("failed", str(error)))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
