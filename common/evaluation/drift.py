"""How far one model's next-token distributions lie from another's."""

from collections.abc import Sequence

import torch
from torch import Tensor


def drift(reference: Sequence[Tensor], other: Sequence[Tensor]) -> float:
    """The mean KL divergence of a token, in nats, from each answer's logits."""
    pairs = zip(reference, other, strict=True)
    total = sum(float(divergence(first.log_softmax(-1), second.log_softmax(-1)).sum()) for first, second in pairs)
    return max(total, 0.0) / sum(map(len, reference))


def divergence(reference: Tensor, other: Tensor) -> Tensor:
    """Of each row of log-probabilities."""
    return (reference.exp() * (reference - other)).sum(dim=-1)


def with_the_rest(log_probabilities: Tensor) -> Tensor:
    """Of a few tokens, and in a last column of all others together."""
    rest = (1 - log_probabilities.exp().sum(dim=-1, keepdim=True)).clamp_min(1e-6)
    return torch.cat([log_probabilities, rest.log()], dim=-1)
