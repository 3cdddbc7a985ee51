"""Stored bytes change after they were committed."""

import numpy as np
import pytest
from fault_jobs import program
from fault_trainer import COLUMNS, ROWS, weights

import ckpt

BLOCK = 1 << 16


@pytest.fixture
def run(launch, root):
    """Steps 10 and 20 of four ranks, which are still there to restore them."""
    job = launch(4, environment={})
    job.call("open")
    job.call("commit", 10)
    job.call("commit", 20)
    assert program("verify", root, "--all")[0] == 0
    return job


def latest(root, pattern):
    return max(root.glob(pattern))


def part(root, rank):
    return latest(root, f"objects/*-rank{rank}.part")


def change(path, edit):
    before = path.read_bytes()
    after = edit(bytearray(before))
    assert after != before
    path.write_bytes(after)
    return path


def flip(path, offset):
    def edit(data):
        data[offset] ^= 4
        return data

    return change(path, edit)


def swap_equal_parts(root):
    by_size = {}
    for path in (part(root, rank) for rank in range(4)):
        other = by_size.setdefault(path.stat().st_size, path)
        if other != path:
            first, second = other.read_bytes(), path.read_bytes()
            change(other, lambda _, data=second: data)
            return change(path, lambda _, data=first: data)
    raise AssertionError("no two parts have the same size")


def remove_part(root):
    (path := part(root, 2)).unlink()
    return path


PART_DAMAGE = {
    "flipped bit": lambda root: flip(part(root, 2), 2 * BLOCK + 5),
    "flipped bit in the index": lambda root: flip(part(root, 2), -20),
    "last byte cut": lambda root: change(part(root, 2), lambda data: data[:-1]),
    "emptied": lambda root: change(part(root, 2), lambda _: b""),
    "zeroed block": lambda root: change(
        part(root, 2), lambda data: data[:BLOCK] + bytes(4096) + data[BLOCK + 4096 :]
    ),
    "swapped parts": swap_equal_parts,
    "part of the step before": lambda root: change(
        part(root, 2), lambda _: min(root.glob("objects/*-rank2.part")).read_bytes()
    ),
    "missing part": remove_part,
}
MANIFEST_DAMAGE = {
    "manifest header": lambda root: flip(latest(root, "steps/*"), 8),
    "manifest content": lambda root: flip(latest(root, "steps/*"), 100),
    "manifest cut": lambda root: change(latest(root, "steps/*"), lambda data: data[:-1]),
    "manifest of the step before": lambda root: change(
        latest(root, "steps/*"), lambda _: min(root.glob("steps/*")).read_bytes()
    ),
}
DAMAGE = PART_DAMAGE | MANIFEST_DAMAGE


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_all_ranks_fall_back_together(run, root, kind):
    damaged = DAMAGE[kind](root)
    code, report = program("verify", root)
    assert code == 1
    assert any(
        damaged.name in problem and (kind in MANIFEST_DAMAGE or "'w'" in problem)
        for problem in report["steps"][0]["problems"]
    ), report
    # Of two swapped parts, a reader may meet either first.
    name = ".part" if kind == "swapped parts" else damaged.name

    with pytest.raises(ckpt.Error, match=name) as raised:
        ckpt.load(root)
    assert raised.value.code == "damaged"
    for error in run.outcomes("restore", step=20, verify_first=True):
        assert error.code == "damaged"
        assert name in str(error)
    for step, tag, (warning,) in run.outcomes("restore"):
        assert (step, tag) == (10, 10)
        assert "step 20" in warning
        assert name in warning

    assert run.call("commit", 20) == 20
    assert run.call("restore") == (20, 20, [])
    assert program("verify", root, "--all")[0] == 0


@pytest.mark.parametrize("copy", [0, 1])
def test_one_damaged_copy_of_the_layout_loses_nothing_but_fails_verify(run, root, copy):
    damaged = flip(latest(root, f"objects/*-{copy}.layout"), 60)
    code, report = program("verify", root)
    assert code == 1
    assert damaged.name in report["steps"][0]["problems"][0]
    assert run.call("restore")[:2] == (20, 20)
    run.call("commit", 30)
    assert program("verify", root)[0] == 0


def test_a_run_with_no_usable_step_is_an_error_and_not_a_fresh_start(run, root):
    for path in root.glob("objects/*.layout"):
        flip(path, 60)
    for error in run.outcomes("restore"):
        assert error.code == "damaged"
        assert ".layout" in str(error)


def test_with_no_step_to_fall_back_on_the_error_says_whether_the_state_changed(run, root):
    for path in root.glob("objects/*-rank2.part"):
        flip(path, 2 * BLOCK)
    for error in run.outcomes("restore", verify_first=True):
        assert error.code == "damaged"
        assert "modified" not in str(error)
    for error in run.outcomes("restore"):
        assert "modified" in str(error)
        assert "'w'" in str(error)


def test_a_read_of_a_few_elements_checks_their_block_and_no_other(run, root, tmp_path):
    whole, row = weights(4, 20), 2 * ROWS + ROWS // 2
    path = part(root, 2)
    flip(path, path.read_bytes().index(whole[row].tobytes()) + 2 * COLUMNS)

    def read_start_of(row):
        piece = np.zeros((1, 4), np.int32)
        state = {"w": ckpt.Shard(piece, whole.shape, (row, 0))}
        with ckpt.Checkpointer(tmp_path / "reader", drain_timeout=0) as reader:
            reader.restore(state, source=root, step=20, strict=False)
        return piece[0]

    assert np.array_equal(read_start_of(2 * ROWS), whole[2 * ROWS, :4])
    with pytest.raises(ckpt.Error, match=f"{path.name}.*checksum.*'w'"):
        read_start_of(row)
