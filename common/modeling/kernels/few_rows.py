"""Linear layers for a sampler's passes on a CPU, which have few tokens and so take the time of reading the weights.

As `linear` orders them, the whole matrix is first copied. With the two operands exchanged, only the tokens are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ...patching import Patch
from . import onednn

MOST_ROWS = 128
_MOST_ROWS_FOR_ONEDNN = 32  # it compiles and keeps code for each number
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def swaps(model: nn.Module, with_adapters: bool) -> list[Patch]:
    """For each plain linear layer in fp32."""
    found: list[Patch] = []
    adapters = [module for module in model.modules() if isinstance(module, LoraLayer)]
    inside_adapters = {inner for adapter in adapters for inner in adapter.modules() if inner is not adapter}
    for path, layer in model.named_modules():
        base = layer.base_layer if isinstance(layer, LoraLayer) else layer
        if type(base) is nn.Linear and base.weight.dtype == torch.float32 and layer not in inside_adapters:
            forward = partial(_linear, base.weight, base.bias, _adapter_of(layer) if with_adapters else None)
            is_only_gated = path.endswith((".gate_proj", ".up_proj"))  # which any order in memory suits
            found.append((layer, "forward", forward if is_only_gated else partial(_contiguous, forward)))
    return found


def _adapter_of(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    if not isinstance(layer, LoraLayer):
        return None
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _linear(
    weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor, float] | None, inputs: Tensor
) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    columns = rows.T
    if len(rows) <= _MOST_ROWS_FOR_ONEDNN and _HAS_ONEDNN:
        outputs = onednn.linear(weight, rows)
    else:
        outputs = torch.mm(weight, columns)
    if adapter:
        down, up, scale = adapter
        outputs.addmm_(up, torch.mm(down, columns), alpha=scale)
    if bias is not None:
        outputs += bias[:, None]
    return outputs.T.view(*inputs.shape[:-1], -1)


def _contiguous(forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return forward(inputs).contiguous()
