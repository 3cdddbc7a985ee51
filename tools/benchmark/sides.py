"""ckpt and its peers behind one interface. A finished save has synced its files and directory."""

import importlib
import importlib.util
import os
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import staging, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

import ckpt
from benchmark import files
from benchmark.report import Report
from benchmark.settings import MIB, Settings, Size
from benchmark.workload import State, Tensors, timed
from local_cluster import Cluster, local_cluster

CKPT = "ckpt"
DCP = "dcp.save"
DCP_ASYNC = "dcp.async_save, default"
DCP_REUSED = "dcp.async_save, reused stager"
DCP_BACKGROUND = "dcp.async_save, staging in a thread"

HAVE_SAFETENSORS = importlib.util.find_spec("safetensors") is not None
HAVE_STAGER = hasattr(staging, "DefaultStager")


class Side(ABC):
    def __init__(self, name: str, settings: Settings, loader: str = "") -> None:
        self.name = name
        self.loader = loader or name
        self.settings = settings
        self.folder = settings.folder / re.sub(r"\W+", "-", name)
        self.folder.mkdir()

    @abstractmethod
    def start(self, state: State) -> None:
        """The call that the training loop makes."""

    def fence(self) -> None:
        """Returns when the state may change again."""
        return None

    def finish(self) -> bool:
        """Returns when the save is durable, or False if it was skipped."""
        return True

    @abstractmethod
    def restore(self, state: State) -> None:
        """Fills the tensors in place, from the last save."""

    def clear(self) -> None:
        """Deletes earlier saves, and waits for that to end."""
        files.empty(self.folder)

    def close(self) -> None:
        shutil.rmtree(self.folder)
        files.settle(self.settings.folder)


def timed_save(side: Side, state: State) -> float | None:
    """Until it is durable. None if it was skipped."""
    durable = False

    def save() -> None:
        nonlocal durable
        side.start(state)
        side.fence()
        durable = side.finish()

    seconds = timed(side.settings.device, save)
    return seconds if durable else None


def checked_restore(side: Side, data: Tensors, report: Report) -> float:
    targets = data.blank_targets()
    seconds = timed(side.settings.device, lambda: side.restore(targets))
    data.check_targets(data.version, side.name)
    report.restores_checked += 1
    return seconds


def one_agent(size: Size) -> AbstractContextManager[Cluster]:
    """With two slots, as many as the embedded engine has."""
    return local_cluster(1, slots=2, memory=2 * size.bytes + 128 * MIB)


def reached(ticket: ckpt.Ticket, level: str) -> bool:
    """Waits for the level. False if the save was skipped on its way there."""
    return not ticket.skipped and ticket.wait(level) == ticket.step and not ticket.skipped


def dcp_stager(device: str, in_thread: bool) -> Any:
    """One that keeps its buffers."""
    on_gpu = device != "cpu"
    options = staging.StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,
        use_async_staging=in_thread,
        use_non_blocking_copy=on_gpu,
    )
    stager: Any = staging.DefaultStager(options)
    if torch.__version__.startswith("2.11."):  # it closes this after one use, and fails in the next
        stager._state_dict_stager.close = lambda: None
    return stager


def open_run(
    settings: Settings, root: Path, cluster: Cluster | None, **options: Any
) -> ckpt.Checkpointer:
    """Through the cluster's first agent, or embedded."""
    os.environ["CKPT_AGENT"] = cluster.socket_of(cluster.nodes[0]) if cluster else ""
    try:
        return ckpt.Checkpointer(root, **{"threads": settings.threads, **options})
    finally:
        del os.environ["CKPT_AGENT"]


class Ckpt(Side):
    def __init__(
        self,
        settings: Settings,
        name: str = CKPT,
        lazy: bool | None = True,
        cluster: Cluster | None = None,
    ) -> None:
        super().__init__(name, settings)
        # With no `keep`, nothing is deleted in the background of another side's turn.
        self._checkpointer = open_run(settings, self.folder, cluster)
        self._lazy = lazy
        self._step = 0

    def start(self, state: State) -> None:
        self._step += 1
        self._ticket = self._checkpointer.save(self._step, state, lazy=self._lazy)

    def fence(self) -> None:
        self._checkpointer.fence()

    def finish(self) -> bool:
        return reached(self._ticket, "store")

    def restore(self, state: State) -> None:
        self._checkpointer.restore(state, step=self._step)

    def clear(self) -> None:
        if shutil.which("ckpt"):
            command = ["ckpt", "gc", "--keep=1", str(self.folder)]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
        files.settle(self.folder)

    def close(self) -> None:
        self._checkpointer.close()
        super().close()


class TorchSave(Side):
    def __init__(self, settings: Settings) -> None:
        super().__init__("torch.save", settings, "torch.load")
        self._path = self.folder / "state.pt"

    def start(self, state: State) -> None:
        torch.save(state, self._path)
        files.fsync(self._path, self.folder)

    def restore(self, state: State) -> None:
        # Mapping the file spares it a second copy in fresh memory.
        saved = torch.load(self._path, map_location="cpu", mmap=True, weights_only=True)
        for name, tensor in state.items():
            tensor.copy_(saved[name])


class Safetensors(Side):
    def __init__(self, settings: Settings) -> None:
        super().__init__("safetensors", settings)
        self._path = self.folder / "state.safetensors"
        self._library = importlib.import_module("safetensors.torch")

    def start(self, state: State) -> None:
        self._library.save_file(state, self._path)
        files.fsync(self._path, self.folder)

    def restore(self, state: State) -> None:
        saved = self._library.load_file(self._path)
        for name, tensor in state.items():
            tensor.copy_(saved[name])


class Dcp(Side):
    def __init__(self, settings: Settings, name: str = DCP, loader: str = "dcp.load") -> None:
        super().__init__(name, settings, loader)

    def _writer(self) -> FileSystemWriter:
        return FileSystemWriter(self.folder, sync_files=True, thread_count=self.settings.threads)

    def start(self, state: State) -> None:
        state_dict_saver.save(state, storage_writer=self._writer())

    def finish(self) -> bool:
        files.fsync(self.folder)
        return True

    def restore(self, state: State) -> None:
        state_dict_loader.load(state, storage_reader=FileSystemReader(self.folder))


class DcpAsync(Dcp):
    """`name` chooses how it stages: DCP_ASYNC, DCP_REUSED or DCP_BACKGROUND."""

    def __init__(self, settings: Settings, name: str) -> None:
        super().__init__(settings, name, "dcp.load of async_save")
        self._options: dict[str, Any] = {}
        if name != DCP_ASYNC:
            self._options["async_stager"] = dcp_stager(settings.device, name == DCP_BACKGROUND)

    def start(self, state: State) -> None:
        self._pending: Any = state_dict_saver.async_save(
            state, storage_writer=self._writer(), **self._options
        )

    def fence(self) -> None:
        if not isinstance(self._pending, Future):
            self._pending.staging_completion.result()

    def finish(self) -> bool:
        getattr(self._pending, "upload_completion", self._pending).result()
        return super().finish()

    def close(self) -> None:
        for stager in self._options.values():
            stager.close()
        super().close()
