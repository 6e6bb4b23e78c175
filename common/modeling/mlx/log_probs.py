"""The log-probabilities of trained tokens in MLX: the plain reference, and the tree that must equal it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.nn.utils import checkpoint
from mlx_lm.models import base
from mlx_lm.models.cache import KVCache, RotatingKVCache, make_prompt_cache
from numpy.typing import NDArray

from ...dataset.conversation import TokenSequence
from ...dataset.packing import Pack, trial_tree, why_trial_failed
from ...errors import first_line
from ...patching import Patch, patched
from ...settings.schema import Precision

_HEAD_ROWS = 512
_QUERIES_PER_BLOCK, _PAIRS_PER_BLOCK = 256, 2**21


class Tree:
    """Stands in for a layer's cache, through which mlx-lm's attention takes its mask and positions."""

    offset = 0

    def __init__(self, pack: Pack, tile: slice | None = None) -> None:
        """Of a `tile`, the keys and values that it sees of earlier tiles are set as `earlier` before a layer runs."""
        tile = tile or slice(0, len(pack))
        nodes = pack.keys_of(tile)
        self._first = len(nodes) - (tile.stop - tile.start)  # the tile's own keys come last
        self.earlier_nodes = mx.array(nodes[: self._first])
        self.earlier: list[mx.array] = []
        self.own: list[mx.array] = []
        self._nodes, self._subtree_ends = mx.array(nodes), mx.array(pack.subtree_ends[nodes])
        self._positions = mx.array(pack.positions[nodes], mx.int32)
        size = min(max(_PAIRS_PER_BLOCK // len(nodes), 8), _QUERIES_PER_BLOCK)
        self._blocks = [slice(span.start - tile.start, span.stop - tile.start) for span in pack.spans(tile, size)]
        self._seen_by = lambda span: np.searchsorted(
            nodes, pack.keys_of(slice(tile.start + span.start, tile.start + span.stop))
        )
        self._dense_masks: list[tuple[mx.array, int | None]] = []

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> mx.array:
        """MLX computes it only if a model does more with it than to pass it on, as latent attention does."""
        self._dense_masks.append((self._mask(slice(0, length), mx.arange(len(self._nodes)), window_size), window_size))
        return self._dense_masks[-1][0]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> list[mx.array]:
        self.own = [keys, values]
        return (
            [mx.concatenate(pair, axis=2) for pair in zip(self.earlier, self.own, strict=True)]
            if self.earlier
            else self.own
        )

    def rotate(self, rope: Callable[..., mx.array], inputs: mx.array, offset: int = 0) -> mx.array:
        """The kernel takes an offset for each row of a batch, so each token becomes a row."""
        return rope(inputs.swapaxes(0, 2), offset=self._positions[self._first :]).swapaxes(0, 2)

    def attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, cache: Any, scale: float, mask: Any, **more: Any
    ) -> mx.array:
        stock = partial(base.scaled_dot_product_attention, cache=None, scale=scale, **more)
        windows = [window for dense, window in self._dense_masks if dense is mask]
        if not windows:
            return stock(queries, keys, values, mask=mask)

        def block(span: slice, seen: mx.array, own: mx.array, keys: mx.array, values: mx.array) -> mx.array:
            return stock(own, keys[:, :, seen], values[:, :, seen], mask=self._mask(span, seen, windows[0]))

        parts = [
            mx.checkpoint(partial(block, span, mx.array(self._seen_by(span))))(queries[:, :, span], keys, values)
            for span in self._blocks
        ]
        return mx.concatenate(parts, axis=2)

    def _mask(self, span: slice, keys: mx.array, window: int | None) -> mx.array:
        queries = self._first + mx.arange(span.start, span.stop)[:, None]
        visible = (keys <= queries) & (self._nodes[queries] < self._subtree_ends[keys])
        return visible & (self._positions[queries] - self._positions[keys] < window) if window else visible


@contextmanager
def open_tree(model: Any, pack: Pack, tile: slice | None = None) -> Iterator[list[Tree]]:
    """The caches for a pass. It must cover the gradient too, for which checkpointed layers run again."""
    tree = Tree(pack, tile)
    attentions = [module for layer in model.layers for module in layer.modules() if "rope" in module]
    patches: list[Patch] = [(attention, "rope", partial(tree.rotate, attention["rope"])) for attention in attentions]
    for source in {sys.modules[type(attention).__module__] for attention in attentions}:
        if hasattr(source, "scaled_dot_product_attention"):
            patches.append((source, "scaled_dot_product_attention", tree.attend))
    with patched(*patches):
        yield [tree] * len(model.layers)


def reference_log_probs(model: Any, sequence: TokenSequence) -> mx.array:
    """One for each trained token of one sequence, through the stock model."""
    input_ids, targets = mx.array(sequence.input_ids), mx.array(sequence.targets)
    logits = model(input_ids[None])[0][targets - 1].astype(mx.float32)
    return -nn.losses.cross_entropy(logits, input_ids[targets])


def tree_log_probs(model: Any, pack: Pack, caches: list[Tree]) -> mx.array:
    """One for each trained token of the pack's sequences. Call it inside `open_tree`."""
    return head_log_probs(model, pack, _hidden_states(model, pack, caches))


