"""From logits to each answer's next token."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import TrainingError
from ..modeling.device import upload
from .sampler import Answer

_BLOCK = 256  # tokens of the vocabulary


def draw(logits: Tensor, answers: list[Answer]) -> list[tuple[int, float]]:
    """A token and its log-probability for each row of (answers, vocabulary). It waits for the device once."""
    logits, device = logits.float(), logits.device
    temperatures = np.array([_temperature(answer) for answer in answers], dtype=np.float32)
    tempered = logits if (temperatures == 1).all() else logits / upload(temperatures, device)[:, None]
    log_probs = scores = tempered.log_softmax(dim=-1)
    if shaped := [row for row, answer in enumerate(answers) if _is_shaped(answer)]:
        scores = log_probs.clone()
        for row in shaped:
            scores[row] = _cut(_penalized(logits[row], answers[row]) / float(temperatures[row]), answers[row])

    is_greedy = np.array([answer.sampling.is_greedy for answer in answers])
    if is_greedy.all():
        tokens = scores.max(dim=-1).indices
    elif is_greedy.any():
        tokens = torch.where(upload(is_greedy, device), scores.max(dim=-1).indices, _race(scores, answers))
    else:
        tokens = _race(scores, answers)
    drawn = torch.stack([tokens.float(), log_probs.gather(1, tokens[:, None])[:, 0]], dim=1).tolist()
    if any(math.isnan(log_prob) for _, log_prob in drawn):
        raise TrainingError("The model's logits are not numbers. In fp16, try --precision bf16 or fp32.")
    return [(int(token), log_prob) for token, log_prob in drawn]


def _race(log_probs: Tensor, answers: list[Answer]) -> Tensor:
    """Draws by the Gumbel-max trick: first a block of the vocabulary, then a token in it, so that it takes few draws.

    Rounding changes its result only at a near tie. In a cumulative sum it would shift every rare token.
    """
    blocks = pad(log_probs.exp(), (0, -log_probs.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    waits = np.stack([answer.random.standard_exponential(count + _BLOCK) for answer in answers])
    speeds = upload((1 / waits.clip(min=1e-30)).astype(np.float32), log_probs.device)
    block = (blocks.sum(dim=2) * speeds[:, :count]).argmax(dim=1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    return block * _BLOCK + (inside * speeds[:, count:]).argmax(dim=1)


def _temperature(answer: Answer) -> float:
    return 1.0 if answer.sampling.is_greedy else answer.sampling.temperature


def _is_shaped(answer: Answer) -> bool:
    how = answer.sampling
    is_penalized = how.frequency_penalty or how.presence_penalty or how.repetition_penalty != 1 or how.logit_bias
    is_cut = how.top_p < 1 or how.top_k or how.min_p
    return bool(is_penalized or (is_cut and not how.is_greedy))


def _penalized(logits: Tensor, answer: Answer) -> Tensor:
    """As OpenAI defines its penalties and its bias, and transformers the penalty for repetition."""
    how, device = answer.sampling, logits.device
    if how.repetition_penalty != 1:
        is_seen = np.zeros(len(logits), dtype=np.bool_)
        is_seen[answer.prompt + answer.tokens] = True
        lowered = torch.where(logits > 0, logits / how.repetition_penalty, logits * how.repetition_penalty)
        logits = torch.where(upload(is_seen, device), lowered, logits)
    if how.frequency_penalty or how.presence_penalty or how.logit_bias:
        counts = np.bincount(np.array(answer.tokens, dtype=np.int64), minlength=len(logits))
        offsets = -how.frequency_penalty * counts.astype(np.float32) - how.presence_penalty * (counts > 0)
        offsets[list(how.logit_bias)] += list(how.logit_bias.values())
        logits = logits + upload(offsets.astype(np.float32), device)
    return logits


def _cut(logits: Tensor, answer: Answer) -> Tensor:
    """Log-probabilities, with only the tokens that top_k, top_p and min_p keep, in that order."""
    how = answer.sampling
    if how.top_k or how.top_p < 1:
        best = logits.topk(min(how.top_k or len(logits), len(logits))).values
        shares = best.softmax(dim=0)
        is_kept = shares.cumsum(dim=0) - shares < max(how.top_p, 1e-30)
        logits = logits.masked_fill(logits < best.masked_fill(~is_kept, torch.inf).min(), -torch.inf)
    if how.min_p:
        logits = logits.masked_fill(logits < logits.max() + math.log(how.min_p), -torch.inf)
    return logits.log_softmax(dim=0)
