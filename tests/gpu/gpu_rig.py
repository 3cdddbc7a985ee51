"""A trainer that runs on a GPU or on the CPU, and processes for the functions of gpu_scenes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import ckpt

PATIENCE = 300

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def keep_busy(device, cycles=50_000_000):
    """Makes the current stream lag behind the host."""
    if device == "cuda":
        torch.cuda._sleep(cycles)


def raw(tensor):
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    dense = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


class Trainer:
    def __init__(self, device, seed, mesh=None, **adam):
        torch.manual_seed(seed)
        self.device = device
        # On a GPU, the state takes several batches of copies.
        self.width = 2048 if device == "cuda" else 16
        self.model = nn.Sequential(
            nn.Linear(self.width, self.width),
            nn.BatchNorm1d(self.width),
            nn.Dropout(0.2),
            nn.Linear(self.width, self.width),
        ).to(device)
        if mesh is not None:
            fully_shard(self.model[0], mesh=mesh)
            fully_shard(self.model, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-2, **adam)
        self.state = {"model": self.model, "optim": self.optimizer, "rng": ckpt.RNG()}

    def step(self):
        """Gives the loss as a tensor, so that the host does not wait for the device."""
        loss = self.model(torch.randn(8, self.width, device=self.device)).square().mean()
        loss.backward()
        keep_busy(self.device)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def outcome(self, losses):
        return [raw(tensor) for tensor in (*losses, *self.model.state_dict().values())]


class Scenes(contextlib.ExitStack):
    """Kills what still runs at the end."""

    def start(self, function, environment=None, **options):
        script = Path(__file__).with_name("gpu_scenes.py")
        settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(
            [sys.executable, script, function, json.dumps(options, default=str)],
            env=os.environ | settings | (environment or {}),
            stdout=subprocess.PIPE,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


def result_of(process, status=0):
    """What its function gave."""
    out, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status
    return json.loads(out.splitlines()[-1])


def as_host(index):
    """NCCL refuses two ranks on one GPU, unless they seem to be on two hosts."""
    return {"NCCL_HOSTID": f"host{index}", "NCCL_IB_DISABLE": "1"}
