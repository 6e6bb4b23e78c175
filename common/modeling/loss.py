"""The summed cross-entropy of trained tokens: the plain reference, and the fast path that must equal it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from ..dataset.conversation import IGNORED_LABEL, TokenSequence
from ..dataset.packing import Indices, Pack
from ..planner.memory import HEAD_ROWS
from .attention import Tree
from .device import input_device

Chunks = Iterator[tuple[slice, Tensor, Tensor]]


def reference_loss(model: PreTrainedModel, sequence: TokenSequence) -> Tensor:
    """One sequence through the stock model."""
    input_ids = torch.as_tensor(sequence.input_ids, dtype=torch.long, device=input_device(model))
    labels = torch.as_tensor(sequence.labels, dtype=torch.long, device=input_ids.device)
    logits = model(input_ids=input_ids[None], use_cache=False).logits[0]
    return cross_entropy(logits[:-1].float(), labels[1:], ignore_index=IGNORED_LABEL, reduction="sum")


def tree_hidden_states(model: PreTrainedModel, pack: Pack) -> Tensor:
    """The decoder's output for each node. Call it inside `tree_attention`."""
    tree = Tree(pack, input_device(model))
    input_ids = torch.as_tensor(pack.input_ids, device=tree.positions.device)
    output = model.get_decoder()(
        input_ids=input_ids[None], position_ids=tree.positions[None], use_cache=False, tree=tree
    )
    return output.last_hidden_state[0]


def tree_loss(model: PreTrainedModel, pack: Pack, weight: float = 1.0) -> Tensor:
    """`weight` times the pack's loss. It scales the head's gradients where they are made, which fp16 needs."""
    nodes, label_rows = np.unique(pack.label_nodes, return_inverse=True)
    hidden = tree_hidden_states(model, pack)[torch.as_tensor(nodes, device=input_device(model))]
    head = model.get_output_embeddings()
    chunks = _chunks(label_rows, pack.label_targets, HEAD_ROWS[hidden.device.type], hidden.device)
    # All chunks run inside one call of the head, so a sharded head is gathered once, however many labels a rank has.
    head.forward = partial(_head_loss, head, chunks, weight)
    try:
        return head(hidden)
    finally:
        del head.forward


def _head_loss(head: nn.Module, chunks: Chunks, weight: float, hidden: Tensor) -> Tensor:
    logits_of = partial(type(head).forward, head)
    if torch.is_grad_enabled():
        return _ChunkedHead.apply(hidden, logits_of, chunks, weight, *(p for p in head.parameters() if p.requires_grad))
    losses = (_cross_entropy(logits_of(hidden[span]), rows, targets, weight)[0] for span, rows, targets in chunks)
    return sum(losses, torch.zeros((), device=hidden.device))


def _chunks(rows: Indices, targets: Indices, size: int, device: torch.device) -> Chunks:
    """Each span of labelled nodes, with its labels as (row within the span, target)."""
    for start in range(0, int(rows.max(initial=-1)) + 1, size):
        first, last = np.searchsorted(rows, [start, start + size])
        labels = (rows[first:last] - start, targets[first:last])
        yield (
            slice(start, start + size),
            torch.as_tensor(labels[0], device=device),
            torch.as_tensor(labels[1], device=device),
        )


def _cross_entropy(logits: Tensor, rows: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """The weighted loss and its gradient. It works in the logits' own memory; autograd would make three copies."""
    scores = logits.detach().float()
    scores -= scores.amax(dim=1, keepdim=True)
    wanted = scores[rows, targets]
    sums = scores.exp_().sum(dim=1)
    shares = torch.full_like(wanted, weight)
    scores *= (torch.zeros_like(sums).index_add_(0, rows, shares) / sums)[:, None]
    scores.index_put_((rows, targets), -shares, accumulate=True)
    return weight * (sums[rows].log() - wanted).sum(), scores


class _ChunkedHead(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Callable[[Tensor], Tensor],
        chunks: Chunks,
        weight: float,
        *parameters: Tensor,
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        hidden_grad = torch.empty_like(hidden)
        parameter_grads = [torch.zeros_like(parameter) for parameter in parameters]
        for span, rows, targets in chunks:
            with torch.enable_grad():
                chunk = hidden[span].detach().requires_grad_()
                logits = head(chunk)
            loss, logits_grad = _cross_entropy(logits, rows, targets, weight)
            hidden_grad[span], *grads = torch.autograd.grad(
                logits, [chunk, *parameters], logits_grad.to(logits.dtype), allow_unused=True
            )
            for accumulated, grad in zip(parameter_grads, grads, strict=True):
                if grad is not None:
                    accumulated += grad
            total += loss
        ctx.save_for_backward(hidden_grad, *parameter_grads)
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, *parameter_grads = (grad * total_grad for grad in ctx.saved_tensors)
        return hidden_grad, None, None, None, *parameter_grads
