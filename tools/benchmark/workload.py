"""The states that are saved. Every byte changes between saves, in buffers that are reused."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmark.settings import Size

State = dict[str, Any]


class WrongBytesError(Exception):
    pass


def timed(device: str, action: Callable[[], object]) -> float:
    """Seconds until `action` has returned and the trainer's stream could do new work."""

    def settle() -> None:
        if device != "cpu":
            torch.cuda.current_stream().synchronize()

    settle()
    start = time.perf_counter()
    action()
    settle()
    return time.perf_counter() - start


class Tensors:
    """Separately allocated float32 tensors of random bits."""

    def __init__(self, size: Size, device: str) -> None:
        self._words = [
            torch.empty(size.tensor_bytes // 4, dtype=torch.int32, device=device).random_(
                -(1 << 31), 1 << 31
            )
            for _ in range(size.tensors)
        ]
        self.state = self._state_of(self._words)
        self.version = 0  # the first contents, XORed with this, are the present ones

    @staticmethod
    def _state_of(words: list[torch.Tensor]) -> State:
        return {f"t{index:05}": each.view(torch.float32) for index, each in enumerate(words)}

    def change(self) -> None:
        mask = int.from_bytes(bytes(random.choices(range(1, 256), k=4)), "little", signed=True)
        for words in self._words:
            words.bitwise_xor_(mask)
        self.version ^= mask

    @functools.cached_property
    def _targets(self) -> list[torch.Tensor]:
        return [torch.empty_like(words) for words in self._words]

    def blank_targets(self) -> State:
        """Zeroed tensors to restore into."""
        return self._state_of([words.zero_() for words in self._targets])

    def check_targets(self, version: int, who: str) -> None:
        for name, words, target in zip(self.state, self._words, self._targets):
            if version != self.version:
                target.bitwise_xor_(version ^ self.version)
            if not torch.equal(words.view(torch.int64), target.view(torch.int64)):
                raise WrongBytesError(f"{who} restored other bytes than it saved, in {name}")


@functools.cache
def tensors(size: Size, device: str) -> Tensors:
    return Tensors(size, device)


class Training:
    """A module and its AdamW, whose weights and two moments together come to about `size`."""

    def __init__(self, size: Size, device: str) -> None:
        self._model = torch.nn.Sequential(
            *(
                torch.nn.Linear(256, size.tensor_bytes // 1024, bias=False, device=device)
                for _ in range(size.tensors // 3)
            )
        )
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self._gradients = []
        for weight in self._model.parameters():
            weight.grad = torch.randn_like(weight)
            self._gradients.append(weight.grad)
        self.state: State = {"model": self._model, "optim": self._optimizer}

    def change(self) -> None:
        for gradient in self._gradients:
            gradient.neg_()
        self._optimizer.step()
