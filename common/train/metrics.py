"""Sends a run's metrics to metrics.jsonl, the terminal, TensorBoard and the other trackers."""

import json
import logging
import os
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ..console import say, stdout, warn
from ..dataset.clean.redaction import redact
from ..dataset.conversation import Batch
from ..errors import first_line
from ..runs.report import mean_figures
from ..runs.run import Callback, Run
from ..settings.schema import RunSettings
from ..storage import explaining_failed_writes, failed_write
from .backend import StepResult

_MOST_SECONDS_BETWEEN_LINES = 60
_PROJECT = "zen-trainer"


class MetricsLogger(ExitStack):
    """A context, inside which a progress bar is shown."""

    def __init__(
        self, settings: RunSettings, run: Run, callbacks: Sequence[Callback], steps_done: int, total_steps: int
    ) -> None:
        super().__init__()
        self._settings, self._run, self._callbacks = settings, run, callbacks
        self._steps_before, self._total_steps = steps_done, total_steps
        self._started = self._said = time.perf_counter()
        self._since_last_line: list[dict[str, float]] = []
        self._events: Any = None
        self._events_folder = settings.logging_dir or run.folder / "tensorboard"
        columns = (BarColumn(bar_width=20), MofNCompleteColumn(), TextColumn("{task.description}"))
        self._bar = Progress(*columns, console=stdout, transient=True, disable=not stdout.is_terminal)
        self._task = self._bar.add_task("", total=total_steps, completed=steps_done)

    def __enter__(self) -> Self:
        self.enter_context(self._bar)
        self._trackers = self.enter_context(closing(Trackers(list(self._settings.report_to), self._run)))
        if "tensorboard" in self._settings.report_to and self._run.writes:
            from tensorboard.summary.writer.record_writer import RecordWriter

            # TensorBoard's own writer has a thread, which prints a traceback when the disk is full.
            name = f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
            with explaining_failed_writes(self._events_folder):
                self._events_folder.mkdir(parents=True, exist_ok=True)
                self._events = RecordWriter(self.enter_context((self._events_folder / name).open("ab", buffering=0)))
                self._write_event(file_version="brain.Event:2")
        return self

    def step(self, batch: Batch, rate: float, result: StepResult, seconds: float) -> None:
        step = batch.step
        metrics = {"loss": result.loss, "grad_norm": result.grad_norm, "learning_rate": rate}
        metrics |= {"tokens": sum(map(len, batch.sequences)), "computed_tokens": result.computed_tokens}
        metrics |= {"supervised_tokens": batch.trained_tokens, "seconds": seconds}
        metrics |= batch.metrics | dict(result.more_metrics)
        self._log(step=step, **metrics)
        self._since_last_line.append(metrics)
        name = "reward" if "reward" in metrics else "loss"
        figure = metrics.get("dpo_loss", metrics[name])
        shown = "" if figure is None else in_a_line({name: figure})
        self._bar.update(self._task, completed=step, description=f"{shown}  {self._pace(step, [metrics])}")
        is_logged = step % self._settings.logging_steps == 0 or step == self._total_steps
        would_be_late = time.perf_counter() - self._said + seconds > _MOST_SECONDS_BETWEEN_LINES
        if is_logged or would_be_late or step == self._steps_before + 1:
            cut_off = sum(line.get("cut_off_tries", 0) for line in self._since_last_line)
            means = in_a_line(mean_figures(self._since_last_line) | {"cut_off_tries": cut_off})
            say(f"step {step}/{self._total_steps}  {means}  {self._pace(step, self._since_last_line)}")
            self._since_last_line.clear()
            self._said = time.perf_counter()
        if is_logged:
            self._chart(step, {f"train/{name}": value for name, value in metrics.items() if value is not None})

    def evaluation(self, step: int, figures: dict[str, float]) -> None:
        self._log(step=step, **{f"eval_{name}": value for name, value in figures.items()})
        say(f"step {step}/{self._total_steps}  validation {in_a_line(figures)}")
        self._chart(step, {f"eval/{name}": value for name, value in figures.items()})
        if step == self._steps_before:  # it says nothing of the steps' pace
            self._started = time.perf_counter()

    def _log(self, **metrics: float) -> None:
        if not self._run.writes:
            return
        try:
            with self._run.metrics_file.open("a") as file:
                file.write(json.dumps(metrics) + "\n")
        except OSError as error:
            raise failed_write(self._run.folder, error) from error
        for callback in self._callbacks:
            callback(dict(metrics))

    def _pace(self, step: int, lines: list[dict[str, float]]) -> str:
        tokens = sum(line.get("sampled_tokens", line["tokens"]) for line in lines)
        speed = tokens / sum(line["seconds"] for line in lines)
        seconds_a_step = (time.perf_counter() - self._started) / (step - self._steps_before)
        left = timedelta(seconds=round(seconds_a_step * (self._total_steps - step)))
        load = f"  busiest rank {lines[-1]['rank_load']:.2f} x the mean" if "rank_load" in lines[-1] else ""
        return f"{speed:,.0f} tokens/s{load}  {left} left"

    def _chart(self, step: int, scalars: dict[str, float]) -> None:
        self._trackers.log(step, scalars)
        if self._events:
            from tensorboard.plugins.scalar.summary_v2 import scalar_pb

            with explaining_failed_writes(self._events_folder):
                for name, value in scalars.items():
                    self._write_event(step=step, summary=scalar_pb(name, value))

    def _write_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())


