"""torch's fused attention for CUDA, as kernels of the tree's attention. `PlainKernel` gives the shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention import Gradients, Paths, PlainKernel, as_wide_as, equally_wide

aten = torch.ops.aten


class EfficientKernel(PlainKernel):
    """torch's memory-efficient attention for CUDA, which takes a mask, fp32 and any card."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        run = aten._scaled_dot_product_efficient_attention
        output, log_sums, *self._no_dropout = run(query, key, value, _as_bias(mask, query), True, scale=scale)
        return output, log_sums[:, :, : query.shape[2]]

    def backward(
        self, grad: Tensor, inputs: Gradients, output: Tensor, log_sums: Tensor, mask: Tensor | None, scale: float
    ) -> Gradients:
        padded = pad(log_sums, (0, -log_sums.shape[2] % 32), value=torch.inf).contiguous()
        arguments = grad, *inputs, _as_bias(mask, grad), output, padded, *self._no_dropout
        run = aten._scaled_dot_product_efficient_attention_backward
        return run(*arguments, 0.0, [True, True, True, False], scale=scale)[:3]


class FlashKernel(PlainKernel):
    """FlashAttention, which takes no mask. Along a path, attention is causal, so `Paths` say what a mask would."""

    takes_paths = True

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float) -> tuple[Tensor, Tensor]:
        width, (query, key, value) = value.shape[-1], equally_wide(query, key, value)
        if mask is None:
            results = aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)
            self._no_offsets, self._random_state = results[2:4], results[6:8]
            return results[0][..., :width], results[1]
        inputs = _by_token(query, mask.tokens), _by_token(key, key.shape[2]), _by_token(value, value.shape[2])
        output, log_sums, *self._random_state, _ = aten._flash_attention_forward(
            *inputs, *mask[:4], 0.0, True, False, scale=scale, **_window(mask)
        )
        return _by_head(output[..., :width], key.shape[1]), _by_head(log_sums.T, key.shape[1])

    def backward(
        self, grad: Tensor, inputs: Gradients, output: Tensor, log_sums: Tensor, mask: Any, scale: float
    ) -> Gradients:
        grad, query, key, value, output = equally_wide(grad, *inputs, output)
        if mask is None:
            tensors = grad, query, key, value, output, log_sums.contiguous(), *self._no_offsets
            run = aten._scaled_dot_product_flash_attention_backward
            grads = run(*tensors, grad.shape[2], key.shape[2], 0.0, False, *self._random_state, scale=scale)
            return as_wide_as(inputs, grads)
        grad, query, output, log_sums = (_by_token(each, mask.tokens) for each in (grad, query, output, log_sums))
        tensors = grad, query, _by_token(key, key.shape[2]), _by_token(value, key.shape[2]), output
        grads = aten._flash_attention_backward(
            *tensors, log_sums.T.contiguous(), *mask[:4], 0.0, True, *self._random_state, scale=scale, **_window(mask)
        )
        return as_wide_as(inputs, [_by_head(each, key.shape[1]) for each in grads])


def _by_token(rows: Tensor, tokens: int) -> Tensor:
    """From (1, heads, tokens x group, ...) to (tokens, heads x group, ...)."""
    return rows[0].unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def _by_head(by_token: Tensor, heads: int) -> Tensor:
    """The inverse of `_by_token`."""
    return by_token.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2)[None]


def _window(paths: Paths) -> dict[str, int]:
    return {"window_size_left": paths.window - 1, "window_size_right": 0} if paths.window else {}


def _as_bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    """The kernel reads rows that start at multiples of 16."""
    if mask is None:
        return None
    return pad(mask, (0, -mask.shape[-1] % 16))[..., : mask.shape[-1]].expand(*query.shape[:2], -1, -1)
