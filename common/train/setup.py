"""All that comes before a run's first step: its tokens, its plan, its model, its folder, and where it resumes."""

import gc
import json
import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..console import counted, say
from ..dataset.conversation import Batch
from ..dataset.read.corpus import Corpus
from ..dataset.read.sources import Split
from ..dataset.training_data import Batches
from ..distributed.ranks import Ranks
from ..distributed.zero_config import zero_config
from ..errors import BackendRefusal, UserError
from ..planner.describe import describe
from ..planner.memory import Layout
from ..planner.plan import Plan
from ..planner.search import make_plan
from ..runs.record import request_of
from ..runs.result_check import why_unfit
from ..runs.run import Run, step_of
from ..settings.recipes import starting_adapter
from ..settings.schema import Settings, settings_that_decide
from .backend import Backend, BackendReport
from .command import as_recorded, library_versions
from .corpora import warn_if_read_otherwise
from .data import prepare
from .fit import fitting_length, refuse_unless_it_fits
from .objectives import CrossEntropy, Objective
from .preferences import REFERENCE, Preference, measure_reference
from .rewards import grpo_for
from .selection import as_run_by, check_packages, choose_backend, refuse_what_it_cannot_do

PROGRESS = "progress.json"  # in a checkpoint
_WITH_CHECKPOINTS_OF_THEIR_OWN = ("mlx", "unsloth")


class Source(Protocol):
    """Where batches come from. `Batches` is that of a run's data, and `TaskBatches` that of its tasks."""

    total_steps: int

    def batch(self, step: int) -> Batch: ...

    def whole(self, split: Split) -> Iterable[Batch]: ...

    def scores(self, split: Split, step: int) -> dict[str, float]:
        """What it measures on a held-out split by itself, such as the success at tasks."""

    def why_done(self) -> str | None:
        """The reason, if no further step would teach anything."""

    def origins(self, step: int) -> list[str]:
        """For an error: where each of the step's conversations comes from."""

    def progress(self) -> dict[str, Any]:
        """What a checkpoint keeps of it."""

    def restore(self, progress: dict[str, Any], step: int) -> None: ...

    def close(self) -> None:
        """Ends whatever it has under way."""


class Progress(NamedTuple):
    """How far a run has come."""

    step: int
    validations: list[tuple[float, int]]  # the loss and the step of each
    validation_is_due: bool


