"""Gives dcp.load what it asks for."""

import ctypes as c
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem

from ckpt import _arguments, _native, _paths, _tensors
from ckpt._claims import Claims
from ckpt._errors import CheckpointWarning, Error
from ckpt._markers import Shard
from ckpt._native import NONE, REPLICATED
from ckpt._source import Entry, Source, is_run, opened_source
from ckpt.dcp import _objects
from ckpt.dcp._run import group_for, note_step, root_of, run_at
from ckpt.dcp._writer import StorageWriter, finished


def _form_of(entry: Entry) -> Any:
    if entry.dtype is None:
        return md.BytesStorageMetadata()
    size = torch.Size(entry.shape)
    # As one chunk, so that DCP asks for each of a rank's shards whole, however they were saved.
    whole = md.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
    return md.TensorStorageMetadata(
        md.TensorProperties(_tensors.torch_dtype(entry.dtype)), size, [whole]
    )


def _place_of(entry: Entry) -> tuple[Any, ...]:
    steps = _paths.without_objects(entry.path)
    return tuple(step.index if type(step) is _paths.Position else str(step) for step in steps)


class _Reading:
    """One plan's items, bound to a source. The planner hears of them once all are read."""

    def __init__(self, items: list[ReadItem], planner: LoadPlanner, allow_pickle: bool) -> None:
        self._items, self._planner, self._allow_pickle = items, planner, allow_pickle
        self._values: list[tuple[ReadItem, Any]] = []
        self._tensors: list[tuple[ReadItem, Any, Any]] = []

    def bind(self, source: Source, views: _tensors.Views) -> None:
        self._values, self._tensors = [], []
        for item in self._items:
            entry = source.named(name := item.storage_index.fqn)
            if item.type == LoadItemType.BYTE_IO:
                stream = _objects.for_planner(name, source.value(entry), self._allow_pickle)
                self._values.append((item, stream))
                continue
            target = self._planner.resolve_tensor(item).detach()
            dtype = _tensors.torch_dtype(str(entry.dtype))
            # DCP casts.
            fits = (
                type(target) is torch.Tensor
                and target.dtype == dtype
                and (target.is_cpu or target.is_cuda)
            )
            into = target if fits else torch.empty(target.shape, dtype=dtype, device="cpu")
            box = Shard(into, entry.shape, item.storage_offsets) if entry.shape else into
            views.add(name, b"", box, REPLICATED, 0)
            self._tensors.append((item, target, into))

    def hand_over(self) -> None:
        for item, target, into in self._tensors:
            if into is not target:
                target.copy_(into)
            torch.autograd.graph.increment_version(target)
            self._planner.commit_tensor(item, target)
        for item, stream in self._values:
            self._planner.load_bytes(item, stream)


class StorageReader(storage.StorageReader):
    """Reads `step`, or else the latest, of a run or of any checkpoint that ckpt reads.

    With `resume`, it opens the run as its trainer, and so finds what only the agents have. That is
    the default if CKPT_AGENT is set.
    """

    __module__ = "ckpt.dcp"

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        step: int | None = None,
        resume: bool | None = None,
        group: Any = None,
        no_dist: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        _arguments.optional_step(step)
        self.root = root_of(root)
        self.step = step
        self.loaded: int | None = None  # the step that the last load has read
        self.level: str | None = None  # the farthest that it has read
        self._resume, self._allow_pickle = resume, allow_pickle
        self._group, self._no_dist = group, no_dist
        self._found, self._resumes = 0, False

    @property
    def checkpoint_id(self) -> str:
        return self.root

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return StorageWriter.validate_checkpoint_id(checkpoint_id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self.root = root_of(checkpoint_id)

    def _should_resume(self) -> bool:
        """Another tool's checkpoint must not be made a run."""
        if not (bool(os.environ.get("CKPT_AGENT")) if self._resume is None else self._resume):
            return False
        return is_run(self.root)

    def _through_the_run(self, step: int | None, bind: Callable[[Claims], None]) -> int | None:
        run = run_at(self.root, group_for(self._group, self._no_dist), None)
        size = c.sizeof(_native.RestoreOptions)
        options = _native.RestoreOptions(size, None, _arguments.optional_step(step), False, False)
        with run.checkpointer._lock:
            done = run.checkpointer._read(bind, options)
            if done.step == NONE:
                return None
            if missing := _native.texts_of(done.missing):
                raise Error(f"{missing[0]!r} is per-rank state of another world size", "mismatch")
            for message in _native.texts_of(done.warnings):
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            self.level = _native.LEVELS[done.level]
            return int(done.step)

    def _look(self, use: Callable[[Source], None]) -> int | None:
        self._resumes = self._should_resume()
        if self._resumes:
            return self._through_the_run(self.step, lambda claims: use(claims.source))
        try:
            with opened_source(self.root, self.step) as source:
                use(source)
                return source.step
        except Error as error:
            if error.code != "not_found" or self.step is not None:
                raise
            return None

    def latest(self) -> int | None:
        """The step that a load would read, or None if nothing was ever saved."""
        return self._look(lambda _source: None)

    def read_metadata(self) -> md.Metadata:  # with **kwargs, DCP would try it twice
        entries: list[Entry] = []

        def note(source: Source) -> None:
            entries[:] = map(source.entry, range(len(source.names)))

        try:
            if (step := self._look(note)) is None:
                raise Error(
                    f"{self.root} has no committed step, and is no other checkpoint", "not_found"
                )
        except Error as error:
            if torch.__version__ < "2.13":  # its DCP may say only "metadata is None"
                warnings.warn(str(error), CheckpointWarning, stacklevel=2)
            raise
        self._found = step
        forms = {entry.name: _form_of(entry) for entry in entries}
        return md.Metadata(forms, planner_data={entry.name: _place_of(entry) for entry in entries})

    def set_up_storage_reader(
        self, metadata: md.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """All that it needs, it has found with the metadata."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._found)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """A run that is still saving may have shown the ranks different steps."""
        return [dataclasses.replace(plan, storage_data=self._found) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        reading, step = _Reading(plan.items, planner, self._allow_pickle), plan.storage_data
        views = [_tensors.Views(restoring=True)]

        def bind(claims: Claims) -> None:
            reading.bind(claims.source, claims.views)
            claims.submit()
            views[0] = claims.views

        if self._resumes:
            self._through_the_run(step, bind)
        else:
            with opened_source(self.root, step) as source:
                reading.bind(source, views[0])
                source.read(views[0])
            self.level = "store"
        views[0].copy_back()
        reading.hand_over()
        self.loaded = step
        note_step(self.root, step)
        return finished(None)
