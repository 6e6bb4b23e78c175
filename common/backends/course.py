"""What is the same on every backend: each step's data and rate, metrics, validation, checkpoints and the test."""

import json
import math
import time
from dataclasses import asdict
from pathlib import Path

from ..config import Settings
from ..console import counted, say
from ..dataset.conversation import TokenSequence
from ..dataset.sources import Split
from ..dataset.training_data import TrainingData
from ..errors import TrainingError
from ..planner.zero_config import zero_config
from ..ranks import Ranks
from ..run import Run, step_of
from . import Backend, Readiness, supervised_tokens
from .reporting import Reporter
from .schedule import learning_rate


class Course:
    def __init__(self, backend: Backend, settings: Settings, data: TrainingData, run: Run, ranks: Ranks) -> None:
        self._backend, self._settings, self._data, self._run, self._ranks = backend, settings, data, run, ranks
        self._total_steps = data.total_steps(settings)
        # (Loss, step) of each validation. The first rank knows those before a restart.
        self._validations: list[tuple[float, int]] = ranks.decide(
            lambda: [(line["eval_loss"], line["step"]) for line in run.metrics() if "eval_loss" in line]
        )

    def follow(self, checkpoint: Path | None) -> None:
        self._record(self._backend.get_ready(checkpoint))
        if checkpoint:
            self._data.restore(json.loads((checkpoint / "data_counts.json").read_text()))
        done = step_of(checkpoint) if checkpoint else 0
        self.steps = range(done + 1, self._total_steps + 1)
        with Reporter(self._settings, self._run, done, self._total_steps) as self._reporter:
            self._backend.train(self)
        if (best := self._best_step) is not None:
            if best != self._total_steps:
                self._backend.go_back_to(self._run.folder / f"checkpoint-{best}")
            say(f"The result is that of step {best}, whose validation loss is the lowest.")
            self._run.update(best_step=best, best_eval_loss=min(self._validations)[0])
        if (test_loss := self._mean_loss("test")) is not None:
            say(f"Test loss {test_loss:.4f}")
            self._run.update(test_loss=test_loss)

    def rate(self, step: int) -> float:
        return learning_rate(self._settings, step, self._total_steps)

    def begin(self, step: int) -> list[TokenSequence]:
        """The step's sequences. Among millions of rows, all of one step's can turn out too long, which leaves none."""
        self._started = time.perf_counter()
        self._sequences = self._data.step(step, self._settings.global_batch)
        return self._sequences

    def end(self, step: int, loss: float, grad_norm: float, computed_tokens: float) -> None:
        settings = self._settings
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise TrainingError(
                f"At step {step} the loss is {loss} and the gradient's norm {grad_norm}. "
                "Nothing of that step was saved. Lower --lr, or use --precision fp32."
            )
        self._reporter.step(
            step,
            loss=loss,
            grad_norm=grad_norm,
            learning_rate=self.rate(step),
            tokens=sum(map(len, self._sequences)),
            computed_tokens=computed_tokens,
            supervised_tokens=supervised_tokens(self._sequences),
            seconds=time.perf_counter() - self._started,
        )
        validates = step % (settings.eval_steps or settings.save_steps) == 0 or step == self._total_steps
        if validates and (validation_loss := self._mean_loss("validation")) is not None:
            self._reporter.evaluation(step, validation_loss)
            self._validations.append((validation_loss, step))
        if step % settings.save_steps == 0 or self._best_step == step < self._total_steps:
            self._save_checkpoint(step)

    @property
    def _best_step(self) -> int | None:
        return min(self._validations)[1] if self._settings.keep_best and self._validations else None

    def _mean_loss(self, split: Split) -> float | None:
        total, count = 0.0, 0
        for sequences in self._data.whole_split(split, self._settings.global_batch):
            total += self._backend.summed_loss(sequences)
            count += supervised_tokens(sequences)
        return total / count if count else None

    def _save_checkpoint(self, step: int) -> None:
        write_weights, write_optimizer = self._backend.collect_result(), self._backend.collect_optimizer()

        def write(folder: Path) -> None:
            write_weights(folder)
            write_optimizer(folder)
            (folder / "data_counts.json").write_text(json.dumps(self._data.progress))

        self._run.save_checkpoint(step, write, self._settings.keep_checkpoints, spared_step=self._best_step)

    def _record(self, ready: Readiness) -> None:
        run, plan, ranks = self._run, ready.plan, self._ranks
        say(
            f"Training {ready.trained_weights:,} weights for {counted(self._total_steps, 'step')} of "
            f"{counted(self._settings.global_batch, 'conversation')}, with {self._backend.name} "
            f"on {plan.machine.device}, in {counted(ranks.count, 'rank')}."
        )
        run.update(
            settings=run.record["settings"] | {"optim": ready.optim, "precision": plan.model.precision},
            device=plan.machine.device,
            world_size=ranks.count,
            weight_bytes_per_rank=max(ranks.from_all(ready.weight_bytes)),
            layout=asdict(plan.layout),
            total_steps=self._total_steps,
        )
        if plan.layout.sharding.startswith("zero"):
            own = run.folder / "ds_config.json"
            if not own.exists() or own.name in run.record.get("other_files", ()):  # it may be the user's own
                run.update(other_files=[own.name])
                run.write_json(own.name, zero_config(plan))
