"""What the benchmark reports. How fast anything is does not matter here."""

import contextlib
import json
import os
import runpy
import statistics
import subprocess
import sys
from functools import partial, partialmethod
from pathlib import Path
from xml.etree import ElementTree

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"
MIB = 1 << 20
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


def check_replica_groups(report):
    """Gives the targets that lack a peer, which can fail on a loaded machine."""
    tables, targets = report["tables"], report["targets"]

    def median(table, row="ckpt"):
        return tables[table]["rows"][row]["median"]

    for key in (f"allreduce {dtype} x{n}" for dtype in ("float32", "bfloat16") for n in (2, 3)):
        assert [len(row["seconds"]) for row in tables[key]["rows"].values()] == [2] * 5
        speed = median(key, "Gloo's all_reduce") / median(key, "ckpt, native")
        assert targets[key]["ratio"] == pytest.approx(speed)
    bare = tables["coordination"]["rows"]["ckpt, gradients= and no model"]
    assert 0 < bare["median"] <= bare["p99"]
    assert targets["coordination"]["ratio"] == pytest.approx(bare["median"] * 1000)
    step = median("replica_step")
    for key, allowed in (("kill", step + 0.25), ("freeze", step + 2), ("join", step)):
        ratio = median(f"replica_{key}") / allowed
        assert targets[f"replica_{key}"]["ratio"] == pytest.approx(ratio)
    assert len(tables["replica_join"]["rows"]["control: ckpt, with no join"]["seconds"]) == 2
    lacking = set()
    for peer in ("torchft", "restart from DCP"):
        if peer in report["training"]:
            ours, theirs = (report["training"][side]["rate"] for side in ("ckpt", peer))
            assert targets[f"rate over {peer}"]["ratio"] == pytest.approx(ours / theirs)
        else:
            assert any(note.startswith(peer) for note in report["notes"])
            lacking |= {f"rate over {peer}", f"effective over {peer}"}
    return lacking


def check_training(report):
    tables, targets = report["tables"], report["targets"]
    # Two layers of 12 parameters and four more, each with two moments and a step.
    assert "112 tensors saved" in tables["fsdp_stall"]["title"]
    (stall,) = tables["fsdp_stall"]["rows"].values()
    assert targets["fsdp_stall"]["ratio"] == pytest.approx(stall["median"] * 1000 / 0.112)
    ours = "ckpt, `memory` with `store` behind"
    assert "training_crowded" in report["slowdown_percent"]
    for key, slowdowns in report["slowdown_percent"].items():
        saving, alone = (tables[key]["rows"][name] for name in (ours, "limit: no saves"))
        if not saving["skipped"]:  # steps this short can outrun the agent
            paired = [100 * (a / b - 1) for a, b in zip(saving["seconds"], alone["seconds"])]
            assert slowdowns[ours] == pytest.approx(paired)
            if key == "training":
                assert targets[key]["ratio"] == pytest.approx(statistics.median(paired))


def check_growth(report):
    for axis in ("bytes", "tensors", "ranks"):
        for key in (f"growth {axis} save", f"growth {axis} restore"):
            small, large = report["tables"][key]["rows"].values()
            assert len(small["seconds"]) == len(large["seconds"]) == 2
            ratio = large["median"] / small["median"]
            assert report["targets"][key]["ratio"] == pytest.approx(ratio)


def check_writing_less(report):
    ours, dcp = (row["median"] for row in report["tables"]["incremental"]["rows"].values())
    assert report["targets"]["incremental_speed"]["ratio"] == pytest.approx(dcp / ours)
    # Blocks are coarse at this size.
    assert all(0 < report["incremental"][f"6 agents, {key}"] < 0.2 for key in ("disk", "store"))
    assert [0.5 < each["stored / plain"] < 0.9 for each in report["compression"].values()] == [
        True
    ] * 2


def check_chart(report, path):
    from_json = runpy.run_path(TOOLS / "benchmark/chart.py")["draw"](report)
    assert path.read_text() == from_json
    words = {element.text for element in ElementTree.parse(path).iter()}
    assert {"Save to disk, synced", "ckpt, with an agent", "safetensors"} <= words


