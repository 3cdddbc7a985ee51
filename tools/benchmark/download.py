"""The speed of a snapshot from a GPU into an agent's memory, beside a plain pinned copy."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmark import sides
from benchmark.limits import Memcpy
from benchmark.report import Report, Table, Target, ratio_of
from benchmark.settings import Settings
from benchmark.workload import tensors, timed

ROW = "ckpt, from save until it is in `memory`"
WARM_UP_SAVES = 3  # by then both slots are pinned


def _longest_read(device: str, save: Callable[[], None]) -> float:
    """Of a scalar, as in `loss.item()`, which needs the same copy engine."""
    scalar, longest = torch.ones(1, device=device), 0.0
    with ThreadPoolExecutor(1) as pool:
        saving = pool.submit(save)
        while not saving.done():
            time.sleep(0.002)
            longest = max(longest, timed(device, scalar.item))
        saving.result()
    return longest


def measure(settings: Settings, report: Report) -> None:
    size, root = settings.large, settings.folder / "download"
    data = tensors(size, settings.device)
    memcpy = Memcpy(settings, data)
    table = Table(f"Device to host, checksums and commit included; {size}", size.bytes)
    reads = Table("The longest wait of the trainer for one scalar, during such a save")
    with sides.one_agent(size) as cluster, sides.open_run(settings, root, cluster) as checkpointer:
        reached: list[bool] = []

        def save() -> None:
            ticket = checkpointer.save(len(reached), data.state, level="memory", lazy=True)
            reached.append(sides.reached(ticket, "memory"))

        for turn in range(WARM_UP_SAVES + settings.repeats):
            data.change()
            seconds, plain = timed(settings.device, save), memcpy.seconds()
            checkpointer.fence()
            if turn >= WARM_UP_SAVES:
                table.add(ROW, seconds if reached[-1] else None)
                table.add(f"limit: {memcpy.name}", plain)
                reads.add(sides.CKPT, _longest_read(settings.device, save))
                checkpointer.fence()
        checkpointer.restore(data.blank_targets())
        if reached[-1]:
            data.check_targets(data.version, sides.CKPT)
            report.restores_checked += 1
    shutil.rmtree(root)

    report.show(download=table, read_during_download=reads)
    report.targets["download"] = Target(
        "device-to-host speed / a plain pinned copy's",
        ratio_of(table.best("limit"), table.best(ROW)),
        0.9,
        at_most=False,
        skipped=table.rows[ROW].skipped,
    )
    report.targets["read_during_download"] = Target(
        "longest wait for a scalar meanwhile / that plain copy",
        ratio_of(reads.best(sides.CKPT), table.best("limit")),
        0.1,
        at_most=True,
    )


def run(settings: Settings, report: Report) -> None:
    if settings.device == "cpu":
        report.note("The targets for a GPU were not measured: they need --device cuda.")
    else:
        measure(settings, report)
