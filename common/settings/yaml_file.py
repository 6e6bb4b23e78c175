"""Reads a YAML file of settings. Keys are the settings' own names, or those of the earlier family script."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError
from ruamel.yaml import YAML, YAMLError

from ..errors import UserError, first_line, suggest
from .schema import DEFAULT_VAL_SPLIT, SETTING_NAMES, Settings

# Other names of settings. The first two hold in TrainingConfig and in YAML alike.
_ALIASES = {"learning_rate": "lr", "lora_r": "lora_rank"}
KEYWORD_ALIASES = _ALIASES | {
    "model_key": "model",
    "dataset_path": "data",
    "num_gpus": "gpus",
    "use_4bit": "quantization",
}
YAML_ALIASES = _ALIASES | {
    "model_variant": "model",
    "training_stage": "stage",
    "num_epochs": "epochs",
    "gradient_accumulation_steps": "grad_accum",
    "lora_target_modules": "lora_targets",
    "validation_split": "val_split",
    "from": "from_run",
}
# A file that lists every field holds these whether or not it uses LoRA.
_LISTED_LORA_DEFAULTS = {"lora_rank": 16, "lora_alpha": 32, "lora_dropout": 0.05, "lora_targets": ["q_proj", "v_proj"]}


class _Combined(BaseModel):
    """Fields of the earlier script that become a setting only together with others."""

    use_qlora: bool | None = None
    quantization_bits: int = 4
    fp16: bool | None = None
    bf16: bool | None = None
    train_split: float | None = Field(default=None, gt=0, le=1)
    use_deepspeed: bool = False
    dataset_path: str | None = None


FIELD_NAMES = (*SETTING_NAMES, *YAML_ALIASES, *_Combined.model_fields)


def read_yaml(path: Path) -> dict[str, Any]:
    """A file's values, under the settings' names."""
    return translate_fields(load_fields(path), str(path))


def translate_fields(fields: Mapping[str, Any], source: str) -> dict[str, Any]:
    """The values that are given, under the settings' names. `dataset_path` is passed on for the recipe."""
    values: dict[str, Any] = {}
    for name, value in fields.items():
        if name not in FIELD_NAMES:
            remedy = "Settings are not nested in sections." if isinstance(value, dict) else suggest(name, FIELD_NAMES)
            raise UserError(f"{source}: unknown key {name!r}. {remedy}")
        if value is not None:
            _set(values, YAML_ALIASES.get(name, name), value, source)
    try:
        combined = _Combined.model_validate({key: values.pop(key) for key in _Combined.model_fields if key in values})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{source}: {problem['loc'][0]} cannot be {problem['input']!r}. {problem['msg']}.") from error
    for name, value in _translate(combined, values, source).items():
        _set(values, name, value, source)
    if values.get("bitdelta_ratio") == Settings.model_fields["bitdelta_ratio"].default:
        del values["bitdelta_ratio"]  # listed whether or not the file uses BitDelta
    if values.get("use_lora") is False:
        values = {name: value for name, value in values.items() if _LISTED_LORA_DEFAULTS.get(name) != value}
    return values


def load_fields(path: Path) -> dict[str, Any]:
    """A file's keys and values, as they are written."""
    try:
        # YAML 1.2, in which 2e-4 is a number and a repeated key is an error.
        document = YAML(typ="safe", pure=True).load(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path given to --config.") from error
    except (YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{place}: not valid YAML ({cause}). Write one 'key: value' on each line.") from error
    if not isinstance(document, dict) or not document:
        cause = "does not hold keys and values" if document else "is empty"
        raise UserError(f"{path} {cause}. Write one setting on each line, such as 'num_epochs: 3'.")
    fields: dict[str, Any] = {}
    for key, value in document.items():
        _set(fields, str(key).replace("-", "_"), value, str(path))
    return fields


def _set(values: dict[str, Any], name: str, value: Any, source: str) -> None:
    if values.setdefault(name, value) != value:
        raise UserError(f"{source} sets {name} to both {values[name]!r} and {value!r}, under two names. Keep one.")


def _translate(fields: _Combined, others: dict[str, Any], source: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if fields.use_qlora is not None:
        values["quantization"] = f"{fields.quantization_bits}bit" if fields.use_qlora else "none"
    if fields.quantization_bits not in (4, 8):
        raise UserError(f"{source}: quantization_bits cannot be {fields.quantization_bits}. Use 4 or 8.")
    if fields.quantization_bits != 4 and not fields.use_qlora:
        raise UserError(f"{source}: quantization_bits has no effect without 'use_qlora: true'. Add that, or remove it.")

    if fields.fp16 and fields.bf16:
        raise UserError(f"{source} turns on both fp16 and bf16. Keep one.")
    if fields.fp16 or fields.bf16:
        values["precision"] = "fp16" if fields.fp16 else "bf16"
    elif fields.fp16 is False or fields.bf16 is False:
        values["precision"] = "fp32"

    if fields.use_deepspeed:
        values["backend"] = "deepspeed"
    if fields.dataset_path is not None:
        values["dataset_path"] = fields.dataset_path
    if fields.train_split is not None:
        values |= _splits(fields.train_split, others, source)
    return values


def _splits(train: float, others: dict[str, Any], source: str) -> dict[str, float]:
    """The held-out shares that the file leaves open take what train_split leaves over."""
    given = {name: others[name] for name in ("val_split", "test_split") if name in others}
    if not all(isinstance(share, int | float) for share in given.values()):
        raise UserError(f"{source}: validation_split and test_split must be numbers, such as {DEFAULT_VAL_SPLIT}.")
    open_shares = [name for name in ("val_split", "test_split") if name not in given]
    rest = round(1 - train - sum(given.values()), 9)
    if rest < 0 or (not open_shares and not math.isclose(rest, 0, abs_tol=1e-6)):
        raise UserError(f"{source}: train_split, validation_split and test_split must add up to 1. Change one of them.")
    return {name: rest / len(open_shares) for name in open_shares}
