"""One optimizer step in torch: the loss of all of a step's trained tokens, divided by their number."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from ..config import Settings
from ..dataset.conversation import TokenSequence
from ..dataset.packing import pack_sequences
from ..errors import TrainingError
from ..modeling.attention import tree_attention
from ..modeling.device import Compute
from ..modeling.loss import reference_loss, tree_loss
from ..modeling.memory import Layout
from ..modeling.optimizer import make_optimizer, make_schedule


class Stepper:
    def __init__(
        self, model: PreTrainedModel, compute: Compute, layout: Layout, settings: Settings, total_steps: int
    ) -> None:
        """`model` is the transformers model, with any adapter already inside it."""
        self._model, self._compute, self._layout, self._settings = model, compute, layout, settings
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = make_optimizer(model, settings)
        self._schedule = make_schedule(self._optimizer, settings, total_steps)
        self._scaler = torch.amp.GradScaler(compute.device.type, enabled=compute.precision == "fp16")

    def train(self, step: int, sequences: Sequence[TokenSequence]) -> dict[str, float]:
        # Dropout's masks depend on the seed and the step alone, so a checkpoint needs no random state.
        torch.manual_seed(self._settings.seed * 1_000_003 + step)
        self._model.train()
        supervised = sum(sequence.supervised_tokens for sequence in sequences)
        scale = float(self._scaler.scale(torch.ones((), device=self._compute.device)))
        total, computed = torch.zeros((), device=self._compute.device), 0
        with self._attention():
            for loss, token_count in self._losses(sequences, weight=scale / max(supervised, 1)):
                loss.backward()
                total += loss.detach()
                computed += token_count

        metrics = {"loss": float(total) / scale, "learning_rate": float(self._schedule.get_last_lr()[0])}
        # Among millions of rows, all of one step's can turn out too long.
        metrics["grad_norm"] = self._update(step, metrics["loss"]) if supervised else 0.0
        self._schedule.step()
        counts = {"tokens": sum(map(len, sequences)), "computed_tokens": computed, "supervised_tokens": supervised}
        return metrics | counts

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Sequence[TokenSequence]]) -> float | None:
        self._model.eval()
        total, supervised = 0.0, 0
        with self._attention():
            for sequences in batches:
                total += sum(float(loss) for loss, _ in self._losses(sequences, weight=1.0))
                supervised += sum(sequence.supervised_tokens for sequence in sequences)
        return total / supervised if supervised else None

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer, "schedule": self._schedule, "scaler": self._scaler}

    def _attention(self) -> ExitStack:
        stack = ExitStack()
        if self._layout.packing == "tree":
            stack.enter_context(tree_attention(self._model))
        if not self._settings.use_flash_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        return stack

    def _losses(self, sequences: Sequence[TokenSequence], weight: float) -> Iterator[tuple[Tensor, int]]:
        """Each forward pass's weighted loss, and the tokens that it computed."""
        as_tree = self._layout.packing == "tree"
        pieces: Sequence[Any] = pack_sequences(sequences, self._layout.pack_tokens) if as_tree else sequences
        for piece in pieces:
            with self._compute.autocast():
                loss = tree_loss(self._model, piece, weight) if as_tree else weight * reference_loss(self._model, piece)
            yield loss, len(piece)

    def _update(self, step: int, loss: float) -> float:
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self._trained, self._settings.max_grad_norm)
        # In fp16 an overflowing gradient is routine: the scaler skips that update and lowers its scale.
        if not torch.tensor(loss).isfinite() or not (norm.isfinite() or self._scaler.is_enabled()):
            raise TrainingError(
                f"At step {step} the loss is {loss} and the gradient's norm {float(norm)}. "
                "The weights were not updated. Lower --lr, or use --precision fp32."
            )
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return float(norm) if norm.isfinite() else -1.0
