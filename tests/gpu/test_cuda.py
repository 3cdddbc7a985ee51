"""PyTorch on a real GPU. The "cuda" cases skip without one, and "cpu" runs the same bodies."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpu_rig import Trainer, keep_busy, needs_gpu, on_each_device, raw
from torch.distributed.device_mesh import init_device_mesh

import ckpt
from local_cluster import local_cluster


def check_exact_resume(root, device, **options):
    """Each resumed step was overwritten by training while it was being saved."""
    steps = 5
    unbroken = Trainer(device, 0, **options)
    losses = [unbroken.step() for _ in range(steps)]

    saving = Trainer(device, 0, **options)
    seen = []
    with ckpt.Checkpointer(root) as cp:
        for step in range(1, steps + 1):
            seen.append(saving.step())
            cp.save(step, saving.state, require="store")
    assert saving.outcome(seen) == unbroken.outcome(losses)

    for done in (1, 3):
        resumed = Trainer(device, 99, **options)
        with ckpt.Checkpointer(root) as cp:
            assert cp.restore(resumed.state, step=done) == done
        rest = [resumed.step() for _ in range(done, steps)]
        assert resumed.outcome(rest) == unbroken.outcome(losses[done:])


@on_each_device
@pytest.mark.parametrize("kind", ["fused", "foreach"])
def test_a_run_saved_lazily_every_step_resumes_exactly(tmp_path, device, kind):
    check_exact_resume(tmp_path, device, **{kind: True})


@on_each_device
def test_fsdp2_on_one_rank_resumes_exactly(tmp_path, device, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo",
        init_method=f"file://{tmp_path}/rendezvous",
        rank=0,
        world_size=1,
    )
    try:
        check_exact_resume(tmp_path / "run", device, mesh=init_device_mesh(device, (1,)))
    finally:
        dist.destroy_process_group()


@needs_gpu
def test_a_run_on_a_side_stream_resumes_exactly(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_exact_resume(tmp_path, "cuda", fused=True)


@needs_gpu
def test_a_run_with_expandable_segments_resumes_exactly(tmp_path):
    # The allocator reads its settings once, so this takes a process of its own.
    script = """
import sys, torch, test_cuda
test_cuda.check_exact_resume(sys.argv[1], "cuda", fused=True)
assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        cwd=Path(__file__).parent,
        env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        check=True,
        timeout=300,
    )


@on_each_device
@pytest.mark.parametrize("lazy", [False, True])
def test_a_save_holds_earlier_kernels_and_no_later_ones(tmp_path, device, lazy):
    weight = torch.zeros(1 << 25 if device == "cuda" else 1024, device=device)
    with ckpt.Checkpointer(tmp_path) as cp:
        for step in (1, 2, 3):
            keep_busy(device)
            weight.fill_(step)
            cp.save(step, {"w": weight}, lazy=lazy, require="store")
            if lazy:
                cp.fence()
            weight.fill_(-1)
    for step in (1, 2, 3):
        assert bool((ckpt.load(tmp_path, step=step)["w"] == step).all())


@needs_gpu
def test_save_and_fence_do_not_wait_for_the_stream(tmp_path):
    state = {"w": torch.ones(1 << 20, device="cuda")}
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, state, lazy=True).wait()
        keep_busy("cuda", 10_000_000_000)  # seconds, on any GPU
        cp.save(2, state, lazy=True)
        cp.fence()
        assert not torch.cuda.current_stream().query()


@needs_gpu
def test_a_tensor_that_is_dropped_before_the_fence_keeps_its_memory(tmp_path):
    with ckpt.Checkpointer(tmp_path) as cp:
        for step in (1, 2, 3):
            keep_busy("cuda")
            state = {"w": torch.full((1 << 26,), step, dtype=torch.int32, device="cuda")}
            cp.save(step, state, lazy=True, require="store")
            del state
            torch.full((1 << 26,), -1, dtype=torch.int32, device="cuda")
    for step in (1, 2, 3):
        assert bool((ckpt.load(tmp_path, step=step)["w"] == step).all())


