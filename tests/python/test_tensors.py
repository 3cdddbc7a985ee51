"""Bare tensors: dtypes, views and ties."""

import ml_dtypes
import numpy as np
import pytest
import torch
from training import bits, restore, save

import ckpt

QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
TORCH_DTYPES = sorted(
    {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)} - set(QUANTIZED),
    key=str,
)


def stored_bytes(root):
    return sum(path.stat().st_size for path in root.glob("objects/*.part"))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype_keeps_its_bits(tmp_path):
    raw = {
        str(dtype): torch.randint(0, 2 if dtype is torch.bool else 256, (3, 32), dtype=torch.uint8)
        for dtype in TORCH_DTYPES
    }
    save(tmp_path, {str(dtype): raw[str(dtype)].view(dtype) for dtype in TORCH_DTYPES})
    into = {str(d): torch.zeros(3, 32, dtype=torch.uint8).view(d) for d in TORCH_DTYPES}
    restore(tmp_path, into)
    loaded = ckpt.load(tmp_path)
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2} <= set(TORCH_DTYPES)
    for dtype in TORCH_DTYPES:
        for got in (into[str(dtype)], loaded[str(dtype)]):
            assert got.dtype is dtype
            assert torch.equal(got.view(torch.uint8), raw[str(dtype)])


def test_every_numpy_dtype_keeps_its_bits(tmp_path):
    numbers = [*"?bBhHiIlLefdgFDG", ">f4", ">i8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    others = ["M8[ns]", "m8[s]", "U3", "S3", ml_dtypes.int4, [("a", "i4"), ("b", "f8", (2,))]]
    arrays = {str(i): np.arange(6).reshape(2, 3).astype(d) for i, d in enumerate(numbers + others)}
    save(tmp_path, arrays)
    originals = {name: np.zeros_like(array) for name, array in arrays.items()}
    restore(tmp_path, dict(originals))
    loaded = ckpt.load(tmp_path)
    for name, array in arrays.items():
        assert originals[name].dtype == array.dtype
        assert originals[name].tobytes() == array.tobytes()
        assert isinstance(loaded[name], np.ndarray)
        assert loaded[name].astype(array.dtype).tobytes() == array.tobytes()


def test_awkward_numbers_and_shapes_survive(tmp_path):
    state = {
        "master": torch.tensor([1 + 2**-20]),
        "count": torch.tensor(2**53 + 1),
        "nan": torch.tensor([0x7FC00123, -(2**31)], dtype=torch.int32).view(torch.float32),
        "empty": torch.zeros(0, 4),
    }
    save(tmp_path, state)
    into = {name: torch.ones_like(tensor) for name, tensor in state.items()}
    restore(tmp_path, into)
    for got in (into, ckpt.load(tmp_path)):
        assert {name: bits(t) for name, t in got.items()} == {n: bits(t) for n, t in state.items()}


VIEWS = {
    "transposed": lambda t: t.permute(2, 0, 1),
    "stepped": lambda t: t[::2, 1:, ::3],
    "column": lambda t: t[:, 2],
    "broadcast": lambda t: t[0, :1].expand(5, -1),
    "conjugate": lambda t: torch.view_as_complex(t.view(4, 3, 5, 2)).conj(),
    "negated": lambda t: torch.view_as_complex(t.view(4, 3, 5, 2)).conj().imag,
}


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_saves_its_values_and_restores_only_its_own_elements(tmp_path, kind):
    base = torch.arange(1.0, 121).reshape(4, 5, 6)
    view = VIEWS[kind](base)
    save(tmp_path, {"v": view})
    assert bits(ckpt.load(tmp_path)["v"]) == bits(view)
    blank = torch.zeros_like(base)
    restore(tmp_path, {"v": VIEWS[kind](blank)})
    assert bits(VIEWS[kind](blank)) == bits(view)
    written = blank != 0
    assert torch.equal(blank[written], base[written])
    assert written.sum() <= view.numel() * (2 if view.is_complex() else 1)


def test_numpy_views_with_negative_and_odd_strides(tmp_path):
    def views(grid, records):
        return {"flipped": grid[::-1, ::-2], "field": records["b"]}

    records = np.zeros(4, [("a", "u1"), ("b", "f8")])
    records["b"] = [1, 2, 3, 4]
    state = views(np.arange(20.0).reshape(4, 5), records)
    save(tmp_path, state)
    into = views(np.zeros((4, 5)), np.zeros_like(records))
    restore(tmp_path, into)
    for name, array in state.items():
        assert np.array_equal(into[name], array)
        assert np.array_equal(ckpt.load(tmp_path)[name], array)


def test_a_tie_is_stored_once_and_slices_store_only_their_own_bytes(tmp_path):
    flat, shared = torch.arange(1e6), torch.randn(50_000)
    save(tmp_path, {"a": shared, "b": shared.detach(), "x": flat[:10], "y": flat[10:20]})
    assert 200_000 < stored_bytes(tmp_path) < 202_000
    loaded = ckpt.load(tmp_path)
    assert loaded["a"] is loaded["b"]
    into = {"a": torch.zeros(50_000), "b": torch.zeros(50_000)}
    into |= {"x": torch.zeros(10), "y": torch.zeros(10)}
    restore(tmp_path, into)
    assert bits(into["a"]) == bits(into["b"]) == bits(shared)
    assert torch.cat([into["x"], into["y"]]).tolist() == list(range(20))


def test_two_different_tensors_are_not_restored_into_one(tmp_path):
    save(tmp_path, {"a": torch.ones(3), "b": torch.full((3,), 2.0), "c": torch.ones(3)})
    one = torch.zeros(3)
    with pytest.raises(ckpt.Error, match="'a' and 'b' are one tensor in the state"):
        restore(tmp_path, {"a": one, "b": one, "c": torch.zeros(3)})
    assert not one.any()
    restore(tmp_path, {"a": one, "b": torch.zeros(3), "c": one})
    assert one.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.empty(2, device="meta"), "device meta"),
        (lambda: np.array([object()]), "NumPy objects"),
        (lambda: np.ma.array([1, 2], mask=[0, 1]), "masks"),
        (lambda: torch.nn.parameter.UninitializedParameter(), "not yet initialised"),
    ],
)
def test_a_tensor_that_cannot_be_saved_is_named_and_the_next_save_works(tmp_path, make, cause):
    with ckpt.Checkpointer(tmp_path) as cp:
        with pytest.raises(ckpt.Error, match=f"step 1: 'deep.bad': .*{cause}"):
            cp.save(1, {"deep": {"bad": make(), "good": torch.ones(1)}})
        assert cp.save(2, {"good": torch.ones(1)}).wait() == 2


