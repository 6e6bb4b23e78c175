"""The two configs of the Python interface. They remember what they were given, and translate that into settings."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import xxhash

from ..errors import UserError, first_line, suggest
from ..storage import create
from .paths import cache_folder
from .recipes import TRAIN_RECIPE, resolve, resolve_family
from .registry import FAMILY_RECIPE, get_model_config
from .schema import SETTING_NAMES, Settings
from .yaml_file import FIELD_NAMES, KEYWORD_ALIASES, load_fields, read_yaml, translate_fields

PathLike = str | os.PathLike[str]
Data = PathLike | Iterable[Any]  # files, a list of rows, or a datasets.Dataset


class _Config:
    """Only what was given is stored, since only that overrides the registry. Any other attribute is a default."""

    _DEFAULTS: ClassVar[Mapping[str, Any]]
    _OTHER_NAMES: ClassVar[tuple[str, ...]]

    def __init__(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        known = [*self._DEFAULTS, *self._OTHER_NAMES]
        if name not in known:
            raise UserError(f"{type(self).__name__} has no setting {name!r}. {suggest(name, known)}")
        vars(self).pop(name, None)
        if value is not None:
            vars(self)[name] = _plain(_as_files(value) if name in ("dataset_path", "data") else value)

    def __getattr__(self, name: str) -> Any:
        if name not in self._DEFAULTS and name not in self._OTHER_NAMES:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        return self._default(name)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._DEFAULTS, *vars(self))}

    def _default(self, name: str) -> Any:
        return _plain(self._DEFAULTS.get(name))


class TrainingConfig(_Config):
    """One of the registry's models on your data. Each flag of `zen-trainer train` is a keyword too."""

    _DEFAULTS = {
        **dict.fromkeys(("model_key", "dataset_path", "output_dir")),
        "epochs": 2,
        **dict.fromkeys(("max_seq_length", "batch_size", "learning_rate", "lora_r", "lora_alpha")),
        "lora_dropout": 0.05,
        "num_gpus": 1,
        "use_4bit": True,
        "logging_steps": 10,
        "save_steps": 500,
        "report_to": "tensorboard",
    }
    _OTHER_NAMES = (*SETTING_NAMES, "config", "use_qlora")

    def __init__(
        self,
        model_key: str | None = None,
        dataset_path: Data | None = None,
        output_dir: PathLike | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(model_key=model_key, dataset_path=dataset_path, output_dir=output_dir, **settings)

    def to_settings(self, **overrides: Any) -> Settings:
        flags = dict(vars(self))
        if "use_4bit" in flags:
            other = "8bit" if flags.get("quantization") == "8bit" else "none"
            flags["use_4bit"] = "4bit" if flags["use_4bit"] else other
        for ours, setting in KEYWORD_ALIASES.items():
            if ours in flags and flags.setdefault(setting, flags[ours]) != flags.pop(ours):
                raise UserError(f"{ours} and {setting} are one setting, and were given different values. Keep one.")
        if callable(flags.get("reward")):
            raise UserError('Ranks and a resumed run load the reward from its file. Give reward="FILE.py:FUNCTION".')
        return resolve(TRAIN_RECIPE, flags | overrides)


class ZenTrainingConfig(_Config):
    """A member of the family at one stage, with the fields of the family script's YAML."""

    _DEFAULTS = {
        "model_variant": "zen-nano",
        "training_stage": "instruct",
        "num_epochs": 3,
        "warmup_ratio": 0.1,
        "use_lora": True,
        "lora_dropout": 0.05,
        "lora_target_modules": ["q_proj", "v_proj"],
        "use_qlora": False,
        "quantization_bits": 4,
        "use_bitdelta": False,
        "bitdelta_ratio": 0.1,
        "dataset_path": "./data",
        "train_split": 0.9,
        "validation_split": 0.05,
        "test_split": 0.05,
        "output_dir": "./checkpoints",
        "logging_dir": "./logs",
        "save_steps": 500,
        "eval_steps": 100,
        "optim": "adamw_torch",
        "use_flash_attention": True,
        "use_deepspeed": False,
        **dict.fromkeys(("fp16", "bf16", "gradient_checkpointing", "deepspeed_config")),
        **dict.fromkeys(("base_model", "batch_size", "gradient_accumulation_steps", "learning_rate")),
        **dict.fromkeys(("max_seq_length", "lora_r", "lora_alpha")),
    }
    _OTHER_NAMES = FIELD_NAMES
    _OF_THE_VARIANT = {
        "base_model": "hf_id",
        "gradient_accumulation_steps": "grad_accum",
        **{name: name for name in ("batch_size", "learning_rate", "max_seq_length", "lora_r")},
    }

    @classmethod
    def from_yaml(cls, path: PathLike) -> Self:
        file = Path(path).expanduser()
        read_yaml(file)  # so that an error names the file
        return cls(**load_fields(file))

    def to_settings(self, **overrides: Any) -> Settings:
        flags = translate_fields(vars(self), type(self).__name__)
        return resolve_family({**FAMILY_RECIPE, "use_lora": True}, flags | overrides)

    def _default(self, name: str) -> Any:
        if name in self._OF_THE_VARIANT:
            return getattr(get_model_config(self.model_variant), self._OF_THE_VARIANT[name])
        return 2 * self.lora_r if name == "lora_alpha" else super()._default(name)


def _as_files(data: Any) -> Any:
    """Rows in memory become a file in the cache, which ranks, a resumed run and `eval` can all read.

    Paths stay as they are. The same rows always get the same file.
    """
    if isinstance(data, Mapping) or hasattr(data, "iterrows"):
        raise UserError("Give one split as a datasets.Dataset, such as data['train'], or a list of rows.")
    is_listed = isinstance(data, list | tuple)
    if hasattr(data, "with_format"):
        return _store(data.with_format(None))
    if is_listed and any(isinstance(item, Mapping | list) for item in data):
        return _store(data)
    return [_as_files(item) for item in data] if is_listed else data


def _store(rows: Any) -> Path:
    folder, digest = cache_folder("rows"), xxhash.xxh3_128()
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with create(Path(scratch) / "rows", private=True) as file:
                for number, row in enumerate(rows, 1):
                    line = _as_line(row, number)
                    digest.update(line)
                    file.write(line)
            return Path(file.name).replace(folder / f"{digest.hexdigest()}.jsonl")
    except OSError as error:
        raise UserError(f"Cannot keep the rows in {folder} ({error.strerror}). ZEN_TRAINER_CACHE moves it.") from error


def _as_line(row: Any, number: int) -> bytes:
    def as_json(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value.isoformat()

    try:
        return json.dumps(row, default=as_json).encode() + b"\n"
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"Row {number:,} holds a value that JSON cannot ({first_line(error)}).") from error


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
