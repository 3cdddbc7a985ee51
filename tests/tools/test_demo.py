"""The demo, run as tools/demo runs it once everything is built."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"


def run_demo(*arguments):
    path = os.pathsep.join([str(TOOLS), *filter(None, [os.environ.get("PYTHONPATH")])])
    return subprocess.run(
        [sys.executable, "-m", "demo_run", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=550,
    )


def latest_step(root):
    listed = subprocess.check_output(["ckpt", "ls", root, "--json"], timeout=60)
    step = json.loads(listed)["steps"][-1]
    return step["step"], step["world_size"], step["attempt"]


@pytest.fixture
def demo(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    from demo_run import __main__

    return __main__


def test_a_killed_run_resumes_exactly_and_moves_to_another_rank_count(tmp_path):
    done = run_demo("--only", "kill", "--steps", 30, "--other-ranks", 1, "--dir", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"kill -9 \d+ \d+ \d+ ", done.stdout)
    restored = int(re.search(r"restored step (\d+)", done.stdout)[1])
    assert 0 < restored < 30
    assert f"All {30 - restored} losses after the kill equal" in done.stdout
    assert done.stdout.count("of step 30 are identical") == 2
    assert latest_step(tmp_path / "unbroken") == (30, 2, 1)
    assert latest_step(tmp_path / "killed") == (30, 2, 2)
    assert latest_step(tmp_path / "resharded") == (32, 1, 1)


def test_a_run_that_loses_a_node_resumes_on_the_others_from_memory_and_parity(tmp_path):
    done = run_demo("--only", "node-loss", "--dir", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = re.split(r"kill -9 \d+ \d+ ", done.stdout)
    assert re.search(r"node2 +alive.*peers +1 more node loss", before, re.DOTALL)
    assert re.search(r"node2 +lost.*\$ rm .*\.part", after, re.DOTALL)
    step = int(re.search(r"restored step (\d+), .* from the level 'peers'", after)[1])
    assert step >= 3
    saved, restored = re.findall(r"\b[0-9a-f]{64}\b", after)
    assert saved == restored
    assert latest_step(tmp_path / "cluster") == (step + 2, 2, 2)


@pytest.mark.parametrize(
    ("step", "level", "digest", "words"),
    [
        (3, "peers", "three", "restored step 3"),
        (4, "store", "four", "from the level 'store'"),
        (4, "peers", "other", "differ from those that were saved"),
    ],
)
def test_another_step_level_or_tensor_fails_the_node_loss(demo, step, level, digest, words):
    killed = demo.Run(digests={3: "three", 4: "four"})
    resumed = demo.Run(restored=step, level=level, digests={step: digest})
    with pytest.raises(demo.DemoError, match=words):
        demo.node_loss.check_resumption(killed, resumed, 4)


def test_one_bit_of_difference_in_a_loss_fails_the_demo(demo):
    unbroken = demo.Run(losses={1: 2.0, 2: 1.0})
    resumed = demo.Run(restored=1, losses={2: 1.0 + 2**-23})
    with pytest.raises(demo.DemoError, match="first at step 2"):
        demo.compare_losses(unbroken, demo.Run(losses={1: 2.0}), resumed)


def test_a_different_tensor_fails_the_demo_and_is_named(demo, tmp_path):
    import numpy as np

    import ckpt

    for name, last in (("a", 1), ("b", 2)):
        with ckpt.Checkpointer(tmp_path / name) as checkpointer:
            checkpointer.save(1, {"same": np.arange(3), "other": np.array([0, last])})
    with pytest.raises(demo.DemoError, match=": other$"):
        demo.compare_states(tmp_path / "a", tmp_path / "b", 1, with_rng=True)


def test_the_demo_refuses_a_directory_that_is_in_use(tmp_path):
    (tmp_path / "mine").touch()
    done = run_demo("--dir", tmp_path)
    assert done.returncode == 2
    assert "not an empty directory" in done.stderr
