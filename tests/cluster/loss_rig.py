"""Ways to lose nodes, to damage what they hold, and to watch the bytes between them."""

import contextlib
import os
import socket
import struct
import threading
from pathlib import Path

from cluster_rig import eventually, free_address

BLOCK, MIB, PAGE = 1 << 16, 1 << 20, 4096
ROW = 4096  # the bytes in a row of the trainer's tables


def lose(cluster, *nodes):
    """Kills them, and waits until the coordinator knows."""
    for node in nodes:
        cluster.agents[node].kill()
    cluster.await_alive([name for name, agent in cluster.agents.items() if agent.running()])


def revive(cluster, *nodes, **options):
    for node in nodes:
        cluster.start_agent(node, **options)
    cluster.await_alive([name for name, agent in cluster.agents.items() if agent.running()])


def leave_saved(cluster, nodes, step, level, **options):
    """A job takes a step to that level and no further, and dies."""
    job = cluster.open(nodes, **options)
    assert job.call("commit", step, level) == step
    job.kill()


def await_survives(cluster, step, losses):
    eventually(
        lambda: cluster.step_status(step).get("survives") == losses,
        f"step {step} to survive {losses} losses",
    )


def stored_parts(root):
    return sorted(root.glob("objects/*.part"))


def flip(path, offset):
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)


def zero(path, offset):
    """The whole block that the offset lies in."""
    with open(path, "r+b", buffering=0) as file:
        start = offset - offset % BLOCK
        assert any(os.pread(file.fileno(), BLOCK, start))
        os.pwrite(file.fileno(), bytes(BLOCK), start)


def slots_of(cluster, job, node, step):
    """The paths of a node's parts of a step, and of its parity. The job must still be running."""
    status = eventually(lambda: cluster.step_status(step), f"step {step}")
    mapped = {
        int(line.split()[4])
        for rank in job
        for line in Path(f"/proc/{rank.pid}/maps").read_text().splitlines()
        if "ckpt-slot" in line
    }
    parts, parity = [], []
    for path in Path(f"/proc/{cluster.agents[node].pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "ckpt-slot" not in os.readlink(path):
                continue
            generation = struct.unpack_from("<QQ", path.read_bytes()[-PAGE:], 8)
            if generation == (status["attempt"], status["sequence"]):
                (parts if path.stat().st_ino in mapped else parity).append(path)
    return parts, parity


def disk_file(cluster, node, ending):
    """Waits until the node's disk has just one."""

    def only():
        found = list(cluster.disk_of(node).glob(f"*/*{ending}"))
        return len(found) == 1 and found[0]

    return eventually(only, f"one {ending} on {node}")


class Relay:
    """Stands before an agent's bulk port, and counts, damages or holds back what it sends."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = free_address()
        self.options = {
            "listen": self._target,
            "advertise": f"127.0.0.1:{self._listener.getsockname()[1]}",
        }
        self.sent = 0
        self.flips_left = self.flipped = 0
        self.hold_after = None  # a value of `sent`
        self.holding, self.released = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.released.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                reader = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=(reader,), daemon=True).start()

    def _serve(self, reader):
        host, port = self._target.split(":")
        with (
            reader,
            contextlib.suppress(OSError),
            socket.create_connection((host, int(port))) as agent,
        ):
            for end in (reader, agent):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            asking = threading.Thread(target=_pump, args=(reader, agent, bytes), daemon=True)
            asking.start()
            _pump(agent, reader, self._treat)
            asking.join()

    def _treat(self, piece):
        with self._lock:
            self.sent += len(piece)
            hold = self.hold_after is not None and self.sent > self.hold_after
            # Messages are short, so the middle of a long piece is payload.
            if self.flips_left > 0 and len(piece) > 4 * PAGE:
                self.flips_left -= 1
                self.flipped += 1
                piece = bytearray(piece)
                piece[len(piece) // 2] ^= 4
        if hold:
            self.holding.set()
            self.released.wait()
        return piece


def _pump(source, sink, treat):
    with contextlib.suppress(OSError):
        while piece := source.recv(BLOCK):
            sink.sendall(treat(piece))
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def relayed(cluster, count, *, parity, **agent_options):
    """Starts a cluster with a relay before each node, and gives the relays by node."""
    relays = {f"n{index}": Relay() for index in range(count)}
    try:
        cluster.start_coordinator(parity=parity)
        for node, relay in relays.items():
            cluster.start_agent(node, **relay.options, **agent_options)
        cluster.await_alive(relays)
        yield relays
    finally:
        for relay in relays.values():
            relay.close()