def head_log_probs(model: Any, pack: Pack, hidden: mx.array) -> mx.array:
    """Logits exist for one chunk of labels at a time."""
    hidden, targets = hidden[mx.array(pack.label_nodes)], mx.array(pack.label_targets)
    head, project = _head(model)

    def of_a_chunk(targets: mx.array, states: mx.array) -> mx.array:
        return -nn.losses.cross_entropy(project(states).astype(mx.float32), targets)

    chunks = [slice(start, start + _HEAD_ROWS) for start in range(0, len(targets), _HEAD_ROWS)]
    of_labels = [checkpoint(head, partial(of_a_chunk, targets[rows]))(hidden[rows]) for rows in chunks]
    return mx.concatenate(of_labels)[mx.array(pack.token_labels)]


def why_no_tree(model: Any, vocabulary: int, precision: Precision) -> str | None:
    """Why tree packing would not serve this model exactly, if it would not."""
    if not all(isinstance(cache, KVCache | RotatingKVCache) for cache in make_prompt_cache(model)):
        return "it has recurrent or other layers that are not plain attention"
    pack, path = trial_tree(vocabulary)
    try:
        with open_tree(model, pack) as caches:
            packed = _head(model)[1](_hidden_states(model, pack, caches)[-5:]).astype(mx.float32)
    except (AttributeError, TypeError, ValueError) as error:
        return f"mlx-lm's class for it does not take a tree ({first_line(error)})"
    alone = model(mx.array(path)[None])[0, -5:].astype(mx.float32)
    errors = mx.linalg.norm(packed - alone, axis=-1) / mx.linalg.norm(alone, axis=-1)
    return why_trial_failed([float(error) for error in errors], precision)


def checkpoint_layers(model: Any) -> None:
    """For this model alone. mlx-lm's own way changes the layers' class for the whole process."""
    for layer in model.layers:
        layer.__class__ = _checkpointed(type(layer))


def _checkpointed(stock: Any) -> type:
    def call(layer: Any, hidden: mx.array, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(layer, lambda hidden: stock.__call__(layer, hidden, *args, **kwargs))(hidden)

    return type(stock.__name__, (stock,), {"__call__": call})


def _hidden_states(model: Any, pack: Pack, caches: list[Tree]) -> mx.array:
    return decoder_of(model)(mx.array(pack.input_ids)[None], cache=caches)[0]


def decoder_of(model: Any) -> Any:
    """The embedding, the layers and the last norm."""
    return getattr(model, "language_model", model).model


def _head(model: Any) -> tuple[Any, Callable[[mx.array], mx.array]]:
    text = getattr(model, "language_model", model)
    if "lm_head" in text:
        return text.lm_head, text.lm_head
    return text.model.embed_tokens, text.model.embed_tokens.as_linear


def answer_logits(model: Any, prompt: list[int], answer: list[int]) -> NDArray[np.float32]:
    """(answer's tokens, vocabulary), in fp32."""
    return np.array(model(mx.array([prompt + answer[:-1]]))[0, -len(answer) :].astype(mx.float32))
