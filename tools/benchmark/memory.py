"""The host memory that ckpt adds to a process, over many saves."""

import multiprocessing
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmark import files
from benchmark.report import Report, Target
from benchmark.settings import MIB, Settings
from benchmark.workload import Tensors

ALLOWANCE = 128 * MIB
FLAT = 0.02  # the growth, as a share of the limit, that still counts as flat


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(field)), 0)


def _measure(settings: Settings) -> dict[str, int]:
    torch.set_num_threads(settings.threads)
    data = Tensors(settings.memory, settings.device)
    data.change()
    before = _status("VmRSS")
    import ckpt  # after the baseline, so that the library itself counts

    root = settings.folder / "memory"
    resident, tickets = [], []
    with ckpt.Checkpointer(root, keep=2, threads=settings.threads) as checkpointer:
        for step in range(1, settings.memory_saves + 1):
            data.change()
            tickets.append(checkpointer.save(step, data.state, lazy=True))
            checkpointer.fence()
            resident.append(_status("VmRSS") - before)
    peak = max(*resident, _status("VmHWM") - before)
    shutil.rmtree(root)
    files.settle(settings.folder)
    tenth = len(resident) // 10
    return {
        "saves": len(tickets),
        "skipped": sum(ticket.skipped for ticket in tickets),
        "snapshot_bytes": settings.memory.bytes,
        "limit_bytes": 2 * settings.memory.bytes + ALLOWANCE,
        "peak_bytes": peak,
        "early_bytes": statistics.median_low(resident[tenth : 2 * tenth]),
        "late_bytes": statistics.median_low(resident[-tenth:]),
    }


def run(settings: Settings, report: Report) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        found = report.memory = fresh.submit(_measure, settings).result()
    print(f"\nHost memory added to a fresh process, over {found['saves']} saves; {settings.memory}")
    for label, key in (
        ("peak", "peak_bytes"),
        ("median of the second tenth of the saves", "early_bytes"),
        ("median of the last tenth", "late_bytes"),
        ("limit: two snapshots and 128 MiB", "limit_bytes"),
    ):
        print(f"  {label:42} {found[key] / MIB:10,.1f} MiB")
    print(f"  The saves ran back to back; {found['skipped']} were skipped for a newer one.")
    limit, growth = found["limit_bytes"], found["late_bytes"] - found["early_bytes"]
    report.targets.update(
        memory=Target(
            "peak memory / (two snapshots + 128 MiB)", found["peak_bytes"] / limit, 1, at_most=True
        ),
        memory_growth=Target(
            f"growth over {found['saves']} saves / the same", growth / limit, FLAT, at_most=True
        ),
    )