def test_a_quick_run_measures_every_side_and_judges_every_target(tmp_path):
    text, report = run_quick(tmp_path, "--repeats", "2", "--chart", tmp_path / "chart.svg")
    savers = ["ckpt", "torch.save", "safetensors", "dcp.save"]
    loaders = ["ckpt", "torch.load", "safetensors", "dcp.load"]
    stager = "dcp.async_save, reused stager"
    sidecar, from_memory = "ckpt, with an agent", "ckpt, from the agent's memory"
    mapping = "one-off: map, populate and unmap a memfd"
    expected = {
        "stall": ["ckpt", "ckpt, a module and its AdamW", sidecar, stager, "limit: memcpy"],
        "save": [*savers, stager],
        "cold_restore": loaders,
        "warm_restore": loaders,
        "small_save": savers,
        "small_restore": loaders,
        "agent_restore": [from_memory, "dcp.load, page cache warm", "limit: memcpy", mapping],
        "parity": ["ckpt", "limit: plain TCP, 24 streams"],
        "degraded_restore": ["ckpt"],
    }
    for table, names in expected.items():
        for name in names:
            row = report["tables"][table]["rows"][name]
            assert (len(row["seconds"]), row["skipped"]) == (2, 0), (table, name)
            assert min(row["seconds"]) > 0

    targets, stalls = report["targets"], report["tables"]["stall"]["rows"]
    peer = min(row["median"] for name, row in stalls.items() if name.startswith(("dcp", "DLRover")))
    assert targets["stall"]["ratio"] == pytest.approx(stalls["ckpt"]["median"] / peer)
    assert targets["agent_stall"]["ratio"] == pytest.approx(stalls[sidecar]["median"] / peer)
    rows = {name: row["median"] for name, row in report["tables"]["agent_restore"]["rows"].items()}
    slower = rows[from_memory] / rows["limit: memcpy"]
    assert targets["agent_restore"]["ratio"] == pytest.approx(slower)
    for key, shares in (("parity", 12), ("degraded_restore", 6)):
        ours, tcp = (row["median"] for row in report["tables"][key]["rows"].values())
        assert targets[key]["ratio"] == pytest.approx(tcp / ours)
        # Loopback counted no fewer bytes than the stripes need.
        assert report["tables"][key]["bytes"] == shares * 4 * MIB
    held = report["agent_memory"]
    assert held["slots"] == 2
    assert (2 * 4 + 2 * 2) * MIB <= held["memfd_bytes"] < held["peak_bytes"]
    assert targets["agent_budget"]["ratio"] == held["peak_bytes"] / held["budget_bytes"]
    rows = report["tables"]["convert_dcp"]["rows"]
    speed = rows["limit: cp and sync"]["median"] / rows["to torch"]["median"]
    assert targets["convert dcp to torch"]["ratio"] == pytest.approx(speed)
    rows = report["tables"]["dcp_to_torch_save"]["rows"]
    assert (
        rows["dcp_to_torch_save, without its imports"]["median"]
        < rows["dcp_to_torch_save"]["median"]
    )
    # The benchmark itself holds PyTorch, whose memory must not count as the program's.
    assert all(MIB < peak < 100 * MIB for peak in report["convert_peak_bytes"].values())
    assert min(report["inspect_read_bytes"].values()) > 0
    # Some sandboxes refuse io_uring or O_DIRECT.
    unmeasured = {"save", "restore"} if "fio cannot use" in " ".join(report["notes"]) else set()
    unmeasured |= check_replica_groups(report)
    check_training(report)
    check_growth(report)
    check_writing_less(report)
    check_chart(report, tmp_path / "chart.svg")
    memory, peers = (
        row["median"] for row in [*report["tables"]["scale x128"]["rows"].values()][:2]
    )
    assert targets["commit peers"]["ratio"] == pytest.approx((peers - memory) / 0.1)
    assert len(report["simulated_training"]) == 6
    assert "SIMULATED effective training time" in text
    rows = report["tables"]["bucket_up"]["rows"]
    speed = rows["aws s3 cp --recursive"]["median"] / rows["ckpt save"]["median"]
    assert targets["bucket save"]["ratio"] == pytest.approx(speed)
    assert len(targets) == 14 + 14 + 14 + 5 + 4 + 9 + 2 + ("training" in report["tables"])
    for key, target in targets.items():
        verdicts = ["met", "missed", "the disk is the limit"]
        assert target["verdict"] in (["not measured"] if key in unmeasured else verdicts)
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
    monkeypatch.setattr(
        ckpt.Ticket, "wait", lambda ticket, level: wait(ticket, level) + (ticket.step == 3)
    )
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


