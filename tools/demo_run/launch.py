"""Runs the training program under torchrun, follows its output, and can kill it."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from demo_run.output import DemoError, progress
from local_cluster import free_port

# The longest that a run may say nothing. It allows for downloading a model.
SILENCE_S = 900


@dataclass
class Run:
    restored: int = 0  # the step that it started after
    level: str = ""  # the farthest that it read that step from
    losses: dict[int, float] = field(default_factory=dict)
    digests: dict[int, str] = field(default_factory=dict)
    workers: dict[int, int] = field(default_factory=dict)  # process ids, by rank
    killed: list[int] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


# Called after each step, with torchrun's process id, until it has put some ids in `killed`.
Strike = Callable[[Run, int], None]

# Gives each rank its own agent. On real nodes, all have one at the same path.
_WITH_AGENT = 'agents=("${@:2:$1}"); CKPT_AGENT=${agents[RANK]} exec "${@:$1+2}"'


def _start(ranks: int, arguments: Sequence[str], agents: Sequence[str]) -> "subprocess.Popen[str]":
    port = free_port()
    program = ["-m", "demo_run.train", *arguments]
    if agents:
        wrapper = ["bash", "-c", _WITH_AGENT, "rank", str(len(agents)), *agents]
        program = ["--no-python", *wrapper, sys.executable, *program]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        [*torchrun, *rendezvous, *program],
        env=os.environ | settings | {"CKPT_AGENT": ""},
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


def kill_all_after(step: int) -> Strike:
    def strike(run: Run, torchrun: int) -> None:
        if step in run.losses:
            run.killed = [torchrun, *run.workers.values()]
            for pid in run.killed:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    return strike


def train(
    ranks: int, arguments: Sequence[str], agents: Sequence[str] = (), strike: Strike | None = None
) -> Run:
    """Runs to the end, or until `strike` kills it. `agents` has a socket for each rank."""
    run = Run()
    others: list[str] = []
    process = _start(ranks, arguments, agents)
    try:
        progress("   starting torchrun")
        for line in _lines(process):
            if found := re.fullmatch(r"rank (\d+) pid (\d+) restored (\d+) from (\w+)", line):
                run.workers[int(found[1])] = int(found[2])
                run.restored, run.level = int(found[3]), found[4]
            elif found := re.fullmatch(r"step (\d+) sha256 (\w+)", line):
                run.digests[int(found[1])] = found[2]
            elif found := re.fullmatch(r"step (\d+) loss (\S+)", line):
                step = int(found[1])
                run.losses[step] = float(found[2])
                if strike and not run.killed:
                    strike(run, process.pid)
                progress(f"   step {step}, loss {run.losses[step]:.4f}")
            elif found := re.search(r"CheckpointWarning: (.*)", line):
                if found[1] not in run.warnings:
                    run.warnings.append(found[1])
            else:
                others.append(line)
        status = process.wait(SILENCE_S)
    finally:
        progress("")
        process.terminate()  # if it still runs, torchrun ends its workers
        process.wait(SILENCE_S)
    if not (status == 0 if strike is None else status != 0 and run.killed):
        raise DemoError("\n".join([f"torchrun ended with status {status}:", *others[-80:]]))
    return run
