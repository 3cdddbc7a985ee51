"""DCP's own calls, in one process, with ckpt's writer, reader and stager."""

import argparse
import io
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from cli_support import flip_a_bit, steps_of
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from training import frozen, small_model, train_step

import ckpt
from local_cluster import local_cluster

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture(autouse=True)
def closing():
    yield
    ckpt.dcp.close()


class App:
    """As PyTorch's tutorial has it."""

    def __init__(self, seed):
        self.model = small_model(seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def state_dict(self):
        return dict(zip(("model", "optim"), get_state_dict(self.model, self.optimizer)))

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )

    def train(self):
        torch.manual_seed(0)
        return train_step(self.model, self.optimizer)


def save_with(how, state, writer, optimizers=()):
    """Gives the wait for its end."""
    if how == "save":
        dcp.save(state, storage_writer=writer)
        return lambda: None
    stager = {"async_stager": ckpt.dcp.Stager(writer, optimizers)} if how == "staged" else {}
    return dcp.async_save(state, storage_writer=writer, **stager).result


def loaded(root, state, **options):
    dcp.load(state, storage_reader=ckpt.dcp.StorageReader(root, **options))
    return state


every_way = pytest.mark.parametrize("how", ["save", "async", "staged"])


@every_way
def test_each_save_is_a_step_that_holds_its_own_moment(root, how):
    app, moments = App(1), {}
    assert ckpt.dcp.StorageReader(root).latest() is None
    app.train()
    for step in (1, 2, 3):
        moments[step] = frozen(app.state_dict())
        wait = save_with(how, {"app": app}, ckpt.dcp.StorageWriter(root, keep=2), app.optimizer)
        app.train()  # changes the buffers at once, and then all else
        wait()
    assert steps_of(root) == [2, 3]
    assert len(list((root / "attempts").iterdir())) == 1
    assert frozen(loaded(root, {"app": App(2)}, step=2)["app"].state_dict()) == moments[2]
    resumed = loaded(root, {"app": App(3)})["app"]
    assert frozen(resumed.state_dict()) == moments[3]
    resumed.train()
    assert frozen(resumed.state_dict()) == frozen(app.state_dict())
    ckpt.dcp.close()
    save_with(how, {"app": app}, writer := ckpt.dcp.StorageWriter(root))()
    assert writer.committed == ckpt.dcp.StorageReader(root).latest() == 4


def test_after_a_load_of_an_earlier_step_saves_go_on_from_there(root):
    for step in (5, 10):
        dcp.save({"n": step}, storage_writer=ckpt.dcp.StorageWriter(root, step=step))
    ckpt.dcp.close()
    dcp.save(loaded(root, {"n": 0}, step=5), storage_writer=ckpt.dcp.StorageWriter(root))
    assert steps_of(root) == [5, 10, 6]


def test_a_checkpoint_that_cannot_be_read_does_not_pass_for_none(tmp_path):
    (tmp_path / "theirs/mp_rank_00").mkdir(parents=True)
    (tmp_path / "loop").symlink_to("loop")
    for name, words in (("theirs", "Megatron's files"), ("loop", "symbolic links")):
        with pytest.raises(ckpt.Error, match=words):
            ckpt.dcp.StorageReader(tmp_path / name).latest()


def test_only_what_the_optimizer_owns_is_lazy_and_a_fence_frees_it(root):
    app = App(1)
    app.train()
    writer = ckpt.dcp.StorageWriter(root)
    stager = ckpt.dcp.Stager(writer, [app.optimizer])
    eager, lazy = (batch.suffixes for batch in stager._describe(app.state_dict()).batches)
    assert {path[-1] for path in eager} == {
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
    }
    assert {("model", "0.weight"), ("optim", "state", "0.weight", "exp_avg")} < set(lazy)

    before = frozen(app.state_dict())
    saving = dcp.async_save({"app": app}, storage_writer=writer, async_stager=stager)
    stager.fence()
    app.model[0].weight.data += 1
    saving.result()
    assert frozen(loaded(root, {"app": App(2)})["app"].state_dict()) == before


