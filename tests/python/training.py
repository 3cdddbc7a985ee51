"""Small models and comparisons that the Python tests share."""

import torch
from torch import nn

import ckpt


def bits(tensor):
    """The logical bytes, so that NaNs and signed zeros compare too."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    packed = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return tensor.dtype, tuple(tensor.shape), packed.view(torch.uint8).numpy().tobytes()


def frozen(value):
    """A copy that compares by type, structure and bits."""
    if isinstance(value, torch.Tensor):
        return bits(value)
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return frozen(value.state_dict())
    if isinstance(value, dict):
        return {(type(key), key): frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [frozen(item) for item in value]
    return type(value), value


def save(root, state, step=1, **options):
    with ckpt.Checkpointer(root, **options) as cp:
        assert cp.save(step, state).wait() == step


def restore(root, state, **options):
    with ckpt.Checkpointer(root) as cp:
        cp.restore(state, **options)
        return cp.restored


def small_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 3)
    )


def train_step(model, optimizer):
    loss = model(torch.randn(5, 6)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
