"""Whole processes, for tests of how they end. Arguments: a function here, and options as JSON."""

import atexit
import ctypes
import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
import warnings
from datetime import timedelta
from functools import partial

import numpy as np

import ckpt


def counter(name="g", **options):
    """Its state gains 1 in each step."""
    total, gradient = np.zeros(1), np.zeros(1)

    def update():
        np.add(total, gradient, out=total)

    state = {"total": total}
    group = ckpt.ReplicaGroup(name, state, update, batch=2, gradients={"g": gradient}, **options)

    def train(until):
        while group.step < until:
            gradient[0] = len(group.begin())
            group.commit()

    return group, train


def fork(body):
    """The child ends as a script does."""
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if child := os.fork():
        return child
    body()
    sys.exit()


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def just_ends(**options):
    group, train = counter(**options)
    train(2)

    def in_child():
        try:
            group.begin()
        except ckpt.Error as error:
            print(error)

    assert exit_code(fork(in_child)) == 0
    train(3)
    assert "torch" not in sys.modules
    return group


def raises(**options):
    _, train = counter(**options)
    train(3)
    raise KeyError("uncaught")


def waits_on_a_daemon_thread(**options):
    group, train = counter(min_replicas=2, **options)
    threading.Thread(target=train, args=[1], daemon=True).start()
    while not group._member._lock.locked():
        time.sleep(0.01)


def sharded(folder, **options):
    """Two FSDP2 ranks, which train in one run and then in another, and close neither."""
    import torch
    import torch.distributed as dist
    from replica_threads import Learner
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Shard

    class Sharded(Learner):
        def build(self):
            model, mesh = super().build().double(), init_device_mesh("cpu", (2,))
            fully_shard(model[0], mesh=mesh)
            return fully_shard(model, mesh=mesh)

        def backward(self, samples, step):
            mine = samples[dist.get_rank() :: 2]
            for part in (mine[:1], mine[1:]) if step >= 2 else (mine,):
                (self.loss(part) * 2).backward()

        def update(self):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
            super().update()

    def partial_sums(pair):
        """As tensor parallelism leaves them in the gradient of a replicated parameter."""
        mesh, seen = init_device_mesh("cpu", (2,)), []
        weight = DTensor.from_local(torch.ones(1), mesh).requires_grad_()

        def update():
            seen.append(weight.grad.to_local().item())

        other = options | {"run": options["run"] + "b", "root": f"{folder}/other"}
        group = ckpt.ReplicaGroup(
            "g", {"w": weight}, update, batch=2, bucket_bytes=2, group=pair, **other
        )
        while group.step < 2:
            if samples := group.begin():
                mine = torch.tensor([[1.0 + samples[dist.get_rank()]]])
                (DTensor.from_local(mine, mesh, [Shard(0)]) * weight).sum().backward()
                assert weight.grad.placements[0].is_partial()
            group.commit()
        assert seen == [1.5, 3.5]

    def rank(index):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
        partial_sums(pair := dist.new_group())
        learner = Sharded()
        learner.join(**options, bucket_bytes=8)
        learner.train(5)
        dist.destroy_process_group(pair)

    Learner()  # imports what the ranks need
    print([exit_code(child) for child in [fork(lambda i=i: rank(i)) for i in range(2)]])


def idle_shards(folder, **options):
    """Two groups of one FSDP2 rank. One never has a sample, and both evaluate after each step."""
    import torch
    import torch.distributed as dist
    from replica_threads import Learner
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    class Sharded(Learner):
        def build(self):
            return fully_shard(super().build().double(), mesh=init_device_mesh("cpu", (1,)))

        def update(self):
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)
            super().update()

    def member(name):
        dist.init_process_group("gloo", f"file://{folder}/{name}", rank=0, world_size=1)
        learner = Sharded()
        with learner.join(name, **options, batch=1, min_replicas=2, compare_every=3):
            for step in range(1, 5):
                learner.train(step)
                with torch.no_grad():
                    learner.loss([0])

    Learner()
    print([exit_code(child) for child in [fork(lambda n=n: member(n)) for n in ("g0", "g1")]])


