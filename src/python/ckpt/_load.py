"""Reading a whole checkpoint, with no model and no process group."""

import ctypes as c
import os
from typing import Any

from ckpt import _arguments, _tensors
from ckpt._native import NONE, REPLICATED, lib
from ckpt._source import Entry, Source, tree_of


def load(
    source: str | os.PathLike[str], *, step: int | None = None, rank: int | None = None
) -> dict[Any, Any]:
    """Returns a step's whole tree, as nested dicts of unsharded CPU tensors and plain values.

    `step` defaults to the latest. Per-rank entries and buffers are those of `rank`, or by default
    of the lowest rank that has them. Damage is an error: there is no fallback.
    """
    handle = c.c_void_p()
    lib.ckpt_source_open(
        _arguments.path("source", source),
        _arguments.optional_step(step),
        NONE if rank is None else _arguments.whole("rank", rank),
        c.byref(handle),
    )
    try:
        saved = Source(handle)
        views = _tensors.Views(restoring=True)
        tensors: dict[str, Any] = {}

        def leaf(entry: Entry) -> Any:
            if entry.dtype is None:
                return saved.value(entry)
            key = entry.tied_to or entry.name
            if key not in tensors:
                tensors[key] = _tensors.allocate(entry.name, entry.dtype, entry.shape, entry.origin)
                views.add(entry.name, b"", tensors[key], REPLICATED, 0)
            return tensors[key]

        tree: dict[Any, Any] = tree_of(map(saved.entry, range(len(saved.names)))).build(leaf)
        views.pass_to(lib.ckpt_source_read, handle)
        return tree
    finally:
        lib.ckpt_source_free(handle)
