"""Dropout for an adapter's inputs."""

import torch
from torch import Tensor

_LEVELS = 2**16


def drop(inputs: Tensor, rate: float, training: bool) -> tuple[Tensor, float]:
    """The inputs with some zeroed, and the factor that restores their mean, which costs less on the narrow result."""
    if not training or not rate:
        return inputs, 1.0
    if inputs.device.type != "cpu":
        return torch.nn.functional.dropout(inputs, rate), 1.0
    # On a CPU, torch draws once for each element and keeps its mask in floats. Here a draw decides four.
    draws = torch.empty(-(-inputs.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    kept = draws.view(torch.int16)[: inputs.numel()].view(inputs.shape) >= dropped_levels - _LEVELS // 2
    return torch.where(kept, inputs, 0), _LEVELS / (_LEVELS - dropped_levels)
