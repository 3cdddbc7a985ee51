"""An FSDP2 script for an elastic torchrun. It trains only on the world size that is its turn."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckpt

WORLD_SIZE_AFTER = {0: 2, 2: 1, 4: 2}


def say(text):
    print(f"{text} on {dist.get_world_size()}\n", end="", flush=True)


def digest_of(model, optimizer):
    moments = [optimizer.state[weight]["exp_avg"] for weight in model.parameters()]
    wholes = [tensor.full_tensor().detach().numpy() for tensor in (*model.parameters(), *moments)]
    return hashlib.sha256(b"".join(whole.tobytes() for whole in wholes)).hexdigest()


def train(root):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.Linear(33, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optimizer}
    with ckpt.Checkpointer(root, drain_timeout=0) as cp:
        if done := cp.restore(state) or 0:
            say(f"restored {done} as {digest_of(model, optimizer)} from {cp.restored.level}")
        if WORLD_SIZE_AFTER.get(done) == dist.get_world_size():
            for _ in range(2):
                model(torch.randn(8, 16)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            level = {0: "peers", 2: "memory", 4: "store"}[done]
            cp.save(done := done + 2, state, level=level).wait(level)
            say(f"saved {done} as {digest_of(model, optimizer)}")
        while done < 6:  # until a node goes, or one comes
            dist.barrier()
            time.sleep(0.2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1])
    dist.destroy_process_group()
    # The mesh keeps Gloo's threads, and one that drops a tensor while Python shuts down aborts.
    os._exit(0)
