"""One rank's disk fails, and the trainer ignores its tickets."""

import errno
import os

import pytest
from fault_jobs import assert_only_one_step_is_stored, program, steps_in
from fault_trainer import PAUSE

import ckpt

PART_FAULTS = {
    "full at once": ("fallocate *.part", errno.ENOSPC),
    "full midway": ("pwrite* *.part", errno.ENOSPC),
    "permission denied": ("create *.part", errno.EACCES),
    "failed sync": ("fsync *.part", errno.EIO),
    "endless write": ("pwrite* *.part", PAUSE),
}


def fail_step_20(launch, call, action):
    job = launch(4)
    job.call("open", **({"timeout": 3} if action == PAUSE else {}))
    job.call("commit", 10)
    job[2].call("arm", call, action, nth=1)
    job.call("save", 20)
    job[2].await_fault()
    return job


def assert_names_rank_path_and_cause(error, root, action):
    assert isinstance(error, ckpt.Error), error
    assert error.code == ("timeout" if action == PAUSE else "io")
    cause = "no progress" if action == PAUSE else os.strerror(action)
    for words in ("step 20", "rank 2", f"{root}/objects/", "-rank2.part", cause, "step 10 is safe"):
        assert words in str(error)


@pytest.mark.parametrize(("call", "action"), PART_FAULTS.values(), ids=PART_FAULTS)
def test_close_tells_every_rank_the_rank_path_and_cause(launch, root, call, action):
    job = fail_step_20(launch, call, action)
    for error in job.outcomes("close"):
        assert_names_rank_path_and_cause(error, root, action)
    assert steps_in(root) == [10]


@pytest.mark.parametrize(("call", "action"), PART_FAULTS.values(), ids=PART_FAULTS)
def test_the_next_save_tells_every_rank_and_is_itself_committed(launch, root, call, action):
    job = fail_step_20(launch, call, action)
    # A restore waits for pending saves, and reports none of their failures.
    assert job.call("restore") == (10, 10, [])
    for error in job.outcomes("save", 30, require="store"):
        assert_names_rank_path_and_cause(error, root, action)
    assert job.call("restore") == (30, 30, [])
    assert job.call("commit", 40) == 40
    job.call("close")
    assert steps_in(root) == [10, 30, 40]


@pytest.mark.parametrize(
    "call",
    [
        "fsync ./objects",
        "pwrite *.layout",
        "create *.staged",
        "pwrite *.staged",
        "fsync *.staged",
        "rename *.manifest",
        "fsync ./steps",
    ],
)
def test_a_failed_commit_reaches_every_rank_and_keeps_the_step_before(launch, root, call):
    job = launch(2)
    job.call("open", keep=1)
    job.call("commit", 10)
    job.call("add_tensors", 1, 4)  # so that a new layout is written
    job[0].call("arm", call, errno.EIO, nth=1)
    for error in job.outcomes("commit", 20):
        assert error.code == "io"
        assert str(root) in str(error)
        assert os.strerror(errno.EIO) in str(error)
    assert len(job[0].fired()) == 1
    assert job.call("restore", step=10) == (10, 10, [])
    assert program("verify", root, "--all")[0] == 0
    assert job.call("commit", 30) == 30
    job.call("close")
    assert_only_one_step_is_stored(root, 2)


def test_failing_to_remove_old_steps_is_a_warning_and_is_made_up_for(launch, root):
    job = launch(1)
    job.call("open", keep=1)
    job.call("commit", 10)
    job.call("arm", "unlink *", errno.EACCES)
    assert job.call("commit", 20) == 20
    assert job[0].fired()
    assert "old steps are not being removed" in job[0].stderr()
    job.call("disarm")
    job.call("commit", 30)
    job.call("close")
    assert_only_one_step_is_stored(root, 1)
