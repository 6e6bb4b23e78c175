"""What is the same on every backend: each step's data and rate, metrics, validation, checkpoints and the test."""

import json
import math
import time
from dataclasses import asdict
from pathlib import Path

from ..config import Settings
from ..console import counted, say, warn
from ..dataset.conversation import TokenSequence
from ..dataset.sources import Split
from ..dataset.training_data import TrainingData
from ..errors import Stopped, TrainingError
from ..planner.zero_config import zero_config
from ..ranks import Ranks
from ..run import Run, step_of
from ..stopping import StopRequest
from ..storage import damage
from . import Backend, Readiness, supervised_tokens
from .memory_retry import is_out_of_memory, memory_advice
from .reporting import Reporter
from .schedule import learning_rate

_PROGRESS = "progress.json"


class Course:
    def __init__(
        self, backend: Backend, settings: Settings, data: TrainingData, run: Run, ranks: Ranks, stop: StopRequest
    ) -> None:
        self._backend, self._settings, self._data, self._run, self._ranks = backend, settings, data, run, ranks
        self._stop, self._total_steps = stop, data.total_steps(settings)
        self._validations: list[tuple[float, int]] = []  # the loss and the step of each
        self._step = self._saved_step = 0
        self._validation_is_due = False

    def follow(self, checkpoint: Path | None) -> None:
        self._record(self._backend.get_ready(checkpoint))
        if checkpoint:
            self._restore(checkpoint)
        self.steps, self._saved_at = range(self._step + 1, self._total_steps + 1), time.monotonic()
        try:
            with Reporter(self._settings, self._run, self._step, self._total_steps) as self._reporter:
                self._backend.train(self)
                self._validate_if_due()
            self._take_the_best()
            test_loss = self._mean_loss("test")
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise memory_advice(self._backend.plan) from error
            raise
        if test_loss is not None:
            say(f"Test loss {test_loss:.4f}")
            self._run.update(test_loss=test_loss)

    def rate(self, step: int) -> float:
        return learning_rate(self._settings, step, self._total_steps)

    def begin(self, step: int) -> list[TokenSequence]:
        """The step's sequences. Among millions of rows, all of one step's can turn out too long, which leaves none."""
        self._validate_if_due()  # one that a stop cut short
        self._started = time.perf_counter()
        self._sequences = self._data.step(step, self._settings.global_batch)
        return self._sequences

    def end(self, step: int, loss: float, grad_norm: float, computed_tokens: float) -> None:
        settings = self._settings
        if not (math.isfinite(loss) and math.isfinite(grad_norm)):
            raise TrainingError(
                f"At step {step} the loss is {loss} and the gradient's norm {grad_norm}, on {self._culprits(step)}. "
                "No weight or checkpoint took that step. Look at those rows, lower --lr, or use --precision fp32."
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
        self._step = step
        self._validation_is_due = step % (settings.eval_steps or settings.save_steps) == 0 or step == self._total_steps
        if self._run.record["layout"] != (layout := asdict(self._backend.plan.layout)):
            self._run.update(layout=layout)
        self._validate_if_due()
        if step % settings.save_steps == 0:
            self._save_checkpoint()
        self._save_or_stop_if_asked()

    @property
    def _best_step(self) -> int | None:
        return min(self._validations)[1] if self._settings.keep_best and self._validations else None

    def _validate_if_due(self) -> None:
        if self._validation_is_due and (loss := self._mean_loss("validation")) is not None:
            self._reporter.evaluation(self._step, loss)
            self._validations.append((loss, self._step))
        was_due, self._validation_is_due = self._validation_is_due, False
        if was_due and self._best_step == self._step < self._total_steps:
            self._save_checkpoint()

    def _mean_loss(self, split: Split) -> float | None:
        total, count = 0.0, 0
        for sequences in self._data.whole_split(split, self._settings.global_batch):
            if split == "validation":  # it can take longer than a machine waits after SIGTERM
                self._save_or_stop_if_asked()
            total += self._backend.summed_loss(sequences)
            count += supervised_tokens(sequences)
        if not math.isfinite(total):
            raise TrainingError(
                f"After step {self._step} the {split} loss is {total}. Look at its rows, or lower --lr."
            )
        return total / count if count else None

    def _take_the_best(self) -> None:
        if (best := self._best_step) is None:
            return None
        if best != self._total_steps:
            checkpoint = self._run.folder / f"checkpoint-{best}"
            if problem := self._ranks.decide(lambda: damage(checkpoint)):
                return warn(
                    f"{checkpoint} was the best, and cannot be used ({problem}). The result is the last step's."
                )
            self._backend.go_back_to(checkpoint)
        say(f"The result is that of step {best}, whose validation loss is the lowest.")
        return self._run.update(best_step=best, best_eval_loss=min(self._validations)[0])

    def _culprits(self, step: int) -> str:
        """The rows whose own loss is not finite. Where only a gradient is not, all of the step's."""
        data, positions = self._data, self._data.positions(step, self._settings.global_batch)
        found = [p for p in positions if not math.isfinite(self._backend.summed_loss(data.conversation("train", p)))]
        return "; ".join(dict.fromkeys(map(data.origin, sorted(found or positions, key=data.origin))))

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
        write_weights, write_optimizer = self._backend.collect_result(), self._backend.collect_optimizer()
        progress = {
            "data": self._data.progress,
            "validations": self._validations,
            "validation_is_due": self._validation_is_due,
        }

        def write(folder: Path) -> None:
            write_weights(folder)
            write_optimizer(folder)
            (folder / _PROGRESS).write_text(json.dumps(progress))

        self._run.save_checkpoint(self._step, write, self._settings.keep_checkpoints, spared_step=self._best_step)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _restore(self, checkpoint: Path) -> None:
        progress = json.loads((checkpoint / _PROGRESS).read_text())
        self._data.restore(progress["data"])
        self._validations = [(loss, step) for loss, step in progress["validations"]]
        self._validation_is_due = progress["validation_is_due"]
        self._step = self._saved_step = step_of(checkpoint)

    def _record(self, ready: Readiness) -> None:
        run, plan, ranks = self._run, self._backend.plan, self._ranks
        say(
            f"Training {ready.trained_weights:,} weights for {counted(self._total_steps, 'step')} of "
            f"{counted(self._settings.global_batch, 'conversation')}, with {self._backend.name} "
            f"on {plan.machine.device}, in {counted(ranks.count, 'rank')}."
        )
        if (asked := self._settings.optim or "").startswith("paged_") and ready.optim != asked:
            say(f"{asked} needs its state on a CUDA GPU, so this run uses {ready.optim}.")
        run.update(
            settings=run.record["settings"] | {"optim": ready.optim, "precision": plan.model.precision},
            device=plan.machine.device,
            world_size=ranks.count,
            weight_bytes_per_rank=max(ranks.from_all(ready.weight_bytes)),
            layout=asdict(plan.layout),
            kernel_fallbacks=list(ready.kernel_fallbacks),
            total_steps=self._total_steps,
        )
        if plan.layout.sharding.startswith("zero"):
            own = run.folder / "ds_config.json"
            if not own.exists() or own.name in run.record.get("other_files", ()):  # it may be the user's own
                run.update(other_files=[own.name])
                run.write_json(own.name, zero_config(plan))
