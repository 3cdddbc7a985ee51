"""The fast path is used where it can be, and kernels or networks that differ still work."""

import errno
import os
import re
from pathlib import Path

import pytest
from fault_jobs import ForkServer, program
from fault_trainer import PAUSE

RING = "anon_inode:[io_uring]"


def part_writes(rank):
    calls = (call.split() for call in rank.calls())
    return {name for name, path in calls if name.startswith("pwrite") and path.endswith(".part")}


def assert_saves_and_restores(job, root):
    assert job.call("commit", 1) == 1
    assert job.call("restore") == (1, 1, [])
    assert program("verify", root)[0] == 0


def test_parts_are_written_through_io_uring_with_o_direct_by_default(launch):
    job = launch(1, environment={})
    (rank,) = job
    job.call("open")
    job.call("arm", "fsync *.part", PAUSE)
    job.call("save", 1)
    rank.await_fault()
    descriptors = rank.descriptors()
    assert RING in descriptors.values(), "no ring; does this host refuse io_uring?"
    (part,) = (number for number, path in descriptors.items() if path.endswith(".part"))
    info = Path(f"/proc/{rank.pid}/fdinfo/{part}").read_text()
    assert int(re.search(r"flags:\s+(\d+)", info)[1], 8) & os.O_DIRECT
    assert part_writes(rank) == set()
    job.release()
    assert job.call("restore") == (1, 1, [])


def test_a_seccomp_filter_that_refuses_io_uring_gives_direct_pwrite(launch, root):
    job = launch(2, environment={})
    assert job.call("refuse_uring") == errno.EPERM
    job.call("open")
    assert_saves_and_restores(job, root)
    assert part_writes(job[1]) == {"pwrite-direct"}


@pytest.mark.parametrize("io", ["uring", "pwrite"])
def test_a_file_system_that_refuses_o_direct_gets_buffered_io(launch, root, io):
    job = launch(2, environment={"CKPT_IO": io})
    job.call("arm", "go-direct *", errno.EINVAL)
    job.call("open")
    assert_saves_and_restores(job, root)
    assert len(job[1].fired()) >= 2  # for the write, and for a read
    assert "pwrite-direct" not in part_writes(job[1])


@pytest.mark.parametrize(
    ("call", "error"),
    [("pwrite-direct *", errno.EINVAL), ("fallocate *", errno.EOPNOTSUPP)],
    ids=["direct writes", "fallocate"],
)
def test_a_file_system_that_refuses_a_call_only_when_it_is_made_still_saves(
    launch, root, call, error
):
    job = launch(1)
    job.call("arm", call, error)
    job.call("open")
    assert_saves_and_restores(job, root)
    assert job[0].fired()


@pytest.fixture(scope="module")
def isolated_server(fault_shim):
    """Its ranks may make networks of their own, and have no route to any other."""
    as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    server = ForkServer(fault_shim, ["unshare", *as_root, "--net"])
    yield server
    server.close()


@pytest.mark.parametrize(
    "environment",
    [{}, {"MASTER_ADDR": "192.0.2.1"}, {"CKPT_HOST": "192.0.2.1"}],
    ids=["unaided", "MASTER_ADDR", "CKPT_HOST"],
)
def test_ranks_in_two_network_namespaces_find_each_other(
    isolated_server, launch, root, environment
):
    job = launch(2, server=isolated_server, environment=environment)
    job.call("leave_network")
    assert len({os.readlink(f"/proc/{rank.pid}/ns/net") for rank in job}) == 2
    job[0].call("ip", f"link add end0 type veth peer name end1 netns {job[1].pid}")
    for number, rank in enumerate(job):
        rank.call("ip", f"address add 192.0.2.{number + 1}/30 dev end{number}")
        rank.call("ip", f"link set end{number} up")
    job.call("open")
    assert_saves_and_restores(job, root)


def test_ranks_with_no_network_between_them_are_told_what_to_set(isolated_server, launch):
    job = launch(2, server=isolated_server)
    job.call("leave_network")
    for error in job.outcomes("open"):
        assert "CKPT_HOST" in str(error)
