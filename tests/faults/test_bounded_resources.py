"""Memory, descriptors and disk space stay bounded."""

import re
from pathlib import Path

from fault_jobs import assert_only_one_step_is_stored, steps_in
from fault_trainer import KILL

MIB = 1 << 20


def test_too_small_a_memory_budget_gives_the_bytes_needed_and_allowed(launch, root):
    job = launch(1)
    job.call("open", memory_bytes=64 * MIB)
    job.call("add_tensors", 4, 25 * MIB // 4)
    (error,) = job.outcomes("commit", 1)
    assert error.code == "no_memory"
    needed, allowed = map(int, re.search(r"need (\d+) bytes.* allows (\d+)", str(error)).groups())
    assert 200 * MIB <= needed < 201 * MIB
    assert allowed == 64 * MIB
    job.call("drop_tensors")
    assert job.call("commit", 2) == 2
    assert steps_in(root) == [2]


def test_5000_tensors_save_and_load_with_256_descriptors(launch):
    job = launch(2)
    job.call("limit_descriptors", 256)
    job.call("open")
    job.call("add_tensors", 5000, 16)
    assert job.call("commit", 1) == 1
    assert job.call("loaded_sums") == [16 * index for index in range(5000)]


def resident_bytes(rank):
    status = Path(f"/proc/{rank.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+) kB", status)[1]) * 1024


def test_200_saves_leave_memory_descriptors_and_disk_flat(launch, root):
    job = launch(2)
    job.call("open", keep=2)
    usage = {}
    for step in range(1, 201):
        assert job.call("commit", step) == step
        if step in (30, 200):
            usage[step] = [(resident_bytes(rank), len(rank.descriptors())) for rank in job]
        # Two kept steps, one that is being removed, and the layout's two copies.
        assert len(list((root / "objects").iterdir())) <= 3 * 2 + 2
    for (early_bytes, early_files), (late_bytes, late_files) in zip(*usage.values(), strict=True):
        assert late_bytes - early_bytes < 8 * MIB  # leaking each snapshot would add over 40
        assert late_files <= early_files + 4  # a removal may be under way
    assert steps_in(root) == [199, 200]


def test_20_kills_and_restarts_leave_no_orphans_and_keep_the_last_step(launch, root):
    calls = ["pwrite* *.part", "fsync *.part", "pwrite *.staged", "rename *.manifest"]
    for cycle in range(1, 21):
        job = launch(2)
        job.call("open", keep=1)
        assert job.call("restore")[0] == (cycle - 1 or None)
        job.call("commit", cycle)
        job[0].call("arm", calls[cycle % len(calls)], KILL)
        job.outcomes("commit", 1000)
        assert job[0].fired()
        job.kill()
        assert len(list((root / "objects").iterdir())) <= 2 * (2 + 2) + 2
    job = launch(2)
    job.call("open", keep=1)
    assert job.call("restore") == (20, 20, [])
    job.call("close")
    assert_only_one_step_is_stored(root, 2)
