"""The registry and its cost estimate, as the Python interface names them."""

from typing import Any

from .estimates import estimate
from .planner.cost import DEFAULT_HOURLY_RATE, DEFAULT_SAMPLES
from .recipes import TRAIN_RECIPE, resolve
from .registry import ZEN_MODELS, ModelConfig, get_model_config

__all__ = ["ZEN_MODELS", "ModelConfig", "estimate_training_cost", "get_model_config"]


def estimate_training_cost(
    model_key: str, num_samples: int = DEFAULT_SAMPLES, hourly_rate: float = DEFAULT_HOURLY_RATE
) -> dict[str, Any]:
    """For QLoRA at the model's own settings. `hourly_rate` is for the whole of the recommended platform."""
    return estimate(resolve(TRAIN_RECIPE, {"model": model_key}), num_samples, hourly_rate)
