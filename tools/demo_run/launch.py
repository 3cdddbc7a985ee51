"""Runs the training program under torchrun, follows its output, and can kill it."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

# The longest that a run may say nothing. It allows for downloading a model.
SILENCE_S = 900


class DemoError(Exception):
    pass


@dataclass
class Run:
    restored: int = 0  # the step that it started after
    losses: dict[int, float] = field(default_factory=dict)
    workers: list[int] = field(default_factory=list)
    killed: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _start(ranks: int, arguments: Sequence[str]) -> "subprocess.Popen[str]":
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        [*torchrun, *rendezvous, "-m", "demo_run.train", *arguments],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def _lines(process: "subprocess.Popen[str]") -> Iterator[str]:
    """Ends when torchrun and all its workers have closed their output."""
    lines: SimpleQueue[str | None] = SimpleQueue()

    def pump() -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                lines.put(line.rstrip())
        lines.put(None)

    threading.Thread(target=pump, daemon=True).start()
    try:
        while (line := lines.get(timeout=SILENCE_S)) is not None:
            yield line
    except Empty:
        raise DemoError(f"the training run said nothing for {SILENCE_S} s") from None


def _progress(text: str) -> None:
    if sys.stdout.isatty():
        print(f"\r\033[K{text}", end="", flush=True)


def train(ranks: int, arguments: Sequence[str], kill_after: int | None = None) -> Run:
    """Runs to the end, or until step `kill_after` is reported and every process gets SIGKILL."""
    run = Run()
    others: list[str] = []
    process = _start(ranks, arguments)
    try:
        _progress("   starting torchrun")
        for line in _lines(process):
            if found := re.fullmatch(r"rank \d+ pid (\d+) restored (\d+)", line):
                run.workers.append(int(found[1]))
                run.restored = int(found[2])
            elif found := re.fullmatch(r"step (\d+) loss (\S+)", line):
                step = int(found[1])
                run.losses[step] = float(found[2])
                if step == kill_after:
                    run.killed = [process.pid, *run.workers]
                    for pid in run.killed:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, signal.SIGKILL)
                _progress(f"   step {step}, loss {run.losses[step]:.4f}")
            elif found := re.search(r"CheckpointWarning: (.*)", line):
                if found[1] not in run.warnings:
                    run.warnings.append(found[1])
            else:
                others.append(line)
        status = process.wait(SILENCE_S)
    finally:
        _progress("")
        process.terminate()  # if it still runs, torchrun ends its workers
        process.wait(SILENCE_S)
    if status != (0 if kill_after is None else -signal.SIGKILL):
        raise DemoError("\n".join([f"torchrun ended with status {status}:", *others[-80:]]))
    return run