def lone_exit(folder, in_step, **options):
    """Rank 1 exits, while rank 0 goes on to a collective of its own or to the next step."""
    import torch
    import torch.distributed as dist

    def rank(index):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=2)
        group, train = counter(**options)
        train(2)
        if in_step:
            group.begin()
        if index == 1:
            sys.exit(3)
        dist.all_reduce(torch.ones(1)) if in_step else group.begin()

    print([exit_code(child) for child in [fork(lambda i=i: rank(i)) for i in range(2)]])


class Lingerer:
    """Lets other threads have the GIL while Python shuts down."""

    def __del__(self, sleep=time.sleep):
        sleep(0.1)


def slow_gloo(folder, **options):
    """Two ranks close at exit, and Gloo is late to let go of the last collective's tensors."""
    import torch.distributed as dist

    def rank(index, turn):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[index % len(cores)]})
        dist.init_process_group("gloo", f"file://{folder}/store{turn}", rank=index, world_size=2)
        for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        # Gloo's threads get the core at last during this sleep, which keeps the GIL.
        sys.setswitchinterval(60)
        atexit.register(ctypes.PyDLL(None).usleep, 100_000)
        sys.lingerer = Lingerer()
        sys.group, train = counter(**options | {"run": f"{options['run']}-{turn}"})
        train(2)

    codes = set()
    for turn in range(6):  # the scheduler has a say
        codes.update(map(exit_code, [fork(partial(rank, index, turn)) for index in range(2)]))
    print(codes)


def torch_faults(**options):
    """Of four groups, one is killed and one frozen, each in a step that the others have begun."""
    import torch  # noqa: F401

    faults = {2: signal.SIGKILL, 3: signal.SIGSTOP}

    struck = mmap.mmap(-1, 4)

    def member(index):
        # The steps that each group has had samples in, and those after both faults.
        state = {"steps": np.zeros(5), "uses": np.zeros(1 << 16)}
        gradients = {name: np.zeros_like(array) for name, array in state.items()}

        def update():
            state["steps"] += gradients["steps"] > 0
            state["uses"] += gradients["uses"] * 4

        settings = {"batch": 4, "backend": "torch", "gradients": gradients} | options
        group = ckpt.ReplicaGroup(f"g{index}", state, update, **settings)
        while state["steps"][4] < 3:
            if samples := group.begin():
                is_due = state["steps"][:4].all() and (index == 2 or "g2" not in group.members)
                if index in faults and is_due and (index == 2 or struck[2]):
                    struck[index] = 1
                    signal.raise_signal(faults[index])
                gradients["steps"][[index, 4]] = 1, struck[3]
                gradients["uses"][np.array(samples) % (1 << 16)] = 1
            group.commit()
        expected = np.bincount(np.arange(group.samples) % (1 << 16), minlength=1 << 16)
        assert np.array_equal(state["uses"], expected)

    children = [fork(lambda i=i: member(i)) for i in range(4)]
    try:
        is_frozen = os.WIFSTOPPED(os.waitpid(children[3], os.WUNTRACED)[1])
        print([exit_code(child) for child in children[:3]], is_frozen)
    finally:
        os.kill(children[3], signal.SIGKILL)


def abandons_a_frozen_store():
    """The store comes back to life, by closing, while Python shuts down."""
    from ckpt._replica import torch_groups

    torch_groups.SETUP = timedelta(seconds=1)
    frozen, fired = socket.create_server(("127.0.0.1", 0)), os.eventfd(1)
    groups = torch_groups.EpochGroups("127.0.0.1", 1, 2, 600, False)
    try:
        groups.connect(f"127.0.0.1:{frozen.getsockname()[1]}", 1, torch_groups.Abort(fired))
    except ckpt.Error as error:
        print(error.code)
    groups.give_up()
    return frozen


if __name__ == "__main__":
    kept = globals()[sys.argv[1]](**json.loads(sys.argv[2]))
