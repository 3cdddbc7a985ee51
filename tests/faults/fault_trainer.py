"""A rank that does what a test tells it, and the server that forks such ranks.

Forking from one process that has already imported NumPy makes a rank cost milliseconds.
"""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import ckpt

PATIENCE = 60
ROWS, COLUMNS = 64, 1024  # of one rank's shard: four checksum blocks
KILL, PAUSE = -1, -2
CLONE_NEWNET = 0x40000000

native = ctypes.CDLL(None, use_errno=True)


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.003)


def weights(world_size, tag):
    count = world_size * ROWS * COLUMNS
    return (np.arange(count, dtype=np.int32) + tag * count).reshape(-1, COLUMNS)


class Trainer:
    """Each state that it saves follows from a tag, so a mix of two saves shows."""

    TRIGGERS = ("arm",)  # calls after which a fault may come on another thread

    def __init__(self, root, scratch, rank, world_size, environment):
        self.root, self.scratch = root, Path(scratch)
        self.rank, self.world_size = rank, world_size
        self.gathers = 0
        os.environ.update(environment)
        log = os.open(self.scratch / f"calls{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        native.fault_watch(os.fsencode(root), log)

    def all_gather(self, mine):
        self.gathers += 1
        files = [self.scratch / f"gather{self.gathers}-{rank}" for rank in range(self.world_size)]
        draft = self.scratch / f"draft{self.rank}"
        draft.write_bytes(mine)
        draft.rename(files[self.rank])
        wait_until(lambda: all(file.exists() for file in files), "the other ranks")
        return [file.read_bytes() for file in files]

    def state_for(self, tag):
        whole, first = weights(self.world_size, tag), self.rank * ROWS
        return {
            "w": ckpt.Shard(whole[first : first + ROWS].copy(), whole.shape, (first, 0)),
            "bias": np.arange(1024, dtype=np.float64) + tag,
            "own": ckpt.PerRank(np.array([tag, self.rank])),
            "tags": [tag],
        }

    def open(self, **options):
        group = ckpt.Ranks(self.rank, self.world_size, self.all_gather)
        self.cp = ckpt.Checkpointer(self.root, group=group, **{"timeout": PATIENCE, **options})
        self.state = self.state_for(0)
        self.tickets = {}

    def save(self, step, tag=None, **options):
        """Changes the live state in place, as training does, and saves it."""
        new = self.state_for(step if tag is None else tag)
        self.state["w"].tensor[:] = new["w"].tensor
        self.state["bias"][:] = new["bias"]
        self.state["own"].value[:] = new["own"].value
        self.state["tags"][:] = new["tags"]
        self.tickets[step] = self.cp.save(step, self.state, **options)
        if options.get("lazy"):
            self.cp.fence()

    def wait(self, step):
        return self.tickets[step].wait()

    def skipped(self, step):
        return self.tickets[step].skipped

    def commit(self, step, tag=None):
        self.save(step, tag)
        return self.tickets.pop(step).wait()

    def close(self):
        self.cp.close()

    def restore(self, **options):
        """Checks that every element is of one save, and gives the step, its tag and warnings."""
        state = self.state_for(-1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = self.cp.restore(state, **options)
        (tag,) = state["tags"]
        right = self.state_for(tag)
        assert np.array_equal(state["w"].tensor, right["w"].tensor)
        assert np.array_equal(state["bias"], right["bias"])
        assert np.array_equal(state["own"].value, right["own"].value)
        return step, tag, [str(w.message) for w in caught if w.category is ckpt.CheckpointWarning]

    def add_tensors(self, count, elements):
        self.state["more"] = [np.full(elements, index, np.int32) for index in range(count)]

    def drop_tensors(self):
        del self.state["more"]

    def loaded_sums(self):
        return [int(tensor.sum()) for tensor in ckpt.load(self.root)["more"]]

    def arm(self, glob, action, nth=0):
        native.fault_arm(glob.encode(), nth, action, os.fsencode(self.scratch / "release"))

    def disarm(self):
        native.fault_disarm()

    def refuse_uring(self):
        return native.fault_refuse_uring()

    def limit_descriptors(self, count):
        resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))

    def handle_sigterm(self):
        self.signals = []
        signal.signal(signal.SIGTERM, lambda number, _frame: self.signals.append(number))

    def signals_handled(self):
        wait_until(lambda: self.signals, "the handler")
        return self.signals

    def block_in_c(self):
        """Deadlocks with the GIL held, in a call that no signal interrupts."""
        holding_gil, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        holding_gil.pthread_mutex_lock(mutex)
        (self.scratch / "blocking").touch()
        holding_gil.pthread_mutex_lock(mutex)

    def terminate_forked_child(self):
        child = os.fork()
        if child == 0:
            time.sleep(PATIENCE)
            os._exit(0)
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def leave_network(self):
        assert native.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        self.ip("link set lo up")

    def ip(self, arguments):
        environment = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        subprocess.run(["ip", *arguments.split()], check=True, env=environment, timeout=PATIENCE)


def obey(channel, kind):
    trainer = kind(*channel.recv())
    while True:
        name, arguments, options = channel.recv()
        native.fault_postpone(name in trainer.TRIGGERS)
        try:
            channel.send(("value", getattr(trainer, name)(*arguments, **options)))
        except ckpt.Error as error:
            channel.send(("error", (str(error), error.code)))
        except Exception:
            channel.send(("bug", traceback.format_exc()))
        native.fault_postpone(False)


def serve(control, kind=Trainer):
    """Answers "fork" with a process id, and a process id with its exit code or "running"."""
    while True:
        request, files, _, _ = socket.recv_fds(control, 64, 2)
        if not request:
            return
        if request != b"fork":
            ended, status = os.waitpid(int(request), os.WNOHANG)
            control.send(b"%d" % os.waitstatus_to_exitcode(status) if ended else b"running")
        elif child := os.fork():
            control.send(b"%d" % child)
        else:
            try:
                control.close()
                os.dup2(files[1], 2)
                obey(Connection(files[0]), kind)
            finally:
                os._exit(1)
        for file in files:
            os.close(file)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
