"""The embedded sampler. Its cache is a prefix tree, and answers join and leave a running batch.

A prompt but for its last token goes into the tree, and is computed once, a part in each pass. Its answer then grows the
tree by a token in each pass, beginning with that last one. Answers that are still alike are one leaf.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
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
from ..planner.cache import cache_tokens
from .cached_pass import Buffers, CachedPass, Span, keep_latents
from .drawing import draw
from .prefix_cache import Node, PrefixCache
from .sampler import Answer, Sampler

_PROMPT_TOKENS_A_PASS = {"cpu": 512, "cuda": 1024, "mps": 512}
_MOST_ANSWERS = {"cpu": 64, "cuda": 256, "mps": 64}
_LEAST_STATES = 6
# Templates rewrite the end of a prompt once it is history, so a recurrent state is also kept a little before it.
_REWRITTEN_TOKENS = 16
_NONE = np.empty(0, dtype=np.int64)


@dataclass(eq=False)
class _Running:
    """An answer that holds the node at which its computed tokens end."""

    answer: Answer
    node: Node
    has_begun: bool = False
    state: list[Tensor] | None = None  # of the recurrent layers, once it has begun


Leaf = list[_Running]  # answers with the same tokens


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
        self._most_answers, self._most_states = _MOST_ANSWERS[self._device], 0
        self.computed_tokens = 0

        token_bytes, state_bytes = self._try_on_the_model()
        if self._is_recurrent:  # half is for states: the leaves' own, those of the pass, and those that are kept
            cache_bytes /= 2
            states = max(int(cache_bytes / state_bytes), _LEAST_STATES)
            self._most_answers = min(self._most_answers, states // 4)
            self._most_states = min(states - 2 * self._most_answers, 4 * self._most_answers)
        self._model_context = context
        self.resize(cache_tokens(cache_bytes, token_bytes, context))

    def resize(self, tokens: int) -> None:
        """Empties the cache, which then holds so many."""
        self.capacity, self.context = tokens, min(self._model_context, tokens)
        self.forget()

    def forget(self) -> None:
        self._cache, self._buffers = PrefixCache(self.capacity, self._most_states), Buffers(self.capacity)
        self._running: dict[Answer, _Running] = {}  # oldest first

    def _advance(self, answers: list[Answer]) -> None:
        for ended in [each for answer, each in self._running.items() if answer.stop_reason]:
            self._leave(ended)
        for answer in answers:
            if answer not in self._running and not self._join(answer):
                break
        leaves = self._grown_leaves()
        nodes = self._nodes_to_compute()
        leaves.sort(key=lambda leaf: [int(node.tokens[0]) for node in leaf[0].node.path()[:-1]])
        if not leaves and not nodes:
            return

        leaf_spans, node_spans = list(map(_span_of_leaf, leaves)), list(map(self._span_of_node, nodes))
        logits = self._logits(CachedPass(self._buffers, leaf_spans, node_spans), len(leaves))
        for node, span in zip(nodes, node_spans, strict=True):
            node.is_computed = True
            self._keep_state(node, span.new_state)
        if leaves:
            self._draw(leaves, leaf_spans, logits)

    def _draw(self, leaves: list[Leaf], spans: list[Span], logits: Tensor) -> None:
        rows, running = np.repeat(np.arange(len(leaves)), list(map(len, leaves))), list(chain(*leaves))
        if len(running) > len(leaves):
            logits = logits.index_select(0, upload(rows, logits.device))
        drawn = draw(logits, [each.answer for each in running])
        if self._engine.plan.layout.parallelism.is_in_step:  # rounding must not part the ranks
            drawn = self._engine.ranks.from_first(drawn)
        for each, row, (token, log_prob) in zip(running, rows, drawn, strict=True):
            each.state = spans[row].new_state
            each.answer.add(token, log_prob)
            if each.node.stop + 1 >= self.context:
                each.answer.end("length")
            if each.answer.stop_reason:
                self._leave(each)

    def _join(self, answer: Answer) -> bool:
        """False if it must wait for room."""
        if len(self._running) == self._most_answers:
            return False
        node = self._cache.hold(np.array(answer.prompt + answer.tokens)[:-1])
        if node is None:
            return False
        if self._is_recurrent and not node.is_computed and len(node.tokens) > _REWRITTEN_TOKENS:
            self._cache.split(node, len(node.tokens) - _REWRITTEN_TOKENS)
        if not answer.tokens:
            first = self._cache.first_to_compute(node)
            answer.cached_tokens = first.start if first else node.stop
        self._running[answer] = _Running(answer, node)
        return True

    def _leave(self, running: _Running) -> None:
        """Its tokens stay in the tree for the next turn, until their room is needed."""
        del self._running[running.answer]
        if running.state:
            self._keep_state(running.node, running.state)
        self._cache.release(running.node)

    def _grown_leaves(self) -> list[Leaf]:
        """Puts the newest token of each answer whose prompt is computed into the tree.

        In a full cache the newest answers make room, and join again later.
        """
        while True:
            leaves: dict[tuple[Node, int], Leaf] = defaultdict(list)
            for each in self._running.values():
                if each.has_begun or not self._cache.first_to_compute(each.node):
                    leaves[each.node, (each.answer.tokens or each.answer.prompt)[-1]].append(each)
            slots = self._cache.take_slots(len(leaves))
            if slots is not None:
                break
            self._leave(next(reversed(self._running.values())))
        for ((node, token), leaf), slot in zip(leaves.items(), slots.tolist(), strict=True):
            state = leaf[0].state or self._cache.state_at(node)
            grown = self._cache.extend(node, token, len(leaf), slot)
            for each in leaf:
                each.node, each.has_begun, each.state = grown, True, state
        return list(leaves.values())

    def _nodes_to_compute(self) -> list[Node]:
        """The next parts of the waiting prompts, oldest first."""
        nodes: list[Node] = []
        tokens_left = _PROMPT_TOKENS_A_PASS[self._device]
        for each in self._running.values():
            node = None if each.has_begun else self._cache.first_to_compute(each.node)
            if node and node not in nodes and tokens_left:
                nodes.append(self._cache.split(node, tokens_left))
                tokens_left -= len(nodes[-1].tokens)
        return nodes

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


def _span_of_leaf(leaf: Leaf) -> Span:
    node = leaf[0].node
    return Span(node.tokens[-1:], node.slots[-1:], node.path()[:-1], node.slots[:-1], leaf[0].state)


def _plain_logits(tokens: Any, model: Any) -> Tensor:
    return model(input_ids=upload(tokens, input_device(model))[None], use_cache=False).logits[0].float()
