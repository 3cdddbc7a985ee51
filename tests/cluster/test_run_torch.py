"""`ckpt run` around a real torchrun, in a network of its own."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import pytest
from cluster_network import beside, isolated
from fault_jobs import steps_in

SCRIPT = Path(__file__).with_name("cluster_fsdp_script.py")
TORCH_PATIENCE = 240


@pytest.fixture
def start(cluster, fault_shim, tmp_path):
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    with isolated(fault_shim, tmp_path) as (_, holder):

        def start(node, ours, its):
            command = ["ckpt", "run", "--restarts=3", "--memory=64MiB", f"--node={node}", *ours]
            command += ["--", *torchrun, "--local-addr=127.0.0.1", *its, SCRIPT, cluster.root]
            environment = os.environ | settings | {"TMPDIR": str(tmp_path)}
            return cluster.spawn(node, [*beside(holder), *command], env=environment)

        yield start


def await_hang(run):
    """The ids of the worker and of its torchrun."""
    deadline = time.monotonic() + TORCH_PATIENCE
    while not (found := re.search(r"hangs as (\d+) under (\d+)\n", run.log())):
        assert run.running()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return map(int, found.groups())


def assert_resumed_bit_for_bit(runs, root):
    assert [run.process.wait(TORCH_PATIENCE) for run in runs] == [0] * len(runs)
    log = "".join(run.log() for run in runs)
    for rank in (0, 1):
        assert f"rank {rank} restored 4 from memory" in log
        for step in (5, 6):
            before, after = re.findall(rf"rank {rank} step {step} (\w+)", log)
            assert before == after
    assert steps_in(root) == [4, 8]


def test_on_one_node_a_killed_torchrun_loses_its_workers_and_resumes_from_memory(start, root):
    run = start("n0", [], ["--nproc-per-node=2"])
    worker, torchrun = await_hang(run)
    run.await_log("rank 0 step 6")
    os.kill(torchrun, signal.SIGKILL)
    run.await_log("the command ended with 137")
    assert not Path(f"/proc/{worker}").exists()
    assert_resumed_bit_for_bit([run], root)


def test_on_two_nodes_a_killed_worker_resumes_from_memory(start, root):
    runs = [
        start(f"n{index}", ["--coordinator=127.0.0.1:7000"], ["--nnodes=2", f"--node-rank={index}"])
        for index in (0, 1)
    ]
    worker, _ = await_hang(runs[1])
    runs[0].await_log("rank 0 step 6")
    os.kill(worker, signal.SIGKILL)
    assert_resumed_bit_for_bit(runs, root)
