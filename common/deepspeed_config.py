"""A user's own DeepSpeed config. What our settings also govern becomes those settings; the rest goes to DeepSpeed."""

import json
from pathlib import Path
from typing import Any

from .errors import UserError, first_line

_AS_SETTINGS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_clipping": "max_grad_norm",
}
_OURS = {
    "optimizer": "--optim and --lr",
    "scheduler": "--schedule and --warmup-ratio",
    "train_batch_size": "--batch-size and --grad-accum",
    "torch_autocast": "--precision",
    "managed_gradient_accumulation": "--grad-accum",
}


def read_deepspeed_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """(The settings that the file gives, what it tells DeepSpeed.) A value of "auto" is left to us."""
    try:
        config = _without_auto(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or f"it is not valid JSON ({first_line(error)})"
        raise UserError(f"Cannot read the DeepSpeed config {path}: {cause}. Check --deepspeed-config.") from error
    zero = config.get("zero_optimization") if isinstance(config, dict) else None
    if not isinstance(zero, dict) or zero.get("stage") not in (2, 3):
        raise UserError(f'{path} names no ZeRO stage that is run here. Set "zero_optimization": {{"stage": 2}}, or 3.')

    settings = {name: config.pop(key) for key, name in _AS_SETTINGS.items() if key in config}
    settings["sharding"] = f"zero{int(zero['stage'])}"
    if zero["stage"] == 3:
        if (device := _section(zero, "offload_param", path).get("device", "none")) not in ("none", "cpu", "nvme"):
            raise UserError(f"{path}: offload_param cannot have the device {device!r}. Use cpu, nvme or none.")
        settings["offload"] = device != "none"
    for precision in ("bf16", "fp16"):
        if _section(config, precision, path).get("enabled"):
            settings["precision"] = precision
        config.pop(precision, None)
    # As transformers' examples write them, with every value left to the trainer.
    for key, kind in (("optimizer", "AdamW"), ("scheduler", "WarmupDecayLR")):
        if config.get(key) == {"type": kind, "params": {}}:
            del config[key]
            settings |= {"schedule": "linear"} if key == "scheduler" else {}
    for key, flags in _OURS.items():
        if key in config:
            raise UserError(f"{path} sets {key!r}, which would compete with {flags}. Remove it, and use those.")
    return settings, config


def _section(config: dict[str, Any], key: str, path: Path) -> dict[str, Any]:
    section = config.get(key) or {}
    if not isinstance(section, dict):
        raise UserError(f"{path}: {key!r} cannot be {section!r}. Write it as a JSON object.")
    return section


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}
