"""What trains the model. A backend sees token ids and labels, never text or files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ..config import Settings
from ..dataset.training_data import TrainingData
from ..hardware import require_package
from ..planner.plan import Plan
from ..ranks import Ranks
from ..run import Run

if TYPE_CHECKING:
    from transformers import PretrainedConfig


class Backend(Protocol):
    """With several ranks, each has one, and all call the same methods in the same order."""

    name: str

    def load(self, data: TrainingData, checkpoint: Path | None) -> None:
        """Loads the base model, or the weights of a checkpoint."""

    def generate(self, prompts: Sequence[list[int]], stop_ids: Sequence[int], max_new_tokens: int) -> list[list[int]]:
        """Greedy answers of the model as it is now."""

    def train(self, settings: Settings, data: TrainingData, run: Run) -> None:
        """Trains from where `load` left off, and writes metrics and checkpoints."""

    def collect_result(self) -> Callable[[Path], None]:
        """Gathers the weights. The first rank can then write them, as a PEFT adapter or a full model."""


def check_packages(plan: Plan) -> None:
    settings = plan.settings
    needs = [
        (settings.quantization != "none", "bitsandbytes", f"--quantization {settings.quantization}"),
        ("bit" in plan.model.optim, "bitsandbytes", f"--optim {plan.model.optim}"),
        (settings.report_to == "tensorboard", "tensorboard", "--report-to tensorboard"),
        (plan.layout.sharding.startswith("zero"), "deepspeed", f"--sharding {plan.layout.sharding}"),
    ]
    for is_needed, package, option in needs:
        if is_needed:
            require_package(package, option)


def make_backend(plan: Plan, config: PretrainedConfig, ranks: Ranks) -> Backend:
    from .transformers_backend import TransformersBackend

    return TransformersBackend(plan, config, ranks)
