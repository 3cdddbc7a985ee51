"""Every world keeps its invariants, replays exactly, and catches the bugs planted in it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest

PROGRAM = Path(os.environ["CKPT_BUILD"]) / "tests/simulation/ckpt-simulate"
SEEDS = 2000
CHUNK = 500


def run(*arguments):
    command = [PROGRAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=550, check=False)


def survey(world, *arguments):
    done = run("--world", world, "--json", *arguments)
    (report,) = json.loads(done.stdout)["worlds"]
    assert done.returncode == (1 if report["violations"] else 0)
    return report


LISTING = json.loads(run("--list", "--json").stdout)
WORLDS = {world["name"]: world for world in LISTING["worlds"]}
BUGS = {(name, bug["name"]): bug for name, world in WORLDS.items() for bug in world["bugs"]}


@pytest.mark.parametrize("first", range(0, SEEDS, CHUNK))
@pytest.mark.parametrize("world", WORLDS)
def test_no_seed_breaks_an_invariant_and_every_fault_fires(world, first):
    report = survey(world, "--first", first, "--seeds", CHUNK)
    assert report["violations"] == []
    assert report["seeds"] == CHUNK
    assert WORLDS[world]["counted"]
    assert [name for name in WORLDS[world]["counted"] if not report["counts"].get(name)] == []


def test_a_late_report_of_a_removed_share_commits_nothing_to_disk():
    report = survey("cluster", "--seed", 52162)
    assert report["violations"] == []
    assert report["counts"]["turns of a deposed leader"] > 0
    assert report["counts"]["messages delayed"] > 0


@pytest.mark.parametrize("world", WORLDS)
def test_a_trial_depends_on_its_seed_and_on_nothing_else(world):
    alone = [survey(world, "--seed", seed)["fingerprint"] for seed in range(6)]
    assert len(set(alone)) == len(alone)
    assert f"fingerprint {alone[5]}" in run("--world", world, "--seed", 5, "--trace").stdout
    one, three = (survey(world, "--seeds", 30, "--jobs", jobs) for jobs in (1, 3))
    assert (one["fingerprint"], one["counts"]) == (three["fingerprint"], three["counts"])


@pytest.mark.parametrize(("world", "bug"), BUGS)
def test_a_planted_bug_is_caught_and_the_printed_command_replays_it(world, bug):
    # A bug may break another invariant first, in some seeds.
    found = {"seed": -1, "invariant": None}
    while found["invariant"] != BUGS[world, bug]["caught_by"]:
        first = found["seed"] + 1
        assert first < SEEDS
        report = survey(world, "--bug", bug, "--first", first, "--seeds", SEEDS - first)
        (found,) = report["violations"]
        assert found["invariant"] != "crash", found

    script, *arguments = shlex.split(found["replay"])
    assert os.access(Path(__file__).parents[2] / script, os.X_OK)
    replay = run(*arguments)
    assert replay.returncode == 1
    assert f"{found['invariant']}: {found['detail']}\n  replay: {found['replay']}" in replay.stdout
    assert survey(world, "--seed", found["seed"])["violations"] == []


@pytest.mark.parametrize("world", WORLDS)
def test_each_invariant_that_a_world_checks_has_a_planted_bug(world):
    caught = {bug["caught_by"] for bug in WORLDS[world]["bugs"]}
    claimed = set(WORLDS[world]["counted"]) & set(LISTING["invariants"])
    assert caught
    assert claimed <= caught <= set(LISTING["invariants"])


def test_keep_going_reports_every_violation_in_the_order_of_the_seeds():
    options = ("--bug", "apply-lost-step", "--seeds", 20)
    stopped = survey("replica", *options)
    went_on = survey("replica", *options, "--keep-going", "--jobs", 2)
    seeds = [found["seed"] for found in went_on["violations"]]
    assert stopped["violations"] == went_on["violations"][:1]
    assert went_on["seeds"] == 20
    assert len(seeds) > 1
    assert seeds == sorted(seeds)


def children_of(parent):
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in status.read_text(errors="replace"):
                found.append(int(status.parent.name))
    return found


def test_a_crash_in_a_trial_prints_the_command_that_replays_it():
    command = [PROGRAM, "--world", "replica", "--first", "7", "--seeds", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        try:
            deadline = time.monotonic() + 120
            while not (workers := children_of(program.pid)):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            os.kill(workers[0], signal.SIGKILL)
            output = program.communicate(timeout=120)[0]
        finally:
            program.kill()
    assert program.returncode == 1
    assert "FAILED crash: it ended with signal 9" in output
    last = 7 + int(output.split()[1]) - 1
    assert f"replay: tools/simulate --world replica --seed {last} --trace" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--world", "mars"], "no world 'mars'"),
        (["--bug", "moth"], "no bug 'moth'"),
        (["--seeds", "0"], "--seeds"),
        (["--seed", "-1"], "--seed"),
        (["--seed", "1", "--seeds", "2"], "excludes"),
        (["--trace", "--json"], "cannot go with --json"),
    ],
)
def test_misuse_is_refused_with_its_cause(arguments, words):
    done = run(*arguments)
    assert done.returncode == 2
    assert words in done.stderr