@pytest.mark.parametrize("how", ["save", "staged"])
def test_all_that_dcp_takes_comes_back_as_dcps_own_reader_gives_it(root, tmp_path, how):
    def state(n):
        return {
            "bf16": torch.full((3, 2), n / 3, dtype=torch.bfloat16).T,
            "scalar": torch.tensor(2**53 + n),
            "empty": torch.zeros(0, 4),
            "nested": {
                1: [torch.ones(2) * n, {"deep": n}],
                "a.b": None,
                "list": [n, "x", (n, 0.5)],
            },
            "inside a tuple": (torch.ones(2) * n, OrderedDict(a=n)),
            "size": torch.Size([n]),
            "numpy": np.float32(n),
            "bytes": bytes([n]),
        }

    save_with(how, state(7), ckpt.dcp.StorageWriter(root))()
    dcp.save(state(7), checkpoint_id=tmp_path / "theirs")
    dcp.load(theirs := state(1), checkpoint_id=tmp_path / "theirs")
    assert frozen(loaded(root, state(1))) == frozen(theirs)
    assert frozen(ckpt.load(root)["bf16"]) == frozen(state(7)["bf16"])
    assert ckpt.load(root)["nested"]["list"] == [7, "x", (7, 0.5)]
    everything = _load_state_dict_from_keys(storage_reader=ckpt.dcp.StorageReader(root))
    assert frozen(everything) == frozen(
        _load_state_dict_from_keys(checkpoint_id=tmp_path / "theirs")
    )


@pytest.mark.parametrize("how", ["save", "staged"])
def test_an_object_that_only_a_pickle_holds_needs_leave_on_both_sides(root, how):
    state = {"args": argparse.Namespace(rate=0.1)}
    with pytest.raises((dcp.CheckpointException, ckpt.Error), match="'args'.*allow_pickle=True"):
        save_with(how, state, ckpt.dcp.StorageWriter(root))()
    save_with(how, state, ckpt.dcp.StorageWriter(root, allow_pickle=True))()
    with pytest.raises(dcp.CheckpointException, match="'args'.*allow_pickle=True"):
        loaded(root, {"args": None})
    assert loaded(root, {"args": None}, allow_pickle=True) == state
    assert isinstance(ckpt.load(root)["args"], ckpt.Record)


def test_planners_rename_cast_and_skip_as_they_do_with_dcps_own(root):
    class Halving(dcp.DefaultSavePlanner):
        def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
            renamed = {"old." + key: value for key, value in state_dict.items()}
            super().set_up_planner(renamed, storage_meta, is_coordinator)

        def transform_object(self, write_item, object):
            return object / 2 if torch.is_tensor(object) else io.BytesIO(b"raw")

    writer = ckpt.dcp.StorageWriter(root, allow_pickle=True)
    dcp.save({"w": torch.full((4,), 3.0), "n": 1}, storage_writer=writer, planner=Halving())
    state = {"old.w": torch.zeros(4, dtype=torch.float16), "new": torch.ones(1)}
    with pytest.raises(dcp.CheckpointException, match="Missing key.*new"):
        loaded(root, state)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, storage_reader=ckpt.dcp.StorageReader(root), planner=partial)
    assert frozen(state["old.w"]) == frozen(torch.full((4,), 1.5, dtype=torch.float16))


def test_a_cached_plan_and_a_checkpoint_id_for_each_step_work(tmp_path):
    writer, reader = ckpt.dcp.StorageWriter(tmp_path), ckpt.dcp.StorageReader(tmp_path)
    for step in (1, 2, 3):
        planner = type("Caching", (dcp.DefaultSavePlanner,), {})(enable_plan_caching=True)
        state = {"w": torch.full((2,), step)}
        dcp.save(state, checkpoint_id=tmp_path / str(step), storage_writer=writer, planner=planner)
    for step in (1, 2, 3):
        dcp.load(state, checkpoint_id=tmp_path / str(step), storage_reader=reader)
        assert state["w"].tolist() == [step, step]


