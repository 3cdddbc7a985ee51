"""Agents, ranks and replica groups that share one GPU. "cpu" runs the same bodies without one."""

import os
import signal

import pytest
import torch
from gpu_rig import Scenes, Trainer, as_host, needs_gpu, on_each_device, result_of
from gpu_scenes import digest

import ckpt
from local_cluster import local_cluster


@pytest.fixture
def scenes():
    with Scenes() as made:
        # As many as they have, or sums on the CPU would round differently.
        made.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        yield made


@pytest.fixture
def agent(monkeypatch):
    with local_cluster(1, memory="1GiB") as cluster:
        monkeypatch.setenv("CKPT_AGENT", cluster.socket_of("node0"))
        yield cluster


@on_each_device
def test_a_killed_trainer_resumes_exactly_from_memory_and_outlives_its_agent(
    tmp_path, device, scenes, agent
):
    killed = scenes.start("dies_after_saving", root=tmp_path, device=device, steps=3)
    unbroken = Trainer(device, 0, fused=True)
    losses = [unbroken.step() for _ in range(6)]
    assert result_of(killed, -signal.SIGKILL) == 3

    resumed = Trainer(device, 99, fused=True)
    with ckpt.Checkpointer(tmp_path) as cp:
        assert (cp.restore(resumed.state), cp.restored.level) == (3, "memory")
        rest = [resumed.step()]
        cp.save(4, resumed.state, level="memory").wait("memory")
        agent.kill("node0")
        rest.append(resumed.step())
        agent.revive("node0")
        assert cp.save(5, resumed.state, require="store").wait("store") == 5
        rest.append(resumed.step())
        assert resumed.outcome(rest) == unbroken.outcome(losses[3:])
        assert cp.restore(resumed.state) == 5
    assert resumed.outcome([resumed.step()]) == unbroken.outcome(losses[5:])


@on_each_device
def test_two_fsdp2_ranks_save_beside_their_collectives_and_one_process_restores(
    tmp_path, device, scenes
):
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    options = {"folder": tmp_path, "device": device, "steps": 6}
    ranks = [scenes.start("sharded_rank", as_host(i) | settings, rank=i, **options) for i in (0, 1)]
    outcomes = [outcome for rank in ranks for outcome in result_of(rank)]

    alone = Trainer(device, 99)
    with ckpt.Checkpointer(tmp_path / "run") as cp, pytest.warns(Warning, match="seed"):
        assert cp.restore(alone.state) == 6
    assert outcomes == [digest(alone.model.parameters())] * 6


@pytest.mark.parametrize(
    ("device", "backend", "fault"),
    [
        ("cpu", "torch", "SIGKILL"),
        *(
            pytest.param("cuda", backend, fault, marks=needs_gpu)
            for backend in ("native", "torch")
            for fault in ("SIGKILL", "SIGSTOP")
        ),
    ],
)
def test_replica_groups_lose_one_take_in_another_and_follow_one_process(
    tmp_path, device, backend, fault, scenes
):
    def start(index):
        # If PyTorch's monitor is to abort a survivor, it does so while the test still runs.
        settings = as_host(index) | {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "5"}
        options = {"folder": tmp_path, "device": device, "backend": backend, "fault": number}
        return scenes.start(
            "replica", settings, index=index, coordinator=cluster.address, **options
        )

    number = signal.Signals[fault]
    with local_cluster(0, node_timeout=5 if fault == "SIGSTOP" else 60) as cluster:
        *groups, victim = map(start, range(3))
        struck = os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert struck.si_status == number
        results = list(map(result_of, [*groups, start(3)]))
        assert len({(result["step"], result["state"]) for result in results}) == 1
        assert results[2]["step"] > int(victim.stdout.readline())
        assert results[2]["loads"] >= 1
