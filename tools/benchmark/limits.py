"""What the machine can do: copying and mapping memory, and direct disk I/O as fio measures it."""

import ctypes
import json
import mmap
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmark import files
from benchmark.settings import MIB, Settings
from benchmark.workload import Tensors, timed

# Block size and queue depth. The better one is the limit.
FIO_SETTINGS = (("1M", 32), ("4M", 8))
LARGEST_BLOCK = 4 * MIB


class Memcpy:
    """Copies the tensors into one host buffer, whose pages are already there, or `back` from it."""

    def __init__(self, settings: Settings, data: Tensors, back: bool = False) -> None:
        self._settings = settings
        on_gpu = settings.device != "cpu"
        self.name = f"copy {'from' if back else 'to'} pinned host memory" if on_gpu else "memcpy"
        sources = list(data.state.values())
        buffer = torch.zeros(len(sources), sources[0].numel(), pin_memory=on_gpu)
        self._pairs = list(zip(buffer, sources))
        if back and on_gpu:
            self._pairs = [(torch.empty_like(source), host) for host, source in self._pairs]

    def _copy_share(self, thread: int) -> None:
        for target, source in self._pairs[thread :: self._settings.threads]:
            ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)

    def _copy(self) -> None:
        if self._settings.device == "cpu":
            with ThreadPoolExecutor(self._settings.threads) as pool:
                list(pool.map(self._copy_share, range(self._settings.threads)))
        else:
            for target, source in self._pairs:
                target.copy_(source, non_blocking=True)

    def seconds(self) -> float:
        return timed(self._settings.device, self._copy)


class Mapping:
    """What a new process pays once to read shared memory that already exists."""

    def __init__(self, size_bytes: int) -> None:
        self._bytes = size_bytes
        # Not every build of Python has os.memfd_create.
        self._file = ctypes.CDLL(None, use_errno=True).memfd_create(b"limit", 0)
        if self._file < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        os.ftruncate(self._file, size_bytes)
        self._map(mmap.PROT_READ | mmap.PROT_WRITE)  # gives it its pages

    def _map(self, access: int) -> None:
        mmap.mmap(self._file, self._bytes, mmap.MAP_SHARED | mmap.MAP_POPULATE, access).close()

    def seconds(self) -> float:
        return timed("cpu", lambda: self._map(mmap.PROT_READ))

    def close(self) -> None:
        os.close(self._file)


class FioError(Exception):
    pass


def fio(settings: Settings, size_bytes: int, block: str, depth: int) -> tuple[float, float]:
    """Seconds to write and sync a new file of that size, and to read it back."""
    whole = -(-size_bytes // LARGEST_BLOCK) * LARGEST_BLOCK  # its times are scaled back
    if not shutil.which("fio"):
        raise FioError("fio is not installed")

    def run(direction: str, *extra: str) -> float:
        job = ["--name=limit", "--filename=fio.data", f"--size={whole}", *extra]
        engine = ["--ioengine=io_uring", "--direct=1", f"--bs={block}", f"--iodepth={depth}"]
        done = subprocess.run(
            ["fio", "--output-format=json", *job, f"--rw={direction}", *engine],
            cwd=settings.folder,
            # Huge pages, as ckpt's buffers have. They can double fio's rate.
            env=os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
            capture_output=True,
            text=True,
            timeout=600,
        )
        if done.returncode != 0:
            reason = (done.stderr or done.stdout).strip().partition("\n")[0]
            raise FioError(f"fio cannot use io_uring with O_DIRECT here: {reason}")
        result = json.loads(done.stdout[done.stdout.index("{") :])["jobs"][0][direction]
        if result["io_bytes"] != whole:
            raise FioError(f"fio moved {result['io_bytes']} of {whole} bytes")
        return max(int(result["runtime"]), 1) / 1000 * size_bytes / whole

    try:
        return run("write", "--end_fsync=1"), run("read")
    finally:
        (settings.folder / "fio.data").unlink(missing_ok=True)
        files.settle(settings.folder)