@pytest.mark.parametrize(
    ("fio", "ratio", "goal"), [(1, 24, 30), (3, 1.2, 0.8), (None, 24, 30)], ids=str
)
def test_small_tensors_are_set_against_fio_only_if_it_misses_dcps_goal(settings, fio, ratio, goal):
    from benchmark import disk
    from benchmark.report import Table

    table = Table("")
    for name, seconds in (("ckpt", 2.5), ("dcp.save", 60), (disk.FIO, fio)):
        table.add(name, seconds)
    target = disk.small_target("", table, 0)
    assert (target.ratio, target.goal) == (pytest.approx(ratio), goal)


def test_training_that_skips_a_save_misses_its_target(settings, monkeypatch):
    import ckpt
    from benchmark import training
    from benchmark.report import Report

    # Each of ckpt's two sides warms up with one block.
    step = 2 * training.Contest.block_steps + 1
    monkeypatch.setattr(ckpt.Ticket, "skipped", property(lambda ticket: ticket.step == step))
    # No other save may be skipped, as the patched tickets would hide it.
    save = partialmethod(ckpt.Checkpointer.save, require="memory")
    monkeypatch.setattr(ckpt.Checkpointer, "save", save)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    report = Report({})
    training.run(settings, report)
    row = report.tables["training"].rows[training.STORE]
    assert (len(row.seconds), row.skipped) == (1, 1)
    assert report.targets["training"].verdict == "missed"


def test_a_training_step_changes_every_block_of_the_state(settings):
    from benchmark.settings import Model
    from benchmark.transformer import Trainer

    def blocks():
        flat = (tensor.detach().flatten() for tensor in trainer.tensors().values())
        return [block.clone() for tensor in flat for block in tensor.split(16 << 10)]

    trainer = Trainer(Model(1, 128, 2, 16), "cpu")
    before = blocks()
    trainer.compute()
    trainer.update()
    assert not any(old.equal(new) for old, new in zip(before, blocks(), strict=True))


def test_each_save_to_a_bucket_has_new_bytes_to_send(settings, monkeypatch):
    import ckpt
    from benchmark import bucket
    from benchmark.report import Report

    save, sent = ckpt.Checkpointer.save, []

    def watched(checkpointer, step, state, **options):
        sent.append(next(iter(state.values())).numpy().tobytes())
        return save(checkpointer, step, state, **options)

    monkeypatch.setattr(ckpt.Checkpointer, "save", watched)
    bucket.run(settings, Report({}))
    _, *to_the_bucket = sent
    assert len(set(to_the_bucket)) == len(to_the_bucket) == settings.repeats + 1


def test_the_download_for_a_gpu_can_be_rehearsed_on_the_cpu(settings):
    from benchmark import download
    from benchmark.report import Report

    report = Report({})
    download.run(settings, report)
    assert not report.targets
    download.measure(settings, report)
    ours, plain = (row.median for row in report.tables["download"].rows.values())
    assert report.targets["download"].ratio == pytest.approx(plain / ours)
    read = report.tables["read_during_download"].rows["ckpt"].median
    assert report.targets["read_during_download"].ratio == pytest.approx(read / plain)
    assert report.restores_checked == 1


def test_a_dlrover_that_fails_is_reported_and_loses_its_row(settings, monkeypatch):
    from benchmark import flash
    from benchmark.report import Report, Table

    (settings.folder / "dlrover.py").write_text("raise ImportError('no grpc here')")
    monkeypatch.setenv("CKPT_DLROVER", str(settings.folder))
    report, table = Report({}), Table("")
    with flash.flash_checkpoint(settings, report) as dlrover:
        dlrover.add_stall(table)
    assert not table.rows
    assert "no grpc here" in report.notes[0]


