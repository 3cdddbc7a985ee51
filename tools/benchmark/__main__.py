"""Measures ckpt beside torch.save, safetensors, DCP, DLRover, torchft and the machine's limits.

All sides sync their files and directory, and get the same number of threads where they take one.
Every byte changes between saves, and restored bytes are checked. Sides take turns within each
repeat. Wrong bytes stop the run. If a command, a daemon or a call of ckpt fails, the remaining
sections still run. Both exit with 1, and a missed target does not.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch

import ckpt
from benchmark import (
    agent,
    allreduce,
    bucket,
    chart,
    compression,
    convert,
    disk,
    download,
    files,
    fsdp,
    growth,
    incremental,
    memory,
    parity,
    replicas,
    scale,
    sides,
    stall,
    training,
)
from benchmark.commands import CommandError
from benchmark.report import Report
from benchmark.settings import Settings
from benchmark.workload import WrongBytesError
from local_cluster import ClusterError

SECTIONS = {
    "stall": stall.run,
    "fsdp": fsdp.run,
    "training": training.run,
    "download": download.run,
    "disk": disk.run_large,
    "small": disk.run_small,
    "growth": growth.run,
    "memory": memory.run,
    "agent": agent.run,
    "parity": parity.run,
    "incremental": incremental.run,
    "compression": compression.run,
    "convert": convert.run,
    "bucket": bucket.run,
    "allreduce": allreduce.run,
    "replicas": replicas.run,
    "scale": scale.run,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw an SVG chart here")
    parser.add_argument(
        "--from-json", type=Path, metavar="FILE", help="measure nothing; --chart this earlier run"
    )
    parser.add_argument("--dir", type=Path, help="a directory on the disk to measure (10 GiB free)")
    parser.add_argument("--only", choices=SECTIONS, action="append", help="can be repeated")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument(
        "--threads", type=int, default=min(cores, 8), metavar="N", help="default: cores, up to 8"
    )
    args = parser.parse_args()
    if min(args.repeats, args.threads) < 1:
        parser.error("--repeats and --threads must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no CUDA device")
    for option, path in (("--json", args.json), ("--chart", args.chart)):
        if path and not path.parent.is_dir():
            parser.error(f"{option}: {path.parent} is not a directory")
    if args.from_json and not args.chart:
        parser.error("--from-json needs --chart")
    return args


def write_chart(path: Path, read_report: Callable[[], Any]) -> int:
    try:
        path.write_text(chart.draw(read_report()))
    except (OSError, chart.NothingToDrawError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except (ValueError, LookupError, TypeError) as error:
        print(f"error: that is not what --json writes: {error!r}", file=sys.stderr)
        return 1
    return 0


def start_report(settings: Settings) -> Report:
    processor = platform.machine()
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    report = Report(
        {
            "ckpt": ckpt.__version__,
            "torch": str(torch.__version__),
            "processor": processor,
            "device": "cpu" if settings.device == "cpu" else torch.cuda.get_device_name(),
            "file system": files.file_system(settings.folder),
            "threads": settings.threads,
            "repeats": settings.repeats,
            "quick": settings.quick,
        }
    )
    if settings.quick:
        report.note("--quick uses tiny sizes, so its ratios say nothing about the targets.")
    if not sides.HAVE_SAFETENSORS:
        report.note("safetensors was not measured: it is not installed.")
    if not sides.HAVE_STAGER:
        report.note("The reused stager was not measured: this PyTorch has no DefaultStager.")
    return report


def run_sections(names: Container[str], settings: Settings, report: Report) -> bool:
    """Whether all of them ran to their end."""
    whole = True
    for name, section in SECTIONS.items():
        if name not in names:
            continue
        try:
            section(settings, report)
        except (ClusterError, CommandError, ckpt.Error) as error:
            print(f"error: {error}", file=sys.stderr)
            report.note(f"The section {name} failed: {error}")
            whole = False
    return whole


def main() -> int:
    args = parse_arguments()
    if args.from_json:
        return write_chart(args.chart, lambda: json.loads(args.from_json.read_text()))
    warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
    os.environ.pop("CKPT_AGENT", None)  # it starts its own agents
    torch.set_num_threads(args.threads)
    parent = Path(args.dir or os.environ.get("CKPT_CACHE") or tempfile.gettempdir()).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        settings = Settings(Path(folder), args.device, args.threads, args.repeats, args.quick)
        report = start_report(settings)
        print(", ".join(f"{key}: {value}" for key, value in report.machine.items()), flush=True)
        try:
            whole = run_sections(args.only or SECTIONS, settings, report)
        except WrongBytesError as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
    print("\nTargets, as ratios within this run", *report.targets.values(), sep="\n")
    if checked := report.restores_checked:
        print(f"\nAll {checked} restores and conversions gave the bytes that were saved.")
    for note in report.notes:
        print(textwrap.fill(note, 100))
    if args.json:
        args.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    status = write_chart(args.chart, report.as_json) if args.chart else 0
    return status if whole else 1


if __name__ == "__main__":
    sys.exit(main())
