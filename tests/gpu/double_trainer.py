"""A trainer whose tensor is on the test double of libcuda, where PyTorch cannot go.

`double_trainer.py save ROOT` saves some steps and is killed. `restore ROOT` reads the last back.
Both print a line of JSON.
"""

import ctypes as c
import json
import os
import signal
import sys

import numpy as np

import ckpt
from ckpt import _native
from ckpt._native import lib

BYTES = 3 * 2**20 + 12
STEPS = 6
COUNTS = ("queued_to_host_bytes", "blocking_copies", "registrations", "unregistrations")
COUNTS += ("live_handles", "refusals", "injected_failures", "staged_copies", "blocking_events")

double = c.CDLL("libcuda.so.1")


class Counts(c.Structure):
    _fields_ = tuple((name, c.c_uint64) for name in COUNTS)


class Tensor(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        *((name, c.c_void_p) for name in ("data", "shape", "strides", "logical", "offset", "path")),
        ("path_bytes", c.c_size_t),
        *(
            (name, c.c_int32)
            for name in ("ndim", "dtype", "placement", "origin", "flags", "device")
        ),
    )


def driver(name, version, *arguments):
    address = c.c_void_p()
    double.cuGetProcAddress(name.encode(), c.byref(address), version, c.c_uint64(0))
    assert c.CFUNCTYPE(c.c_int)(address.value)(*arguments) == 0, name


def counts():
    found = c.CFUNCTYPE(Counts)(c.c_void_p.in_dll(double, "cuda_double_hooks").value)()
    return {name: getattr(found, name) for name in COUNTS}


def state_on_device():
    context, data, shape = c.c_void_p(), c.c_void_p(), c.c_int64(BYTES)
    driver("cuInit", 2000, 0)
    driver("cuDevicePrimaryCtxRetain", 7000, c.byref(context), 0)
    driver("cuCtxPushCurrent", 4000, context)
    driver("cuMemAlloc", 3020, c.byref(data), c.c_size_t(BYTES))
    tensor = Tensor(b"w", data, c.addressof(shape), ndim=1, dtype=lib.ckpt_dtype(b"uint8"))
    tensor.flags = _native.CUDA | _native.LAZY
    state = lib.ckpt_state_new()
    lib.ckpt_state_add_tensors(state, c.byref(tensor), 1)
    return state, data


def contents(step):
    return np.random.default_rng(step).integers(256, size=BYTES, dtype=np.uint8)


def copy(name, to, source):
    driver(name, 3020, to, source, c.c_size_t(BYTES), None)
    driver("cuCtxSynchronize", 2000)


def save(handle, state, data):
    """`ckpt_blocking_copies` leaves out this program's own copies, of unregistered arrays."""
    memory = _native.LEVELS.index("memory")
    options = _native.SaveOptions(c.sizeof(_native.SaveOptions), None, 0, memory, memory)
    blocking = 0
    for step in range(1, STEPS + 1):
        new, ticket = contents(step), c.c_void_p()
        copy("cuMemcpyHtoDAsync", data, c.c_void_p(new.ctypes.data))
        before = counts()["blocking_copies"]
        lib.ckpt_save(handle, step, state, c.byref(options), c.byref(ticket))
        lib.ckpt_fence(handle, None, 0)
        driver("cuMemsetD8Async", 3020, data, 0, c.c_size_t(BYTES), None)  # training goes on
        assert ckpt.Ticket(ticket, step).wait("memory", timeout=120) == step
        blocking += counts()["blocking_copies"] - before
    report = {"steps": STEPS, "bytes": BYTES, "ckpt_blocking_copies": blocking}
    print(json.dumps(report | counts()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def restore(handle, state, data):
    done, found = _native.Restored(c.sizeof(_native.Restored)), np.zeros(BYTES, np.uint8)
    code = lib.ckpt_restore(handle, c.c_void_p(state), None, c.byref(done))
    assert code == 0, lib.ckpt_last_error()
    copy("cuMemcpyDtoHAsync", c.c_void_p(found.ctypes.data), data)
    equal = np.array_equal(found, contents(done.step))
    report = {"step": done.step, "level": _native.LEVELS[done.level], "equal": equal}
    print(json.dumps(report | counts()))
    lib.ckpt_close(handle, _native.NONE)


if __name__ == "__main__":
    checkpointer = c.c_void_p()
    lib.ckpt_open(sys.argv[2].encode(), None, c.byref(checkpointer))
    {"save": save, "restore": restore}[sys.argv[1]](checkpointer, *state_on_device())