def test_a_read_only_array_is_refused(tmp_path):
    save(tmp_path, {"a": np.ones(2)})
    with pytest.raises(ckpt.Error, match="'a': the array is read-only"):
        restore(tmp_path, {"a": np.frombuffer(bytes(16))})


def test_shards_made_by_hand_restore_any_box(tmp_path):
    whole = torch.arange(24.0).reshape(4, 6)
    save(tmp_path, {"w": ckpt.Shard(whole, shape=(4, 6), offset=(0, 0))})
    part = torch.zeros(2, 3)
    restore(tmp_path, {"w": ckpt.Shard(part, shape=(4, 6), offset=(1, 2))})
    assert torch.equal(part, whole[1:3, 2:5])
    with pytest.raises(ckpt.Error, match="does not lie inside"):
        ckpt.Shard(part, shape=(4, 6), offset=(3, 0))
    with pytest.raises(ckpt.Error, match=r"'w'.*gap"):
        save(tmp_path, {"w": ckpt.Shard(part, shape=(4, 6), offset=(0, 0))})


def test_a_view_of_freed_storage_is_refused(tmp_path):
    view = torch.ones(1000)[16:]
    with ckpt.Checkpointer(tmp_path) as cp:
        cp.save(1, {"v": view})
        view.untyped_storage().resize_(0)
        with pytest.raises(ckpt.Error, match="'v': its storage has been freed"):
            cp.save(2, {"v": view})
