"""The embedded sampler. Its cache is a prefix tree, and answers join and leave a running batch.

A prompt but for its last token goes into the tree, and is computed once, a part in each pass. An answer is then a
leaf below it, which takes one token in each pass, beginning with that last one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dataset.packing import why_trial_failed
from ..distributed.engine import Engine
from ..errors import first_line
from ..modeling.attention import TreeUnsupported, tree_attention
from ..modeling.device import input_device, upload
from ..modeling.recurrence import recurrent_layers
from ..patching import Patch, patched
from .cached_pass import Buffers, CachedPass, Span, keep_latents
from .drawing import draw
from .prefix_cache import Node, PrefixCache
from .sampler import Answer, Sampler

_PROMPT_TOKENS_A_PASS = {"cpu": 512, "cuda": 1024, "mps": 512}
_MOST_LEAVES = {"cpu": 64, "cuda": 256, "mps": 64}
_LEAST_TOKENS, _LEAST_STATES, _CONTEXTS_KEPT = 4096, 6, 4
# Templates rewrite the end of a prompt once it is history, so a recurrent state is also kept a little before it.
_REWRITTEN_TOKENS = 16
_NONE = np.empty(0, dtype=np.int64)


@dataclass(eq=False)
class _Leaf:
    """An answer that holds its prompt's node."""

    answer: Answer
    node: Node
    slots: list[int] = field(default_factory=list)  # of its tokens after the node
    state: list[Tensor] | None = None

    def tokens_after_the_node(self) -> list[int]:
        prompt = self.answer.prompt
        return prompt[self.node.stop :] + self.answer.tokens[max(self.node.stop - len(prompt), 0) :]


