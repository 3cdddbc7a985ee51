"""The scheduler asks the trainer to stop."""

import signal
import time

from fault_jobs import steps_in
from fault_trainer import PATIENCE, PAUSE, wait_until


def uploading_step_20(job, slow=0, **options):
    job.call("open", **{"drain_timeout": PATIENCE, **options})
    job.call("commit", 10)
    job[slow].call("arm", "pwrite* *.part", PAUSE, nth=1)
    job.call("save", 20)
    job[slow].await_fault()


def terminate_then_release(job):
    for rank in job:
        rank.signal(signal.SIGTERM)
    time.sleep(0.3)
    assert all(rank.running() for rank in job)
    job.release()


def test_every_rank_drains_reports_the_durable_step_and_dies_of_the_signal(launch):
    job = launch(4)
    uploading_step_20(job, slow=2)
    job.call("save", 21)
    terminate_then_release(job)
    for rank in job:
        assert rank.exit_code() == -signal.SIGTERM
        assert "step 21 is durable" in rank.stderr()
    job = launch(4)
    job.call("open")
    assert job.call("restore") == (21, 21, [])


def test_a_stuck_write_holds_the_trainer_only_for_the_drain_timeout(launch, root):
    job = launch(2)
    uploading_step_20(job, slow=1, drain_timeout=1, timeout=3600)
    start = time.monotonic()
    for rank in job:
        rank.signal(signal.SIGTERM)
    for rank in job:
        assert rank.exit_code() == -signal.SIGTERM
        assert "step 10 is safe" in rank.stderr()
        assert "durable" not in rank.stderr()
    assert 1 <= time.monotonic() - start < 20  # the default is 25
    assert steps_in(root) == [10]


def test_draining_needs_neither_the_main_thread_nor_the_gil(launch, root):
    job = launch(1)
    uploading_step_20(job)
    job[0].start("block_in_c")
    wait_until((job.scratch / "blocking").exists, "the main thread to block")
    terminate_then_release(job)
    assert job[0].exit_code() == -signal.SIGTERM
    assert steps_in(root) == [10, 20]


def test_a_save_held_back_by_the_store_interval_is_written(launch, root):
    job = launch(1)
    job.call("open", store_interval=3600)
    job.call("commit", 10)
    job.call("save", 20)
    job[0].signal(signal.SIGTERM)
    assert job[0].exit_code() == -signal.SIGTERM
    assert steps_in(root) == [10, 20]


def test_the_trainers_own_handler_runs_and_decides_whether_to_stop(launch):
    job = launch(1)
    job.call("handle_sigterm")
    uploading_step_20(job)
    terminate_then_release(job)
    assert job.call("signals_handled") == [signal.SIGTERM]
    wait_until(lambda: "step 20 is durable" in job[0].stderr(), "the report")
    assert job.call("commit", 30) == 30


def test_a_forked_child_dies_at_once_and_leaves_its_parents_save_alone(launch):
    job = launch(2)
    uploading_step_20(job)
    assert job.call("terminate_forked_child") == -signal.SIGTERM
    job.release()
    assert job.call("wait", 20) == 20
    assert job.call("commit", 30) == 30
    assert all("SIGTERM" not in rank.stderr() for rank in job)


def test_a_drain_timeout_of_zero_leaves_the_signal_alone(launch, root):
    job = launch(1)
    uploading_step_20(job, drain_timeout=0)
    job[0].signal(signal.SIGTERM)
    assert job[0].exit_code() == -signal.SIGTERM
    assert job[0].stderr() == ""
    assert steps_in(root) == [10]
