"""Block-sparse attention over a prefix tree, registered with transformers so that no model code changes.

A span of queries meets the ancestors that all of them share without a mask. Each small block of it then meets the few
other keys that it can see. Nothing is kept that grows with a query's keys, so memory is linear in the length.
"""

import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, PreTrainedModel

from ..dataset.packing import Indices, Pack
from ..planner.memory import QUERIES_PER_BLOCK, QUERIES_PER_SPAN
from .device import upload, zeros_apart
from .recurrence import let_recurrence_take_trees

TREE_ATTENTION = "zen_tree"
_UNHANDLED = {"softcap": "soft-capped attention", "s_aux": "attention sinks", "position_bias": "a position bias"}
_PAIRS_WORTH_A_BLOCK = {"cpu": 3000}
_FEWEST_SHARED_KEYS, _MOST_KEYS_AT_ONCE = 128, {"cpu": 2048, "cuda": 16384, "mps": 4096}
_MOST_TOKENS_WITH_KEPT_MASKS = 2048
_ROWS_OF_SCORES, _LEAST_ROWS = 512, 128

Gradients = tuple[Tensor, Tensor, Tensor]


class TreeUnsupported(Exception):
    """The model does something that tree packing would not reproduce exactly."""


class Paths(NamedTuple):
    """In place of a mask: unbranched runs of queries, each with the keys on its path, of which its own are the last."""

    query_bounds: Tensor  # in tokens
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    tokens: int  # of all runs
    window: int | None


class Block(NamedTuple):
    """Queries, and some of the keys that they can see. Each query is first in one block that is masked."""

    queries: slice
    keys: slice | Tensor
    is_masked: bool
    paths: Paths | None = None  # for a kernel that takes them in place of the mask


