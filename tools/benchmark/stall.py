"""How long a save holds up training."""

import contextlib
import time

from benchmark import sides
from benchmark.limits import Memcpy
from benchmark.report import Report, Table, Target, ratio_of
from benchmark.settings import Settings
from benchmark.sides import Side
from benchmark.workload import Tensors, Training, tensors, timed

MODULE = "ckpt, a module and its AdamW"
AGENT = "ckpt, with an agent"
NO_WINDOW = "ckpt, with no quiet window"


def _stall(side: Side, data: Tensors | Training, window: float) -> float | None:
    side.clear()
    data.change()
    seconds = timed(side.settings.device, lambda: side.start(data.state))
    time.sleep(window)
    seconds += timed(side.settings.device, side.fence)
    # Outside the timing, so that no write runs during the next side's turn.
    return seconds if side.finish() else None


def run(settings: Settings, report: Report) -> None:
    data = tensors(settings.large, settings.device)
    training = Training(settings.large, settings.device)
    memcpy = Memcpy(settings, data)
    first = Table("Stall of the first save, which allocates (no quiet window)")
    with contextlib.ExitStack() as stack:
        ours, module = sides.Ckpt(settings), sides.Ckpt(settings, MODULE, lazy=None)
        cluster = stack.enter_context(sides.one_agent(settings.large))
        sidecar = sides.Ckpt(settings, AGENT, cluster=cluster)
        staged = (sides.DCP_REUSED, sides.DCP_BACKGROUND) if sides.HAVE_STAGER else ()
        peers = [sides.DcpAsync(settings, name) for name in (sides.DCP_ASYNC, *staged)]
        turns: list[tuple[Side, Tensors | Training]] = [(ours, data), (module, training)]
        turns += [(side, data) for side in (sidecar, *peers)]
        for side, state in turns:
            stack.callback(side.close)
            first.add(side.name, _stall(side, state, 0))
        _stall(module, training, 0)
        _stall(sidecar, data, 0)
        copy = _stall(ours, data, 0) or 0
        window = max(3 * copy, 3 * memcpy.seconds(), 0.02)
        table = Table(
            f"Stall: save plus fence, {window * 1e3:,.0f} ms of quiet between; {settings.large}"
        )
        versions = {}
        for _ in range(settings.repeats):
            table.add(NO_WINDOW, _stall(ours, data, 0))
            for side, state in turns:
                seconds = _stall(side, state, window)
                table.add(side.name, seconds)
                versions[side] = None if seconds is None else data.version
            table.add(f"limit: {memcpy.name}", memcpy.seconds())
        for side in (ours, sidecar, *peers):
            if (version := versions[side]) is not None:
                side.restore(data.blank_targets())
                data.check_targets(version, side.name)
                report.restores_checked += 1

    report.show(stall=table, first_stall=first)
    stall = table.rows[sides.CKPT]
    for key, row, name in (
        ("stall", stall, "stall / dcp.async_save's, default or reused stager"),
        ("agent_stall", table.rows[AGENT], "stall with an agent / the same"),
    ):
        ratio = ratio_of(row.median, table.best(sides.DCP_ASYNC, sides.DCP_REUSED))
        report.targets[key] = Target(name, ratio, 1 / 50, at_most=True, skipped=row.skipped)
    if (ratio := ratio_of(stall.median, table.best(sides.DCP_BACKGROUND))) is not None:
        report.note(
            "dcp.async_save can also stage in a Python thread, if the trainer itself waits for "
            "that before it changes the state. Given the same idle window, in which nothing else "
            f"wants the GIL, ckpt's stall is {ratio:.2g} times that one's."
        )
