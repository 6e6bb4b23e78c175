"""The summed cross-entropy of trained tokens: the plain reference, and the fast path that must equal it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from ..dataset.conversation import IGNORED_LABEL, TokenSequence
from ..dataset.packing import Pack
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
    hidden = tree_hidden_states(model, pack)[torch.as_tensor(pack.labelled_nodes, device=input_device(model))]
    on_device = partial(torch.as_tensor, device=hidden.device)
    spans = pack.label_chunks(HEAD_ROWS[hidden.device.type])
    chunks = ((span, on_device(rows), on_device(targets)) for span, rows, targets in spans)
    return with_head(model, hidden, partial(_head_loss, chunks, weight))


def with_head(model: PreTrainedModel, hidden: Tensor, use: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
    """Gives `use` the hidden states with the head's matrix and bias, inside one call of the head.

    So a sharded head is gathered once a pack, however many labels a rank has.
    """
    head = model.get_output_embeddings()
    head.forward = lambda hidden: use(hidden, head.weight, getattr(head, "bias", None))
    try:
        return head(hidden)
    finally:
        del head.forward


def _head_loss(chunks: Chunks, weight: float, hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return _ChunkedHead.apply(hidden, matrix, bias, chunks, weight, torch.is_grad_enabled())


def _cross_entropy(logits: Tensor, rows: Tensor, targets: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """The weighted loss and its gradient. It works in the logits' own memory; autograd would make three copies."""
    scores = logits.float()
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
        ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, chunks: Chunks, weight: float, learns: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else matrix.dtype
        hidden_grad, matrix_grad, bias_grad = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if learns and tensor is not None and needed else None
            for tensor, needed in zip((hidden, matrix, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, matrix = hidden.to(dtype), matrix.to(dtype)
        total = torch.zeros((), device=hidden.device)
        for span, rows, targets in chunks:
            logits = hidden[span] @ matrix.T
            loss, logits_grad = _cross_entropy(logits if bias is None else logits.add_(bias), rows, targets, weight)
            total += loss
            if bias_grad is not None:
                bias_grad += logits_grad.sum(dim=0)
            logits_grad = logits_grad.to(dtype)
            if hidden_grad is not None:
                hidden_grad[span] = logits_grad @ matrix
            if matrix_grad is not None and dtype == torch.float32:
                matrix_grad.addmm_(logits_grad.T, hidden[span])
            elif matrix_grad is not None:
                matrix_grad += logits_grad.T @ hidden[span]
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(total_grad) for gradient in gradients), None, None, None
