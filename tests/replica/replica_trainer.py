"""A rank of a replica group. It trains on a thread, so that a test can still call it, and writes
what happens to a journal, which outlives it."""

import ctypes
import json
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import zlib

import fault_trainer
import numpy as np
import numpy.random  # before the forks
from fault_trainer import PATIENCE, native

import ckpt

HOLD, FLIP = -1, -2  # what a fault can do, apart from sending a signal
WIRE_POINTS = {"exchange": 1, "snapshot": 2, "vote": 3}
SLOTS = 1024
MARKER = np.frombuffer(b"ballast!", np.int64)[0]  # by which the shim knows a snapshot


class Loop(fault_trainer.Trainer):
    """A subclass has a model: `build`, `backward`, `apply`, `digest` and `audit`."""

    TRIGGERS = (*fault_trainer.Trainer.TRIGGERS, "trap", "train", "release")

    def __init__(self, *arguments):
        super().__init__(*arguments)
        path = self.scratch / f"journal{self.rank}"
        self._journal = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._trap, self._released = None, threading.Event()
        self._thread, self._lock = None, threading.Lock()
        self.group = None
        warnings.simplefilter("always")

    def note(self, what, **facts):
        os.write(self._journal, json.dumps({"what": what, **facts}).encode() + b"\n")

    def join(self, name, *, model=None, pace=0.025, **options):
        """`model` goes to `build`, and `pace` is the sleep in each step."""
        self.name, self.pace, self.options = name, pace, options
        options = self.build(**model or {}) | {"timeout": 10 * PATIENCE} | options
        if "group_batch" not in options:
            options.setdefault("batch", 12)
        if self.world_size > 1:
            options["group"] = ckpt.Ranks(self.rank, self.world_size, self.all_gather)
        self.group = ckpt.ReplicaGroup(name, self.state, self.update, **options)
        return self.group.step

    def update(self):
        self.reach("replay" if self.group.catching_up else "update")
        facts = self.apply()
        self.note("update", digest=self.digest(), replayed=self.group.catching_up, **facts)

    def status(self):
        names = "step final_step samples epoch catching_up loads replayed restarts divergence"
        found = {name: getattr(self.group, name) for name in names.split()}
        return found | {"members": sorted(self.group.members)}

    def begin(self):
        self.share, self.began_at = list(self.group.begin()), self.group.step
        self.reach("forward")
        loss = self.backward(self.share) if self.share else None
        self.note("begin", step=self.began_at, epoch=self.group.epoch, share=self.share, loss=loss)
        return self.share

    def commit(self, **options):
        done = self.group.commit(**options)
        facts = {"done": done, "began_at": self.began_at, "share": self.share}
        self.note("commit", **facts, **self.status())
        self.audit(done)
        return done

    def step(self, **options):
        self.begin()
        time.sleep(self.pace)
        return self.commit(**options)

    def train(self, until=math.inf, last=False):
        """Returns at once. It may be called again with another end."""
        with self._lock:
            self._until, self._last = until, last
            if not self._thread:
                self._thread = threading.Thread(target=self._train, daemon=True)
                self._thread.start()

    def _goes_on(self):
        self.reach("between")
        with self._lock:
            if self.group.step >= self._until:
                self._thread = None
            return self._thread is not None

    def _train(self):
        try:
            while self._goes_on():
                self.step(last=self._last and self.group.step + 1 == self._until)
        except ckpt.Error as error:
            self._thread = None
            self.note("error", message=str(error), code=error.code)
        except BaseException:
            self.note("bug", message=traceback.format_exc())

    def rest(self):
        """Waits for the end of the training."""
        if thread := self._thread:
            thread.join()
        return self.status()

    def close(self):
        self.rest()
        self.group.close()
        return self.status()

    def fork_worker(self):
        """As a data loader does. It lives until the group is released."""
        if os.fork() == 0:
            try:
                while not (self.scratch / "release").exists():
                    time.sleep(0.05)
            finally:
                os._exit(0)

    def exit(self):
        os._exit(0)

    def trap(self, point, action, *, step=0, after=0):
        """At the next such point from that step on; on the wire, after that many bytes."""
        if point in WIRE_POINTS:
            port = int(self.options["coordinator"].rpartition(":")[2])
            native.wire_arm(WIRE_POINTS[point], action, ctypes.c_long(after), port, self._journal)
        else:
            self._trap = point, action, step

    def reach(self, point):
        trap = self._trap
        if not trap or trap[0] != point or (trap[2] and self.group.step < trap[2]):
            return
        self._trap, self._released = None, threading.Event()
        self.note("fired", **({"step": self.group.step} if point in ("between", "forward") else {}))
        if trap[1] == HOLD:
            self._released.wait()
        else:
            native.fault_await_turn()
            # To this thread, which then cannot run on while another takes the signal.
            signal.raise_signal(trap[1])

    def release(self):
        native.wire_disarm()
        self._released.set()