class Tree:
    """A pack's layout on the device."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.pack, self._copies = pack, dict[torch.device, Tree]()
        self.positions = upload(pack.positions, device)
        self._subtree_ends = upload(pack.subtree_ends, device)
        self.prepared: dict[Hashable, Any] = {}  # what one layer's attention works out for all

    def to(self, device: torch.device) -> "Tree":
        if device == self.positions.device:
            return self
        if device not in self._copies:
            self._copies[device] = Tree(self.pack, device)
        return self._copies[device]

    def blocks(self, tile: slice, window: int | None, as_paths: bool) -> list[Block]:
        name = tile.start, tile.stop, window, as_paths
        if name not in self.prepared:
            spans = self.pack.spans_with_shared_ancestors(tile, QUERIES_PER_SPAN[self.positions.device.type])
            self.prepared[name] = [block for span in spans for block in self._blocks_of(span, window, as_paths)]
        return self.prepared[name]

    def mask(self, block: Block, window: int | None, like: Tensor, groups: int) -> Tensor | None:
        """To add to the scores, with each query's row once for every head of a group."""
        if not block.is_masked:
            return None
        name = "mask", block.queries.start, block.queries.stop, window, like.dtype, groups
        if name in self.prepared:
            return self.prepared[name]
        keys = block.keys
        keys = torch.arange(keys.start, keys.stop, device=like.device) if isinstance(keys, slice) else keys
        queries = torch.arange(block.queries.start, block.queries.stop, device=like.device)[:, None]
        visible = (keys <= queries) & (queries < self._subtree_ends[keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[keys] < window
        mask = torch.where(visible, like.new_zeros(()), -torch.inf)[:, None].expand(-1, groups, -1).flatten(0, 1)
        if len(self.pack) <= _MOST_TOKENS_WITH_KEPT_MASKS and like.is_cpu:
            self.prepared[name] = mask
        return mask

    def _blocks_of(self, span: slice, window: int | None, as_paths: bool) -> Iterator[Block]:
        pack, ends, kind = self.pack, self.pack.subtree_ends, self.positions.device.type
        ancestors = np.flatnonzero(ends[: span.start] > span.start)
        is_shared = ends[ancestors] >= span.stop
        if window is not None or is_shared.sum() < _FEWEST_SHARED_KEYS:
            is_shared[:] = False
        others = np.concatenate([ancestors[~is_shared], np.arange(span.start, span.stop)])

        def seen_by(queries: slice) -> Indices:
            keys = others[(others < queries.stop) & (ends[others] > queries.start)]
            return keys if window is None else keys[pack.positions[keys] > pack.positions[queries].min() - window]

        if as_paths:
            runs = [slice(start, stop) for start, stop, _ in pack.segments(span, sys.maxsize)]
            yield from self._blocks_of_paths(runs, map(seen_by, runs), window)
        else:
            for queries in pack.spans(span, QUERIES_PER_BLOCK[kind], _PAIRS_WORTH_A_BLOCK.get(kind, math.inf)):
                yield Block(queries, self._chosen(seen_by(queries)), is_masked=True)
        shared = ancestors[is_shared]
        for start in range(0, len(shared), _MOST_KEYS_AT_ONCE[kind]):
            yield Block(span, self._chosen(shared[start : start + _MOST_KEYS_AT_ONCE[kind]]), is_masked=False)

    def _blocks_of_paths(self, runs: list[slice], keys: Iterable[Indices], window: int | None) -> Iterator[Block]:
        """Each run has a copy of its keys, so a block ends when it has enough of those."""
        device, bounds, paths = self.positions.device, [runs[0].start], list[Indices]()
        for run, own_keys in zip(runs, keys, strict=True):
            bounds.append(run.stop)
            paths.append(own_keys)
            if run == runs[-1] or sum(map(len, paths)) >= _MOST_KEYS_AT_ONCE[device.type]:
                lengths = np.diff(bounds).tolist(), list(map(len, paths))
                offsets = [upload(np.cumsum([0, *each], dtype=np.int32), device) for each in lengths]
                laid_out = Paths(offsets[0], offsets[1], max(lengths[0]), max(lengths[1]), sum(lengths[0]), window)
                yield Block(slice(bounds[0], run.stop), self._chosen(np.concatenate(paths)), True, laid_out)
                bounds, paths = [run.stop], []

    def _chosen(self, keys: Indices) -> slice | Tensor:
        if (np.diff(keys) == 1).all():
            return slice(int(keys[0]), int(keys[-1]) + 1)
        return upload(keys.astype(np.int32), self.positions.device)


class PlainKernel:
    """Attention of some queries on some of their keys, by matrix products in fp32, on any device.

    Queries are (1, heads, rows, width), keys and values (1, heads, keys, width), and a mask, which is added to the
    scores, (rows, keys). A kernel also gives the log-sum-exp, (1, heads, rows), by which parts are joined.
    `backward` takes the output and the log-sums over all of a query's keys.
    """

    takes_paths = False

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        outputs, log_sums = [], []
        for start in range(0, query.shape[2], _ROWS_OF_SCORES):
            scores = _scores(query, key, mask, scale, slice(start, start + _ROWS_OF_SCORES))
            log_sums.append(scores.logsumexp(dim=-1))
            outputs.append(scores.softmax(dim=-1) @ value.float())
        return torch.cat(outputs, dim=2), torch.cat(log_sums, dim=2)

    def backward(
        self, grad: Tensor, inputs: Gradients, output: Tensor, log_sums: Tensor, mask: Tensor | None, scale: float
    ) -> Gradients:
        query, key, value, grad = (each.float() for each in (*inputs, grad))
        query_grad, key_grad, value_grad = map(torch.zeros_like, (query, key, value))
        for start in range(0, query.shape[2], _ROWS_OF_SCORES):
            rows = slice(start, start + _ROWS_OF_SCORES)
            shares, own = (_scores(query, key, mask, scale, rows) - log_sums[:, :, rows, None]).exp_(), grad[:, :, rows]
            value_grad += shares.mT @ own
            scores_grad = shares.mul_(own @ value.mT - (own * output[:, :, rows]).sum(-1, keepdim=True)).mul_(scale)
            query_grad[:, :, rows] = scores_grad @ key
            key_grad += scores_grad.mT @ query[:, :, rows]
        return query_grad, key_grad, value_grad


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float, rows: slice) -> Tensor:
    scores = (query[:, :, rows].float() @ key.float().mT).mul_(scale)
    return scores if mask is None else scores.add_(mask[..., rows, :])


class CpuKernel(PlainKernel):
    """torch's flash attention for the CPU."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sums = run(*equally_wide(query, key, value), attn_mask=mask, scale=scale)
        return output[..., : value.shape[-1]], log_sums

    def backward(
        self, grad: Tensor, inputs: Gradients, output: Tensor, log_sums: Tensor, mask: Tensor | None, scale: float
    ) -> Gradients:
        run = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        grad, query, key, value, output = equally_wide(grad, *inputs, output)
        parts = _parts_for_all_threads(*query.shape[1:3])
        grad, query, output, log_sums = (
            each[0].unflatten(1, (parts, -1)).transpose(0, 1) for each in (grad, query, output, log_sums)
        )
        key, value = (each.expand(parts, -1, -1, -1) for each in (key, value))
        mask = None if mask is None else mask.unflatten(0, (parts, 1, -1))
        query_grad, *others = run(grad, query, key, value, output, log_sums, 0.0, False, attn_mask=mask, scale=scale)
        others = [each.sum(dim=0, keepdim=True) if parts > 1 else each for each in others]
        return as_wide_as(inputs, (query_grad.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None], *others))


def _parts_for_all_threads(heads: int, rows: int) -> int:
    """The backward kernel gives a thread whole heads, so three would leave one of two idle. Rows can be a batch too."""
    threads = torch.get_num_threads()
    counts = [count for count in range(1, threads + 2) if rows % count == 0 and rows >= _LEAST_ROWS * (count - 1)]
    return min(counts, key=lambda count: math.ceil(heads * count / threads) / count)


def equally_wide(*tensors: Tensor) -> list[Tensor]:
    """Latent attention's values are narrower than its keys. Zeros change no result."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [tensor if tensor.shape[-1] == width else pad(tensor, (0, width - tensor.shape[-1])) for tensor in tensors]


def as_wide_as(inputs: Gradients, grads: Any) -> Gradients:
    query, key, value = (grad[..., : tensor.shape[-1]] for grad, tensor in zip(grads, inputs, strict=True))
    return query, key, value


on_cuda = PlainKernel()  # until a fused kernel has passed its check


class LayerAttention:
    """One layer's keys and values over a tree, and their gradients. A tile's queries attend to them.

    The heads of a group become rows of one head, so that their keys are read once and no kernel need know of groups.
    """

    def __init__(
        self,
        tree: Tree,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        kernel: PlainKernel | None = None,
    ) -> None:
        """`key` and `value` are (1, heads, tokens, width). By default the kernel is the device's best."""
        self.tree, self.key, self.value, self._window = tree.to(key.device), key, value, window
        self._scale = key.shape[3] ** -0.5 if scale is None else scale
        self.grads: list[Tensor] = []
        fused = {"cpu": CpuKernel(), "cuda": on_cuda} if torch.backends.cuda.flash_sdp_enabled() else {}
        self._kernel = kernel or fused.get(key.device.type, PlainKernel())

    def forward(self, query: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
        """Takes (1, heads, tokens, width). Returns (1, tokens, heads, width), and the log-sums for `backward`."""
        rows = self._as_rows(query.transpose(1, 2))
        output = rows.new_empty((1, rows.shape[2], rows.shape[1], self.value.shape[3]), dtype=torch.float32)
        output, log_sums = output.transpose(1, 2), rows.new_empty(rows.shape[:3], dtype=torch.float32)
        with torch.autocast(query.device.type, enabled=False):
            for own, block, mask in self._blocks(tile, rows):
                part, part_sums = self._kernel.forward(rows[:, :, own], *self._seen(block), mask, self._scale)
                if block.is_masked:
                    output[:, :, own], log_sums[:, :, own] = part, part_sums
                else:
                    output[:, :, own].lerp_(part.float(), (part_sums - log_sums[:, :, own]).sigmoid_()[..., None])
                    log_sums[:, :, own] = torch.logaddexp(log_sums[:, :, own], part_sums)
        return self._as_tokens(output.to(query.dtype), tile), log_sums

    def backward(self, grad: Tensor, query: Tensor, output: Tensor, log_sums: Tensor, tile: slice) -> list[Tensor]:
        """The gradients of the tile's queries, keys and values. Tiles come last first, so that these are complete."""
        self.grads = self.grads or [
            zeros_apart(each.shape, torch.float32, each.device) for each in (self.key, self.value)
        ]
        grad, rows, output = map(self._as_rows, (grad, query.transpose(1, 2), output))
        rows_grad = torch.zeros_like(rows, dtype=torch.float32)
        with torch.autocast(query.device.type, enabled=False):
            for own, block, mask in self._blocks(tile, rows):
                inputs, results = (rows[:, :, own], *self._seen(block)), (output[:, :, own], log_sums[:, :, own])
                own_grad, *seen_grads = self._kernel.backward(grad[:, :, own], inputs, *results, mask, self._scale)
                rows_grad[:, :, own].add_(own_grad)
                for total, part in zip(self.grads, seen_grads, strict=True):
                    if isinstance(block.keys, slice):
                        total[:, :, block.keys].add_(part)
                    else:
                        total.index_add_(2, block.keys, part.float())
        grads = self._as_tokens(rows_grad, tile).transpose(1, 2), *(total[:, :, tile] for total in self.grads)
        return [each.to(query.dtype) for each in grads]

    def _blocks(self, tile: slice, rows: Tensor) -> Iterator[tuple[slice, Block, Any]]:
        groups = rows.shape[2] // (tile.stop - tile.start)
        for block in self.tree.blocks(tile, self._window, self._kernel.takes_paths):
            own = slice(groups * (block.queries.start - tile.start), groups * (block.queries.stop - tile.start))
            yield own, block, block.paths or self.tree.mask(block, self._window, rows, groups)

    def _seen(self, block: Block) -> tuple[Tensor, Tensor]:
        if isinstance(block.keys, slice):
            return self.key[:, :, block.keys], self.value[:, :, block.keys]
        return self.key.index_select(2, block.keys), self.value.index_select(2, block.keys)

    def _as_rows(self, by_token: Tensor) -> Tensor:
        by_group = by_token.unflatten(2, (self.key.shape[1], -1)).transpose(2, 3).contiguous()
        return by_group.flatten(1, 2).transpose(1, 2)

    @staticmethod
    def _as_tokens(rows: Tensor, tile: slice) -> Tensor:
        return rows.transpose(1, 2).unflatten(1, (tile.stop - tile.start, -1)).transpose(2, 3).flatten(2, 3)


class _WholeTree(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, *options: Any) -> Tensor:
        ctx.tree, ctx.options = tree, options
        output, log_sums = LayerAttention(tree, key, value, *options).forward(query, slice(0, len(tree.pack)))
        ctx.save_for_backward(key, value, query, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        key, value, query, output, log_sums = ctx.saved_tensors
        attention = LayerAttention(ctx.tree, key, value, *ctx.options)
        return *attention.backward(grad, query, output, log_sums, slice(0, len(ctx.tree.pack))), None, None, None


def attend(query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float | None, window: int | None) -> Tensor:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    return _WholeTree.apply(query, key, value, tree, scale, window)


def _tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not options.keys() & {"tree", "cached"} or attention_mask is not None:
        raise TreeUnsupported("its layers build a mask of their own, or do not pass the tree on")
    if dropout:
        raise TreeUnsupported("it has dropout inside attention")
    for name, feature in _UNHANDLED.items():
        if options.get(name) is not None:
            raise TreeUnsupported(f"it uses {feature}")
    window = options.get("sliding_window")
    if window is None and _has_sliding_window(module):
        raise TreeUnsupported("it applies a sliding window through its mask alone")
    # Under autocast, rotary embeddings can leave q and k in fp32 while v is in half precision.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if "cached" in options:  # a pass of the sampler
        return options["cached"].attend(module, query, key, value, scaling, window), None
    if "tile" in options:
        return options["tile"].attend(query, key, value, scaling, window), None
    return attend(query, key, value, options["tree"].to(query.device), scaling, window), None


def _has_sliding_window(module: Any) -> bool:
    config = getattr(module, "config", None)
    if layer_types := getattr(config, "layer_types", None):
        return layer_types[module.layer_idx] == "sliding_attention"
    return bool(getattr(config, "sliding_window", None))


AttentionInterface.register(TREE_ATTENTION, _tree_attention)


@contextmanager
def tree_attention(model: PreTrainedModel) -> Iterator[None]:
    """Must cover the backward pass too, in which checkpointed layers run again."""
    config = model.get_decoder().config
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        let_recurrence_take_trees(model)
    stock, config._attn_implementation = config._attn_implementation, TREE_ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = stock
