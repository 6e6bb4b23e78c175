"""The registry and its cost estimate, as the Python interface names them."""

from numbers import Real
from typing import Any

from .errors import UserError
from .planner.describe import figures
from .planner.hardware import GIB, typical_machine
from .planner.search import make_plan, plan_on, recommended_cluster
from .planner.timing import DEFAULT_HOURLY_RATE, DEFAULT_SAMPLES, Price, Workload
from .settings.recipes import TRAIN_RECIPE, resolve
from .settings.registry import ZEN_MODELS, ModelConfig, get_model_config
from .settings.schema import Settings
from .train.fit import find_architecture

__all__ = ["ZEN_MODELS", "ModelConfig", "estimate_training_cost", "get_model_config"]


def estimate_training_cost(
    model_key: str, num_samples: int = DEFAULT_SAMPLES, hourly_rate: float = DEFAULT_HOURLY_RATE
) -> dict[str, Any]:
    """For QLoRA at the model's own settings. `hourly_rate` is for the whole of the recommended platform."""
    return estimate(resolve(TRAIN_RECIPE, {"model": model_key}), num_samples, hourly_rate)


def estimate(settings: Settings, samples: int, hourly_rate: float) -> dict[str, Any]:
    """Hours and cost on the smallest usual hardware that holds the run."""
    if not (all(isinstance(value, Real) for value in (samples, hourly_rate)) and samples > 0 and hourly_rate >= 0):
        raise UserError("num_samples must be a number above zero, and hourly_rate one of zero or more.")
    settings = settings.replace(max_steps=None)  # the question is about that many samples
    plan = make_plan(find_architecture(settings), settings, typical_machine("h200", 1), settings.max_seq_length)
    count, gpu = recommended_cluster(plan, fewest=settings.gpus * settings.nnodes)
    plan = plan_on(plan, count, gpu)
    planned = figures(plan, Workload.assumed(plan, samples), Price(hourly_rate))
    registered = get_model_config(settings.model)
    return {
        "model": registered.name if settings.base_model == registered.hf_id else settings.base_model,
        "samples": samples,
        "hours_estimate": tuple(planned["hours"]),
        "cost_estimate_usd": tuple(planned["cost_usd"]),
        "hourly_rate": hourly_rate,
        "vram_required_gb": round(count * plan.device_bytes / GIB, 1),
        "recommended_platform": f"{count} x {gpu}",
    }