def test_a_chart_is_drawn_from_a_saved_run_and_a_wrong_file_is_an_error(
    settings, monkeypatch, capsys
):
    from benchmark import __main__ as program
    from benchmark.report import Table

    report, table = program.start_report(settings), Table("Stall; 1 MiB")
    saved, drawn = settings.folder / "run.json", settings.folder / "run.svg"
    monkeypatch.setattr(sys, "argv", ["bench", f"--from-json={saved}", f"--chart={drawn}"])
    for text, error in (("[]", "not what --json"), (json.dumps(report.as_json()), "needs one of")):
        saved.write_text(text)
        assert program.main() == 1
        assert error in capsys.readouterr().err
    for name, seconds in (("a <peer>", 0.4), ("ckpt", 0.1), ("first save: ckpt", 9)):
        table.add(name, seconds)
    report.show(stall=table)
    saved.write_text(json.dumps(report.as_json()))
    assert program.main() == 0
    *_, ours, short, _, theirs, long, figure = ElementTree.parse(drawn).iter()
    assert (ours.text, theirs.text, figure.text) == ("ckpt", "a <peer>", "400 ms")
    assert float(long.get("width")) == 4 * float(short.get("width"))


def test_a_section_that_fails_costs_no_other_its_figures(settings, monkeypatch, capsys):
    from benchmark import __main__ as program
    from benchmark.commands import output_of

    saved = settings.folder / "run.json"
    words = ["--quick", "--only=stall", "--only=small", f"--dir={settings.folder}"]
    monkeypatch.setattr(sys, "argv", ["bench", *words, f"--json={saved}"])
    monkeypatch.setattr(program.torch, "set_num_threads", lambda _: None)
    monkeypatch.setitem(program.SECTIONS, "stall", lambda *_: output_of("false"))
    assert program.main() == 1
    assert "error: false failed" in capsys.readouterr().err
    report = json.loads(saved.read_text())
    assert list(report["tables"]) == ["small_save", "small_restore"]
    assert "The section stall failed: false failed:\n" in report["notes"]


def tamper_with_jobs(monkeypatch, tamper):
    """`tamper` gets the real Job.call, bound to its job, and that call's arguments."""
    from benchmark.job import Job

    call = Job.call
    monkeypatch.setattr(Job, "call", lambda job, *rest: tamper(partial(call, job), *rest))


def test_a_save_skipped_on_its_way_to_peers_misses_the_parity_target(settings, monkeypatch):
    from benchmark import parity
    from benchmark.report import Report

    steps = []

    def skip_first_timed_save(call, method, *arguments):
        results = call(method, *arguments)
        steps.extend(arguments[:1] if method == "save" else ())
        skip = method == "wait" and steps[-1] == parity.WARM_UP_SAVES + 1
        return [*results[:-1], False] if skip else results

    tamper_with_jobs(monkeypatch, skip_first_timed_save)
    report = Report({})
    with parity.local_cluster(6, parity=2, memory="64MiB") as cluster:
        table = parity.Measurement(settings, report, cluster).encode()
    assert (len(table.rows["ckpt"].seconds), table.rows["ckpt"].skipped) == (1, 1)
    assert parity.rate_target("parity", table).verdict == "missed"


def test_a_restore_of_an_older_step_stops_the_benchmark(settings, monkeypatch):
    from benchmark import agent
    from benchmark.report import Report
    from benchmark.workload import WrongBytesError

    tamper_with_jobs(
        monkeypatch, lambda call, *rest: [True] if rest[:2] == ("save", 2) else call(*rest)
    )
    with pytest.raises(WrongBytesError, match="step 2 from memory, and gave .*step=1"):
        agent.run(settings, Report({}))


def test_ranks_that_restore_nothing_stop_the_benchmark(settings, monkeypatch):
    from benchmark import growth
    from benchmark.report import Report
    from benchmark.workload import WrongBytesError

    tamper_with_jobs(monkeypatch, lambda call, *rest: [] if rest == ("restore",) else call(*rest))
    with growth._ranks(settings, Report({}), 2, settings.small) as case:
        assert case.save() > 0
        with pytest.raises(WrongBytesError, match="2 ranks restored other bytes"):
            case.restore()