@needs_gpu
def test_a_graph_is_captured_beside_a_running_copy_and_replayed_after_a_fence(tmp_path):
    weight = torch.zeros(1 << 27, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    weight.add_(0)  # loads the kernel
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(0, {"w": weight}, lazy=True).wait()
        keep_busy("cuda")
        ticket = cp.save(1, {"w": weight}, lazy=True)
        with torch.cuda.stream(stream):
            graph.capture_begin()
            weight.add_(1)
            assert ticket.wait() == 1
            graph.capture_end()
        for step in (2, 3):
            cp.fence()
            graph.replay()
            cp.save(step, {"w": weight}, lazy=True, require="store")
    for step in (1, 2, 3):
        assert bool((ckpt.load(tmp_path, step=step)["w"] == step - 1).all())


@on_each_device
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("staged", [False, True])
def test_dcps_calls_save_and_load_each_steps_own_weights(tmp_path, device, staged):
    trainer, expected = Trainer(device, 0), {}
    try:
        for step in (1, 2, 3):
            trainer.step()
            state = trainer.model.state_dict()
            expected[step] = {name: tensor.clone() for name, tensor in state.items()}
            writer = ckpt.dcp.StorageWriter(tmp_path, step=step)
            options = {"async_stager": ckpt.dcp.Stager(writer, trainer.optimizer)} if staged else {}
            saving = dcp.async_save(state, storage_writer=writer, **options)
            trainer.step()
            saving.result()
        for step, weights in expected.items():
            dcp.load(state, storage_reader=ckpt.dcp.StorageReader(tmp_path, step=step))
            assert list(map(raw, state.values())) == list(map(raw, weights.values()))
    finally:
        ckpt.dcp.close()


@needs_gpu
def test_the_doctor_finds_the_gpu(tmp_path):
    done = subprocess.run(
        ["ckpt", "doctor", "--json"], cwd=tmp_path, capture_output=True, timeout=120
    )
    (check,) = (each for each in json.loads(done.stdout)["checks"] if each["name"] == "cuda")
    assert check["status"] == "ok", check


@on_each_device
def test_the_devices_random_numbers_repeat_after_a_restore(tmp_path, device):
    torch.rand(3, device=device)
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, {"rng": ckpt.RNG()})
        first = raw(torch.rand(100, device=device))
        assert raw(torch.rand(100, device=device)) != first
        cp.restore({"rng": ckpt.RNG()})
    assert raw(torch.rand(100, device=device)) == first


@on_each_device
@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int64"])
def test_every_bit_of_a_dtype_and_its_views_survives(tmp_path, device, name):
    def views(memory):
        a, b, c = memory.to(device).view(getattr(torch, name))
        return {"whole": a, "transposed": b.t(), "columns": c[:, 1::3]}

    shape = (3, 40, 64)
    saved = views(torch.randint(256, shape, dtype=torch.uint8))
    restored = views(torch.zeros(shape, dtype=torch.uint8))
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, saved)
        assert cp.restore(restored) == 1
    loaded = ckpt.load(tmp_path)
    for key, tensor in saved.items():
        assert loaded[key].dtype == tensor.dtype
        assert raw(restored[key]) == raw(loaded[key]) == raw(tensor)


@on_each_device
def test_check_names_a_tensor_written_before_the_fence(tmp_path, device):
    state = {name: torch.zeros(1024, device=device) for name in ("steady", "changed")}
    with ckpt.Checkpointer(tmp_path, check=True) as cp:
        cp.save(1, state, lazy=True)
        keep_busy(device)
        state["changed"][-1:].fill_(1)
        with pytest.raises(ckpt.Error, match="changed'") as caught:
            cp.fence()
    assert caught.value.code == "modified"
    assert "steady" not in str(caught.value)


def test_device_tensors_go_through_an_agents_registered_slots_and_back(tmp_path, monkeypatch):
    """On the double of libcuda, so it needs no GPU."""
    here = Path(__file__).resolve().parent
    double = here.parent / "double"  # in the GPU bundle
    if not double.is_dir():
        double = Path(os.environ["CKPT_BUILD"], "tests/device/double")

    def trainer(action, status):
        settings = {"CKPT_AGENT": cluster.socket_of("node0"), "LD_LIBRARY_PATH": str(double)}
        command = [sys.executable, here / "double_trainer.py", action, tmp_path]
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with local_cluster(1, slots=2, memory="64MiB") as cluster:
        saved = trainer("save", -signal.SIGKILL)
        restored = trainer("restore", 0)
    assert (saved["registrations"], saved["unregistrations"]) == (2, 0)  # each slot, once
    assert saved["queued_to_host_bytes"] == saved["steps"] * saved["bytes"]
    assert saved["ckpt_blocking_copies"] == saved["refusals"] == restored["refusals"] == 0
    assert (restored["step"], restored["level"]) == (saved["steps"], "memory")
    assert restored["equal"]
    assert not list(tmp_path.glob("objects/*.part"))
