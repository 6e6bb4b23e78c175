"""A run in this process, stage by stage: the data and the plan, then `load`, `start`, `fit` and `save`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from .backends import make_backend
from .backends.course import Course
from .backends.selection import as_run_by, check_packages, choose_backend
from .console import say
from .dataset.corpus import Corpus
from .dataset.summary import announce_losses
from .earlier_run import starting_weights
from .errors import BackendRefusal, UserError
from .planner.memory import Layout
from .planner.plan import Plan, make_plan
from .planner.report import describe
from .planning import refuse_unless_it_fits
from .preparation import Preparation
from .ranks import Ranks
from .request import as_recorded, library_versions
from .run import Run


class Training:
    def __init__(
        self, plan: Plan, corpus: Corpus, run: Run, request: dict[str, Any], checkpoint: Path | None, ranks: Ranks
    ) -> None:
        """`plan` is for the weights alone. It is made again here, for the data's lengths."""
        self.run, self._request, self._checkpoint, self._ranks = run, request, checkpoint, ranks
        self._prepared = Preparation(plan.settings, corpus, plan.model.architecture)
        self.settings, self.data = self._prepared.settings, self._prepared.data
        self._base_weights = starting_weights(plan.settings)
        stored_layout = ranks.decide(self._stored_layout)
        plan = make_plan(plan.model.architecture, self.settings, plan.machine, self._prepared.longest)
        self.plan = replace(plan, layout=stored_layout or plan.layout)

    def load(self, chosen: str | None = None, hand_over: Callable[[str], None] | None = None) -> bool:
        """False if `hand_over` took the run to a process of its own, as Unsloth needs, and finished it there."""
        checkpoint, ranks = self._checkpoint, self._ranks
        refuse_unless_it_fits(self.plan)
        if checkpoint and not all(ranks.from_all(checkpoint.exists())):
            raise UserError(f"Not every machine has {checkpoint}. Copy it to each, or use a shared --output-dir.")
        chosen_here = chosen is None
        chosen = chosen or ranks.decide(lambda: self.run.record["backend"] if checkpoint else None)
        refusals = {} if hand_over else {"unsloth": "it needs a process of its own"}
        while True:
            name = chosen or choose_backend(self.plan, self.data, refusals)
            try:
                if name == "unsloth" and chosen_here:
                    if hand_over is None:
                        raise UserError("This run is Unsloth's, which needs a process of its own. Call train().")
                    hand_over(name)
                    return False
                plan = as_run_by(name, self.plan)
                say(describe(plan, self._prepared.workload(self.settings)))
                check_packages(plan, name)
                self.backend = make_backend(name, plan, self._prepared.config, ranks)
                say(f"Resuming from {checkpoint}." if checkpoint else f"Loading {self.settings.base_model}.")
                self.backend.load(self.data, checkpoint)
                return True
            except BackendRefusal as refusal:
                if chosen or self.settings.backend != "auto":
                    raise
                refusals[name] = refusal.reason

    def start(self) -> None:
        run, identity = self.run, self._prepared.identity
        run.start(self._request, resume=self._checkpoint is not None)
        with self._noting_failure():
            if identity:
                identity.add_replay(self.backend, run, self._ranks)
                self.settings = identity.adjusted()
            run.update(
                backend=self.backend.name,
                settings=as_recorded(self.settings),
                base_weights=self._base_weights,
                data=self.data.summary(),
                versions=library_versions(),
            )
            self._prepared.list_bad_rows(run)

    def fit(self) -> None:
        with self._noting_failure():
            Course(self.backend, self.settings, self.data, self.run, self._ranks).follow(self._checkpoint)
            if not self.data.is_whole:
                say(f"Counted over the {self.data.summary()['tokenized']:,} conversations that were tokenized:")
                announce_losses(self.data, self.settings)
                self._prepared.list_bad_rows(self.run)

    def save(self, status: str = "finished") -> None:
        with self._noting_failure():
            write_weights = self.backend.collect_result()

            def write_result(folder: Path) -> None:
                write_weights(folder)
                self._prepared.save_tokenizer(folder)

            self.run.write_json("training_config.json", self.run.record["settings"])
            self.run.finish(write_result, status=status, data=self.data.summary())
        result = "adapter" if self.settings.use_lora else "model"
        say(f"{'Done. ' * (status == 'finished')}The {result} is in {self.run.folder}")

    def _stored_layout(self) -> Layout | None:
        """A resumed run keeps its layout, whatever memory is free now, unless it is asked for another."""
        if self._checkpoint is None:
            return None
        stored, asked = self.run.record["request"], self._request
        is_same = all(stored[name] == asked[name] for name in ("packing", "pack_tokens", "gradient_checkpointing"))
        return Layout(**self.run.record["layout"]) if is_same else None

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.run.update(status="interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
