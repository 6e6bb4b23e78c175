"""A sampler on mlx-lm's running batch and its cache of prompts. Tokens are drawn as in torch."""

from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import LRUPromptCache

from .drawing import draw
from .sampler import Answer, Sampler

_KEPT_CONVERSATIONS = 16


class MlxSampler(Sampler):
    """The caches of ended answers take `cache_bytes` at most."""

    def __init__(self, model: Any, context: int, cache_bytes: float) -> None:
        super().__init__()
        self._model, self.context, self._cache_bytes = model, context, int(cache_bytes)
        self.forget()

    def forget(self) -> None:
        self._batch = BatchGenerator(self._model, max_tokens=self.context + 1)
        self._caches = LRUPromptCache(_KEPT_CONVERSATIONS, self._cache_bytes)
        self._running: dict[Answer, int] = {}  # with its number in the batch

    def _advance(self, answers: list[Answer]) -> None:
        self._remove_ended()
        for answer in answers:
            if answer not in self._running:
                self._insert(answer)
        if self._running:
            self._batch.next()
            self._remove_ended()

    def _insert(self, answer: Answer) -> None:
        cache, rest = self._caches.fetch_nearest_cache(None, answer.prompt[:-1])
        answer.cached_tokens = len(answer.prompt) - 1 - len(rest)
        (self._running[answer],) = self._batch.insert(
            [rest + answer.prompt[-1:]],
            caches=[cache],
            all_tokens=[answer.prompt[: answer.cached_tokens]],
            samplers=[partial(self._draw, answer)],
        )

    def _draw(self, answer: Answer, log_probs: mx.array) -> mx.array:
        ((token, log_prob),) = draw(torch.from_numpy(np.array(log_probs.astype(mx.float32))), [answer])
        answer.add(token, log_prob)
        if len(answer.prompt) + len(answer.tokens) >= self.context:
            answer.end("length")
        return mx.array([token])

    def _remove_ended(self) -> None:
        for answer in [answer for answer in self._running if answer.stop_reason]:
            number = self._running.pop(answer)
            for cache, tokens in self._batch.remove([number], return_prompt_caches=bool(answer.tokens)).values():
                self._caches.insert_cache(None, list(tokens), cache)
