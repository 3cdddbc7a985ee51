"""Six nodes at 4+2: making parity, restoring without two of them, and what the agents hold."""

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmark.footprint import Footprint, Watch
from benchmark.job import Job, doomed_job
from benchmark.memory import ALLOWANCE
from benchmark.report import Report, Table, Target, ratio_of
from benchmark.settings import MIB, Settings
from benchmark.wire import PlainTcp, loopback_bytes
from benchmark.workload import WrongBytesError
from local_cluster import Cluster, ClusterError, local_cluster

DATA, PARITY = 4, 2
NODES = DATA + PARITY
WARM_UP_SAVES = 4  # by then both slots and both parity buffers have been used
CKPT = "ckpt"


@dataclass(frozen=True)
class Turn:
    seconds: float | None  # None if the save was skipped
    loopback_bytes: int


def _watched(job: Job, *call: Any) -> tuple[list[Any], Turn]:
    before, start = loopback_bytes(), time.perf_counter()
    results = job.call(*call)
    return results, Turn(time.perf_counter() - start, loopback_bytes() - before)


def _protect(job: Job, step: int) -> Turn:
    """From the save being in memory to its commit at `peers`."""
    if not all(job.call("save", step, "peers")):
        return Turn(None, 0)
    reached, turn = _watched(job, "wait", "peers")
    return turn if all(reached) else Turn(None, 0)


class Measurement:
    def __init__(self, settings: Settings, report: Report, cluster: Cluster) -> None:
        self._settings, self._report, self._cluster = settings, report, cluster
        self.root = settings.folder / "parity"
        self.watch = Watch(cluster)
        self._step = self._protected = 0

    def _job(self, nodes: list[str]) -> contextlib.AbstractContextManager[Job]:
        size = self._settings.node
        # With so long an interval, parity is made only when it is asked for.
        return doomed_job(
            self._settings, self._cluster, self.root, size, nodes, peers_interval=3600
        )

    def _against_tcp(
        self, title: str, turn: Callable[[], Turn], warm_ups: int, needed: int, streams: int
    ) -> Table:
        """`needed` is what the code has to move. Other programs may use loopback too, so more than
        that is never credited, and neither is more than really crossed it."""
        with self.watch.sampling():
            counted = [turn() for _ in range(warm_ups)][-1].loopback_bytes
        moved = min(needed, counted or needed)
        table = Table(
            f"{title}\n{moved / MIB:,.1f} MiB on the wire: the stripes need {needed / MIB:,.1f}, "
            f"and loopback counted {counted / MIB:,.1f}",
            moved,
        )
        with contextlib.closing(PlainTcp(moved, streams)) as tcp:
            for _ in range(self._settings.repeats):
                table.add(CKPT, turn().seconds)
                self.watch.sample()
                table.add(tcp.name, tcp.seconds())
        return table

    def encode(self) -> Table:
        def turn() -> Turn:
            self._step += 1
            done = _protect(job, self._step)
            self._protected = self._protected if done.seconds is None else self._step
            return done

        size = self._settings.node
        title = f"Parity at {DATA}+{PARITY}, from `memory` to `peers`; {size} on each node"
        with self._job(self._cluster.nodes) as job:
            # Every block goes to each of its stripe's parity nodes.
            needed = PARITY * NODES * size.bytes
            return self._against_tcp(title, turn, WARM_UP_SAVES, needed, NODES * DATA)

    def _restore(self) -> Turn:
        survivors = self._cluster.nodes
        with self._job(survivors + survivors[:PARITY]) as job:
            restored, turn = _watched(job, "restore")
            if set(restored) != {(self._protected, "peers")}:
                raise WrongBytesError(
                    f"ckpt was to decode step {self._protected}, and gave {restored}"
                )
            if not all(job.call("holds", self._protected)):
                raise WrongBytesError("ckpt decoded other bytes than it saved")
        self._report.restores_checked += 1
        # There is no spare node, so a repair cannot have made any of this easier.
        (run,) = self._cluster.status()["runs"]
        step = next(each for each in run["steps"] if each["step"] == self._protected)
        if step["survives"] != 0 or "memory" in step["levels"]:
            raise ClusterError(f"the step was repaired meanwhile: {step}")
        return turn

    def decode(self) -> Table:
        for node in self._cluster.nodes[DATA:]:
            self._cluster.kill(node)
        self._cluster.wait_for_nodes()
        title = f"Restore of all {NODES} ranks on {DATA} nodes, after kill -9 of the other {PARITY}"
        # Of the blocks that give a lost one, the node that decodes it has one itself.
        sources = PARITY * (DATA - 1)
        needed = sources * self._settings.node.bytes
        return self._against_tcp(title, self._restore, 1, needed, sources * self._settings.threads)


def _show_memory(report: Report, peak: Footprint, slot: int, budget: int) -> None:
    parity = slot * PARITY // DATA
    found = report.agent_memory = {
        "peak_bytes": peak.bytes,
        "memfd_bytes": sum(peak.memfds),
        "other_bytes": peak.other_bytes,
        "slots": sum(size >= slot for size in peak.memfds),
        "limit_bytes": 2 * slot + 2 * parity + ALLOWANCE,
        "budget_bytes": budget,
    }
    print(f"\nMemory of the largest of those agents, which had {found['slots']} slots")
    for label, key in (
        ("peak", "peak_bytes"),
        ("  pages of its memfds", "memfd_bytes"),
        ("  all else that was resident", "other_bytes"),
        ("limit: 2 slots, 2 parities and 128 MiB", "limit_bytes"),
        ("its budget", "budget_bytes"),
    ):
        print(f"  {label:42} {found[key] / MIB:10,.1f} MiB")
    report.targets.update(
        agent_memory=Target(
            "agent's peak / (2 slots + 2 parities + 128 MiB)",
            peak.bytes / found["limit_bytes"],
            1,
            at_most=True,
        ),
        agent_budget=Target("agent's peak / its budget", peak.bytes / budget, 1, at_most=True),
    )


def rate_target(name: str, table: Table, goal: float = 0.8) -> Target:
    ratio = ratio_of(table.best("limit"), table.best(CKPT))
    return Target(name, ratio, goal, at_most=False, skipped=table.rows[CKPT].skipped)


def run(settings: Settings, report: Report) -> None:
    slot = settings.node.bytes
    # Two slots, two generations of parity, and too little for a third slot.
    budget = 2 * slot + 2 * slot * PARITY // DATA + slot // 2
    with local_cluster(NODES, parity=PARITY, memory=budget) as cluster:
        measurement = Measurement(settings, report, cluster)
        report.show(parity=measurement.encode())
        report.show(degraded_restore=measurement.decode())
    shutil.rmtree(measurement.root)
    report.targets.update(
        parity=rate_target("parity's rate on the wire / plain TCP's", report.tables["parity"]),
        degraded_restore=rate_target(
            "a degraded restore's rate on the wire / plain TCP's",
            report.tables["degraded_restore"],
            0.6,
        ),
    )
    _show_memory(report, measurement.watch.peak, slot, budget)
