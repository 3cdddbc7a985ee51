"""The models and the text that the demo trains on. Nothing here knows about checkpoints."""

from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

# The Python language reference, which every Python carries.
TEXT = "\n".join(topics[name] for name in sorted(topics))[:200_000]
CONTEXT = 64


class SmallGPT(nn.Module):
    """A GPT over bytes, with dropout and an output layer tied to the embedding."""

    def __init__(self, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.tokens(tokens) + self.positions(torch.arange(length))
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return {"logits": self.head(self.norm(hidden))}


def load(name: str | None) -> tuple[nn.Module, list[Any], Tensor]:
    """A model in training mode, its blocks, and the text as its tokens."""
    if name is None:
        small = SmallGPT()
        return small, list(small.blocks), torch.tensor(list(TEXT.encode()))

    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.config.use_cache = False
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    return model.train(), list(blocks), torch.tensor(tokens)


def loss_on_random_batch(model: nn.Module, text: Tensor, batch: int) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (batch, 1))
    windows = text[starts + torch.arange(CONTEXT + 1)]
    logits = model(windows[:, :-1])["logits"]
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
