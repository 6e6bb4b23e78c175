"""Optimizers, under the names that transformers' Trainer gives them."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers import Adafactor

from ..config import Settings


def make_optimizer(tensors: Iterable[tuple[Tensor, bool]], name: str, settings: Settings) -> torch.optim.Optimizer:
    """Each tensor comes with whether it is a matrix, which its shard no longer shows. Only matrices decay."""
    tensors = list(tensors)
    groups = [
        {"params": members, "weight_decay": settings.weight_decay * decays}
        for decays in (True, False)
        if (members := [tensor for tensor, is_matrix in tensors if is_matrix == decays])
    ]
    if "bit" in name:
        from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

        kind = {"paged_adamw_8bit": PagedAdamW8bit, "paged_adamw_32bit": PagedAdamW32bit}.get(name, AdamW8bit)
        return kind(groups, lr=settings.lr)
    if name == "adafactor":
        return Adafactor(groups, lr=settings.lr, scale_parameter=False, relative_step=False)
    if name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr)
    return torch.optim.AdamW(groups, lr=settings.lr, fused=name == "adamw_torch_fused" or None)
