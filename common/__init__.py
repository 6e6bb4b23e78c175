"""Zen Trainer: exact, fast fine-tuning for the Zen models."""

from .errors import UserError
from .models import ZEN_MODELS, ModelConfig, get_model_config

__all__ = ["ZEN_MODELS", "ModelConfig", "UserError", "get_model_config"]
