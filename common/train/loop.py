"""A run from its first step to its result. setup.py comes before it, and processes.py decides where both run.

With several ranks, each runs this same code, and only the first writes.
"""

import json
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from ..console import say, warn
from ..dataset.conversation import Batch
from ..dataset.read.sources import Split
from ..distributed.launch import StopRequest, deferring_signals
from ..errors import Stopped, TrainingError
from ..families import advice_for_adapter
from ..runs.report import write_report
from ..runs.run import Callback
from ..settings.schema import OptimizerSettings
from ..storage import damage, replace_text
from .backend import Backend, StepResult
from .metrics import MetricsLogger, in_a_line
from .objectives import CrossEntropy, Objective
from .setup import PROGRESS, Setup, Source


def train(setup: Setup, callbacks: Sequence[Callback]) -> None:
    """Takes the remaining steps, and saves the result. A signal after the last step is too late to matter."""
    run, backend = setup.run, setup.backend
    with run.noting_failure(), backend.explaining_lack_of_memory():
        source, objective = setup.prepare_steps()
    with deferring_signals() as stop, run.noting_failure(), closing(source):
        loop = TrainingLoop(source, backend, objective, setup, stop)
        with backend.explaining_lack_of_memory():
            loop.take_steps(callbacks)
            loop.keep_best_weights()
            loop.test()
        setup.prepared.report_late_counts(run)
        setup.save_result()
    run.release()
    say(f"Done. The {'adapter' if setup.settings.use_lora else 'model'} is in {run.folder}")
    if run.writes:
        if advice := advice_for_adapter(run.folder):
            say(advice)
        say(f"Its report is {write_report([run])}")


