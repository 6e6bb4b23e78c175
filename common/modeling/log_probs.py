"""The log-probabilities of trained tokens: the plain reference, and the tree that must equal it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from transformers import PreTrainedModel

from ..dataset.conversation import IGNORED_LABEL, TokenSequence
from ..dataset.packing import Pack, trial_tree, why_trial_failed
from ..errors import UserError, first_line
from ..patching import patched
from ..planner.memory import HEAD_ROWS, Layout
from .attention import Tree, TreeUnsupported, tree_attention
from .device import Compute, Product, input_device, multiply, upload
from .recurrence import recurrent_layers
from .spill import Spill
from .tiles import in_tiles

_TILE_ROWS, _TILE_TOKENS = 2048, 528  # fits a CPU's cache, and its rows do not collide there as a power of two's do

Softmax = Callable[[Tensor], tuple[Tensor, Tensor]]
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def reference_log_probs(model: PreTrainedModel, sequence: TokenSequence) -> Tensor:
    """One for each trained token of one sequence, through the stock model."""
    input_ids = torch.as_tensor(sequence.input_ids, dtype=torch.long, device=input_device(model))
    labels = torch.as_tensor(sequence.labels[1:], dtype=torch.long, device=input_ids.device)
    logits = model(input_ids=input_ids[None], use_cache=False).logits[0, :-1]
    return -cross_entropy(logits.float(), labels, ignore_index=IGNORED_LABEL, reduction="none")[labels != IGNORED_LABEL]


@torch.no_grad()
def answer_logits(model: PreTrainedModel, answered: Sequence[tuple[list[int], list[int]]]) -> list[Tensor]:
    """For each prompt and its answer, (answer's tokens, vocabulary), through the stock model, in fp32 on the CPU.

    They are one batch, so keep them short. The padding follows them, where no token sees it.
    """
    rows = [prompt + answer[:-1] for prompt, answer in answered]
    width = max(map(len, rows))
    input_ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=input_device(model))
    logits = model(input_ids=input_ids, use_cache=False).logits
    own = (logits[number, len(prompt) - 1 : len(rows[number])] for number, (prompt, _) in enumerate(answered))
    return [each.to("cpu", torch.float32, copy=True) for each in own]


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


def tree_log_probs(
    model: PreTrainedModel,
    pack: Pack,
    softmax: Softmax = softmax_with_log_sums,
    product: Product = multiply,
    will_be_summed: bool = False,
) -> Tensor:
    """One for each trained token of the pack's sequences, in fp32. Call it inside `tree_attention`.

    `will_be_summed` promises that all get the same gradient. A trained head then need not compute its logits again.
    """
    device, learns = input_device(model), torch.is_grad_enabled()
    targets = upload(pack.label_targets, device)

    def of_labels(hidden: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        is_plain = bias is None and matrix.dtype == torch.float32 and not (learns and matrix.requires_grad)
        if is_plain and device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return _TiledHead.apply(hidden, matrix, targets, product, learns)
        counts = upload(np.bincount(pack.token_labels).astype(np.float32), device) if will_be_summed else None
        return _ChunkedHead.apply(hidden, matrix, bias, targets, softmax, learns, counts)

    hidden = tree_hidden_states(model, pack).index_select(0, upload(pack.label_nodes, device))
    return with_head(model, hidden, of_labels).index_select(0, upload(pack.token_labels, device))


def at_a_temperature(model: PreTrainedModel, temperature: float) -> AbstractContextManager[Any]:
    """Inside it the logits are divided, by way of the head's inputs, so that every path to them takes part."""
    head = model.get_output_embeddings()
    if temperature == 1:
        return nullcontext()
    if getattr(head, "bias", None) is not None or getattr(model.config, "final_logit_softcapping", None):
        raise UserError("This model's logits are no plain product, so it trains only at --temperature 1.")
    return head.register_forward_pre_hook(lambda _, inputs: inputs[0] / temperature)


def with_head(model: PreTrainedModel, hidden: Tensor, use: Callable[[Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
    """Gives `use` the hidden states with the head's matrix and bias, inside one call of the head.

    So a sharded head is gathered once a pack, however many labels a rank has.
    """
    head = model.get_output_embeddings()
    with patched((head, "forward", lambda hidden: use(hidden, head.weight, getattr(head, "bias", None)))):
        return head(hidden)


class _ChunkedHead(torch.autograd.Function):
    """Takes each row's gradient by its hidden state at once, so that logits are neither kept nor computed twice.

    The head's own gradient is a sum over rows, which needs their weights: the `counts`, or else the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: Softmax,
        learns: bool,
        counts: Tensor | None,
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else matrix.dtype
        ctx.slopes, *ctx.head_grads = (
            torch.zeros_like(tensor, dtype=torch.float32) if learns and tensor is not None and needed else None
            for tensor, needed in zip((hidden, matrix, bias), ctx.needs_input_grad, strict=False)
        )
        hidden, matrix = hidden.to(dtype), matrix.to(dtype)
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows, own, errors in _chunks(hidden, matrix, bias, targets, softmax):
            log_probs[rows] = own
            if ctx.slopes is not None:
                ctx.slopes[rows] = errors @ matrix
            if counts is not None:
                _add_head_grads(ctx.head_grads, errors, hidden[rows], counts[rows])
        ctx.counts, ctx.softmax = counts, softmax
        if counts is None and any(grad is not None for grad in ctx.head_grads):
            ctx.save_for_backward(hidden, matrix, bias, targets)
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, head_grads = ctx.slopes, ctx.head_grads
        del ctx.slopes, ctx.head_grads
        if ctx.counts is not None:
            factor = -grad.sum() / ctx.counts.sum().clamp_min(1)
            head_grads = [None if each is None else each.mul_(factor) for each in head_grads]
        elif saved := ctx.saved_tensors:
            hidden, matrix, bias, targets = saved
            for rows, _, errors in _chunks(hidden, matrix, bias, targets, ctx.softmax):
                _add_head_grads(head_grads, errors, hidden[rows], -grad[rows])
        hidden_grad = None if slopes is None else slopes.mul_(-grad[:, None])
        return hidden_grad, *head_grads, None, None, None, None


def _chunks(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, targets: Tensor, softmax: Softmax
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows at a time, with their log-probabilities and their errors: the softmax, less 1 at the target."""
    size = HEAD_ROWS[hidden.device.type]
    buffer = hidden.new_empty(min(len(hidden), size), len(matrix))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        own_targets = targets[rows, None]
        logits = torch.mm(hidden[rows], matrix.T, out=buffer[: len(own_targets)])
        if bias is not None:
            logits += bias
        wanted = logits.gather(1, own_targets).float()
        errors, log_sums = softmax(logits)
        log_probs = wanted - log_sums[:, None]
        errors.scatter_(1, own_targets, log_probs.expm1().to(errors.dtype))  # in fp32, since it can cancel
        yield rows, log_probs[:, 0], errors


def _add_head_grads(grads: list[Tensor | None], errors: Tensor, hidden: Tensor, weights: Tensor) -> None:
    matrix_grad, bias_grad = grads
    if bias_grad is not None:
        bias_grad += (weights.to(errors.dtype)[None] @ errors)[0]
    if matrix_grad is not None and errors.dtype == torch.float32:
        matrix_grad.addmm_(errors.T, hidden * weights[:, None])
    elif matrix_grad is not None:
        matrix_grad += errors.T @ (hidden * weights[:, None]).to(errors.dtype)


class _TiledHead(torch.autograd.Function):
    """A frozen head, a few tokens of the vocabulary at a time, with a running softmax as in flash attention.

    Each part of the matrix is read once for all rows, where `_ChunkedHead` reads all of it for every chunk.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, matrix: Tensor, targets: Tensor, product: Product, learns: bool) -> Tensor:
        log_probs, ctx.slopes = hidden.new_empty(len(hidden)), torch.zeros_like(hidden)
        for start in range(0, len(hidden), _TILE_ROWS):
            rows = slice(start, start + _TILE_ROWS)
            own, expected = hidden[rows], ctx.slopes[rows]
            highest, sums = own.new_full((len(own), 1), -torch.inf), own.new_zeros(len(own), 1)
            for tile in matrix.split(_TILE_TOKENS):
                scores = product(own, tile.T)
                before, highest = highest, torch.maximum(highest, scores.amax(dim=1, keepdim=True))
                fading = (before - highest).exp_()
                sums = sums * fading + scores.sub_(highest).exp_().sum(dim=1, keepdim=True)
                if learns:
                    product(scores, tile, expected.mul_(fading))
            wanted = matrix[targets[rows]]
            log_probs[rows] = torch.linalg.vecdot(own, wanted) - (highest + sums.log())[:, 0]
            expected.div_(sums).sub_(wanted)
        return log_probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, ctx.slopes = ctx.slopes, None
        return slopes.mul_(-grad[:, None]), None, None, None, None


def why_no_tree(model: PreTrainedModel, compute: Compute, longest: int) -> str | None:
    """Why tree packing would not serve this model exactly: by its config, then by trying a small tree on it."""
    return ruled_out_by_config(model, longest) or _ruled_out_by_trial(model, compute)


def ruled_out_by_config(model: PreTrainedModel, longest: int) -> str | None:
    """Why it cannot take a tree whose longest path has so many tokens, as far as its config shows."""
    config = model.config.get_text_config()
    kinds, recurrent = list(getattr(config, "layer_types", None) or ()), len(recurrent_layers(model))
    served = _ATTENTION_LAYERS | ({"linear_attention"} if recurrent == kinds.count("linear_attention") else set())
    other_layers = sorted(set(kinds) - served)
    if other_layers or (model._is_stateful and not recurrent):
        return f"it has recurrent or other layers that are not plain attention ({', '.join(other_layers) or 'state'})"
    if not (model._supports_attention_backend or recurrent):  # the hybrids do, and leave the flag unset
        return "its attention cannot be replaced"
    if getattr(config, "final_logit_softcapping", None):
        return "it soft-caps its logits"
    if longest > _rescaled_beyond(config):
        return "its rotary embedding changes with the longest sequence in a batch"
    return None


def _rescaled_beyond(config: Any) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return float("inf")
    return rope.get("original_max_position_embeddings") or config.max_position_embeddings


@torch.no_grad()
def _ruled_out_by_trial(model: PreTrainedModel, compute: Compute) -> str | None:
    pack, path = trial_tree(model.config.get_text_config().vocab_size)
    last = torch.as_tensor(path[None], dtype=torch.long, device=compute.device)
    was_training = model.training
    try:
        with compute.autocast():
            with tree_attention(model):
                tree_hidden_states(model.train(), pack)  # attention dropout shows only in training
                packed = with_head(model, tree_hidden_states(model.eval(), pack)[-5:], linear).float()
            alone = model(input_ids=last, use_cache=False).logits[0, -5:].float()
    except TreeUnsupported as reason:
        return str(reason)
    except (TypeError, AttributeError) as error:
        return f"its decoder does not take a tree ({first_line(error)})"
    finally:
        model.train(was_training)

    return why_trial_failed(_relative_errors(packed, alone), compute.precision)


@torch.no_grad()
def why_no_tiles(model: PreTrainedModel, compute: Compute) -> str | None:
    """Why a model that takes a tree cannot take it in tiles, if it cannot."""
    pack, _ = trial_tree(model.config.get_text_config().vocab_size)
    was_training, layout = model.training, Layout("none", False, "tree", len(pack), True, tile_tokens=5)
    try:
        with compute.autocast(), tree_attention(model.eval()):
            whole = tree_hidden_states(model, pack).float()
            with in_tiles(model, layout, Spill()):
                tiled = tree_hidden_states(model, pack).float()
    except TreeUnsupported as reason:
        return str(reason)
    finally:
        model.train(was_training)
    return why_trial_failed(_relative_errors(tiled, whole), compute.precision)


def _relative_errors(found: Tensor, expected: Tensor) -> list[float]:
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).tolist()
