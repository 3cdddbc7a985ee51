"""An FSDP2 script that knows nothing of agents. Unless it resumed, a rank hangs at step 7."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt


def say(text):
    print(f"rank {dist.get_rank()} {text}\n", end="", flush=True)


def train(root):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 33), torch.nn.Dropout(), torch.nn.Linear(33, 4)]
    model = torch.nn.Sequential(*layers)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    state = {"model": model, "optim": optimizer, "rng": ckpt.RNG()}
    with ckpt.Checkpointer(root) as cp:
        done = cp.restore(state) or 0
        if done:
            say(f"restored {done} from {cp.restored.level}")
        for step in range(done + 1, 9):
            if step == 7 and not done and dist.get_rank() == dist.get_world_size() - 1:
                say(f"hangs as {os.getpid()} under {os.getppid()}")
                time.sleep(600)
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = b"".join(p.to_local().detach().numpy().tobytes() for p in model.parameters())
            say(f"step {step} {hashlib.sha256(weights).hexdigest()}")
            if step % 4 == 0:
                cp.save(step, state).wait()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    dist.destroy_process_group()
