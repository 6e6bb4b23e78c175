"""The learning rate of a step. It holds no state, so every engine and a resumed run agree on it."""

import math

from ..config import Settings


def learning_rate(settings: Settings, step: int, total_steps: int) -> float:
    """transformers' shapes, without their first step at a rate of zero, which a short run cannot spare."""
    warmup = min(max(math.ceil(settings.warmup_ratio * total_steps - 1e-9), 1), total_steps)
    if step < warmup:
        return settings.lr * step / warmup
    done = (step - warmup) / (total_steps + 1 - warmup)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shapes[settings.schedule]
