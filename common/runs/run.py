"""A run's folder: its record, metrics, checkpoints and result. docs/runs.md describes the format."""

import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Unpack

from filelock import FileLock, Timeout

from ..console import warn
from ..dataset.read.kept import KEPT_ROWS
from ..errors import TrainingError, UserError
from ..storage import (
    CHECKSUMS,
    create,
    damage,
    explaining_failed_writes,
    nearest_existing,
    remove,
    replace_text,
    seal,
    staged,
    sync,
)
from .record import RunRecord, differences, quotes_private_data

FORMAT_VERSION = 2
REPORT, EVALUATION, DELTA, TRIES = "report.html", "eval.json", "bitdelta", "tries"
SERVED_ADAPTERS = ".served"  # those that a --sampler-url loads

P = ParamSpec("P")
Write = Callable[[Path], None]
Callback = Callable[[dict[str, Any]], object]  # gets each line of the metrics

_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_STAGING, _UNCHECKED, _REJECTED, _LOCK = ".partial", ".unchecked", "rejected-result", ".lock"
_SET_ASIDE = "damaged"
_METRICS, _METRICS_SIZE, _RECORD_COPY = "metrics.jsonl", "metrics_bytes.json", "record.json"
TRAINED_TASKS = "trained_tasks.json"
_WORKING_FILES = (
    *(_METRICS, "bad_rows.jsonl", "replay.json", "training_config.json", "tensorboard", _STAGING, _REJECTED),
    *(_UNCHECKED, "reference.json", REPORT, EVALUATION, DELTA, KEPT_ROWS, TRIES, TRAINED_TASKS, SERVED_ADAPTERS),
)
_RESULT_FILES = re.compile(
    r"(adapter_|generation_|tokenizer_)?config\.json|(adapter_)?model.*\.safetensors.*|adapters\.safetensors"
    r"|tokenizer\..*|chat_template\..*"
)
_SECONDS_FOR_THE_LOCK = 1  # another command may just be looking at it, or a killed rank still be ending