def in_a_line(figures: dict[str, float]) -> str:
    """As the terminal shows them. A count of nothing is left out."""
    counts = dict.fromkeys(("broken_tries", "cut_off_tries"), ",")
    forms = {"success": ".0%", "greedy_success": ".0%", "length": ".0f", "reward": ".3f", **counts}
    shown = {name: value for name, value in figures.items() if value or name not in counts}
    return "  ".join(f"{name.replace('_', ' ')} {value:{forms.get(name, '.4f')}}" for name, value in shown.items())


class Trackers:
    """W&B, MLflow and Trackio. One that fails is given up. run.json keeps the run's id in each, for a resume."""

    def __init__(self, names: list[str], run: Run) -> None:
        self._run, self._open = run, dict[str, Any]()
        self._earlier_error = sys.exception()  # a run may start while another error is being handled
        for name in dict.fromkeys(names):
            if name not in ("tensorboard", "none") and run.writes:
                ids = run.record.get("trackers", {})
                with self._giving_up(name):
                    ids = ids | {name: self._start(name, ids.get(name))}
                run.update(trackers=ids)

    def log(self, step: int, scalars: dict[str, float]) -> None:
        for name, tracker in list(self._open.items()):
            with self._giving_up(name):
                tracker.log(scalars, step=step)

    def close(self) -> None:
        """accelerate's own ending marks a run as finished, even while an error is ending it."""
        error = None if sys.exception() is self._earlier_error else sys.exception()
        for name, tracker in list(self._open.items()):
            with self._giving_up(name):
                if error and name == "wandb":
                    tracker.tracker.finish(exit_code=1)
                elif error and name == "mlflow":
                    import mlflow

                    mlflow.end_run("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
                else:
                    tracker.finish()

    def _start(self, name: str, known_id: str | None) -> str:
        from accelerate import tracking

        tracking.logger = logging.getLogger(tracking.__name__)  # its own refuses to work without an Accelerator
        title, settings = self._run.folder.resolve().name, redact(self._run.record["settings"])
        own_id = known_id or f"{title}-{uuid.uuid4().hex[:8]}"
        if name == "mlflow":
            tracker = tracking.MLflowTracker(_PROJECT, run_id=known_id, run_name=title)
            tracker.main_process_only = False
        elif name == "wandb":
            own_id = known_id or uuid.uuid4().hex
            tracker = tracking.WandBTracker(
                os.environ.get("WANDB_PROJECT", _PROJECT), id=own_id, name=title, resume="allow", config=settings
            )
        else:
            tracker = tracking.TrackioTracker(
                os.environ.get("TRACKIO_PROJECT", _PROJECT), name=own_id, resume="allow", config=settings
            )
        tracker.start()
        self._open[name] = tracker
        if name != "mlflow":
            return own_id
        if not known_id:  # its parameters cannot change
            tracker.store_init_configuration({key: str(value)[:500] for key, value in settings.items()})
        return tracker.tracker.info.run_id

    @contextmanager
    def _giving_up(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - whatever it is, the run is worth more
            self._open.pop(name, None)
            cause = redact(first_line(error))
            warn(f"{name} failed ({cause}). The run goes on without it, and metrics.jsonl has every step.")
