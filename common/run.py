"""A run's folder: its record, metrics, checkpoints and result."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from .errors import UserError

FORMAT_VERSION = 1

P = ParamSpec("P")

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_STAGING = ".partial"
_WORKING_FILES = ("metrics.jsonl", "bad_rows.jsonl", "replay.json", "training_config.json", "tensorboard", _STAGING)
_RESULT_FILES = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model.*\.safetensors.*|tokenizer\..*|chat_template\..*"
)
# An unfinished run may go on with these changed: they alter how it is computed or shown, not what it learns.
_FREE_ON_RESUME = frozenset(
    [
        "packing",
        "pack_tokens",
        "gradient_checkpointing",
        "use_flash_attention",
        "save_steps",
        "keep_checkpoints",
        "eval_steps",
        "logging_steps",
        "report_to",
        "logging_dir",
    ]
)


def _writing(method: Callable[Concatenate["Run", P], None]) -> Callable[Concatenate["Run", P], None]:
    @wraps(method)
    def on_the_first_rank(run: "Run", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if run.writes:
            method(run, *args, **kwargs)

    return on_the_first_rank


class Run:
    def __init__(self, folder: Path, writes: bool = True) -> None:
        """Only the first rank writes. The others keep a record in memory, and leave the folder alone."""
        self.folder, self.writes = folder, writes
        self.record: dict[str, Any] = self._read_record() if writes else {}

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, status={self.status!r})"

    @property
    def status(self) -> str | None:
        return self.record.get("status")

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    def check_available(self, request: Mapping[str, Any], overwrite: bool) -> None:
        """Refuses a folder in which this request would destroy something."""
        if not self.record:
            self._check_no_foreign_files()
        elif self.status == "submitted":
            raise UserError(
                f"{self.folder} waits for a job of another command. Choose another --output-dir, or first run "
                f"'zen-trainer job follow' or 'zen-trainer job cancel' on it."
            )
        elif not overwrite and (self.is_finished or self.checkpoints()):
            stored = self.record["request"]
            changed = [name for name in stored if name in request and stored[name] != request[name]]
            changed = [name for name in changed if self.is_finished or name not in _FREE_ON_RESUME]
            if changed:
                differences = "; ".join(f"{name} was {stored[name]!r}, is now {request[name]!r}" for name in changed)
                raise UserError(
                    f"{self.folder} holds {'a finished' if self.is_finished else 'an unfinished'} run of another "
                    f"command ({differences}). Choose another --output-dir, or replace that run with --overwrite."
                )

    @_writing
    def start(self, request: Mapping[str, Any], resume: bool) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if resume:
            done = step_of(self.checkpoints()[-1])
            kept = "".join(json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= done)
            self._replace("metrics.jsonl", kept)
        elif self.record:
            self.update(status="replaced")  # so that an interruption leaves no "finished" run without its files
            written = {*_WORKING_FILES, *self.record.get("result_files", ()), *self.record.get("other_files", ())}
            for path in list(self.folder.iterdir()):
                if path.name in written or _CHECKPOINT.fullmatch(path.name):
                    _remove(path)
            self.record = {}
        self.update(format_version=FORMAT_VERSION, status="running", request=dict(request))

    def update(self, **fields: Any) -> None:
        self.record |= fields
        self.write_json("run.json", self.record)

    @_writing
    def write_json(self, name: str, value: Any) -> None:
        self._replace(name, json.dumps(value, indent=2) + "\n")

    @_writing
    def write_bad_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        with (self.folder / "bad_rows.jsonl").open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    @_writing
    def log(self, **metrics: float) -> None:
        with (self.folder / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []  # a kill can cut the last one
        return [json.loads(line) for line in whole_lines]

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((path for path in self.folder.glob("*") if _CHECKPOINT.fullmatch(path.name)), key=step_of)

    @_writing
    def save_checkpoint(self, step: int, write: Callable[[Path], None], keep: int, spared_step: int | None) -> None:
        self._staged(write).rename(self.folder / f"checkpoint-{step}")
        for old in self.checkpoints()[:-keep]:
            if step_of(old) != spared_step:
                _remove(old)

    @_writing
    def finish(self, write: Callable[[Path], None], **fields: Any) -> None:
        staging = self._staged(write)
        names = sorted(path.name for path in staging.iterdir())
        self.update(result_files=names)
        for name in names:
            _remove(self.folder / name)
            (staging / name).rename(self.folder / name)
        staging.rmdir()
        self.update(**{"status": "finished", **fields, "result_files": names})

    def _staged(self, write: Callable[[Path], None]) -> Path:
        staging = self.folder / _STAGING
        _remove(staging)
        staging.mkdir()
        write(staging)
        return staging

    def _replace(self, name: str, text: str) -> None:
        aside = self.folder / f".{name}.partial"
        aside.write_text(text)
        aside.replace(self.folder / name)

    def _read_record(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        if not path.is_file():
            return {}
        try:
            record = json.loads(path.read_text())
            version, _ = int(record["format_version"]), record["request"].keys()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or not Zen Trainer's. Choose another --output-dir.") from error
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} is in format {version}, from a newer Zen Trainer. Upgrade to open it.")
        return record

    def _check_no_foreign_files(self) -> None:
        existing = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
        if not existing.is_dir():
            raise UserError(f"{existing} is a file, so {self.folder} cannot be a folder. Choose another --output-dir.")
        if not os.access(existing, os.W_OK):
            raise UserError(f"You may not write in {existing}. Choose another --output-dir.")
        for path in self.folder.glob("*"):
            if path.name in _WORKING_FILES or _CHECKPOINT.fullmatch(path.name) or _RESULT_FILES.fullmatch(path.name):
                raise UserError(
                    f"{self.folder} is not a run's folder, and a run would replace its {path.name}. "
                    "Choose another --output-dir."
                )


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
