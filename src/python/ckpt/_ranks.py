"""Who this process is among the ranks, and how they first reach each other."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt._errors import Error


@dataclass(frozen=True)
class Ranks:
    """A `group` for trainers without torch.distributed.

    `all_gather` takes this rank's bytes and returns all ranks', in rank order. It is called only
    while a Checkpointer opens.
    """

    rank: int
    world_size: int
    all_gather: Callable[[bytes], Sequence[bytes]]


def ranks_of(group: Any) -> Ranks:
    if isinstance(group, Ranks):
        return group
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        if group is not None:
            raise Error(f"group must be a process group or ckpt.Ranks, not {group!r}")
        return Ranks(0, 1, lambda mine: [mine])
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise Error(f"group must be a process group that this rank is in, not {group!r}")
    torch = sys.modules["torch"]
    world_size = dist.get_world_size(group)

    def all_gather(mine: bytes) -> list[bytes]:
        device = "cuda" if "cpu" not in dist.get_backend_config(group) else "cpu"
        sent = torch.tensor(list(mine), dtype=torch.uint8, device=device)
        received = [torch.empty_like(sent) for _ in range(world_size)]
        dist.all_gather(received, sent, group=group)
        return [bytes(row) for row in torch.stack(received).tolist()]

    return Ranks(dist.get_rank(group), world_size, all_gather)
