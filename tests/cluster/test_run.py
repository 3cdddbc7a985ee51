"""`ckpt run` around plain commands."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from cluster_commands import finish
from cluster_rig import eventually
from fault_jobs import steps_in
from fault_trainer import PATIENCE

# Each life saves one step more than it restored, and dies without closing.
COUNTER = """
import os, sys, numpy, ckpt
cp, state = ckpt.Checkpointer(sys.argv[1]), {"w": numpy.zeros(9)}
done = cp.restore(state) or 0
print("restored", done, state["w"][8], done and cp.restored.level, flush=True)
sys.stdin.readline()
state["w"] += 1
cp.save(done + 1, state).wait("memory")
os._exit(0) if done == int(sys.argv[2]) else os.kill(os.getpid(), 9)
"""
IDLE = "echo ready; while :; do sleep 0.05; done"


def processes_with(folder):
    """The command lines, by id, of those whose TMPDIR it is."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={folder}\0".encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "cmdline").read_text()
        except OSError:
            continue
    return found


class Runner:
    def __init__(self, cluster):
        self.cluster, self.temporary = cluster, cluster.folder / "temporary"
        self.temporary.mkdir()

    def start(self, *words, stdin=None):
        environment = os.environ | {"TMPDIR": str(self.temporary)}
        command = ["ckpt", "run", "--memory=64MiB", *map(str, words)]
        with open(os.devnull) as nothing:
            self.run = self.cluster.spawn("run", command, env=environment, stdin=stdin or nothing)
        return self.run

    def daemon(self, name):
        found = processes_with(self.temporary).items()
        (pid,) = (pid for pid, line in found if line.split("\0")[0].endswith(f"ckpt-{name}"))
        return pid

    def exit_code(self):
        """It must have left nothing behind."""
        code = self.run.process.wait(PATIENCE)
        assert processes_with(self.temporary) == {}
        assert list(self.temporary.iterdir()) == []
        return code


@pytest.fixture
def runner(cluster):
    return Runner(cluster)


def test_the_commands_words_and_exit_code_pass_through(runner):
    joined = 'until ckpt status | grep -q "^here "; do sleep 0.05; done'
    script = f'test -S "$CKPT_AGENT" && {joined} && ckpt status && echo "<$1|$2>"; exit 7'
    run = runner.start("--node=here", "--", "sh", "-c", script, "sh", "$HOME *", "--json")
    assert runner.exit_code() == 7
    assert "<$HOME *|--json>" in run.log()
    assert "\nhere " in run.log()


def test_restarts_resume_from_memory_and_the_last_save_reaches_the_store(runner, root):
    run = runner.start("--restarts=5", "--json", "--", sys.executable, "-c", COUNTER, root, 2)
    assert runner.exit_code() == 0
    lives = [line for line in run.log().splitlines() if line.startswith("restored")]
    assert lives == ["restored 0 0.0 0", "restored 1 1.0 memory", "restored 2 2.0 memory"]
    report = json.loads(run.log()[run.log().rindex("{") :].partition("}")[0] + "}")
    assert report == {"ok": True, "exit_code": 0, "restarts": 2, "drained": True}
    assert steps_in(root)[-1] == 3


def test_restarts_run_out_and_each_life_ends_with_all_that_it_started(runner):
    script = 'test -e "$0" && kill -0 "$(cat "$0")" && echo alive; '
    script += 'setsid sleep 60 & echo $! >"$0"; echo life; kill -9 $$'
    run = runner.start("--restarts=1", "--", "sh", "-c", script, runner.cluster.folder / "pid")
    assert runner.exit_code() == 128 + signal.SIGKILL
    assert run.log().count("life\n") == 2
    assert "alive" not in run.log()


def test_signals_are_passed_on_and_one_to_stop_ends_the_restarts(runner):
    traps = "trap 'echo noticed' USR1; trap 'echo stopped; exit 3' TERM; "
    run = runner.start("--restarts=5", "--", "sh", "-c", traps + IDLE)
    run.await_log("ready")
    run.signal(signal.SIGUSR1)
    run.await_log("noticed")
    run.signal(signal.SIGTERM)
    assert runner.exit_code() == 3
    assert run.log().count("ready") == 1


def test_killed_daemons_are_started_again_under_the_command(runner, root):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        run = runner.start("--", sys.executable, "-c", COUNTER, root, 0, stdin=stdin)
        run.await_log("restored 0")
        for name in ("agent", "coordinator"):
            os.kill(runner.daemon(name), signal.SIGKILL)
            run.await_log(f"the {name} ended with 137, and is started again")
    assert runner.exit_code() == 0
    assert steps_in(root) == [1]


def test_the_daemons_outlast_a_signal_that_does_not_come_from_it(runner, root):
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"):
        run = runner.start("--", sys.executable, "-c", COUNTER, root, 0, stdin=stdin)
        run.await_log("restored 0")
        for name in ("agent", "coordinator"):
            os.kill(runner.daemon(name), signal.SIGTERM)
        eventually(lambda: run.log().count("is left to `ckpt run`") == 2, "both to take it")
    assert runner.exit_code() == 0
    assert "started again" not in run.log()
    assert steps_in(root) == [1]


def test_a_drain_that_is_stuck_is_cut_short_by_a_second_signal_and_fails(runner, root):
    reading, writing = os.pipe()
    (config := runner.cluster.folder / "slow.toml").write_text("store-rate = 1")
    big = COUNTER.replace("zeros(9)", "zeros(1 << 20)")
    with open(reading) as stdin, open(writing, "w"):
        words = ["--agent-config", config, "--", sys.executable, "-c", big, root, 0]
        run = runner.start(*words, stdin=stdin)
        run.await_log("restored 0")
    eventually(lambda: len(processes_with(runner.temporary)) == 3, "the command to end")
    eventually(lambda: run.signal(signal.SIGINT) or not run.running(), "the end")
    assert runner.exit_code() == 1
    assert "step 1 has not reached the level 'store'" in run.log()


def test_nothing_keeps_running_when_it_is_killed_itself(runner):
    run = runner.start("--", "sh", "-c", IDLE)
    run.await_log("ready")
    assert len(processes_with(runner.temporary)) >= 4
    run.kill()
    eventually(lambda: not processes_with(runner.temporary), "its processes to end")


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--", "no-such-command"], 1, "no-such-command"),
        (["--disk=/dev/null/disk", "--", "true"], 1, "the agent did not start"),
        (["--node=a\nb", "--", "true"], 2, "cannot be a name"),
        (["--parity=8", "--", "true"], 2, "must be over --parity 8"),
    ],
    ids=["command", "disk", "agent's option", "coordinator's option"],
)
def test_what_cannot_start_is_named(runner, words, code, said):
    run = runner.start(*words)
    assert runner.exit_code() == code
    assert said in run.log()


def test_a_command_is_required():
    assert "command is required" in finish("ckpt", "run", code=2)
