"""What a step minimizes. An objective is a function of the trained tokens' log-probabilities; autograd does the rest.

For a new one, subclass `Objective`, and return it from `Setup.prepare_steps`. preferences.py has DPO, and
rewards.py learns from tasks.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..dataset.conversation import Batch, TokenSequence
from ..modeling.device import upload


class Tokens(NamedTuple):
    """The trained tokens of some sequences, end to end. A token that several share in a tree stands once for each."""

    sequences: Sequence[TokenSequence]
    log_probs: Tensor  # (tokens,)

    def values(self, name: str) -> Tensor:
        """What the tokens carry under that name, from `TokenSequence.with_values`. It is shaped as `log_probs`."""
        return upload(np.concatenate([sequence.values[name] for sequence in self.sequences]), self.log_probs.device)

    def by_sequence(self) -> dict[TokenSequence, Tensor]:
        counts = [sequence.supervised_tokens for sequence in self.sequences]
        return dict(zip(self.sequences, self.log_probs.split(counts), strict=True))


class Objective(ABC):
    """A batch is computed in several passes, on several ranks. Its loss is the sum of their losses."""

    # Whether one term needs all sequences of a conversation, as that of a preference pair does.
    joins_sequences = False
    # Whether the loss is the sum of the log-probabilities times one factor, which lets a backend save work.
    is_plain_sum = False
    # At which the log-probabilities are taken.
    temperature = 1.0

    @abstractmethod
    def loss(self, tokens: Tokens, batch: Batch) -> Tensor:
        """The part of the batch's loss that comes from these tokens."""

    def metrics(self, tokens: Tokens, batch: Batch) -> dict[str, float]:
        """What is logged beside the loss. `tokens` are all of the batch's."""
        return {}

    def size(self, batch: Batch) -> int:
        """The count over which the batch's loss is a mean. Held-out batches are weighed by it."""
        return batch.trained_tokens


class CrossEntropy(Objective):
    """Supervised fine-tuning: the mean, over trained tokens, of minus their log-probability."""

    is_plain_sum = True

    def loss(self, tokens: Tokens, batch: Batch) -> Tensor:
        return -tokens.log_probs.sum() / batch.trained_tokens


class Linearized(Objective):
    """Has the gradient that `objective` has at the `scored` tokens of a whole batch, and needs no token beside another.

    So it serves where a conversation is split between passes, and in MLX, which torch's autograd does not reach.
    """

    def __init__(self, objective: Objective, scored: Tokens, batch: Batch) -> None:
        log_probs = scored.log_probs.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(objective.loss(Tokens(scored.sequences, log_probs), batch), log_probs)
        self._slopes = Tokens(scored.sequences, slopes.float()).by_sequence()

    def slopes(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """The loss's derivative by each trained token's log-probability."""
        return torch.cat([self._slopes[sequence] for sequence in sequences])

    def loss(self, tokens: Tokens, batch: Batch) -> Tensor:
        return (upload(self.slopes(tokens.sequences), tokens.log_probs.device) * tokens.log_probs).sum()
