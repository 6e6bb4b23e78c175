"""Batched greedy answers, from token ids to token ids."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from .device import input_device


@torch.no_grad()
def generate(
    model: PreTrainedModel,
    prompts: Sequence[list[int]],
    stop_ids: Sequence[int],
    max_new_tokens: int,
    batch_size: int = 64,
    in_step: bool = False,
) -> list[list[int]]:
    """Each answer ends in its stop token, unless it ran out of tokens first.

    `in_step` keeps a rank going until all have finished, which sharded weights need.
    """
    was_training = model.training
    model.eval()
    answers: dict[int, list[int]] = {}
    by_length = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    for start in range(0, len(prompts), batch_size):
        batch = by_length[start : start + batch_size]
        width = len(prompts[batch[-1]])
        padded = [[stop_ids[0]] * (width - len(prompts[index])) + prompts[index] for index in batch]
        real = [[0] * (width - len(prompts[index])) + [1] * len(prompts[index]) for index in batch]
        output = model.generate(
            input_ids=torch.tensor(padded, device=input_device(model)),
            attention_mask=torch.tensor(real, device=input_device(model)),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=list(stop_ids),
            pad_token_id=stop_ids[0],
            synced_gpus=in_step,
        )
        for index, tokens in zip(batch, output[:, width:].tolist(), strict=True):
            end = next((position + 1 for position, token in enumerate(tokens) if token in stop_ids), len(tokens))
            answers[index] = tokens[:end]
    model.train(was_training)
    return [answers[index] for index in range(len(prompts))]
