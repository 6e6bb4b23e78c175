"""Optimizers and schedules, under the names that transformers' Trainer gives them."""

import torch
from torch import nn
from transformers import Adafactor, get_scheduler

from ..config import Settings


def make_optimizer(model: nn.Module, settings: Settings) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    name = str(settings.optim)
    if "bit" in name:
        from bitsandbytes.optim import AdamW8bit, PagedAdamW8bit, PagedAdamW32bit

        kind = {"paged_adamw_8bit": PagedAdamW8bit, "paged_adamw_32bit": PagedAdamW32bit}.get(name, AdamW8bit)
        return kind(groups, lr=settings.lr)
    if name == "adafactor":
        return Adafactor(groups, lr=settings.lr, scale_parameter=False, relative_step=False)
    if name == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr)
    return torch.optim.AdamW(groups, lr=settings.lr, fused=name == "adamw_torch_fused" or None)


def make_schedule(
    optimizer: torch.optim.Optimizer, settings: Settings, total_steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    """transformers' schedules, without their first step at a rate of zero, which a short run cannot spare."""
    name = "constant_with_warmup" if settings.schedule == "constant" else settings.schedule
    warmup = min(max(int(settings.warmup_ratio * total_steps + 0.999), 1), total_steps)
    schedule = get_scheduler(name, optimizer, num_warmup_steps=warmup, num_training_steps=total_steps + 1)
    shape = schedule.lr_lambdas[0]
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: shape(done + 1))