def _writing(method: Callable[Concatenate["Run", P], None]) -> Callable[Concatenate["Run", P], None]:
    @wraps(method)
    def on_the_first_rank(run: "Run", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if run.writes:
            with explaining_failed_writes(run.folder):
                method(run, *args, **kwargs)

    return on_the_first_rank


class Run:
    """A run's folder. `record` is its run.json."""

    def __init__(self, folder: Path, writes: bool = True) -> None:
        """Only the first rank writes. The others keep a record in memory, and leave the folder alone."""
        self.folder, self.writes = Path(folder), writes
        self.record: RunRecord = self._read_record() if writes else {}
        self.metrics_file = self.folder / _METRICS
        self._lock: FileLock | None = None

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

    @property
    def checkpoint_in_the_cloud(self) -> str | None:
        """Where a job that ended without a result left its work."""
        job = self.record.get("job", {})
        return f"{job['checkpoint']} in {job['repo']}" if "checkpoint" in job else None

    def is_replaced_by(self, request: Mapping[str, Any], overwrite: bool) -> bool:
        """A command that began its run with --overwrite does not destroy that run when it is typed again."""
        return overwrite and not (self._is_being_overwritten and not differences(self.record, request))

    def may_go_on(self, overwrite: bool) -> bool:
        """Whether the folder holds work with which the right command would go on."""
        if self.status == "submitted":
            return True
        return self._is_being_overwritten if overwrite else bool(self.record) and self._has_work

    @property
    def _is_being_overwritten(self) -> bool:
        return bool(self.record.get("began_by_overwriting") and not self.is_finished and self._has_work)

    def check_available(self, request: Mapping[str, Any], overwrite: bool) -> None:
        """Refuses a folder in which this request would destroy something."""
        if not self.is_finished and self._lock is None and (self.folder / _LOCK).exists():
            self.hold()
            self.release()
        if not self.record:
            self._check_no_foreign_files()
        elif self.status == "submitted":
            raise UserError(
                f"{self.folder} waits for a job of another command. Choose another --output-dir, or first run "
                f"'zen-trainer job follow' or 'zen-trainer job cancel' on it."
            )
        elif not overwrite and self._has_work and (changed := differences(self.record, request)):
            if self.record["request"].get("tiny") and not request["tiny"]:
                raise UserError(
                    f"{self.folder} holds a run of the tiny twin. Add --overwrite, or another --output-dir."
                )
            further = f" (--from {self.folder} trains it further)" if self.is_finished else ""
            raise UserError(
                f"{self.folder} holds {'a finished' if self.is_finished else 'an unfinished'} run of another command "
                f"({'; '.join(changed)}). Choose another --output-dir{further}, or replace that run with --overwrite."
            )
        elif self.is_replaced_by(request, overwrite):
            for foreign in self._others_files_among_ours():
                raise UserError(f"--overwrite would remove {foreign}, which the run did not write. Move it first.")

    @_writing
    def hold(self) -> None:
        """The system frees the lock when this process ends, however it ends."""
        if self._lock is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / _LOCK, thread_local=False)
            try:
                lock.acquire(_SECONDS_FOR_THE_LOCK)
            except Timeout:
                raise UserError(
                    f"Another run is using {self.folder}. Stop it, or choose another --output-dir."
                ) from None
            self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    @_writing
    def start(self, request: Mapping[str, Any], checkpoint: Path | None, overwrite: bool) -> None:
        """Takes the folder, and goes back to the checkpoint. Without one, that removes the whole run."""
        self.hold()
        if self._read_record() != self.record:
            self.release()
            raise UserError(f"Another run used {self.folder} while this one was loading. Repeat the command.")
        if self.record and self._has_work and not self.is_replaced_by(request, overwrite):
            for passed_over in self.checkpoints():
                if step_of(passed_over) > (step_of(checkpoint) if checkpoint else 0):
                    self._set_aside(passed_over)
        if checkpoint:
            self._cut_metrics(json.loads((checkpoint / _METRICS_SIZE).read_text()))
        else:
            if self.checkpoint_in_the_cloud:
                repo = self.record["job"]["repo"]
                warn(f"The replaced run's work stays on the hub. To remove it: hf repos delete {repo}")
            if self.record:
                self.update(status="replaced")  # so that an interruption leaves no "finished" run without its files
                written = {*_WORKING_FILES, *self.record.get("result_files", ()), *self.record.get("other_files", ())}
                for path in (*self.checkpoints(), *(path for path in self.folder.iterdir() if path.name in written)):
                    remove(path)
            self.record = {"format_version": FORMAT_VERSION, "began_by_overwriting": overwrite}
            self.record["working_folder"] = str(Path.cwd())
        self.update(status="running", request=dict(request))

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Whatever ends the run inside is recorded as its status, and frees the folder."""
        try:
            yield
        except BaseException as error:
            try:
                self.update(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            finally:
                self.release()
            raise

    def update(self, **fields: Unpack[RunRecord]) -> None:
        self.record = self.record | fields
        self.write_json("run.json", self.record)

    @_writing
    def write_json(self, name: str, value: Any, *, private: bool = False) -> None:
        replace_text(self.folder / name, json.dumps(value, indent=2) + "\n", private)

    @_writing
    def keep_rows(self, write: Write) -> None:
        """`write` makes the folder that it is given."""
        with staged(self.folder / KEPT_ROWS, self.folder / _STAGING) as folder:
            write(folder)
            remove(self.folder / KEPT_ROWS)

    @_writing
    def write_bad_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        with create(self.folder / "bad_rows.jsonl", quotes_private_data(self.record)) as file:
            file.writelines(json.dumps(row).encode() + b"\n" for row in rows)

    def kept(self, name: str) -> Any:
        """What the run worked out before its first step, with weights that it no longer has."""
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.folder / name} is missing or damaged, and the run cannot go on without it. "
                "Restore it, or start again in another --output-dir."
            ) from error

    def metrics(self) -> list[dict[str, Any]]:
        path = self.metrics_file
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []  # a kill can cut the last one
        return [json.loads(line) for line in whole_lines if line.strip()]

    def evaluation(self) -> dict[str, Any] | None:
        """What `eval` last found."""
        path = self.folder / EVALUATION
        try:
            found = json.loads(path.read_bytes())
            if found["result"] == self.record.get("checksums") and isinstance(found["checks"], list):
                return found
            warn(f"{path} is of another result, so it is left out. Run eval again.")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError):
            warn(f"{path} is damaged, so it is left out. Run eval again.")
        return None

    def checkpoints(self) -> list[Path]:
        """Oldest first, and damaged ones too."""
        named = (path for path in self.folder.glob("*") if _CHECKPOINT.fullmatch(path.name))
        marks = (CHECKSUMS, _METRICS_SIZE, _RECORD_COPY)
        return sorted((path for path in named if any((path / mark).exists() for mark in marks)), key=step_of)

    def last_good_checkpoint(self) -> Path | None:
        if not (self._has_work and self.checkpoints()):
            return None
        for checkpoint in reversed(self.checkpoints()):
            if (problem := damage(checkpoint)) is None:
                return checkpoint
            warn(f"Passing over {checkpoint}, which is damaged ({problem}).")
        warn("No checkpoint is whole, so the run starts again from its first step.")
        return None

    @_writing
    def save_checkpoint(self, step: int, write: Write, keep: int, spared_step: int | None) -> None:
        with staged(self.folder / f"checkpoint-{step}", self.folder / _STAGING) as folder:
            folder.mkdir()
            write(folder)
            (folder / _RECORD_COPY).write_text(json.dumps(self.record, indent=2))
            sync(self.metrics_file)
            (folder / _METRICS_SIZE).write_text(json.dumps(self.metrics_file.stat().st_size))
            replace_text(folder / CHECKSUMS, json.dumps(seal(folder), indent=2))
        sync(self.folder)
        for old in self.checkpoints()[:-keep]:
            if step_of(old) != spared_step:
                self._discard(old)

    @_writing
    def finish(self, write: Write, why_unfit: Callable[[Path], str | None] | None = None, **fields: Any) -> None:
        """The status is written last: only then is the result all there."""
        staging = self.folder / _UNCHECKED
        remove(staging)
        with staged(staging, self.folder / _STAGING) as folder:
            folder.mkdir()
            write(folder)
        problem = why_unfit(staging) if why_unfit else None
        if problem:
            remove(self.folder / _REJECTED)
            staging.rename(self.folder / _REJECTED)
            raise TrainingError(f"The result failed its check: {problem}. It is kept in {self.folder / _REJECTED}.")
        checksums, names = seal(staging), sorted(path.name for path in staging.iterdir())
        self.update(result_files=names)
        for name in sorted(names, key=lambda name: name in ("adapter_config.json", "config.json")):  # what loaders seek
            remove(self.folder / name)
            (staging / name).rename(self.folder / name)
        staging.rmdir()
        sync(self.folder)
        self.update(status=fields.pop("status", "finished"), checksums=checksums, **fields)
        sync(self.folder)

    @property
    def _has_work(self) -> bool:
        if self.status == "replaced":
            return False
        return self.is_finished or bool(self.checkpoints() or self.checkpoint_in_the_cloud)

    def _set_aside(self, checkpoint: Path) -> None:
        """A checkpoint that fails its check may still be mended, and is all that is left of its steps."""
        names = (self.folder / _SET_ASIDE / f"{checkpoint.name}{f'.{n}' if n else ''}" for n in itertools.count())
        target = next(name for name in names if not name.exists())
        target.parent.mkdir(exist_ok=True)
        checkpoint.rename(target)
        warn(f"{checkpoint} is set aside as {target}.")

    def _discard(self, checkpoint: Path) -> None:
        """Renamed first, so that no half of it is left under its name."""
        remove(self.folder / _STAGING)
        remove(checkpoint.rename(self.folder / _STAGING))

    def _cut_metrics(self, size: int) -> None:
        path = self.metrics_file
        path.touch()
        if path.stat().st_size < size:
            warn(f"{path} has lost lines of earlier steps. The run goes on without them.")
            size = path.read_bytes().rfind(b"\n") + 1
        os.truncate(path, size)

    def _read_record(self) -> RunRecord:
        path = self.folder / "run.json"
        if not path.is_file():
            return {}
        try:
            record = json.loads(path.read_bytes())
            if (version := int(record["format_version"])) <= FORMAT_VERSION:
                record["request"], record["status"] = dict(record["request"]), str(record["status"])
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or not Zen Trainer's. {self._way_back()}") from error
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} is in format {version}, from a newer Zen Trainer. Upgrade to open it.")
        return record

    def _check_no_foreign_files(self) -> None:
        existing = nearest_existing(self.folder)
        if not existing.is_dir():
            raise UserError(f"{existing} is a file, so {self.folder} cannot be a folder. Choose another --output-dir.")
        if not os.access(existing, os.W_OK):
            raise UserError(f"You may not write in {existing}. Choose another --output-dir.")
        for path in self.folder.glob("*"):
            if path.name in _WORKING_FILES or _CHECKPOINT.fullmatch(path.name) or _RESULT_FILES.fullmatch(path.name):
                raise UserError(
                    f"{self.folder} is not a run's folder, and a run would replace its {path.name}. {self._way_back()}"
                )

    def _way_back(self) -> str:
        if whole := [checkpoint for checkpoint in self.checkpoints() if damage(checkpoint) is None]:
            return f"To go on with its run, copy {whole[-1] / _RECORD_COPY} to {self.folder / 'run.json'}."
        return "Choose another --output-dir."

    def _others_files_among_ours(self) -> Iterator[Path]:
        yield from (p for p in self.folder.glob("tensorboard/**/*") if p.is_file() and "tfevents" not in p.name)
        for checkpoint in self.checkpoints():
            if damage(checkpoint) is None:
                ours = {CHECKSUMS, *json.loads((checkpoint / CHECKSUMS).read_text())}
                yield from (path for path in checkpoint.iterdir() if path.name not in ours)


def step_of(checkpoint: Path) -> int:
    """The step after which a checkpoint was saved."""
    return int(checkpoint.name.removeprefix("checkpoint-"))
