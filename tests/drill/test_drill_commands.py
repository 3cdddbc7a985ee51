"""A user's own command is struck and judged, and nothing of it outlives the drill."""

import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from cluster_rig import eventually
from drill_rig import PATIENCE, SCRIPT, Drills, assert_recovered

# It leaves a process in a session of its own, and neither heeds a polite signal.
STUBBORN = ["sh", "-c", "trap '' TERM INT HUP; (setsid sleep 600 &); sleep 601"]


@pytest.fixture
def drills(tmp_path):
    return Drills(tmp_path / "scratch")


def test_a_sound_script_passes_every_drill_that_takes_a_command(drills):
    outcomes = drills.outcomes("--", *SCRIPT, "{root}/a run")
    assert len(outcomes) == 10
    for outcome in outcomes.values():
        assert_recovered(outcome)
        assert outcome["bytes_compared"] >= 2 * 512 * 8
        assert shlex.split(outcome["replay"])[-4:] == ["--", *SCRIPT, "{root}/a run"]
    assert drills.skipped["shrink"] == "it needs the built-in trainer"
    assert drills.left_on_disk() == []


def test_two_copies_of_a_ddp_script_survive_the_loss_of_nodes(drills):
    script = Path(__file__).with_name("drill_ddp_script.py")
    outcome = drills.outcomes("node-loss", "--copies=2", "--", sys.executable, script)["node-loss"]
    assert_recovered(outcome)
    assert {each["node"] for each in outcome["timeline"] if each["kind"] == "restore"} == {
        "n0",
        "n1",
    }


def test_a_script_that_starts_afresh_fails_though_it_ends_with_the_right_bits(drills):
    outcome = drills.failure("trainer-kill", "--", *SCRIPT, "{root}", "afresh")
    assert "started afresh" in outcome["failure"]


def test_a_script_that_forgets_part_of_its_state_fails_and_the_tensors_are_named(drills):
    failure = drills.failure("trainer-kill", "--", *SCRIPT, "{root}", "forgetful")["failure"]
    for words in ("step 100 differs", "'momentum'", "'weights'", "does not save or restore all"):
        assert words in failure


@pytest.mark.parametrize(
    ("flaw", "level"), [("goes back", "memory"), ("warned, but too far back", "peers|store")]
)
def test_a_script_that_resumes_before_an_acknowledged_step_fails(drills, flaw, level):
    failure = drills.failure("trainer-kill", "--", *SCRIPT, "{root}", flaw)["failure"]
    assert re.search(f"acknowledged at the level '({level})', but step 1 came back", failure)


def test_a_step_in_memory_alone_may_be_lost_if_the_restore_warned_of_it(drills):
    outcome = drills.outcomes("trainer-kill", "--", *SCRIPT, "{root}", "warned")["trainer-kill"]
    assert_recovered(outcome)
    assert outcome["steps_lost"] >= 9
    assert "a step in memory alone is lost" in str(outcome["timeline"])


def test_a_script_that_never_ends_alike_is_told_so_and_can_exclude_what_differs(drills):
    command = ["--", *SCRIPT, "{root}", "unseeded"]
    failure = drills.failure("trainer-kill", *command)["failure"]
    assert "differs in 'noise'; nor do two unbroken runs agree" in failure
    assert_recovered(drills.outcomes("trainer-kill", "--exclude=noise", *command)["trainer-kill"])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["true"], "had opened no run"),
        (["sh", "-c", "echo out of luck; exit 3"], "ended with 3:\n  out of luck"),
        (["no-such-trainer"], "cannot start no-such-trainer"),
        ([*SCRIPT, "{root}/../elsewhere"], "it must save under $CKPT_DRILL_ROOT"),
    ],
)
def test_a_command_that_cannot_be_drilled_fails_and_is_told_why(drills, command, words):
    outcome = drills.failure("reboot", "--", *command)
    assert outcome["failure"].startswith("without any fault: ")
    assert words in outcome["failure"]
    assert not outcome["fault_fired"]


def test_a_command_that_hangs_is_ended_at_the_timeout(drills):
    failure = drills.failure("reboot", "--timeout=2", "--", *STUBBORN)["failure"]
    assert "--timeout of 2 s passed while it waited for" in failure


@pytest.mark.parametrize(
    ("whom", "number"),
    [("group", signal.SIGINT), ("group", signal.SIGKILL), ("child", signal.SIGKILL)],
)
def test_a_drill_that_is_interrupted_or_killed_leaves_no_process(drills, whom, number):
    with drills.start("reboot", "--", *STUBBORN, start_new_session=True) as drill:
        try:
            eventually(
                lambda: sum(words[:1] == ["sleep"] for words in drills.processes().values()) == 2,
                "the command",
            )
            assert len(drills.processes()) >= 8
            child = Path(f"/proc/{drill.pid}/task/{drill.pid}/children").read_text()
            os.kill(-drill.pid if whom == "group" else int(child), number)
            drill.communicate(timeout=PATIENCE)
        finally:
            drill.kill()
    assert drill.returncode in (128 + number, -number)
    eventually(lambda: not drills.processes(), "every process to end")
    assert whom == "child" or drills.left_on_disk() == []
