"""Learning from rewards: the objective, and a step's tries as a batch for it."""

from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..dataset.conversation import Batch, Example
from ..errors import TrainingError
from ..settings.schema import Precision, Settings
from .objectives import Objective, Tokens

if TYPE_CHECKING:
    from ..tasks.tries import Try

MOST_MOVED = 0.3  # a token whose probability has moved further since it was sampled is masked
_ROUNDING = 1e-3  # of a log-probability


class Grpo(Objective):
    """The mean, over sampled tokens, of minus the advantage times the token's probability over its sampled one."""

    def __init__(self, temperature: float = 1.0, allowed_gap: float = 0.01) -> None:
        self.temperature, self._allowed_gap = temperature, allowed_gap

    def loss(self, tokens: Tokens, batch: Batch) -> Tensor:
        now, sampled = tokens.log_probs.detach(), tokens.values("sampled_log_prob")
        # A sampler rounds by what else is in its batch. That must not reach the update, or no run could be repeated.
        sampled = torch.where((now - sampled).abs() < _ROUNDING, now, sampled)
        is_kept = (now.exp() - sampled.exp()).abs() <= MOST_MOVED
        ratios = torch.where(is_kept, tokens.log_probs - sampled, -torch.inf).exp()
        return -(tokens.values("advantage") * ratios).sum() / batch.trained_tokens

    def metrics(self, tokens: Tokens, batch: Batch) -> dict[str, float]:
        gap = float((tokens.log_probs - tokens.values("sampled_log_prob")).abs().mean())
        if gap > self._allowed_gap:
            raise TrainingError(
                f"At step {batch.step} the sampler's log-probabilities are {gap:.3f} from the trainer's, on average, "
                f"and {self._allowed_gap:g} is allowed: it does not sample the model that is trained. No checkpoint "
                "took that step. Check that a --sampler-url serves the same base, lower --lr, or use --precision fp32."
            )
        return {"logprob_gap": gap}


def grpo_for(settings: Settings, precision: Precision) -> Grpo:
    """The gap that it allows is far above rounding, and on a server above what one stale step makes."""
    return Grpo(settings.temperature, 0.25 if settings.sampler_url else 0.01 if precision == "fp32" else 0.1)


def scored(tries: Sequence["Try"]) -> list[tuple["Try", float]]:
    """A task's tries that have a reward. One that ran out of turns, time or context gets half of it.

    Else going on is never worse than stopping, and within a few steps an agent no longer ends its work.
    """
    rewarded = [(attempt, attempt.reward) for attempt in tries if attempt.reward is not None]
    return [(attempt, min(reward, reward / 2) if attempt.ran_out else reward) for attempt, reward in rewarded]


def has_a_signal(tries: Sequence["Try"]) -> bool:
    """Whether a task's tries differ in their rewards."""
    return len({reward for _, reward in scored(tries)}) > 1


def example_of(tries: Sequence["Try"]) -> Example:
    """Each model call of a task's tries is a sequence of its own. The tree merges them wherever they agree."""
    if not has_a_signal(tries):
        return Example()
    rewarded = scored(tries)
    mean = fmean(reward for _, reward in rewarded)
    sequences = [
        call.as_a_sequence().with_values(advantage=reward - mean, sampled_log_prob=call.log_probs)
        for attempt, reward in rewarded
        for call in attempt.calls
    ]
    return Example(sequences)
