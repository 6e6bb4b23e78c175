"""One optimizer step in torch: the loss of all of a step's trained tokens, on all ranks, divided by their number."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from ..dataset.conversation import TokenSequence
from ..dataset.packing import EMPTY_PACK, EMPTY_SEQUENCE, Pack, deal, pack_sequences
from ..engines import Engine
from ..errors import TrainingError
from ..modeling.attention import tree_attention
from ..modeling.loss import reference_loss, tree_loss
from ..planner.plan import Plan
from ..ranks import Ranks
from . import supervised_tokens

# fp16 needs scaled gradients. A step that overflows is done again at the next scale, so that none is skipped.
_FP16_LOSS_SCALES = (4096.0, 256.0, 16.0, 1.0)


class Stepper:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ranks = engine, engine.ranks
        self._layout, self._settings = engine.plan.layout, engine.plan.settings

    def train(self, step: int, sequences: Sequence[TokenSequence], rate: float) -> dict[str, float]:
        supervised = supervised_tokens(sequences)
        pieces, computed = self._own_pieces(sequences)
        loss = norm = 0.0
        if supervised:
            for scale in _FP16_LOSS_SCALES if self._engine.compute.precision == "fp16" else (1.0,):
                loss = self._backward(step, pieces, scale / supervised) / scale
                norm = self._engine.update(rate, scale)
                if math.isfinite(norm):
                    break
        return {"loss": loss, "grad_norm": norm, "computed_tokens": computed}

    def summed_loss(self, sequences: Sequence[TokenSequence]) -> float:
        self._engine.model.eval()
        with self._attention():
            losses = [self._engine.infer(partial(_loss, piece, 1.0)) for piece in self._own_pieces(sequences)[0]]
        return sum(self._ranks.from_all(sum(map(float, losses))))

    def _own_pieces(self, sequences: Sequence[TokenSequence]) -> tuple[list[Any], int]:
        """This rank's forward passes, and the tokens that all ranks compute.

        A rank with fewer passes than another adds empty ones, since each pass gathers weights from all ranks.
        """
        as_tree = self._layout.packing == "tree"
        shares: list[Sequence[Any]] = [
            pack_sequences(share, self._layout.pack_tokens) if as_tree else share
            for share in deal(sequences, self._ranks.count)
        ]
        own = shares[self._ranks.rank]
        filling = [EMPTY_PACK if as_tree else EMPTY_SEQUENCE] * (max(map(len, shares)) - len(own))
        return [*own, *filling], sum(len(piece) for share in shares for piece in share)

    def _backward(self, step: int, pieces: Sequence[Any], weight: float) -> float:
        seed_dropout(self._settings.seed, step, self._ranks)
        self._engine.model.train()
        count = self._ranks.count  # the engines average gradients over ranks, and a step needs their sum
        with self._attention():
            losses = [
                self._engine.backward(partial(_loss, piece, weight * count), is_last=number == len(pieces))
                for number, piece in enumerate(pieces, 1)
            ]
        return sum(self._ranks.from_all(float(torch.stack(losses).sum()))) / count

    def _attention(self) -> ExitStack:
        stack = ExitStack()
        if self._layout.packing == "tree":
            stack.enter_context(tree_attention(self._engine.model))
        if not self._settings.use_flash_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        return stack


def seed_dropout(seed: int, step: int, ranks: Ranks) -> None:
    """Masks depend on the seed, the step and the rank alone, so a checkpoint needs no random state."""
    torch.manual_seed((seed * 1_000_003 + step) * ranks.count + ranks.rank)


@contextmanager
def explaining_lack_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TrainingError(
            "The device ran out of memory. Try --gradient-checkpointing, a lower --pack-tokens "
            f"(now {plan.layout.pack_tokens}) or --max-seq-length, or --quantization 4bit."
        ) from error


def _loss(piece: Pack | TokenSequence, weight: float, model: PreTrainedModel) -> Tensor:
    return tree_loss(model, piece, weight) if isinstance(piece, Pack) else weight * reference_loss(model, piece)
