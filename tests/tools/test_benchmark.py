"""What the benchmark reports. How fast anything is does not matter here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def run_quick(folder, *arguments):
    path = os.pathsep.join([str(TOOLS), *filter(None, [os.environ.get("PYTHONPATH")])])
    places = ["--dir", folder / "disk", "--json", folder / "report.json"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmark", "--quick", *places, *arguments],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "report.json").read_text())


@pytest.fixture
def settings(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(TOOLS)
    from benchmark.settings import Settings

    return Settings(tmp_path, "cpu", threads=1, repeats=2, quick=True)


def test_a_quick_run_measures_every_side_and_judges_every_target(tmp_path):
    text, report = run_quick(tmp_path, "--repeats", "2")
    savers = ["ckpt", "torch.save", "safetensors", "dcp.save"]
    loaders = ["ckpt", "torch.load", "safetensors", "dcp.load"]
    stager = "dcp.async_save, reused stager"
    expected = {
        "stall": ["ckpt", "ckpt, a module and its AdamW", stager, "limit: memcpy"],
        "save": [*savers, stager],
        "cold_restore": loaders,
        "warm_restore": loaders,
        "small_save": savers,
        "small_restore": loaders,
    }
    for table, names in expected.items():
        for name in names:
            row = report["tables"][table]["rows"][name]
            assert (len(row["seconds"]), row["skipped"]) == (2, 0), (table, name)
            assert min(row["seconds"]) > 0

    targets, stalls = report["targets"], report["tables"]["stall"]["rows"]
    peer = min(stalls[name]["median"] for name in (stager, "dcp.async_save, default"))
    assert targets["stall"]["ratio"] == pytest.approx(stalls["ckpt"]["median"] / peer)
    # Some sandboxes refuse io_uring or O_DIRECT.
    unmeasured = {"save", "restore"} if "fio cannot use" in " ".join(report["notes"]) else set()
    assert len(targets) == 7
    for key, target in targets.items():
        assert target["verdict"] in (["not measured"] if key in unmeasured else ["met", "missed"])
        assert target["name"] in text
    assert report["memory"]["peak_bytes"] >= report["memory"]["snapshot_bytes"]
    assert report["restores_checked"] > 0
    assert not list((tmp_path / "disk").iterdir())


def test_without_fio_the_disk_targets_are_reported_as_not_measured(settings, monkeypatch):
    from benchmark import disk
    from benchmark.report import Report

    monkeypatch.setenv("PATH", str(settings.folder))
    report = Report({})
    disk.run_large(settings, report)
    assert [target.verdict for target in report.targets.values()] == ["not measured"] * 2
    assert "fio is not installed" in report.notes[0]


def test_a_skipped_save_is_reported_and_never_counts_as_a_fast_one(settings, monkeypatch, capsys):
    import ckpt
    from benchmark import disk
    from benchmark.report import Report

    wait = ckpt.Ticket.wait
    monkeypatch.setattr(ckpt.Ticket, "wait", lambda ticket: wait(ticket) + (ticket.step == 3))
    report = Report({})
    disk.run_small(settings, report)
    row = report.tables["small_save"].rows["ckpt"]
    assert (len(row.seconds), row.skipped) == (1, 1)
    assert report.targets["small_save"].verdict == "missed"
    assert "1 SKIPPED" in capsys.readouterr().out


def test_a_side_that_restores_nothing_stops_the_benchmark(settings, monkeypatch):
    from benchmark import disk, sides
    from benchmark.report import Report
    from benchmark.workload import WrongBytesError

    monkeypatch.setattr(sides.TorchSave, "restore", lambda side, state: None)
    with pytest.raises(WrongBytesError, match="torch.save restored other bytes"):
        disk.run_small(settings, Report({}))


def test_every_byte_changes_between_saves(settings):
    import torch

    from benchmark.workload import Tensors

    data = Tensors(settings.small, "cpu")
    before = torch.cat(list(data.state.values())).view(torch.uint8)
    data.change()
    assert (before != torch.cat(list(data.state.values())).view(torch.uint8)).all()