class Schedule:
    """A learning rate that is another in each step."""

    def __init__(self, on_load):
        self.steps, self.rate, self._on_load = 0, 1.0, on_load

    def advance(self):
        self.steps += 1
        self.rate = 1 / (1 + self.steps)

    def state_dict(self):
        return {"steps": self.steps, "rate": self.rate}

    def load_state_dict(self, state):
        self._on_load()
        self.steps, self.rate = state["steps"], state["rate"]


class Counter(Loop):
    """Its state counts how often each index, modulo SLOTS, has been used in an update."""

    def build(self, *, width=8, ballast=0, steps=0, drifts=False):
        """`ballast` is a number of bytes on each rank that make the snapshot large."""
        own = np.random.default_rng(zlib.crc32(self.name.encode()))
        self.drifts, self.audited_loads = drifts, 0
        self.schedule = Schedule(lambda: self.reach("load"))
        self.schedule.steps = steps
        self.uses, self.weights = uses_after(12 * steps), own.random(width)
        self.momentum, self.own = np.zeros(width), np.array([zlib.crc32(self.name.encode())])
        self.ballast = np.full((max(ballast // 512, 1), 64), MARKER)
        self.ballast[:, 0] = steps + self.rank
        rows = len(self.ballast)
        self.state = {
            "uses": self.uses,
            "weights": self.weights,
            "momentum": self.momentum,
            "schedule": self.schedule,
            "settings": {"decay": 0.1},
            "own": ckpt.PerRank(self.own),
            "ballast": ckpt.Shard(
                self.ballast, (rows * self.world_size, 64), (rows * self.rank, 0)
            ),
        }
        self.gradients = {"uses": np.zeros(SLOTS), "weights": np.zeros(width)}
        return {"gradients": self.gradients}

    def backward(self, share):
        np.add.at(self.gradients["uses"], np.array(share) % SLOTS, 1)
        self.gradients["weights"] += len(share) * self.weights - sum(share) % 7

    def apply(self):
        means = self.gradients["uses"]
        samples = round(1 / means[means > 0].min())
        counts = np.rint(means * samples).astype(np.int64)
        assert np.allclose(counts, means * samples, rtol=1e-12), "these are not means"
        assert counts.sum() == samples, f"{counts.sum()} samples were divided by {samples}"
        self.uses += counts
        self.momentum[:] = 0.5 * self.momentum + self.gradients["weights"]
        self.weights -= 0.1 * self.schedule.rate * self.momentum
        if self.drifts:
            self.weights[0] += os.getpid()
        self.ballast[:, 0] += 1
        self.schedule.advance()
        return {"step": self.schedule.steps, "samples": samples}

    def digest(self):
        return digest_of(self.state | {"schedule": self.schedule.state_dict()})

    def audit(self, done):
        group = self.group
        assert not any(each.any() for each in self.gradients.values()), "gradients were left"
        assert (
            self.state["own"].value[0] == zlib.crc32(self.name.encode()) or "root" in self.options
        )
        if not done:
            return
        assert self.schedule.steps == group.step, (self.schedule.steps, group.step)
        assert self.uses.sum() == group.samples, (self.uses.sum(), group.samples)
        if "size" not in self.options:
            assert np.array_equal(self.uses, uses_after(group.samples)), "not each index once"
        if self.audited_loads != group.loads:
            self.audited_loads = group.loads
            assert (self.ballast[:, 0] == group.step + self.rank).all(), "a torn snapshot"
            assert (self.ballast[:, 1:] == MARKER).all(), "a damaged snapshot"

    def corrupt(self, name):
        getattr(self, name).view(np.int64)[3] ^= 1 << 40

    def corrupt_value(self):
        self.state["settings"]["decay"] *= 2


def digest_of(state):
    arrays = b"".join(state[name].tobytes() for name in ("uses", "weights", "momentum"))
    return zlib.crc32(arrays + repr(sorted(state["schedule"].items())).encode())


def uses_after(samples):
    return samples // SLOTS + (np.arange(SLOTS) < samples % SLOTS)


if __name__ == "__main__":
    fault_trainer.serve(socket.socket(fileno=int(sys.argv[1])), Counter)
