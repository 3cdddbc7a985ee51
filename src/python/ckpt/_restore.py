"""Binds a live state to a saved step, in two phases: first ask, then, once all is read, apply."""

import functools
import sys
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from ckpt import _paths
from ckpt._claims import Claims
from ckpt._markers import PerRank
from ckpt._merge import Merger, detached, rebuild_tuple
from ckpt._paths import OBJECT, Path, Position
from ckpt._restore_optimizer import OptimizerRestore
from ckpt._rng import RNG
from ckpt._source import Node, tree_of
from ckpt._tensors import is_dtensor, is_tensor, is_torch_type
from ckpt._walk import Walk, steps_of

# Gives what belongs at a place in the state from now on.
Finish = Callable[[], Any]


class Binding:
    """Live tensors are matched by name, in libckpt. All else is matched here, by its path."""

    def __init__(self, state: Any, walk: Walk, claims: Claims, rank: int, strict: bool) -> None:
        self.warnings: list[str] = []
        self._walk = walk
        self._claims = claims
        self._rank = rank
        self._merger = Merger(exact=strict)
        self._last: list[Finish] = []  # after every object has loaded
        self._tensors: list[Any] = []

        paths, names = walk.names()
        self._value_names = {
            plain.path: name
            for plain, name in zip(walk.values, names[len(paths) - len(walk.values) :], strict=True)
        }
        matched = self._ask_for_tensors(names)
        source = claims.source
        rest = [source.entry(i) for i, name in enumerate(source.names) if name not in matched]
        # A value that C or C++ saved has only a name.
        self._unplaced = {entry.name: entry for entry in rest if entry.path == (entry.name,)}
        for name in self._unplaced.keys() - self._value_names.values():
            del self._unplaced[name]
        tree = tree_of(entry for entry in rest if entry.name not in self._unplaced)
        self._finish = self._container((), state, tree, growing=False)
        claims.submit()

    def apply(self) -> None:
        self._claims.views.copy_back()
        if self._tensors:
            # So that autograd and caches notice the writes.
            sys.modules["torch"].autograd.graph.increment_version(self._tensors)
        self._finish()
        for finish in self._last:
            finish()

    def _ask_for_tensors(self, names: list[str]) -> set[str]:
        matched, at = set(), 0
        optimizers = [(*path, OBJECT) for path in self._walk.optimizers]
        for batch in self._walk.batches:
            its_names, at = names[at : at + len(batch.tensors)], at + len(batch.tensors)
            if any(batch.prefix[: len(inside)] == inside for inside in optimizers):
                continue
            matched.update(its_names)
            for name, tensor in zip(its_names, batch.tensors, strict=True):
                self._claims.fill(name, tensor, batch.placement)
            self._tensors += [
                tensor._local_tensor if is_dtensor(tensor) else tensor
                for tensor in batch.tensors
                if is_torch_type(type(tensor))
            ]
        return matched

    def _bind(self, path: Path, live: Any, saved: Node | None, growing: bool) -> Finish | None:
        """None if the place keeps what it has. Where `growing`, saved tensors may be added."""
        if is_tensor(live):
            return None
        if isinstance(live, PerRank):
            return self._per_rank(live, self._bind(path, live.value, saved, growing))
        if isinstance(live, RNG):
            self._rng(path, live, saved)
            return None
        if path in self._walk.modules:
            return self._module(path, live, saved or Node())
        if path in self._walk.optimizers:
            self._optimizer(path, live, saved or Node())
            return None
        if path in self._walk.objects:
            return self._object(path, live, saved)
        if path in self._value_names:
            return self._plain(path, live, saved)
        return self._container(path, live, saved or Node(), growing)

    @staticmethod
    def _per_rank(live: PerRank, inner: Finish | None) -> Finish:
        def finish() -> PerRank:
            if inner:
                live.value = inner()
            return live

        return finish

    def _plain(self, path: Path, live: Any, saved: Node | None) -> Finish | None:
        name = self._value_names[path]
        saved = Node(self._unplaced[name]) if name in self._unplaced else saved
        if saved is None:
            self._claims.miss(name)
            return None
        if not self._claims.can_have(saved):
            return None
        value = self._claims.build(saved)
        return lambda: self._merger.merge(live, value)

    def _rng(self, path: Path, live: RNG, saved: Node | None) -> None:
        name = _paths.name_of(path)
        entry = saved.entry if saved else None
        if entry is None or entry.dtype:
            self._claims.miss(name)
            return
        source = self._claims.source
        self._claims.take(entry)
        state = source.value(entry)
        if not live._fits(state):
            self._claims.refuse(f"{name!r} was not saved by an RNG with the same generators")
        elif self._claims.resized:
            salt = source.value_bytes(entry) + f" {source.step} {self._rank} ".encode()
            self._last.append(lambda: live._reseed(state, salt))
            self.warnings.append(
                f"{name!r} was saved on a world size of {source.world_size}, so each rank's random "
                "generators are reseeded, and will not repeat the numbers of an unbroken run"
            )
        else:
            self._last.append(lambda: live._load(state))

    def _module(self, path: Path, live: Any, saved: Node) -> Finish:
        state = self._walk.modules[path]
        inner = {
            name: self._bind((*path, OBJECT, name), detached(item), saved.children.get(name), True)
            for name, item in state.others.items()
        }

        def finish() -> Any:
            state.finish_restore({name: made() for name, made in inner.items() if made})
            return live

        return finish

    def _optimizer(self, path: Path, live: Any, saved: Node) -> None:
        restore = OptimizerRestore(self._walk.optimizers[path], saved, self._claims)
        self._last.append(restore.apply)
        for its_path, (other, _) in self._walk.objects.items():
            if restore.reordered and getattr(other, "optimizer", None) is live:
                self._claims.refuse(
                    f"the groups of {_paths.name_of(path)!r} were saved in another order, and "
                    f"{_paths.name_of(its_path)!r} knows them only by position"
                )

    def _object(self, path: Path, live: Any, saved: Node | None) -> Finish | None:
        state = detached(self._walk.objects[path][1])
        inner = self._bind((*path, OBJECT), state, saved, growing=True)
        if inner is None and not is_tensor(state):
            return None

        def finish() -> Any:
            live.load_state_dict(inner() if inner else state)
            return live

        return finish

    def _container(self, path: Path, live: Any, saved: Node, growing: bool) -> Finish:
        is_mapping = isinstance(live, Mapping)
        rest = dict(saved.children)
        if not is_mapping:  # a list may have been saved as a tuple, or the other way round
            rest = {
                Position(s.index, "", isinstance(live, tuple)): n
                for s, n in rest.items()
                if type(s) is Position
            }
        earlier = self._saved_without_tensors(saved, live)
        changes: dict[Any, Finish] = {}
        for step, item in zip(
            steps_of(live), list(live.values() if is_mapping else live), strict=True
        ):
            node, key = rest.pop(step, None), step if is_mapping else step.index
            if (*path, step) in self._value_names and key in earlier:
                changes[key] = functools.partial(self._merger.merge, item, earlier[key])
            elif finish := self._bind((*path, step), item, node, growing):
                changes[key] = finish

        # What only the checkpoint has. Tensors and objects that are left here are reported.
        added: dict[Any, Any] = {}
        for step in rest if is_mapping else sorted(rest):
            node = rest[step]
            fits = (
                type(step) is not Position if is_mapping else step.index == len(live) + len(added)
            )
            is_plain = not node.is_object and node.entry is not None and not node.entry.dtype
            if fits and (growing or is_plain) and self._claims.can_have(node):
                added[step] = self._claims.build(node)
        if (
            is_mapping
            and not isinstance(live, MutableMapping)
            and (added or any((*path, key) in self._value_names for key in changes))
        ):
            self._claims.refuse(
                f"{_paths.name_of(path) or 'the state'!r} holds plain values, but cannot be changed"
            )
        return lambda: _update(live, {key: finish() for key, finish in changes.items()}, added)

    def _saved_without_tensors(self, saved: Node, live: Any) -> dict[Any, Any]:
        """The content of a container that had no tensors yet when it was saved."""
        if saved.entry is None or saved.entry.dtype or not self._claims.can_have(saved):
            return {}
        value = self._claims.source.value(saved.entry)
        if not isinstance(value, dict if isinstance(live, Mapping) else list | tuple):
            return {}
        self._claims.take(saved.entry)
        return value if isinstance(value, dict) else dict(enumerate(value))


def _update(live: Any, changed: dict[Any, Any], added: dict[Any, Any]) -> Any:
    changed = {key: item for key, item in changed.items() if live[key] is not item}
    if not changed and not added:
        return live
    target = list(live) if isinstance(live, tuple) else live
    for key, item in changed.items():
        target[key] = item
    if isinstance(live, Mapping):
        for key, item in added.items():
            target[key] = item
    else:
        target.extend(added.values())
    return rebuild_tuple(live, target) if isinstance(live, tuple) else live
