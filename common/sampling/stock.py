"""A sampler on transformers' own `generate`, for a model that takes no tree, and for Unsloth's.

It keeps nothing between batches, and an answer that comes while one runs waits for its end.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..modeling.device import input_device
from ..patching import patched
from .drawing import draw
from .sampler import Answer, Sampler

_MOST_ANSWERS = 64
_TOKENS_A_BATCH = 2**15  # of prompts and answers, whose keys and values are all kept

Infer = Callable[[Callable[[Any], Any]], Any]  # runs a job on the model, as `Engine.infer` does
Drawn = list[tuple[int, float]]


class StockSampler(Sampler):
    """`agree` gives every rank the same draws, where they must stay in step."""

    def __init__(self, infer: Infer, context: int, agree: Callable[[Drawn], Drawn] = list) -> None:
        super().__init__()
        self._infer, self.context, self._agree = infer, context, agree

    def forget(self) -> None:
        """It has cached nothing."""

    def _advance(self, answers: list[Answer]) -> None:
        batch: list[Answer] = []
        for answer in answers[:_MOST_ANSWERS]:
            width = max(len(each.prompt) for each in (*batch, answer))
            longest = width + max(each.sampling.max_new_tokens for each in (*batch, answer))
            if batch and (longest > self.context or (len(batch) + 1) * longest > _TOKENS_A_BATCH):
                break
            batch.append(answer)
        if batch:
            self._infer(lambda model: self._generate(model, batch))

    def _generate(self, model: Any, answers: list[Answer]) -> None:
        def force_our_draws(_: Tensor, logits: Tensor) -> Tensor:
            forced = torch.full_like(logits, -torch.inf)
            for row, (token, log_prob) in enumerate(self._agree(draw(logits, answers))):
                answers[row].add(token, log_prob)
                forced[row, token] = 0
            return forced

        def have_all_ended(input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full((len(answers),), all(each.stop_reason for each in answers), device=input_ids.device)

        width, device = max(len(answer.prompt) for answer in answers), input_device(model)
        padded = [[0] * (width - len(answer.prompt)) + answer.prompt for answer in answers]
        is_real = [[0] * (width - len(answer.prompt)) + [1] * len(answer.prompt) for answer in answers]
        tokens = min(max(answer.sampling.max_new_tokens for answer in answers), self.context - width)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        # The model's own config would add its penalties to the logits, and its stops.
        with patched((inner, "generation_config", GenerationConfig(pad_token_id=0))):
            model.eval().generate(
                input_ids=torch.tensor(padded, device=device),
                attention_mask=torch.tensor(is_real, device=device),
                max_new_tokens=tokens,
                logits_processor=[force_our_draws],
                stopping_criteria=[have_all_ended],
                synced_gpus=False,
            )
        for answer in answers:
            answer.end("length")