class Setup:
    """Making one tokenizes the data and plans the run. Then call `load_model`, `take_folder` and `prepare_steps`."""

    backend: Backend

    def __init__(
        self,
        settings: Settings,
        usual: Plan,
        corpus: Corpus,
        run: Run,
        command: dict[str, Any],
        checkpoint: Path | None,
        ranks: Ranks,
    ) -> None:
        """`usual` is what `check_model_fits` gave. It says how long a sequence may be."""
        self.run, self.ranks, self._command, self._checkpoint = run, ranks, command, checkpoint
        self.progress = Progress(0, [], False)
        stored_layout = None
        if checkpoint:  # a resumed run keeps its length and its layout, whatever would fit now
            lengths, stored_layout = ranks.decide(self._stored_lengths), ranks.decide(self._stored_layout)
            settings = settings.replace(**lengths, explicit=settings.explicit | {"max_seq_length"})
        self.prepared = prepare(settings, corpus, usual.architecture, fitting_length(usual, corpus))
        self.settings, self._workload = self.prepared.settings, self.prepared.workload()
        plan = make_plan(usual.architecture, self.settings, usual.machine, self.prepared.longest, self._workload)
        self.plan = replace(plan, layout=stored_layout or plan.layout)
        if not checkpoint:
            self.prepared.warn_of_a_short_run()
        self._source: Callable[[], Source] = partial(Batches, self.prepared.data, self.settings)
        if settings.tasks:
            from .task_batches import checked_source

            self._source = checked_source(self)

    def load_model(self, refusals: dict[str, str], chosen: str | None = None) -> bool:
        """Chooses a backend, unless one is `chosen`, and loads the model in it. It writes nothing in the run's folder.

        `refusals` are the backends to pass over, with the reasons. False means Unsloth, which needs its own process.
        """
        checkpoint = self._checkpoint
        refuse_what_it_cannot_do(self.plan)
        refuse_unless_it_fits(self.plan)
        if checkpoint and not all(self.ranks.from_all(checkpoint.exists())):
            raise UserError(f"Not every machine has {checkpoint}. Copy it to each, or use a shared --output-dir.")
        while True:  # some limits show only when a backend loads the model, and `auto` then takes the next
            name = chosen or self._choose_backend(refusals)
            if name == "unsloth" and not chosen:
                return False
            try:
                self.backend = self._loaded(name)
                return True
            except BackendRefusal as refusal:
                if chosen or self.settings.backend != "auto":
                    raise
                refusals = refusals | {name: refusal.reason}
            gc.collect()  # the refused backend's model makes room

    def _loaded(self, name: str) -> Backend:
        plan, checkpoint = as_run_by(name, self.plan), self._checkpoint
        say(describe(plan, self._workload))
        check_packages(plan, name)
        backend = _make_backend(name, plan, self.prepared.config, self.ranks)
        say(f"Resuming from {checkpoint}." if checkpoint else f"Loading {self.settings.base_model}.")
        backend.load(self.prepared.data, checkpoint)
        return backend

    def _choose_backend(self, refusals: dict[str, str]) -> str:
        """Of those that can read the run's checkpoints."""
        used = self.ranks.decide(lambda: self.run.record["backend"]) if self._checkpoint else None
        if used in _WITH_CHECKPOINTS_OF_THEIR_OWN:
            if used in refusals:
                raise BackendRefusal(used, refusals[used])
            return used
        if used:
            refusals = refusals | dict.fromkeys(_WITH_CHECKPOINTS_OF_THEIR_OWN, f"the checkpoints are those of {used}")
        return choose_backend(self.plan, self.prepared.data, refusals)

    def take_folder(self) -> None:
        """Locks the run's folder and begins its record. The rows and the replayed answers are kept there."""
        run, prepared = self.run, self.prepared
        if self._checkpoint and run.writes:
            warn_if_read_otherwise(prepared.data, run.record)
        run.start(self._command, self._checkpoint, self.settings.overwrite)
        with run.noting_failure():
            prepared.keep_rows(run)
            if prepared.replay:
                prepared.replay.add(self.backend, run, self.ranks, is_resumed=bool(self._checkpoint))
            if prepared.identity:
                adjusted = prepared.identity.announce_adjusted()
                self.settings = adjusted.replace(max_seq_length=self.settings.max_seq_length)
            run.update(
                backend=self.backend.name,
                settings=as_recorded(self.settings),
                base_weights=prepared.base_weights,
                data=prepared.summary(),
                versions=library_versions(),
            )
            prepared.list_bad_rows(run)

    def prepare_steps(self) -> tuple[Source, Objective]:
        """Returns the loop's source of batches and its objective. All three are then where the checkpoint left them."""
        batches, checkpoint = self._source(), self._checkpoint
        self._record(self.backend.prepare_training(checkpoint), batches.total_steps)
        if checkpoint:
            stored = json.loads((checkpoint / PROGRESS).read_text())
            batches.restore(stored["data"], step_of(checkpoint))
            validations = [(loss, step) for loss, step in stored["validations"]]
            self.progress = Progress(step_of(checkpoint), validations, stored["validation_is_due"])
        if self.settings.objective == "grpo":
            if not checkpoint:
                self.progress = Progress(0, [], validation_is_due=True)  # its start is what the gain is measured from
            return batches, grpo_for(self.settings, self.backend.plan.precision)
        if self.settings.objective != "dpo":
            return batches, CrossEntropy()
        if checkpoint:
            reference = self.ranks.decide(lambda: self.run.kept(REFERENCE))
        else:
            reference = measure_reference(self.prepared.data, self.settings, self.backend)
            self.run.write_json(REFERENCE, reference)
        return batches, Preference(self.settings.dpo_beta, reference)

    def save_result(self, is_trained: bool = True) -> None:
        """The weights and the tokenizer. A trained result is read back before the run counts as finished."""
        write_weights = self.backend.collect_result()

        def write(folder: Path) -> None:
            write_weights(folder)
            self.prepared.save_tokenizer(folder)

        self.run.write_json("training_config.json", self.run.record["settings"])
        check = partial(why_unfit, start=starting_adapter(self.settings)) if is_trained else None
        status = "finished" if is_trained else "unfinished"
        self.run.finish(write, check, status=status, data=self.prepared.summary())

    def _record(self, report: BackendReport, total_steps: int) -> None:
        """Says how the steps will be computed, and keeps that in the run's record."""
        run, plan, settings, ranks = self.run, self.backend.plan, self.settings, self.ranks
        each_step = counted(settings.global_batch, "task" if settings.tasks else "conversation")
        say(
            f"Training {report.trained_weights:,} weights for {counted(total_steps, 'step')} of "
            f"{each_step}, with {self.backend.name} "
            f"on {plan.machine.device}, in {counted(ranks.count, 'rank')}."
        )
        if settings.optim and settings.optim.startswith("paged_") and report.optim != settings.optim:
            say(f"{settings.optim} needs its state on a CUDA GPU, so this run uses {report.optim}.")
        bytes_read = None if report.bytes_read is None else max(ranks.from_all(report.bytes_read))
        run.update(
            settings=run.record["settings"] | {"optim": report.optim, "precision": plan.precision},
            device=plan.machine.device,
            world_size=ranks.count,
            weight_bytes_per_rank=max(ranks.from_all(report.weight_bytes)),
            checkpoint_bytes_read_per_rank=bytes_read,
            layout=asdict(plan.layout),
            kernel_fallbacks=list(report.kernel_fallbacks),
            total_steps=total_steps,
        )
        path = run.folder / "ds_config.json"
        is_the_users_own = path.exists() and path.name not in run.record.get("other_files", ())
        if plan.layout.parallelism.zero_stage and not is_the_users_own:
            run.update(other_files=[path.name])
            run.write_json(path.name, zero_config(plan))

    def _stored_lengths(self) -> dict[str, Any]:
        return {name: self.run.record["settings"].get(name) for name in ("max_seq_length", "document_tokens")}

    def _stored_layout(self) -> Layout | None:
        """None if the command asks for another."""
        stored = request_of(self.run.record)
        is_same = all(stored[name] == self._command[name] for name in settings_that_decide("layout"))
        return Layout(**self.run.record["layout"]) if is_same else None


def _make_backend(name: str, plan: Plan, config: Any, ranks: Ranks) -> Backend:
    """Imports that backend's libraries, and loads no weights yet."""
    # accelerate imports DeepSpeed whenever it is installed, which would otherwise warn of a missing GPU.
    os.environ.setdefault("DS_ACCELERATOR", plan.machine.device)
    if name == "mlx":
        from .mlx_backend import MlxBackend

        return MlxBackend(plan, config)
    if name == "unsloth":
        from .unsloth_backend import UnslothBackend

        return UnslothBackend(plan, config)
    from .torch_backend import TorchBackend

    return TorchBackend(plan, config, ranks)
