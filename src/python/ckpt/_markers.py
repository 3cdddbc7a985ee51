"""Wrappers that say how a part of the state is spread over the ranks."""

import operator
from collections.abc import Sequence
from typing import Any

from ckpt._errors import Error


class PerRank:
    """Marks state that differs from rank to rank, and that each rank gets back for itself.

    A restore changes `value` in place, or replaces it if it is a plain value.
    """

    __module__ = "ckpt"

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class Shard:
    """This rank's box of a larger tensor: `tensor` starts at `offset` in a tensor of `shape`.

    To leave padding out, pass a view without it.
    """

    __module__ = "ckpt"

    def __init__(self, tensor: Any, shape: Sequence[int], offset: Sequence[int]) -> None:
        try:
            self.shape = tuple(map(operator.index, shape))
            self.offset = tuple(map(operator.index, offset))
            local = tuple(tensor.shape)
        except (TypeError, AttributeError):
            raise Error(
                "Shard needs a tensor, and a sequence of ints for shape and offset"
            ) from None
        if not len(local) == len(self.shape) == len(self.offset) or not all(
            0 <= start <= start + size <= whole < 1 << 62
            for start, size, whole in zip(self.offset, local, self.shape, strict=True)
        ):
            raise Error(
                f"a shard of shape {list(local)} at offset {list(self.offset)} does not lie "
                f"inside the shape {list(self.shape)}"
            )
        self.tensor = tensor

    def __repr__(self) -> str:
        return f"Shard({self.tensor!r}, shape={self.shape}, offset={self.offset})"
