"""Who this process is among the ranks, and how they first reach each other."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt._errors import Error
from ckpt._loans import lend


@dataclass(frozen=True)
class Ranks:
    """A `group` for trainers without torch.distributed.

    `all_gather` takes this rank's bytes and returns all ranks', in rank order. A Checkpointer
    calls it only while it opens, and a ReplicaGroup in every step.
    """

    rank: int
    world_size: int
    all_gather: Callable[[bytes], Sequence[bytes]]


ALONE = Ranks(0, 1, lambda mine: [mine])


def ranks_of(group: Any) -> Ranks:
    if isinstance(group, Ranks):
        return group
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise Error(f"group must be a process group or ckpt.Ranks, not {group!r}")
        return ALONE
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise Error(f"group must be a process group that this rank is in, not {group!r}")
    torch = sys.modules["torch"]
    world_size = dist.get_world_size(group)

    device = "cpu" if "cpu" in dist.get_backend_config(group) else "cuda"

    def all_gather(mine: bytes) -> list[bytes]:
        if not mine:
            return [mine] * world_size
        received = torch.empty((world_size, len(mine)), dtype=torch.uint8, device=device)
        tensors = [torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(device)]
        tensors += received.unbind()
        if device == "cpu":
            lend(tensors)
        dist.all_gather(tensors[1:], tensors[0], group=group)
        rows = received.cpu()
        return [
            ctypes.string_at(rows.data_ptr() + rank * len(mine), len(mine))
            for rank in range(world_size)
        ]

    return Ranks(dist.get_rank(group), world_size, all_gather)


def gather_into(ranks: Ranks, mine: int, size: int, everyone: int) -> None:
    """As libckpt asks for it, with addresses."""
    gathered = b"".join(ranks.all_gather(ctypes.string_at(mine, size)))
    if len(gathered) != size * ranks.world_size:
        raise Error("all_gather must return every rank's bytes")
    ctypes.memmove(everyone, gathered, len(gathered))


def watch_group(group: Any) -> Callable[[], bool]:
    """Gives a test of whether the process group behind `group` has been destroyed since."""
    if isinstance(group, Ranks) or ranks_of(group).world_size == 1:
        return lambda: False
    dist = sys.modules["torch.distributed"]
    # Weakly, so that destroying it still closes its connections.
    watched = weakref.ref(dist.group.WORLD if group is None else group)

    def is_destroyed() -> bool:
        try:
            return watched() is None or not dist.get_backend(watched())
        except (ValueError, RuntimeError):
            return True

    return is_destroyed