class TrainingLoop:
    """Trains, validates and saves checkpoints, from where the set-up found the run."""

    def __init__(self, source: Source, backend: Backend, objective: Objective, setup: Setup, stop: StopRequest) -> None:
        self.source, self.backend, self.objective = source, backend, objective
        self._run, self._settings, self._ranks, self._stop = setup.run, setup.settings, setup.ranks, stop
        self._step, self._validations, self._validation_is_due = setup.progress
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def take_steps(self, callbacks: Sequence[Callback]) -> None:
        settings, last_step = self._settings, self.source.total_steps
        first_step = self._step if self._validation_is_due else self._step + 1  # a stop can cut a validation short
        with MetricsLogger(settings, self._run, callbacks, self._step, last_step) as self._metrics:
            for step in range(first_step, last_step + 1):
                if step > self._step and not self.source.why_done():
                    self._train(step)
                if self._validation_is_due:
                    self._validate()
                if step % settings.save_steps == 0 or (step == self._best_step() and step < last_step):
                    self._save_checkpoint()
                self._save_or_stop_if_asked()
                if reason := self.source.why_done():
                    say(reason)
                    break

    def _train(self, step: int) -> None:
        settings, last_step, started = self._settings, self.source.total_steps, time.perf_counter()
        batch = self.source.batch(step)
        rate = learning_rate(settings, step, last_step)
        result = self.backend.train_step(batch, self.objective, rate) if batch.trained_tokens else StepResult()
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise TrainingError(
                f"At step {step} the loss is {result.loss} and the gradient's norm {result.grad_norm}, on "
                f"{self._rows_to_blame(batch)}. No weight or checkpoint took that step. Look at those rows, "
                "lower --lr, or use --precision fp32."
            )
        self._metrics.step(batch, rate, result, time.perf_counter() - started)
        self._step = step
        is_last = step == last_step or bool(self.source.why_done())
        self._validation_is_due = step % (settings.eval_steps or settings.save_steps) == 0 or is_last
        layout = asdict(self.backend.plan.layout)
        if self._run.record["layout"] != layout:  # the backend ran out of memory, and took a leaner one
            self._run.update(layout=layout)

    def _validate(self) -> None:
        loss, scores = self._held_out_loss("validation"), self.source.scores("validation", self._step)
        self._validation_is_due = False
        if loss is not None:
            self._metrics.evaluation(self._step, {"loss": loss})
            self._validations.append((loss, self._step))
        elif scores:
            self._metrics.evaluation(self._step, scores)
            if self._step and "reward" in scores:
                self._validations.append((-scores["reward"], self._step))

    def test(self) -> None:
        loss = self._held_out_loss("test")
        if loss is not None:
            say(f"Test loss {loss:.4f}")
            self._run.update(test_loss=loss)
        if scores := self.source.scores("test", self._run.record.get("best_step", self._step)):
            say(f"Test  {in_a_line(scores)}")
            self._run.update(test_scores=scores)

    def _held_out_loss(self, split: Split) -> float | None:
        total, count = 0.0, 0
        for batch in self.source.whole(split):
            if split == "validation":  # it can take longer than a machine waits after SIGTERM
                self._save_or_stop_if_asked()
            if size := self.objective.size(batch):
                total += size * self.backend.loss(batch, self.objective)
                count += size
        if not math.isfinite(total):
            raise TrainingError(
                f"After step {self._step} the {split} loss is {total}. Look at its rows, or lower --lr."
            )
        return total / count if count else None

    def _save_or_stop_if_asked(self) -> None:
        """Any rank's signal or clock counts for all."""
        is_time = time.monotonic() - self._saved_at >= 60 * self._settings.save_minutes
        stops, are_time = zip(*self._ranks.from_all((self._stop.is_made, is_time)), strict=True)
        if any(stops) or any(are_time):
            self._save_checkpoint()
        if any(stops):
            self._run.update(status="interrupted")
            self._ranks.from_all(None)  # a rank that ends takes the others with it, so none may end before this
            raise Stopped(f"Stopped after step {self._step}, which is saved. The same command goes on from there.")

    def _save_checkpoint(self) -> None:
        if self._saved_step == self._step:
            return
        write_weights, write_optimizer = self.backend.collect_result(), self.backend.collect_optimizer()
        data = self.source.progress()
        progress = {"data": data, "validations": self._validations, "validation_is_due": self._validation_is_due}

        def write(folder: Path) -> None:
            write_weights(folder)
            write_optimizer(folder)
            quotes_private_rows = bool(data.get("bad_rows")) and self._run.record["data"]["private"]
            replace_text(folder / PROGRESS, json.dumps(progress), quotes_private_rows)

        self._run.save_checkpoint(self._step, write, self._settings.keep_checkpoints, spared_step=self._best_step())
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _best_step(self) -> int | None:
        return min(self._validations)[1] if self._settings.keep_best and self._validations else None

    def keep_best_weights(self) -> None:
        best = self._best_step()
        if best is None:
            return
        if best != self._step:
            checkpoint = self._run.folder / f"checkpoint-{best}"
            if problem := self._ranks.decide(lambda: damage(checkpoint)):
                warn(f"{checkpoint} was the best, and cannot be used ({problem}). The result is the last step's.")
                return
            self.backend.load_weights(checkpoint)
        if self._settings.tasks:
            say(f"The result is that of step {best}, whose validation reward is the highest.")
            self._run.update(best_step=best)
        else:
            say(f"The result is that of step {best}, whose validation loss is the lowest.")
            self._run.update(best_step=best, best_eval_loss=min(self._validations)[0])

    def _rows_to_blame(self, batch: Batch) -> str:
        """The rows whose own loss is not finite. Where only a gradient is not, all of the step's."""
        origins, blamed = self.source.origins(batch.step), set()
        for origin, example in zip(origins, batch.examples, strict=True):
            if example.sequences and not math.isfinite(self.backend.loss(Batch([example]), CrossEntropy())):
                blamed.add(origin)
        return "; ".join(sorted(blamed or set(origins)))


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """transformers' shapes, without their first step at a rate of zero, which a short run cannot spare."""
    warmup = min(max(math.ceil(settings.warmup_ratio * total_steps - 1e-9), 1), total_steps)
    if step < warmup:
        return settings.lr * step / warmup
    done = (step - warmup) / (total_steps + 1 - warmup)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * shapes[settings.schedule]
