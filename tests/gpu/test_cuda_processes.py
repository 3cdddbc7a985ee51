"""Agents, ranks and replica groups that share one GPU. "cpu" runs the same bodies without one."""

import signal

import pytest
import torch
from gpu_rig import Scenes, Trainer, as_host, on_each_device, result_of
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


@on_each_device
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_replica_groups_lose_one_take_it_back_and_follow_one_process(device, backend, scenes):
    with local_cluster(0, node_timeout=60) as cluster:
        options = {"device": device, "backend": backend, "coordinator": cluster.address}
        groups = [scenes.start("replica", as_host(i), index=i, **options) for i in range(3)]
        died_in = result_of(groups.pop(), -signal.SIGKILL)
        groups.append(scenes.start("replica", as_host(3), index=3, **options))
        results = list(map(result_of, groups))
    assert len({(result["step"], result["state"]) for result in results}) == 1
    assert results[2]["step"] > died_in
    assert results[2]["loads"] >= 1