def test_a_conversion_that_gives_other_numbers_stops_the_benchmark(settings, monkeypatch):
    from benchmark import convert
    from benchmark.report import Report
    from benchmark.workload import WrongBytesError

    monkeypatch.setitem(convert.CASES, "safetensors", {"lossy": ["convert", "--cast", "float16"]})
    with pytest.raises(WrongBytesError, match="elements differ"):
        convert.run(settings, Report({}))


def test_a_footprint_counts_the_pages_of_a_memfd_that_is_not_mapped(settings):
    from benchmark.footprint import footprint_of
    from benchmark.limits import Mapping

    before = sum(footprint_of(os.getpid()).memfds)
    with contextlib.closing(Mapping(8 * MIB)):
        assert sum(footprint_of(os.getpid()).memfds) - before == 8 * MIB


def test_every_byte_changes_between_saves(settings):
    import torch

    from benchmark.workload import Tensors

    data = Tensors(settings.small, "cpu")
    before = torch.cat(list(data.state.values())).view(torch.uint8)
    data.change()
    assert (before != torch.cat(list(data.state.values())).view(torch.uint8)).all()


def test_without_a_network_namespace_no_replica_is_started(settings, monkeypatch):
    from benchmark import allreduce, replicas
    from benchmark.report import Report

    monkeypatch.setenv("PATH", str(settings.folder))
    report = Report({})
    allreduce.run(settings, report)
    replicas.run(settings, report)
    assert [target.verdict for target in report.targets.values()] == ["not measured"] * 14
    assert "need a network namespace" in report.notes[0]


def timeline_of(steps, victim_misses, fault):
    """From (end, step, groups) of each step; the third replica has none in a range of times."""
    from benchmark.timeline import Commit, Fault, Timeline

    commits = [
        Commit(slot, *step)
        for step in steps
        for slot in range(3)
        if slot < 2 or not victim_misses[0] <= step[0] <= victim_misses[1]
    ]
    return Timeline(3, commits[0], commits[-1], commits, [Fault("kill", 2, *fault)])


def test_a_join_is_measured_against_steps_of_as_many_groups(settings):
    before = [(at * 10, at, 3) for at in range(5)]
    away = [(62, 5, 2), (71, 6, 2), (80, 7, 2), (89, 8, 2)]
    joining = [(100, 9, 2), (110, 10, 2), (120, 11, 3)]
    timeline = timeline_of([*before, *away, *joining, (130, 12, 3)], (45, 110), (45, 90, 120))
    (fault,) = timeline.faults
    assert timeline.step_seconds == 10
    assert timeline.lost_to(fault) == 13
    assert timeline.join_excess(fault) == [2, 1, 0]
    assert timeline.control_excess(fault) == [0, 0, 0]
    assert timeline.useful_rate() == pytest.approx((6 * 3 + 6 * 2) / 130)
    assert timeline.failure_free_rate() == pytest.approx(0.3)


def test_steps_made_again_after_a_restart_are_lost_time_and_count_once(settings):
    before = [(at * 10, at, 3) for at in range(5)]
    again = [(50 + at * 10, at, 3) for at in range(3, 8)]
    timeline = timeline_of([*before, *again], (45, 45), (45, 65, 80))
    assert timeline.lost_to(timeline.faults[0]) == 50
    assert timeline.useful_rate() == pytest.approx(7 * 3 / 120)


@pytest.mark.parametrize(
    ("digests", "error"), [("aab", "ended with different states"), ("aa", "waited 0.1 s for")]
)
def test_replicas_that_differ_or_fall_silent_fail_their_side(settings, digests, error):
    from benchmark.isolation import Crew
    from benchmark.ordeal import Ordeal
    from benchmark.replicas import plan
    from benchmark.timeline import Commit
    from benchmark.trainers import Ckpt

    ordeal = Ordeal(Ckpt, plan(settings)[0], Crew(settings.folder), "", patience_s=0.1)
    ordeal._commits = [Commit(slot, 1, 7, 3, digest) for slot, digest in enumerate(digests)]
    with pytest.raises(Exception, match=error):
        ordeal._compare()
