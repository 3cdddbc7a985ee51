"""Whole processes. Arguments: a function here, and its options as JSON. It prints the result."""

import hashlib
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from gpu_rig import Trainer, keep_busy, raw
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from ckpt._replica import torch_groups

BATCH = 12


def digest(tensors):
    return hashlib.sha256(b"".join(map(raw, tensors))).hexdigest()


def die(result, fault=signal.SIGKILL):
    print(json.dumps(result), flush=True)
    signal.raise_signal(fault)


def dies_after_saving(root, device, steps):
    trainer, cp = Trainer(device, 0, fused=True), ckpt.Checkpointer(root)
    for step in range(1, steps + 1):
        trainer.step()
        ticket = cp.save(step, trainer.state, level="memory", require="memory")
    trainer.step()
    die(ticket.wait("memory"))


def sharded_rank(folder, device, rank, steps):
    """One of two under FSDP2. It trains without saves, with them, and on from the second."""
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/meeting", rank=rank, world_size=2)
    mesh, outcomes = init_device_mesh(device, (2,)), []
    with ckpt.Checkpointer(f"{folder}/run", compare_every=2) as cp:
        for kind in ("plain", "saving", "resumed"):
            trainer = Trainer(device, 99 if kind == "resumed" else 0, mesh)
            done = cp.restore(trainer.state, step=2) if kind == "resumed" else 0
            for step in range(done + 1, steps + 1):
                keep_busy(device, 20_000_000 * (rank + step % 2))
                dist.all_reduce(trainer.step())
                if kind == "saving":
                    cp.save(step, trainer.state, require="store")
            outcomes.append(digest(trainer.model.parameters()))
    dist.destroy_process_group()
    if backend == "gloo":
        # The mesh keeps Gloo's threads, and one that drops a tensor while Python shuts down aborts.
        print(json.dumps(outcomes), flush=True)
        os._exit(0)
    return outcomes


class Learner:
    """`worked[i]` grows in each step to which the process i gives samples."""

    def __init__(self, device, seed):
        draw = torch.Generator().manual_seed(0)
        self.data = torch.randn(997, 64, dtype=torch.float64, generator=draw).to(device)
        torch.manual_seed(seed)
        width = 4096 if device == "cuda" else 16
        self.model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 64))
        self.model.to(device, torch.float64)
        self.worked = torch.zeros(4, dtype=torch.float64, device=device, requires_grad=True)
        self.optimizer = torch.optim.SGD([*self.model.parameters(), self.worked], 1e-3, 0.5)
        self.state = {"model": self.model, "worked": self.worked, "optim": self.optimizer}

    def loss(self, samples):
        keep_busy(self.data.device.type, 5_000_000)
        return self.model(self.data[[i % len(self.data) for i in samples]]).square().mean(1).sum()

    def train_alone(self, steps):
        for step in range(steps):
            (self.loss(range(step * BATCH, (step + 1) * BATCH)) / BATCH).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self


def replica(folder, device, index, fault, **options):
    """The process 2 fails in a step once three have worked. All end once 3 has, in its place."""
    backend = "nccl" if device == "cuda" else "gloo"  # as a group that is sharded would have
    dist.init_process_group(backend, f"file://{folder}/alone{index}", rank=0, world_size=1)
    learner = Learner(device, 0 if index < 3 else 99)
    learner.loss([0]).backward()  # loads the kernels
    learner.optimizer.zero_grad()
    options |= {"batch": BATCH, "bucket_bytes": 1 << 20, "compare_every": 5, "min_replicas": 2}
    with ckpt.ReplicaGroup(f"g{index}", learner.state, learner.optimizer.step, **options) as group:
        while learner.worked[3] < 1e-3:
            if samples := group.begin():
                (learner.loss(samples) - learner.worked[index]).backward()
                if index == 2 and learner.worked[:3].all():
                    die(group.step, fault)
            group.commit()
            time.sleep(0.02)
        assert group.divergence is None
    for thread in list(torch_groups._threads):  # that give up an epoch's groups
        thread.join(20)
        assert not thread.is_alive()
    dist.destroy_process_group()
    alone = Learner(device, 0).train_alone(group.step).model.state_dict()
    torch.testing.assert_close(learner.model.state_dict(), alone, rtol=1e-9, atol=1e-11)
    return {"step": group.step, "loads": group.loads, "state": digest(learner.model.parameters())}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
