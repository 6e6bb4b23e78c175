"""What trains the model. A backend sees token ids and labels, never text or files."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..config import Settings
from ..dataset.training_data import TrainingData
from ..run import Run

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class Backend(Protocol):
    """Making one checks that it can run these settings here, without loading weights, or raises UserError."""

    name: str
    parameter_count: int

    def load(self, data: TrainingData, checkpoint: Path | None) -> None:
        """Loads the base model, or the weights of a checkpoint."""

    def generate(self, prompts: Sequence[list[int]], stop_ids: Sequence[int], max_new_tokens: int) -> list[list[int]]:
        """Greedy answers of the model as it is now."""

    def train(self, settings: Settings, data: TrainingData, run: Run) -> None:
        """Trains from where `load` left off, and writes metrics and checkpoints."""

    def save(self, folder: Path) -> None:
        """Writes a PEFT adapter or a full model."""


def choose_backend(settings: Settings, config: PretrainedConfig) -> Backend:
    from .transformers_backend import TransformersBackend

    return TransformersBackend(settings, config)
