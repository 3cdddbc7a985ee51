"""A small language model over bytes, and its AdamW. Every step changes all of their state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import ckpt
from benchmark.settings import Model
from benchmark.workload import State, WrongBytesError

VOCABULARY = 256


class Transformer(nn.Module):
    def __init__(self, size: Model) -> None:
        super().__init__()
        heads = max(size.width // 64, 1)
        self.words = nn.Embedding(VOCABULARY, size.width)
        self.places = nn.Parameter(torch.randn(size.context, size.width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                size.width, heads, 4 * size.width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(size.layers)
        )
        self.head = nn.Linear(size.width, VOCABULARY)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next byte."""
        hidden = self.words(text[:, :-1]) + self.places
        mask = nn.Transformer.generate_square_subsequent_mask(len(self.places), text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), text[:, 1:].flatten())


class Trainer:
    def __init__(
        self, size: Model, device: str, shard: Callable[[Transformer], None] | None = None
    ) -> None:
        self._size, self._device = size, device
        self.in_bfloat16 = False  # for the forward pass; the state stays in float32
        self.model = Transformer(size).to(device)
        if shard:
            shard(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.state: State = {"model": self.model, "optim": self.optimizer}
        self.compute()
        self.update()  # which makes the optimizer's state

    def compute(self) -> None:
        shape = (self._size.batch, self._size.context + 1)
        with torch.autocast(self._device, torch.bfloat16, self.in_bfloat16):
            loss = self.model(torch.randint(VOCABULARY, shape, device=self._device))
        loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self) -> dict[tuple[str, ...], torch.Tensor]:
        """By their keys in what ckpt.load gives."""
        found: dict[tuple[str, ...], torch.Tensor] = {}
        for name, parameter in self.model.named_parameters():
            found["model", name] = parameter
            for key, item in self.optimizer.state[parameter].items():
                found["optim", "state", name, key] = item
        return found

    def check_saved(self, root: Any) -> int:
        """That the run's latest step is the present state. Gives the number of tensors."""
        loaded, live = ckpt.load(root), self.tensors()
        for keys, tensor in live.items():
            saved: Any = loaded
            for key in keys:
                saved = saved[key]
            whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if not torch.equal(saved, whole.cpu()):
                raise WrongBytesError(f"ckpt saved other bytes than {'.'.join(keys)} holds")
        return len(live)
