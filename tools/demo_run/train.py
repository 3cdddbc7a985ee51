"""Trains a language model with FSDP2 and saves every step. Run it again and it carries on.

torchrun --nproc-per-node 2 -m demo_run.train runs/a --steps 40
"""

import argparse
import hashlib
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckpt
from demo_run import models

KILL_PATIENCE_S = 120


def print_digest(step: int, optimizer: torch.optim.Optimizer) -> None:
    """Of the whole weights and their optimizer state, so the same under any sharding."""
    digest = hashlib.sha256()
    for weight in optimizer.param_groups[0]["params"]:
        for _, tensor in sorted({"weight": weight, **optimizer.state[weight]}.items()):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if dist.get_rank() == 0:
                digest.update(whole.detach().contiguous().numpy().data)
    if dist.get_rank() == 0:
        print(f"step {step} sha256 {digest.hexdigest()}\n", end="", flush=True)


def train(args: argparse.Namespace) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, blocks, text = models.load(args.model)
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 5, (5 / (done + 1)) ** 0.5)
    )
    torch.manual_seed(1 + rank)  # each rank has its own batches and dropout

    state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": ckpt.RNG()}
    with ckpt.Checkpointer(args.root, keep=3, store_interval=args.store_interval) as cp:
        done = cp.restore(state) or 0
        if not done and args.branch_from:
            done = cp.restore(state, source=args.branch_from) or 0
            cp.save(done, state).wait()
        level = cp.restored.level if cp.restored else "nowhere"
        print(f"rank {rank} pid {os.getpid()} restored {done} from {level}\n", end="", flush=True)
        if done and args.digests:
            print_digest(done, optimizer)

        for step in range(done + 1, args.steps + 1):
            if step == args.wait_before:
                time.sleep(KILL_PATIENCE_S)
                raise TimeoutError(f"nothing killed this rank before step {step}")
            loss = models.loss_on_random_batch(model, text, args.batch)
            loss.backward()
            optimizer.step()  # first waits for what is left of the last save's copy
            scheduler.step()
            optimizer.zero_grad()
            if args.digests:
                print_digest(step, optimizer)

            must_count = step in (1, args.steps)
            # It returns before the weights are copied.
            ticket = cp.save(step, state, require="store" if must_count else None)
            if step == 1:
                ticket.wait()  # optional: learn now whether the disk works

            mean = loss.detach() / ranks
            dist.all_reduce(mean)
            if rank == 0:
                print(f"step {step} loss {mean.item()!r}\n", end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the run's checkpoint directory")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=8, help="sequences per rank and step")
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--model", help="a Hugging Face model; default: a small GPT")
    parser.add_argument("--branch-from", help="start from the latest step of this other run")
    parser.add_argument("--store-interval", type=float, default=0, help="in seconds, at least")
    parser.add_argument("--digests", action="store_true", help="print a hash of each step's state")
    parser.add_argument("--wait-before", type=int, help="wait before this step, to be killed")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments)
    dist.destroy_process_group()
    # The mesh keeps Gloo's threads, and one that drops a tensor while Python shuts down aborts.
    os._exit(0)
