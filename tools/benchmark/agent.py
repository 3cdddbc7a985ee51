"""Restoring from the agent's memory, after the trainer that saved there was killed."""

import contextlib
import shutil
import time
from pathlib import Path

import numpy as np

from benchmark import flash, rank, sides
from benchmark.job import doomed_job
from benchmark.limits import Mapping, Memcpy
from benchmark.report import Report, Table, Target, ratio_of
from benchmark.settings import Settings
from benchmark.workload import State, Tensors, WrongBytesError, tensors, timed
from local_cluster import Cluster

RESTORE = "ckpt, from the agent's memory"
TOTAL = "the same, with opening the run"
DCP = "dcp.load, page cache warm"
MAPPING = "one-off: map, populate and unmap a memfd"


def _save_and_die(settings: Settings, cluster: Cluster, root: Path, step: int) -> bool:
    with doomed_job(settings, cluster, root, settings.large, cluster.nodes) as job:
        # The step before fills the other slot, so that the agent is not preparing it later.
        job.call("save", step - 1, "memory")
        return all(job.call("save", step, "memory"))


def _check(settings: Settings, state: State, step: int) -> None:
    for index, (name, tensor) in enumerate(state.items()):
        saved = rank.contents(settings.large, 0, index, step)
        if not np.array_equal(tensor.cpu().numpy().view(np.uint32), saved):
            raise WrongBytesError(f"ckpt restored other bytes than its trainer saved, in {name}")


def _restore(
    settings: Settings, cluster: Cluster, root: Path, data: Tensors, step: int
) -> tuple[float, float]:
    """Seconds to open the run, and to restore."""
    targets = data.blank_targets()
    start = time.perf_counter()
    with sides.open_run(settings, root, cluster) as checkpointer:
        opening = time.perf_counter() - start
        seconds = timed(settings.device, lambda: checkpointer.restore(targets))
        found = checkpointer.restored
    if found is None or (found.step, found.level) != (step, "memory"):
        raise WrongBytesError(f"ckpt was to restore step {step} from memory, and gave {found}")
    _check(settings, targets, step)
    return opening, seconds


def run(settings: Settings, report: Report) -> None:
    size, root = settings.large, settings.folder / "agent"
    data = tensors(size, settings.device)
    memcpy = Memcpy(settings, data, back=True)
    limit = f"limit: {memcpy.name}"
    table = Table(f"Restore in place after kill -9 of the trainer; {size}", size.bytes)
    with (
        sides.one_agent(size) as cluster,
        contextlib.closing(sides.Dcp(settings)) as dcp,
        contextlib.closing(Mapping(size.bytes)) as mapping,
        flash.flash_checkpoint(settings, report) as dlrover,
    ):
        dcp.start(data.state)
        dcp.restore(data.blank_targets())
        dlrover.call("save")
        memcpy.seconds()
        for step in range(2, 2 * settings.repeats + 1, 2):
            if _save_and_die(settings, cluster, root, step):
                opening, seconds = _restore(settings, cluster, root, data, step)
                table.add(RESTORE, seconds)
                table.add(TOTAL, opening + seconds)
                report.restores_checked += 1
            else:
                table.add(RESTORE, None)
            dlrover.add_restore(table)
            table.add(DCP, sides.checked_restore(dcp, data, report))
            table.add(limit, memcpy.seconds())
            table.add(MAPPING, mapping.seconds())
    shutil.rmtree(root)

    report.show(agent_restore=table)
    skipped = table.rows[RESTORE].skipped
    report.targets.update(
        agent_restore=Target(
            "restore from memory / memcpy",
            ratio_of(table.best(RESTORE), table.best(limit)),
            1.5,
            at_most=True,
            skipped=skipped,
        ),
        agent_restore_total=Target(
            "opening and that restore / a warm dcp.load",
            ratio_of(table.best(TOTAL), table.best(DCP)),
            1,
            at_most=True,
            skipped=skipped,
        ),
    )