class TreeSampler(Sampler):
    """For any model that takes a tree in training. Under a sharding that gathers weights, all ranks call it alike."""

    def __init__(
        self, engine: Engine, context: int, cache_bytes: float, kernels: Callable[[int], Sequence[Patch]] = lambda _: ()
    ) -> None:
        """The cache takes `cache_bytes` at most. `kernels` gives the patches for a pass of so many tokens.

        Raises TreeUnsupported if a trial does not give the logits of a plain pass.
        """
        super().__init__()
        self._engine, self._kernels, self._device = engine, kernels, engine.compute.device.type
        self._latent_layers = [module for module in engine.model.modules() if hasattr(module, "expand_kv")]
        self._is_recurrent = bool(recurrent_layers(engine.model))
        self._most_leaves, self._most_states = _MOST_LEAVES[self._device], 0
        self.computed_tokens = 0

        token_bytes, state_bytes = self._try_on_the_model()
        if self._is_recurrent:  # half is for states: the leaves' own, those of the pass, and those that are kept
            cache_bytes /= 2
            states = max(int(cache_bytes / state_bytes), _LEAST_STATES)
            self._most_leaves = min(self._most_leaves, states // 4)
            self._most_states = min(states - 2 * self._most_leaves, 4 * self._most_leaves)
        self._model_context = context
        self.resize(min(max(int(cache_bytes / max(token_bytes, 1)), _LEAST_TOKENS), _CONTEXTS_KEPT * context))

    def resize(self, tokens: int) -> None:
        """Empties the cache, which then holds so many."""
        self.capacity, self.context = tokens, min(self._model_context, tokens)
        self.forget()

    def forget(self) -> None:
        self._cache, self._buffers = PrefixCache(self.capacity, self._most_states), Buffers(self.capacity)
        self._leaves: dict[Answer, _Leaf] = {}  # oldest first

    def _advance(self, answers: list[Answer]) -> None:
        for leaf in [leaf for answer, leaf in self._leaves.items() if answer.stop_reason]:
            self._leave(leaf)
        for answer in answers:
            if answer not in self._leaves and not self._join(answer):
                break
        leaves = sorted(self._leaves_with_a_new_slot(), key=_place_in_the_tree)
        nodes = self._nodes_to_compute()
        if not leaves and not nodes:
            return

        leaf_spans, node_spans = list(map(self._span_of_leaf, leaves)), list(map(self._span_of_node, nodes))
        logits = self._logits(CachedPass(self._buffers, leaf_spans, node_spans), len(leaves))
        for node, span in zip(nodes, node_spans, strict=True):
            node.is_computed = True
            self._keep_state(node, span.new_state)
        if not leaves:
            return
        drawn = draw(logits, [leaf.answer for leaf in leaves])
        if self._engine.plan.layout.parallelism.is_in_step:  # rounding must not part the ranks
            drawn = self._engine.ranks.from_first(drawn)
        for leaf, span, (token, log_prob) in zip(leaves, leaf_spans, drawn, strict=True):
            leaf.state = span.new_state
            leaf.answer.add(token, log_prob)
            if span.start + 2 >= self.context:
                leaf.answer.end("length")
            if leaf.answer.stop_reason:
                self._leave(leaf)

    def _join(self, answer: Answer) -> bool:
        """False if it must wait for room."""
        if len(self._leaves) == self._most_leaves:
            return False
        node = self._cache.hold(np.array(answer.prompt + answer.tokens)[:-1])
        if node is None:
            return False
        if self._is_recurrent and not node.is_computed and len(node.tokens) > _REWRITTEN_TOKENS:
            self._cache.split(node, len(node.tokens) - _REWRITTEN_TOKENS)
        if not answer.tokens:
            first = self._cache.first_to_compute(node)
            answer.cached_tokens = first.start if first else node.stop
        self._leaves[answer] = _Leaf(answer, node)
        return True

    def _leave(self, leaf: _Leaf) -> None:
        """Its tokens stay in the tree for the next turn, until their room is needed."""
        del self._leaves[leaf.answer]
        tokens = np.array(leaf.tokens_after_the_node()[: len(leaf.slots)], dtype=np.int64)
        end = self._cache.extend(leaf.node, tokens, np.array(leaf.slots, dtype=np.int64))
        if leaf.state and end.stop == leaf.node.stop + len(tokens):
            self._keep_state(end, leaf.state)
        self._cache.release(end)

    def _leaves_with_a_new_slot(self) -> list[_Leaf]:
        """Those whose prompts are computed. In a full cache the newest make room, and join again later."""
        while True:
            ready = [
                leaf for leaf in self._leaves.values() if leaf.slots or not self._cache.first_to_compute(leaf.node)
            ]
            slots = self._cache.take_slots(len(ready))
            if slots is not None:
                break
            self._leave(next(reversed(self._leaves.values())))
        for leaf, slot in zip(ready, slots.tolist(), strict=True):
            leaf.slots.append(slot)
        return ready

    def _nodes_to_compute(self) -> list[Node]:
        """The next parts of the waiting prompts, oldest first."""
        nodes: list[Node] = []
        tokens_left = _PROMPT_TOKENS_A_PASS[self._device]
        for leaf in self._leaves.values():
            node = None if leaf.slots else self._cache.first_to_compute(leaf.node)
            if node and node not in nodes and tokens_left:
                nodes.append(self._cache.split(node, tokens_left))
                tokens_left -= len(nodes[-1].tokens)
        return nodes

    def _span_of_leaf(self, leaf: _Leaf) -> Span:
        newest = (leaf.answer.tokens or leaf.answer.prompt)[-1]
        slots, state = np.array(leaf.slots), leaf.state or self._cache.state_at(leaf.node)
        return Span(np.array([newest]), slots[-1:], leaf.node.path(), slots[:-1], state)

    def _span_of_node(self, node: Node) -> Span:
        assert node.parent
        return Span(node.tokens, node.slots, node.parent.path(), _NONE, self._cache.state_at(node.parent))

    def _keep_state(self, node: Node, state: list[Tensor]) -> None:
        if self._is_recurrent:
            self._cache.keep_state(node, [each.clone() for each in state])  # a view would keep its whole pass

    def _logits(self, cached: CachedPass, leaves: int) -> Tensor:
        """(leaves, vocabulary)."""

        def forward(model: Any) -> Tensor:
            ids, positions = (upload(each, input_device(model))[None] for each in (cached.input_ids, cached.positions))
            output = model.get_decoder()(input_ids=ids, position_ids=positions, use_cache=False, cached=cached)
            hidden = output.last_hidden_state[0, :leaves]
            return model.get_output_embeddings()(hidden) if leaves else hidden

        model, tokens = self._engine.model, len(cached.input_ids)
        if model.training:
            model.eval()
        self.computed_tokens += tokens
        latents = [(layer, "expand_kv", keep_latents) for layer in self._latent_layers]
        with tree_attention(model), patched(*latents, *self._kernels(tokens)):
            return self._engine.infer(forward)

    def _try_on_the_model(self) -> tuple[int, int]:
        """Compares a few leaves with a plain pass. Returns the bytes of a token's keys and values, and of a state."""
        tokens = np.random.default_rng(0).integers(self._engine.model.config.get_text_config().vocab_size, size=8)
        slots, self._buffers = np.arange(len(tokens)), Buffers(len(tokens))
        stem = Node(tokens[:5], slots[:5])
        spans, found = [Span(stem.tokens, stem.slots, [], _NONE, None)], []
        try:
            self._logits(CachedPass(self._buffers, [], spans), 0)
            for place in range(stem.stop, len(tokens)):
                own = slice(place, place + 1)
                spans.append(Span(tokens[own], slots[own], [stem], slots[stem.stop : place], spans[-1].new_state))
                found.append(self._logits(CachedPass(self._buffers, spans[-1:], []), 1).float())
        except (TypeError, AttributeError) as error:
            raise TreeUnsupported(f"its decoder does not take a tree ({first_line(error)})") from error
        plain = self._engine.infer(partial(_plain_logits, tokens))[stem.stop :]
        errors = ((torch.cat(found) - plain).norm(dim=-1) / plain.norm(dim=-1)).tolist()
        reasons = self._engine.ranks.from_all(why_trial_failed(errors, self._engine.compute.precision))
        if reason := next(filter(None, reasons), None):
            raise TreeUnsupported(reason)
        self.computed_tokens = 0
        return self._buffers.bytes_a_token, sum(each.nbytes for each in spans[-1].new_state)


def _place_in_the_tree(leaf: _Leaf) -> list[int]:
    return [int(node.tokens[0]) for node in leaf.node.path()]


def _plain_logits(tokens: Any, model: Any) -> Tensor:
    return model(input_ids=upload(tokens, input_device(model))[None], use_cache=False).logits[0].float()
