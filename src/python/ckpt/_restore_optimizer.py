"""Rebuilds an optimizer's state from a saved step, by parameter name, without stepping it."""

from collections.abc import Callable
from typing import Any

from ckpt import _optimizers, _paths, _values
from ckpt._claims import Claims
from ckpt._native import PER_RANK
from ckpt._source import Entry, Node
from ckpt._tensors import allocate, is_dtensor, is_torch_type, torch_dtype
from ckpt._walk import OptimizerSeen


def _comparable(options: dict[str, Any]) -> Any:
    # Tensors among the options have not been read yet, so they cannot count as equal.
    return {
        key: id(item) if is_torch_type(type(item)) else _values.encode(item)
        for key, item in options.items()
    }


class OptimizerRestore:
    def __init__(self, seen: OptimizerSeen, saved: Node, claims: Claims) -> None:
        self._seen = seen
        self._saved = saved
        self._claims = claims
        self._name = _paths.name_of(seen.path)
        self._states: list[tuple[Any, Any]] = []  # None: absent
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.reordered = False

        claims.take_placeholder(saved.children.get("state"))
        self._groups = self._saved_groups()
        for index, group in enumerate(seen.optimizer.param_groups):
            self._bind_group(index, group)
        for key, node in saved.children.get("shared", Node()).children.items():
            self._states.append((key, claims.build(node)))

    def _saved_groups(self) -> dict[str, tuple[int, Node]]:
        """The position and node of the group of each parameter."""
        groups = {}
        for position, node in self._saved.children.get("param_groups", Node()).children.items():
            holder = node.entry or node.children.get("params", Node()).entry
            listed = self._claims.source.value(holder) if holder and not holder.dtype else None
            names = listed.get("params") if isinstance(listed, dict) else listed
            if isinstance(names, list) and isinstance(position, _paths.Position):
                groups.update(
                    dict.fromkeys(names or [f"[{position.index}]"], (position.index, node))
                )
        return groups

    def _bind_group(self, index: int, group: dict[str, Any]) -> None:
        names = [self._seen.names[id(parameter)] for parameter in group["params"]]
        sources: dict[int, tuple[str, Node]] = {}
        for name in names or [f"[{index}]"]:
            if name not in self._groups:
                self._claims.miss(f"{self._name}.state.{name}")
                continue
            position, node = self._groups[name]
            sources.setdefault(id(node), (name, node))
            self.reordered |= position != index
        found = [
            (name, self._build_options(node))
            for name, node in sources.values()
            if self._claims.can_have(node)
        ]
        options = found[0][1] if found else {}
        for name, other in found[1:]:
            if _comparable(other) != _comparable(options):
                self._claims.refuse(
                    f"{self._name!r} has {found[0][0]!r} and {name!r} in one group, but they "
                    "were saved with different options"
                )
        # A newer PyTorch may have one more option. Several mean another kind of optimizer.
        lacking = sorted(self._seen.optimizer.defaults.keys() - options.keys())
        for key in lacking if found and len(lacking) > 1 else ():
            self._claims.miss(f"{self._name}.param_groups.{found[0][0]}.{key}")
        self._options.append((group, options))
        for parameter, name in zip(group["params"], names, strict=True):
            if name in self._groups:
                self._bind_state(parameter, name, {**group, **options})

    def _build_options(self, node: Node) -> dict[str, Any]:
        options = dict(self._claims.build(node))
        del options["params"]
        return options

    def _bind_state(self, parameter: Any, name: str, options: dict[str, Any]) -> None:
        node = self._saved.children.get("state", Node()).children.get(name)
        if node is None:
            self._states.append((parameter, None))
        elif self._claims.can_have(node):
            self._states.append(
                (parameter, self._claims.build(node, self._allocator(parameter, name, options)))
            )

    def _allocator(
        self, parameter: Any, name: str, options: dict[str, Any]
    ) -> Callable[[Entry], Any]:
        owner = self._seen.owners.get(id(parameter))
        live = self._seen.optimizer.state.get(parameter, {})
        logical = owner.shard.shape if owner and owner.shard else tuple(parameter.shape)

        def provide(entry: Entry) -> Any:
            key, dtype = entry.path[-1], entry.dtype or ""
            if key == "step" and not (options.get("fused") or options.get("capturable")):
                return allocate(entry.name, dtype, entry.shape, entry.origin)
            shape = (
                logical
                if entry.placement == PER_RANK and is_dtensor(parameter) and entry.shape
                else entry.shape
            )
            # A parameter that the state lacks may not be the one that was saved.
            if (
                owner is None
                and len(shape) == len(logical)
                and any(a not in (1, b) for a, b in zip(shape, logical, strict=True))
            ):
                self._claims.refuse(
                    f"{entry.name!r} has the shape {list(shape)}, but its parameter has "
                    f"{list(logical)}"
                )
            # Reusing what is there needs no more memory, and keeps CUDA graphs valid.
            tensor = live.get(key) if entry.path[-2] == name else None
            wanted = (
                torch_dtype(dtype),
                parameter.device,
                tuple(parameter.shape) if shape == logical else shape,
            )
            if (
                tensor is None
                or not is_torch_type(type(tensor))
                or (tensor.dtype, tensor.device, tuple(tensor.shape)) != wanted
            ):
                tensor = _optimizers.allocate_state(parameter, logical, dtype, shape)
            return _optimizers.like_parameter(tensor, owner) if shape == logical else tensor

        return provide

    def apply(self) -> None:
        optimizer = self._seen.optimizer
        for key, state in self._states:
            if state is None:
                optimizer.state.pop(key, None)
            else:
                optimizer.state[key] = state
        written: set[int] = set()  # groups may start out sharing one tensor
        for group, options in self._options:
            for key, item in options.items():
                live = group.get(key)
                if not (is_torch_type(type(item)) and is_torch_type(type(live))):
                    group[key] = item
                elif id(live) in written and not group[key].cpu().equal(item):
                    group[key] = item.to(group[key].device)
                else:
                    written.add(id(live))
                    group[key].copy_(item)  # a scheduler or a CUDA graph may hold this tensor
