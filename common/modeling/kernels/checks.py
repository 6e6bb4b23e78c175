"""Compares a kernel with the plain code that it would replace, in results and in gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...dataset.conversation import TokenSequence
from ...dataset.packing import pack_sequences
from ...errors import first_line
from .. import attention, recurrence
from ..attention import PlainKernel
from ..device import Compute
from ..recurrence import FlaDeltaRule, PlainDeltaRule
from . import flex

_TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 4e-2}  # of the norm


class Checker:
    """Draws the inputs from a generator of its own, so a check changes no run."""

    def __init__(self, compute: Compute) -> None:
        self._compute, self._generator = compute, torch.Generator().manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(device or self._compute.device, dtype or self._compute.dtype).requires_grad_()

    def why_different(self, fast: Callable[[], Any], stock: Callable[[], Any], leaves: Sequence[Tensor]) -> str | None:
        """Without `leaves`, only the results are compared."""
        try:
            pairs = list(zip(self._outcome(fast, leaves), self._outcome(stock, leaves), strict=True))
            errors = [
                (ours.float() - theirs.float()).norm() / theirs.float().norm().clamp_min(1e-20)
                for ours, theirs in pairs
            ]
        except Exception as error:  # noqa: BLE001 - compilers and drivers fail in any way, and the caller reports it
            return f"{type(error).__name__}: {first_line(error)}"
        worst = float(torch.stack([error.cpu() for error in errors]).max())
        return None if worst <= _TOLERANCE[self._compute.precision] else f"it differs from the reference by {worst:.2%}"

    def _outcome(self, function: Callable[[], Any], leaves: Sequence[Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(bool(leaves)), self._compute.autocast():
            found = function()
        outputs = [found] if isinstance(found, Tensor) else list(found)
        if not leaves:
            return outputs
        draw = torch.Generator().manual_seed(1)
        grads = [torch.randn(output.shape, generator=draw).to(output) for output in outputs]
        return [*(output.detach() for output in outputs), *torch.autograd.grad(outputs, list(leaves), grads)]


def why_no_block_kernel(
    compute: Compute, sizes: tuple[int, int, int, int], kernel: PlainKernel, _: object
) -> str | None:
    """Compares a fused kernel with plain products, in a second tile that has both masked and shared keys."""
    (pack,) = pack_sequences([TokenSequence.answering([0], [1] * 290 + [branch] * 21) for branch in (1, 2)], 2**62)
    checker, (heads, key_heads, width, value_width), tile = Checker(compute), sizes, slice(200, len(pack))
    shapes = ((key_heads, len(pack), width), (key_heads, len(pack), value_width), (heads, len(pack) - 200, width))
    key, value, query = (checker.random(1, *shape).detach() for shape in shapes)
    grad, tree = checker.random(1, len(pack) - 200, heads, value_width).detach(), attention.Tree(pack, compute.device)

    def results(chosen: PlainKernel) -> list[Tensor]:
        found = []
        for window in (None, 50):
            layer = attention.LayerAttention(tree, key, value, None, window, chosen)
            output, log_sums = layer.forward(query, tile)
            found += [output, *layer.backward(grad, query, output, log_sums, tile), *layer.grads]
        return found

    return checker.why_different(partial(results, kernel), partial(results, PlainKernel()), [])


def why_no_fla(compute: Compute, layer: Any, _: object) -> str | None:
    """Compares it with transformers' code, on segments of several chunks and of one token, with and without a state."""
    checker, lengths, heads = Checker(compute), [150, 1, 64], layer.num_v_heads
    widths = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    leaves = [checker.random(sum(lengths), heads, width) for width in widths]
    leaves += [checker.random(sum(lengths), heads, dtype=torch.float32), checker.random(sum(lengths), heads)]
    states = checker.random(2, heads, *widths[1:], dtype=torch.float32)

    def results(kernel: PlainDeltaRule) -> list[Tensor]:
        inputs = (*leaves[:3], -0.1 * leaves[3].sigmoid(), leaves[4].sigmoid())
        segments = list(zip(*(each.split(lengths) for each in inputs), strict=True))
        with torch.autocast(compute.device.type, enabled=False):
            found = kernel.run(recurrence.plain_rule(layer), segments, [*states.unbind(), None], normalizes=True)
        return [torch.cat(same) for same in zip(*found, strict=True)]

    return checker.why_different(
        partial(results, FlaDeltaRule()), partial(results, PlainDeltaRule()), [*leaves, states]
    )


def why_no_flex(compute: Compute, sizes: tuple[int, int, int, int], window: int | None, pack_tokens: int) -> str | None:
    """Compares FlexAttention with the plain tree attention. `sizes` are as `head_sizes` gives them."""
    # A stem of several blocks with two branches, and a row apart: whole, partial and empty blocks all occur.
    stem = list(range(max(min(pack_tokens // 2, 5 * flex.BLOCK // 2), 1)))
    rows = [[*stem, *[branch] * (len(stem) // 4 + 1)] for branch in (1, 2)] + [[3] * (len(stem) // 4 + 2)]
    (pack,) = pack_sequences([TokenSequence.answering(row[:1], row[1:]) for row in rows], 2**62)
    checker, (heads, key_heads, width, value_width) = Checker(compute), sizes
    shapes = ((heads, width), (key_heads, width), (key_heads, value_width))
    leaves = [checker.random(1, len(pack), *shape) for shape in shapes]
    learns = compute.device.type == "cuda"  # elsewhere FlexAttention has no backward pass
    inputs = [(leaf if learns else leaf.detach()).transpose(1, 2) for leaf in leaves]
    arguments: Any = (*inputs, attention.Tree(pack, compute.device), width**-0.5, window)
    fast, stock = partial(flex.attend, pack_tokens, *arguments), partial(attention.attend, *arguments)
    in_training = checker.why_different(fast, stock, leaves) if learns else None
    return in_training or checker.why_different(fast, stock, [])  # validation has a kernel of its own


def head_sizes(config: Any) -> tuple[int, int, int, int]:
    """How many heads the queries and the keys have, and the widths of a key and a value."""
    heads = config.num_attention_heads
    if hasattr(config, "kv_lora_rank"):
        return heads, heads, config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width, width
