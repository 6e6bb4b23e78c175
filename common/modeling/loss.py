"""The summed cross-entropy of trained tokens: the plain reference, and the fast path that must equal it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from ..dataset.conversation import IGNORED_LABEL, TokenSequence
from ..dataset.packing import Pack
from ..planner.memory import HEAD_ROWS
from .attention import Tree
from .device import Product, input_device, multiply, upload

_TILE_ROWS, _TILE_TOKENS = 2048, 528  # fits a CPU's cache, and its rows do not collide there as a power of two's do

Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]


class _Chunk(NamedTuple):
    span: slice
    labels_of_each_row: Tensor
    # Each distinct label, and how many sequences have it.
    rows: Tensor
    targets: Tensor
    copies: Tensor


def reference_loss(model: PreTrainedModel, sequence: TokenSequence) -> Tensor:
    """One sequence through the stock model."""
    input_ids = torch.as_tensor(sequence.input_ids, dtype=torch.long, device=input_device(model))
    labels = torch.as_tensor(sequence.labels, dtype=torch.long, device=input_ids.device)
    logits = model(input_ids=input_ids[None], use_cache=False).logits[0]
    return cross_entropy(logits[:-1].float(), labels[1:], ignore_index=IGNORED_LABEL, reduction="sum")


def tree_hidden_states(model: PreTrainedModel, pack: Pack) -> Tensor:
    """The decoder's output for each node. Call it inside `tree_attention`."""
    tree = Tree(pack, input_device(model))
    input_ids = upload(pack.input_ids, tree.positions.device)
    output = model.get_decoder()(
        input_ids=input_ids[None], position_ids=tree.positions[None], use_cache=False, tree=tree
    )
    return output.last_hidden_state[0]


def softmax_with_log_sums(logits: Tensor) -> tuple[Tensor, Tensor]:
    """It may work in the logits' own memory. Autograd's cross-entropy would make three copies."""
    scores = logits.float()
    highest = scores.amax(dim=1)
    in_place = scores.device.type == "cpu" and not torch.compiler.is_compiling()
    shares = torch.softmax(scores, dim=1, out=scores) if in_place else scores.softmax(dim=1)
    return shares.to(logits.dtype), highest - shares.amax(dim=1).log()


def tree_loss(
    model: PreTrainedModel,
    pack: Pack,
    weight: float = 1.0,
    softmax: Softmax = softmax_with_log_sums,
    product: Product = multiply,
) -> Tensor:
    """`weight` times the pack's loss."""
    hidden = tree_hidden_states(model, pack).index_select(0, upload(pack.labelled_nodes, input_device(model)))
    learns = torch.is_grad_enabled()

    def loss(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        is_plain = bias is None and matrix.dtype == torch.float32 and not (learns and matrix.requires_grad)
        if is_plain and hidden.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return _TiledHead.apply(hidden, matrix, _chunks(pack, hidden.device, _TILE_ROWS), product, learns)
        chunks = _chunks(pack, hidden.device, HEAD_ROWS[hidden.device.type])
        return _ChunkedHead.apply(hidden, matrix, bias, chunks, softmax, learns)

    return weight * with_head(model, hidden, loss)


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


def _chunks(pack: Pack, device: torch.device, size: int) -> Iterator[_Chunk]:
    for span, rows, targets in pack.label_chunks(size):
        pairs, copies = np.unique(rows << 32 | targets, return_counts=True)
        parts = np.bincount(rows).astype(np.float32), pairs >> 32, pairs & 0xFFFFFFFF, copies.astype(np.float32)
        yield _Chunk(span, *(upload(part, device) for part in parts))


class _ChunkedHead(torch.autograd.Function):
    """Takes each chunk's gradient at once, so that its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        chunks: Iterator[_Chunk],
        softmax: Softmax,
        learns: bool,
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else matrix.dtype
        hidden_grad, matrix_grad, bias_grad = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if learns and tensor is not None and needed else None
            for tensor, needed in zip((hidden, matrix, bias), ctx.needs_input_grad, strict=False)
        ]
        hidden, matrix = hidden.to(dtype), matrix.to(dtype)
        total = torch.zeros((), device=hidden.device)
        room = hidden.new_empty(min(len(hidden), HEAD_ROWS[device]), len(matrix))
        for span, counts, rows, targets, copies in chunks:
            logits = torch.mm(hidden[span], matrix.T, out=room[: len(counts)])
            wanted = (logits if bias is None else logits.add_(bias))[rows, targets].float()
            errors, log_sums = softmax(logits)
            wanted -= log_sums[rows]
            total -= (copies * wanted).sum()
            # Times its count, a row is now the logits' gradient. The subtraction is in fp32, since it can cancel.
            errors[rows, targets] = (wanted.exp() - copies / counts[rows]).to(dtype)
            if bias_grad is not None:
                bias_grad += (counts.to(dtype)[None] @ errors)[0]
            if hidden_grad is not None:
                hidden_grad[span] = (errors @ matrix) * counts[:, None]
            if matrix_grad is not None and dtype == torch.float32:
                matrix_grad.addmm_(errors.T, hidden[span] * counts[:, None])
            elif matrix_grad is not None:
                matrix_grad += errors.T @ (hidden[span] * counts[:, None]).to(dtype)
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if gradient is None else gradient.mul_(total_grad) for gradient in gradients), None, None, None


class _TiledHead(torch.autograd.Function):
    """A frozen head, a few tokens of the vocabulary at a time, with a running softmax as in flash attention.

    Each part of the matrix is read once for all rows, where `_ChunkedHead` reads all of it for every chunk.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, chunks: Iterator[_Chunk], product: Product, learns: bool
    ) -> Tensor:
        total, ctx.gradient = hidden.new_zeros(()), torch.zeros_like(hidden)
        for span, counts, rows, targets, copies in chunks:
            own, expected = hidden[span], ctx.gradient[span]
            highest, sums = own.new_full((len(own), 1), -torch.inf), own.new_zeros(len(own), 1)
            for tile in matrix.split(_TILE_TOKENS):
                scores = product(own, tile.T)
                before, highest = highest, torch.maximum(highest, scores.amax(dim=1, keepdim=True))
                fading = (before - highest).exp_()
                sums = sums * fading + scores.sub_(highest).exp_().sum(dim=1, keepdim=True)
                if learns:
                    product(scores, tile, expected.mul_(fading))
            wanted = matrix[targets]
            total += copies @ ((highest + sums.log())[rows, 0] - torch.linalg.vecdot(own[rows], wanted))
            expected.mul_(counts[:, None] / sums).index_add_(0, rows, wanted * copies[:, None], alpha=-1)
        return total

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient, ctx.gradient = ctx.gradient, None
        return gradient.mul_(total_grad), None, None, None, None
