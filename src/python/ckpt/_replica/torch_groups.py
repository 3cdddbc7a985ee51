"""One epoch's Gloo and NCCL groups, which can be given up at any moment."""

import atexit
import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from ckpt._errors import Error

_dist: Any = torch.distributed

# For the steps of a rendezvous that cannot be interrupted. They start once all members are there.
SETUP = timedelta(seconds=10)
_SLICE = timedelta(milliseconds=10)
_UNUSED_TAG = 1

_threads: set[threading.Thread] = set()
_stores: set[tuple[str, int]] = set()  # that this process has been a client of
os.register_at_fork(after_in_child=_threads.clear)


def _cut_store_connections() -> None:
    """A call to a frozen store has no timeout."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as connection:
                    peer = connection.getpeername()
                    if (
                        isinstance(peer, tuple)
                        and (peer[0].removeprefix("::ffff:"), peer[1]) in _stores
                    ):
                        connection.shutdown(socket.SHUT_RDWR)


@atexit.register
def _end_threads() -> None:
    """One that came back from PyTorch while Python shuts down would abort the process."""
    deadline = time.monotonic() + 3 * SETUP.total_seconds()
    for thread in list(_threads):
        thread.join(0.1)
        while thread.is_alive() and time.monotonic() < deadline:
            _cut_store_connections()
            thread.join(0.1)


def _start(body: Callable[[], None]) -> threading.Thread:
    def run() -> None:
        try:
            body()
        finally:
            _threads.discard(thread)

    thread = threading.Thread(target=run, name="ckpt-torch-group", daemon=True)
    _threads.add(thread)
    try:
        thread.start()
    except RuntimeError:  # Python is shutting down, and starts no more threads
        run()
    return thread


class Abort:
    def __init__(self, descriptor: int) -> None:
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def check(self, milliseconds: int = 0) -> None:
        if self._poll.poll(milliseconds):
            raise Error("the exchange was aborted", "peer_lost")

    def run(self, body: Callable[[], Any]) -> Any:
        """On a thread that is left behind if this fires first."""
        done = threading.Event()
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append(body())
            except Exception as error:
                outcome.append(Error(f"torch.distributed failed: {error}", "peer_lost"))
            done.set()

        _start(run)
        while not done.wait(_SLICE.total_seconds()):
            self.check()
        if isinstance(outcome[0], Error):
            raise outcome.pop()
        return outcome[0]


class EpochGroups:
    """They are never registered with torch.distributed, so the trainer's groups are not touched."""

    def __init__(self, host: str, index: int, count: int, seconds: float, with_nccl: bool) -> None:
        self._host, self._index, self._count = host, index, count
        self._timeout = timedelta(seconds=min(seconds, 1e9))
        self._with_nccl = with_nccl
        self._gloo: Any = None
        self._nccl: Any = None
        self._unfinished: Any = None  # the tensor of a sum that may still be running
        self._is_given_up = False

    def connect(self, contact: str, epoch: int, abort: Abort) -> None:
        self._gloo, self._nccl = abort.run(lambda: self._meet(contact, epoch))

    def _meet(self, contact: str, epoch: int) -> tuple[Any, Any]:
        host, _, port = contact.rpartition(":")
        _stores.add((host, int(port)))
        # TCPStore would keep trying a port that is closed.
        socket.create_connection((host, int(port)), SETUP.total_seconds()).close()
        client = _dist.TCPStore(host, int(port), timeout=SETUP, wait_for_workers=False)
        store = _dist.PrefixStore(f"epoch{epoch}", client)
        store.set(f"here{self._index}", "")
        everyone, pause = [f"here{index}" for index in range(self._count)], 0.001
        while not store.check(everyone):
            if self._is_given_up:
                raise Error("the rendezvous was given up")
            time.sleep(pause := min(pause * 1.5, 0.02))
        options = _dist.ProcessGroupGloo._Options()
        options._devices = [_dist.ProcessGroupGloo.create_device(self._host, lazy_init=False)]
        options._timeout, options._threads = SETUP, 1
        gloo = _dist.ProcessGroupGloo(
            _dist.PrefixStore("gloo", store), self._index, self._count, options
        )
        gloo._set_default_timeout(self._timeout)
        return gloo, self._make_nccl(_dist.PrefixStore("nccl", store)) if self._with_nccl else None

    def _make_nccl(self, store: Any) -> Any:
        options = _dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        options.config.blocking = 0  # or a communicator that is being made could not be aborted
        # With this, the constructor starts no watchdog. One that saw a lost peer would set a flag
        # on which the trainer's own NCCL group aborts the process, eight minutes later.
        name = "TORCH_NCCL_BLOCKING_WAIT"
        before, os.environ[name] = os.environ.get(name), "1"
        try:
            return _dist.ProcessGroupNCCL(store, self._index, self._count, options)
        finally:
            os.environ.pop(name) if before is None else os.environ.update({name: before})

    def sum(self, scratch: torch.Tensor, abort: Abort) -> None:
        """In place. After an error, `scratch` may still be written to."""
        options = _dist.AllreduceOptions()
        options.timeout = self._timeout
        self._unfinished = scratch
        if scratch.is_cuda:
            self._sum_on_device(scratch, options, abort)
        else:
            work = self._gloo.allreduce([scratch], options)
            while not work.is_completed():
                abort.check()
                with contextlib.suppress(RuntimeError):  # the slice is over, or it failed
                    work.wait(_SLICE)
            work.wait()
        self._unfinished = None

    def _sum_on_device(self, scratch: torch.Tensor, options: Any, abort: Abort) -> None:
        nccl, stream = self._nccl, torch.cuda.current_stream(scratch.device)

        def on_the_stream(call: Callable[[], Any]) -> Any:
            with torch.cuda.device(scratch.device), torch.cuda.stream(stream):
                return call()

        # The first launch waits for all members, as it makes the communicator.
        work = abort.run(lambda: on_the_stream(lambda: nccl.allreduce([scratch], options)))
        while not work.is_completed():
            abort.check(1)
        # After an error this aborts the communicator, which can block.
        abort.run(lambda: on_the_stream(work.wait))

    def give_up(self) -> None:
        """Returns at once."""
        if not self._is_given_up and self._gloo is not None:
            _start(self._destroy)
        self._is_given_up = True

    def _destroy(self) -> None:
        if self._nccl is not None:
            with contextlib.suppress(RuntimeError):
                self._nccl.abort()
        # Gloo has no abort, but a receive that times out closes all of a group's connections.
        for peer in range(self._count) if self._unfinished is not None else ():
            if peer != self._index:
                with contextlib.suppress(RuntimeError):
                    nothing = torch.empty(1, device="cpu")
                    self._gloo.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._gloo = self._nccl = None
        self._unfinished = None
