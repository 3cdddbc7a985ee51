"""Training goes on while a write is under way."""

import subprocess

import pytest
from fault_jobs import steps_in
from fault_trainer import PATIENCE, PAUSE


@pytest.mark.parametrize("lazy", [False, True])
def test_each_step_holds_its_own_values_though_the_state_changed_during_its_write(launch, lazy):
    job = launch(2)
    job.call("open")
    job[1].call("arm", "pwrite* *.part", PAUSE, nth=1)
    job.call("save", 10, lazy=lazy)
    job[1].await_fault()
    job.call("save", 11, lazy=lazy)
    job.release()
    assert job.call("wait", 11) == 11
    assert job.call("restore", step=10) == (10, 10, [])
    assert job.call("restore", step=11) == (11, 11, [])


def test_saves_pass_a_paused_write_without_waiting_or_touching_its_slot(launch, root):
    job = launch(2)
    job.call("open")
    job[1].call("arm", "pwrite* *.part", PAUSE, nth=1)
    job.call("save", 10)
    job[1].await_fault()
    for step in range(11, 21):
        job.call("save", step)
    assert steps_in(root) == []
    job.release()
    assert job.call("wait", 15) == 20
    assert [job.call("skipped", step) for step in (10, 15, 20)] == [False, True, False]
    assert steps_in(root) == [10, 20]
    assert job.call("restore", step=10) == (10, 10, [])
    assert job.call("restore") == (20, 20, [])


@pytest.mark.parametrize("call", ["pwrite* *.part", "fsync *.layout", "rename *.manifest"])
def test_collectors_spare_a_save_in_flight_and_the_step_before_it(launch, root, call):
    job = launch(2)
    job.call("open")
    job.call("commit", 9)
    job.call("commit", 10)
    job.call("add_tensors", 1, 4)  # so that a new layout is written
    job[0].call("arm", call, PAUSE, nth=1)
    job.call("save", 11)
    job[0].await_fault()
    collectors = [subprocess.Popen(["ckpt", "gc", root, "--keep", "1"]) for _ in range(2)]
    assert [collector.wait(PATIENCE) for collector in collectors] == [0, 0]
    assert steps_in(root) == [10]
    job.release()
    assert job.call("wait", 11) == 11
    assert job.call("restore", strict=False) == (11, 11, [])
    assert job.call("restore", step=10) == (10, 10, [])


@pytest.mark.parametrize("call", ["pwrite* *.part", "fsync *.staged", "rename *.manifest"])
def test_a_stalled_trainer_cannot_commit_once_its_replacement_has_opened(launch, root, call):
    old = launch(1)
    old.call("open", keep=1)
    old.call("commit", 10)
    old.call("arm", call, PAUSE, nth=1)
    old.call("save", 20)
    old[0].await_fault()
    new = launch(1)
    new.call("open", keep=1)
    assert new.call("restore") == (10, 10, [])
    old.release()
    (error,) = old.outcomes("wait", 20)
    assert error.code == "superseded", error
    assert steps_in(root) == [10]
    assert new.call("commit", 11) == 11
