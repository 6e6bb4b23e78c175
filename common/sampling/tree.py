"""The embedded sampler. Its cache is a prefix tree, and answers join and leave a running batch.

A prompt but for its last token goes into the tree, and is computed once, a part in each pass. Its answer then grows the
tree by a token in each pass, beginning with that last one. Answers that are still alike are one leaf.
A leaf's draft is computed in the same pass, and is kept for as long as the drawn tokens follow it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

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
from .drafts import Drafts, last_tokens
from .drawing import draw
from .prefix_cache import Node, PrefixCache
from .sampler import Answer, Sampler

_PROMPT_TOKENS_A_PASS = {"cpu": 512, "cuda": 1024, "mps": 512}
_MOST_ANSWERS = {"cpu": 64, "cuda": 256, "mps": 64}
_MOST_DRAFTED = 256  # tokens of a pass, each of which has a row of logits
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


class _Row(NamedTuple):
    """A row of the pass's logits, the answers that draw from it, and the drafted tokens in the rows after it."""

    number: int
    leaf: Leaf
    draft: list[int]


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
        self.computed_tokens, self.drafts = 0, Drafts()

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
        leaves.sort(key=lambda leaf: [int(node.tokens[0]) for node in leaf[0].node.path()])
        if not leaves and not nodes:
            return

        rows, leaf_spans = self._with_drafts(leaves)
        node_spans = list(map(self._span_of_node, nodes))
        logits = self._logits(CachedPass(self._buffers, leaf_spans, node_spans), len(leaf_spans))
        for node, span in zip(nodes, node_spans, strict=True):
            node.is_computed = True
            self._keep_state(node, span.new_state)
        while rows:
            self._draw(rows, leaf_spans, logits)
            rows = [following for row in rows if (following := self._follow_the_draft(row, leaf_spans))]

    def _with_drafts(self, leaves: list[Leaf]) -> tuple[list[_Row], list[Span]]:
        """Each leaf's newest token, and then those of its draft. A recurrent state could not be taken back."""
        rows, spans = list[_Row](), list[Span]()
        for leaf in leaves:
            answer, node = leaf[0].answer, leaf[0].node
            wanted = min(answer.sampling.max_new_tokens - len(answer.tokens), self.context - node.stop) - 1
            most = 0 if self._is_recurrent else min(wanted, _MOST_DRAFTED // len(leaves))
            draft = self.drafts.after(last_tokens(answer.prompt, answer.tokens), most, answer.sampling.stop_ids)
            slots = self._cache.take_slots(len(draft)) if draft else None
            rows.append(_Row(len(spans), leaf, [] if slots is None else draft))
            spans.append(Span(node.tokens[-1:], node.slots[-1:], node.path()[:-1], node.slots[:-1], leaf[0].state))
            if slots is not None:
                path, tokens = node.path(), np.array(draft)
                spans += [
                    Span(tokens[[place]], slots[[place]], path, slots[:place], None) for place in range(len(draft))
                ]
        return rows, spans

    def _draw(self, rows: list[_Row], spans: list[Span], logits: Tensor) -> None:
        numbers, running = [row.number for row in rows for _ in row.leaf], list(chain(*(row.leaf for row in rows)))
        if numbers != list(range(len(logits))):
            logits = logits.index_select(0, upload(np.array(numbers), logits.device))
        drawn = draw(logits, [each.answer for each in running])
        if self._engine.plan.layout.parallelism.is_in_step:  # rounding must not part the ranks
            drawn = self._engine.ranks.from_first(drawn)
        learned = set()
        for each, number, (token, log_prob) in zip(running, numbers, drawn, strict=True):
            if (number, token) not in learned:
                learned.add((number, token))
                self.drafts.learn(last_tokens(each.answer.prompt, each.answer.tokens), token)
            each.state = spans[number].new_state
            each.answer.add(token, log_prob)
            if each.node.stop + 1 >= self.context:
                each.answer.end("length")
            if each.answer.stop_reason:
                self._leave(each)

    def _follow_the_draft(self, row: _Row, spans: list[Span]) -> _Row | None:
        """Moves the answers that drew the draft's first token on by it. If none did, the draft's slots are freed."""
        if not row.draft:
            return None
        token, drafted = row.draft[0], spans[row.number + 1 :][: len(row.draft)]
        leaf = [each for each in row.leaf if each.answer in self._running and each.answer.tokens[-1:] == [token]]
        known = leaf[0].node.children.get(token) if leaf else None
        if not leaf or (known and not known.is_computed):
            self._cache.free(np.concatenate([span.slots for span in drafted]))
            return None
        grown = self._cache.extend(leaf[0].node, token, len(leaf), int(drafted[0].slots[0]))
        for each in leaf:
            each.node = grown
        return _Row(row.number + 1, leaf, row.draft[1:])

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


def _plain_logits(tokens: Any, model: Any) -> Tensor:
    return model(input_ids=upload(tokens, input_device(model))[None], use_cache=False).logits[0].float()