def test_it_reads_dcps_folders_and_a_checkpointers_runs_and_they_read_its(root, tmp_path):
    (app := App(1)).train()
    dcp.save({"app": app}, checkpoint_id=tmp_path / "old")
    moved = loaded(tmp_path / "old", {"app": App(2)}, resume=True)["app"]
    assert frozen(moved.state_dict()) == frozen(app.state_dict())
    assert not (tmp_path / "old/run.ckpt").exists()

    dcp.save(app.state_dict(), storage_writer=ckpt.dcp.StorageWriter(root, step=7))
    ckpt.dcp.close()
    with ckpt.Checkpointer(root) as cp:
        other = App(3)
        assert cp.restore({"model": other.model, "optim": other.optimizer}) == 7
        assert frozen(other.state_dict()) == frozen(app.state_dict())
        cp.save(8, {"model": app.model, "extra": {"best": 0.5}})
    state = loaded(root, {"model": small_model(4), "extra": {"best": 0.0}})
    assert (frozen(state["model"]), state["extra"]) == (frozen(app.model), {"best": 0.5})


def test_a_flipped_bit_is_an_error_that_names_the_tensor(root):
    dcp.save({"w": torch.ones(100)}, storage_writer=ckpt.dcp.StorageWriter(root))
    flip_a_bit(next(root.glob("objects/*.part")))
    with pytest.raises(dcp.CheckpointException, match="fails its checksum.*'w'"):
        loaded(root, {"w": torch.zeros(100)})


def test_with_an_agent_a_save_can_stay_in_memory_and_be_loaded_from_there(root, monkeypatch):
    with local_cluster(1, parity=0, memory="64MiB") as cluster:
        monkeypatch.setenv("CKPT_AGENT", cluster.socket_of("node0"))
        reader = ckpt.dcp.StorageReader(root)
        assert reader.latest() is None
        dcp.save({"w": torch.ones(3)}, storage_writer=ckpt.dcp.StorageWriter(root))
        writer = ckpt.dcp.StorageWriter(root, wait="memory", level="memory")
        dcp.save({"w": torch.ones(3) * 2}, storage_writer=writer)
        assert loaded(root, {"w": torch.zeros(3)}, resume=False)["w"].tolist() == [1] * 3
        ckpt.dcp.close()
        dcp.load(state := {"w": torch.zeros(3)}, storage_reader=reader)
        assert (state["w"].tolist(), reader.loaded, reader.level) == ([2] * 3, 2, "memory")
        dcp.save(state, storage_writer=ckpt.dcp.StorageWriter(root, keep=5))
        ckpt.dcp.close()
    assert steps_of(root) == [1, 3]


def test_a_stager_with_anything_but_its_own_writer_is_an_error(root, tmp_path):
    writer = ckpt.dcp.StorageWriter(root)
    for words, arguments in (
        ("needs its own writer", {"checkpoint_id": tmp_path / "other"}),
        ("pass that writer", {"storage_writer": ckpt.dcp.StorageWriter(root)}),
        (
            "without the Own",
            {"storage_writer": writer, "planner": type("Own", (dcp.DefaultSavePlanner,), {})()},
        ),
        ("no checkpoint_id", {"storage_writer": writer, "checkpoint_id": tmp_path / "other"}),
    ):
        saving = dcp.async_save({"n": 1}, async_stager=ckpt.dcp.Stager(writer), **arguments)
        with pytest.raises(dcp.CheckpointException, match=words):
            saving.result()
    assert not (tmp_path / "other/.metadata").exists()


def test_a_pytorch_that_swallows_the_readers_error_gets_it_as_a_warning(root, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    with pytest.warns(Warning, match="no committed step"), pytest.raises(dcp.CheckpointException):
        loaded(root, {"n": 0})


def test_wrong_options_and_an_empty_root_are_named(root):
    for options, words in (
        ({"kep": 3}, "no option 'kep'; did you mean 'keep'"),
        ({"wait": "ram"}, "no level 'ram'"),
        ({"level": "memory"}, "pass wait='memory' too"),
    ):
        with pytest.raises(ckpt.Error, match=words):
            ckpt.dcp.StorageWriter(root, **options)
    with pytest.raises(dcp.CheckpointException, match="has no committed step"):
        loaded(root, {"n": 0})
    with pytest.raises(dcp.CheckpointException, match="needs an agent"):
        dcp.save({"n": 0}, storage_writer=ckpt.dcp.StorageWriter(root, wait="peers"))
