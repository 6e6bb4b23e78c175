"""Sizes packs, and turns gradient checkpointing on only when memory needs it, from measured activations."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..config import Settings
from .device import Compute
from .loss import nodes_per_chunk

_USABLE_SHARE = 0.8  # of free memory; the rest covers fragmentation and the backward pass's temporaries
_LOGIT_BYTES = 16  # fp32 logits, their log-softmax, and a gradient of each
_TRAINED_WEIGHT_BYTES = 12  # a gradient and two Adam moments
# Beyond these sizes a pack only gains when its sequences share a long beginning.
_ENOUGH_TOKENS = {"cpu": 2048}
_ENOUGH_GPU_TOKENS = 16384


@dataclass(frozen=True)
class Layout:
    """How a step is computed. It changes speed and memory, never the result (but for dropout's masks)."""

    packing: str
    pack_tokens: int
    gradient_checkpointing: bool


def choose_layout(model: PreTrainedModel, compute: Compute, settings: Settings, packing: str, longest: int) -> Layout:
    config = model.config.get_text_config()
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    budget = _USABLE_SHARE * compute.free_memory() - _TRAINED_WEIGHT_BYTES * trained
    budget -= _LOGIT_BYTES * config.vocab_size * (nodes_per_chunk(compute.device) if packing == "tree" else longest)

    per_token = float(activation_bytes_per_token(model, compute))
    checkpointing = settings.gradient_checkpointing
    if checkpointing is None:
        checkpointing = max(longest, settings.pack_tokens or 0) * per_token > budget
    if checkpointing:
        # Each layer's input is kept, and one layer at a time holds its activations and their gradients.
        per_token = 4 * config.hidden_size * config.num_hidden_layers + 2 * per_token / config.num_hidden_layers
    enough = max(_ENOUGH_TOKENS.get(compute.device.type, _ENOUGH_GPU_TOKENS), 2 * longest)
    return Layout(packing, settings.pack_tokens or max(min(enough, int(budget / per_token)), longest), checkpointing)


def activation_bytes_per_token(model: PreTrainedModel, compute: Compute) -> int:
    """What autograd keeps for each token: the difference between two short forward passes, so weights cancel."""

    def kept_bytes(length: int) -> int:
        kept: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            if not tensor.is_leaf or tensor.is_floating_point():
                kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

        # The same token throughout sends both passes to the same experts.
        input_ids = torch.ones(1, length, dtype=torch.long, device=model.device)
        with compute.autocast(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: input_ids):
            model.get_decoder()(input_ids=input_ids, use_cache=False)
        return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    return max((kept_bytes(16) - kept_bytes(8)) // 8, 1)
