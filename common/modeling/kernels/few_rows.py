"""Linear layers for a sampler's passes on a CPU, which have few tokens and so take the time of reading the weights.

As `linear` orders them, MKL first copies the whole matrix, and for one row it leaves all threads but one idle.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ...patching import Patch

MOST_ROWS = 128


def swaps(model: nn.Module) -> list[Patch]:
    """For each plain linear layer in fp32, with its adapter if it has one."""
    found: list[Patch] = []
    adapters = [module for module in model.modules() if isinstance(module, LoraLayer)]
    inside_adapters = {inner for adapter in adapters for inner in adapter.modules() if inner is not adapter}
    for layer in model.modules():
        base = layer.base_layer if isinstance(layer, LoraLayer) else layer
        if type(base) is nn.Linear and base.weight.dtype == torch.float32 and layer not in inside_adapters:
            found.append((layer, "forward", partial(_linear, base.weight, base.bias, _adapter_of(layer))))
    return found


def _adapter_of(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    if not isinstance(layer, LoraLayer):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _linear(
    weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None, inputs: Tensor
) -> Tensor:
    columns, threads = inputs.reshape(-1, inputs.shape[-1]).T, torch.get_num_threads()
    if columns.shape[1] == 1 and len(weight) % threads == 0:
        outputs = torch.bmm(weight.view(threads, -1, len(columns)), columns.expand(threads, -1, -1)).view(-1, 1)
    else:
        outputs = torch.mm(weight, columns)
    if adapter:
        down, up, scale = adapter
        outputs.addmm_(up, torch.mm(down, columns), alpha=scale)
    if bias is not None:
        outputs += bias[:, None]
    return outputs.T.contiguous().view(*inputs.shape[:-1], -1)
