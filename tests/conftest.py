"""Fixtures for ranks that faults can be injected into."""

import subprocess
from pathlib import Path

import pytest
from fault_jobs import ForkServer, Job


@pytest.fixture(scope="session")
def fault_shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "fault_shim.so"
    source = Path(__file__).parent / "faults/fault_shim.c"
    flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, source, "-o", library, "-ldl"], check=True, timeout=120)
    return library


@pytest.fixture(scope="session")
def fork_server(fault_shim):
    server = ForkServer(fault_shim)
    yield server
    server.close()


@pytest.fixture
def root(tmp_path):
    return tmp_path.resolve() / "run"


@pytest.fixture
def launch(fork_server, root, tmp_path):
    """Starts ranks that write through pwrite, where the shim sees it, and kills them at the end."""
    jobs = []

    def start(world_size, *, root=root, environment=None, server=fork_server):
        scratch = tmp_path / f"job{len(jobs)}"
        scratch.mkdir()
        settings = {"CKPT_IO": "pwrite"} if environment is None else environment
        jobs.append(Job(server, root, scratch, world_size, settings))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()
