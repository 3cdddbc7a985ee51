"""Loopback: how many bytes cross it, and how fast plain TCP moves them."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


def loopback_bytes() -> int:
    """Of every process on the machine, so far. 0 where the kernel does not count them."""
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "lo":
            return int(counters.split()[0])
    return 0


class PlainTcp:
    """Moves bytes between buffers whose pages are there, over connections that are already warm.

    Each end of a stream is a thread that makes one system call for its whole share, without the
    GIL. The kernel sizes the socket buffers: asking for a size would cap them lower.
    """

    def __init__(self, total_bytes: int, streams: int) -> None:
        self.name = f"limit: plain TCP, {streams} streams"
        self._source = np.full(total_bytes, 1, np.uint8)
        self._target = np.full(total_bytes, 0, np.uint8)
        self._pairs = []
        with contextlib.ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as server:
            self._pool = stack.enter_context(ThreadPoolExecutor(2 * streams))
            for _ in range(streams):
                sender = stack.enter_context(socket.create_connection(server.getsockname()))
                sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._pairs.append((sender, stack.enter_context(server.accept()[0])))
            self.seconds()
            self.close = stack.pop_all().close

    @staticmethod
    def _receive(receiver: socket.socket, into: memoryview) -> None:
        while into:
            count = receiver.recv_into(into, len(into), socket.MSG_WAITALL)
            if count == 0:
                raise ConnectionError("a loopback connection ended early")
            into = into[count:]

    def seconds(self) -> float:
        sources = np.array_split(self._source, len(self._pairs))
        targets = np.array_split(self._target, len(self._pairs))
        start = time.perf_counter()
        moves = []
        for (sender, receiver), source, target in zip(self._pairs, sources, targets):
            moves.append(self._pool.submit(self._receive, receiver, target.data))
            moves.append(self._pool.submit(sender.sendall, source.data))
        for move in moves:
            move.result()
        return time.perf_counter() - start
