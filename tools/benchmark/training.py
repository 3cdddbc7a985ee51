"""How much a real training loop slows down when it saves every step.

ckpt saves through the agent of a lone node, which has no `peers` and no `disk`. So what can run
behind `memory` is `store`, which takes the newest save whenever it is free.

The sides take turns with short blocks of steps, in an order that reverses each round, and each is
set against the same round's block without saves. Drift in the machine's speed thus cancels.
"""

import contextlib
import itertools
import os
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

import ckpt
from benchmark import files, sides
from benchmark.report import Report, Table, Target
from benchmark.settings import MIB, Settings
from benchmark.transformer import Trainer
from benchmark.workload import timed
from local_cluster import local_cluster

NO_SAVES = "limit: no saves"
MEMORY = "ckpt, `memory` only"
STORE = "ckpt, `memory` with `store` behind"
DCP = "DCP's stager, in a thread, to memory only"
SLOTS = 4


class Saver:
    """This one saves nothing."""

    name = NO_SAVES

    def save(self) -> None:
        return None

    def fence(self) -> None:
        return None

    def drain(self) -> int:
        """Ends all work in the background. Gives how many of the block's saves were skipped."""
        return 0


class Ckpt(Saver):
    """Its fence is the hook on the optimizer's step."""

    def __init__(
        self, checkpointer: ckpt.Checkpointer, steps: Iterator[int], trainer: Trainer, level: str
    ) -> None:
        self._steps = steps
        self.name = STORE if level == "store" else MEMORY
        self._checkpointer, self._trainer, self._level = checkpointer, trainer, level
        self._tickets: list[ckpt.Ticket] = []

    def save(self) -> None:
        ticket = self._checkpointer.save(next(self._steps), self._trainer.state, level=self._level)
        self._tickets.append(ticket)

    def drain(self) -> int:
        tickets, self._tickets = self._tickets, []
        if not tickets[-1].skipped:
            tickets[-1].wait(self._level)
        return sum(ticket.skipped for ticket in tickets)


class DcpStaging(Saver):
    """The part of dcp.async_save that copies the state, pinned and asynchronous on a GPU."""

    name = DCP

    def __init__(self, trainer: Trainer, device: str) -> None:
        self._trainer = trainer
        self._stager = sides.dcp_stager(device, in_thread=True)
        self.close = self._stager.close

    def save(self) -> None:
        state = {key: holder.state_dict() for key, holder in self._trainer.state.items()}
        self._staged: Any = self._stager.stage(state)

    def fence(self) -> None:
        self._staged.result()


class PinnedCopy(Saver):
    """What the GPU itself loses to the copies."""

    name = "limit: a pinned copy on a side stream"

    def __init__(self, trainer: Trainer) -> None:
        self._sources = [each.detach() for each in trainer.tensors().values() if each.is_cuda]
        self._targets = [
            torch.empty_like(each, device="cpu").pin_memory() for each in self._sources
        ]
        make: Any = torch.cuda.Stream
        self._stream = make()

    def save(self) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            torch._foreach_copy_(self._targets, self._sources, non_blocking=True)

    def fence(self) -> None:
        torch.cuda.current_stream().wait_stream(self._stream)


@dataclass
class Contest:
    key: str
    what: str
    threads: int
    savers: list[Saver]  # the first saves nothing
    goal: float | None
    block_steps: int = 4
    in_bfloat16: bool = False
    table: Table = field(init=False)
    slowdowns: dict[str, list[float]] = field(default_factory=dict)


def _block(settings: Settings, trainer: Trainer, saver: Saver, count: int) -> tuple[float, int]:
    """The mean seconds of a step, and the saves that were skipped."""

    def steps() -> None:
        for _ in range(count):
            saver.save()
            trainer.compute()
            saver.fence()
            trainer.update()

    seconds = timed(settings.device, steps) / count
    skipped = saver.drain()
    files.settle(settings.folder)
    return seconds, skipped


def _hold(settings: Settings, trainer: Trainer, contest: Contest, title: str) -> None:
    torch.set_num_threads(contest.threads)
    trainer.in_bfloat16 = contest.in_bfloat16
    for saver in contest.savers:  # they allocate
        _block(settings, trainer, saver, contest.block_steps)
    contest.table = table = Table(f"A training step, {contest.what}; {title}")
    for turn in range((1 if settings.quick else 3) * settings.repeats):
        times = {}
        for saver in reversed(contest.savers) if turn % 2 else contest.savers:
            seconds, skipped = _block(settings, trainer, saver, contest.block_steps)
            for _ in range(skipped):
                table.add(saver.name, None)
            if not skipped:
                times[saver.name] = seconds
                table.add(saver.name, seconds)
        alone = times.pop(NO_SAVES)
        for name, seconds in times.items():
            contest.slowdowns.setdefault(name, []).append(100 * (seconds / alone - 1))


def _show(report: Report, contest: Contest) -> None:
    report.show(**{contest.key: contest.table})
    report.slowdown_percent[contest.key] = contest.slowdowns
    print("  Slower than the same round's steps without saves, in percent")
    for name, each in contest.slowdowns.items():
        print(f"  {name:42} {statistics.median(each):10.2f} {min(each):9.2f} - {max(each):.2f}")
    if contest.goal is not None:
        ours = contest.slowdowns.get(STORE)
        report.targets[contest.key] = Target(
            f"% slower for saving every step, {contest.what}",
            statistics.median(ours) if ours else None,
            contest.goal,
            at_most=True,
            skipped=contest.table.rows[STORE].skipped,
        )


def _contests(settings: Settings, everyone: list[Saver]) -> list[Contest]:
    if settings.device != "cpu":
        return [
            Contest("training", "on a GPU in float32", 1, everyone, 1),
            Contest("training_bfloat16", "on a GPU in bfloat16", 1, everyone, 1, 16, True),
        ]
    cores = len(os.sched_getaffinity(0))
    crowded = Contest("training_crowded", "no core spare", cores, everyone[:2], None)
    spare = Contest("training", "a core spare", 1, everyone, 3)
    return [spare, crowded] if cores > 1 else [crowded]


def run(settings: Settings, report: Report) -> None:
    root, trainer = settings.folder / "training", Trainer(settings.model, settings.device)
    state_bytes = sum(tensor.nbytes for tensor in trainer.tensors().values())
    title = f"{settings.model}, {state_bytes / MIB:,.0f} MiB of state"
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        memory = SLOTS * state_bytes + 128 * MIB
        cluster = stack.enter_context(local_cluster(1, slots=SLOTS, memory=memory))
        # On the CPU, a second copying thread would take the trainer's core.
        threads = 1 if settings.device == "cpu" else settings.threads
        checkpointer = stack.enter_context(
            sides.open_run(settings, root, cluster, keep=2, threads=threads)
        )
        steps = itertools.count(1)
        ours = [Ckpt(checkpointer, steps, trainer, level) for level in ("store", "memory")]
        everyone = [Saver(), *ours]
        if settings.device != "cpu":
            everyone.append(PinnedCopy(trainer))
        if sides.HAVE_STAGER:
            peer = DcpStaging(trainer, settings.device)
            everyone.append(stack.enter_context(contextlib.closing(peer)))
        for contest in _contests(settings, everyone):
            _hold(settings, trainer, contest, title)
            _show(report, contest)
        ours[0].save()
        ours[0].drain()
        trainer.check_saved(root)
        report.restores_checked += 1
    shutil.rmtree(root)
