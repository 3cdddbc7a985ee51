"""A user's trainer with DistributedDataParallel, which takes its rank from the environment."""

import os
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from drill_rig import late_step_seconds

import ckpt

dist.init_process_group("gloo")
torch.set_num_threads(1)
for seed in (torch.manual_seed, np.random.seed, random.seed):
    seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
state = {"model": model, "rng": ckpt.RNG()}

with ckpt.Checkpointer(os.environ["CKPT_DRILL_ROOT"], keep=2) as cp:
    done = cp.restore(state)
    for step in range((done or 0) + 1, 101):
        if done is None and step > 50:
            time.sleep(late_step_seconds())
        (model(torch.randn(4, 8)) - 1).square().mean().backward()
        cp.fence()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
        model.zero_grad()
        cp.save(step, state).wait("memory")
dist.destroy_process_group()
# The model keeps Gloo's threads, and one that drops a tensor while Python shuts down aborts.
os._exit(0)
