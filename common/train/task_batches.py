"""The loop's source of batches in a run with --tasks."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..console import counted, say, warn
from ..dataset.conversation import Batch
from ..dataset.order import epoch_order
from ..dataset.read.sources import Split
from ..errors import TrainingError
from ..runs.run import TRIES, Run
from ..sampling.sampler import Sampler
from ..serving.model import ServedModel
from ..storage import remove
from ..tasks.running import Runner, jobs_for
from ..tasks.task import Task
from ..tasks.tries import Try, append_rows, is_solved
from .on_tasks import PreparedTasks
from .rewards import example_of, has_a_signal
from .samplers import Awaited, check_the_server, open_sampling

if TYPE_CHECKING:
    from .setup import Setup

_MOST_IDLE_STEPS = 10


def checked_source(setup: "Setup") -> Callable[[], "TaskBatches"]:
    """Refuses now, before the model loads, what could not be tried. Returns what makes the source once it has."""
    assert isinstance(setup.prepared, PreparedTasks)
    runner = Runner(list(chain(*setup.prepared.tasks.values())), setup.settings)
    if setup.settings.sampler_url:
        check_the_server(setup)
    return partial(TaskBatches, setup, setup.prepared, runner)


class TaskBatches:
    """A step's batch is the tries at its tasks. Each rank makes those of some tasks, and all get all of them."""

    def __init__(self, setup: "Setup", prepared: PreparedTasks, runner: Runner) -> None:
        self._prepared, self._settings, self._runner = prepared, prepared.settings, runner
        self._run: Run = setup.run
        self._ranks, self._sampling = setup.ranks, open_sampling(setup)
        self.total_steps = prepared.total_steps
        self._counts = Counter[str]()  # `idle_steps` since the last with a signal, and `useful_steps` in all
        self._ahead: Awaited | None = None  # the next step's tries

    def batch(self, step: int) -> Batch:
        tasks = self._tasks_of(step)
        own = self._ahead() if self._ahead else self._start(step, tasks, self._settings.tries)()
        self._ahead = None
        if self._sampling.runs_beside_training and step < self.total_steps:
            self._ahead = self._start(step + 1, self._tasks_of(step + 1), self._settings.tries, weights_of=step - 1)
        groups = self._gathered(own, tasks, "train", step)
        batch = Batch(map(example_of, groups), step)
        without_signal = sum(not has_a_signal(group) for group in groups)
        batch.metrics = _metrics(list(chain(*groups))) | {"tasks_without_signal": without_signal, "logprob_gap": None}
        self._note_the_signal(step, without_signal < len(groups), batch.metrics["success"])
        return batch

    def why_done(self) -> str | None:
        if self._counts["idle_steps"] < _MOST_IDLE_STEPS:
            return None
        return f"For {_MOST_IDLE_STEPS} steps each task's tries have scored alike, so the run ends here."

    def scores(self, split: Split, step: int) -> dict[str, float]:
        """One sampled try and one greedy one at each held-out task, with the same seeds at every step."""
        if not (tasks := self._prepared.tasks[split]):
            return {}
        say(f"Trying {counted(len(tasks), f'{split} task')}, sampled and greedy.")
        own = self._start(step, tasks, 1, weights_of=step, is_held_out=True)()
        tries = list(chain(*self._gathered(own, tasks, split, step)))
        sampled, greedy = (_rewards(each for each in tries if each.is_greedy == kind) for kind in (False, True))
        scores = {"broken_tries": sum(bool(attempt.broken) for attempt in tries)}
        found: dict[str, Sequence[float]] = {
            "reward": sampled,
            "success": list(map(is_solved, sampled)),
            "greedy_success": list(map(is_solved, greedy)),
        }
        return {name: fmean(values) for name, values in found.items() if values} | scores

    def whole(self, split: Split) -> Iterable[Batch]:
        """No loss is validated."""
        return ()

    def origins(self, step: int) -> list[str]:
        return [task.name for task in self._tasks_of(step)]

    def progress(self) -> dict[str, Any]:
        return dict(self._counts)

    def restore(self, progress: dict[str, Any], step: int) -> None:
        """The tries of later steps were of weights that are lost."""
        self._counts = Counter(progress)
        if self._run.writes:
            for path in (self._run.folder / TRIES).glob("*/step-[0-9]*.jsonl"):
                if int(path.stem.removeprefix("step-")) > step:
                    remove(path)

    def close(self) -> None:
        self._sampling.close(self._runner)

    def _tasks_of(self, step: int) -> list[Task]:
        tasks, size = self._prepared.tasks["train"], self._settings.global_batch
        epoch, within = divmod(self._prepared.earlier_steps + step - 1, self._prepared.steps_an_epoch)
        return [tasks[number] for number in epoch_order(len(tasks), self._settings.seed, epoch)[within * size :][:size]]

    def _start(
        self, step: int, tasks: list[Task], tries: int, weights_of: int | None = None, is_held_out: bool = False
    ) -> Awaited:
        """Returns a function that gives this rank's tries. They sample from the weights as they are now."""
        own = tasks[self._ranks.rank :: self._ranks.count]
        seed = [self._settings.seed, 0 if is_held_out else self._prepared.earlier_steps + step]
        jobs = jobs_for(own, tries, seed, with_greedy=is_held_out)

        def run(sampler: Sampler) -> list[Try]:
            sampler.context = min(sampler.context, self._settings.max_seq_length)
            model = ServedModel("model", self._prepared.data.labeller, sampler, self._prepared.thinks)
            return self._runner.run_with_progress(model, jobs) if is_held_out else self._runner.run(model, jobs)

        return self._sampling.start(run, step - 1 if weights_of is None else weights_of)

    def _gathered(self, own: list[Try], tasks: list[Task], split: Split, step: int) -> list[list[Try]]:
        """All ranks' tries, by task. They are kept in the run's folder."""
        by_task: dict[str, list[Try]] = {task.name: [] for task in tasks}
        for attempt in chain(*self._ranks.from_all(own)):
            by_task[attempt.task].append(attempt)
        tries = list(chain(*by_task.values()))
        if self._run.writes:
            path = self._run.folder / TRIES / split / f"step-{step:05}.jsonl"
            remove(path)
            append_rows(path, (row for each in tries for row in each.rows(step=step)))
        reasons = Counter(attempt.broken for attempt in tries if attempt.broken)
        for reason, count in reasons.most_common(1):
            if split == "train" and reasons.total() == len(tries) and not self._counts["useful_steps"]:
                raise TrainingError(f"Every try of step {step} broke, most often because {reason}.")
            warn(f"{reasons.total():,} of {len(tries):,} tries broke, and have no reward; {count:,} because {reason}.")
        return list(by_task.values())

    def _note_the_signal(self, step: int, is_useful: bool, success: float | None) -> None:
        self._counts["useful_steps"] += is_useful
        self._counts["idle_steps"] = 0 if is_useful else self._counts["idle_steps"] + 1
        if self._counts["useful_steps"] or step < min(_MOST_IDLE_STEPS, self.total_steps):
            return
        remedy = "They are solved already: check that a bad try would score less, or give it harder tasks"
        if success != 1:  # then some tasks are never solved
            remedy = (
                "Train on a few demonstrations first, and go on with --from; or add easier tasks, a partial reward or "
                "more --tries. check-tasks tells whether they can be solved"
            )
        raise TrainingError(
            f"In {counted(step, 'step')}, each task's tries have all scored alike, so there is nothing to learn from. "
            f"{remedy}. The tries are in {self._run.folder / TRIES}."
        )


def _rewards(tries: Iterable[Try]) -> list[float]:
    return [attempt.reward for attempt in tries if attempt.reward is not None]


def _metrics(tries: Sequence[Try]) -> dict[str, Any]:
    """The entropy is estimated from the sampled tokens: it is the mean of minus their log-probability."""
    rewards = _rewards(tries)
    log_probs = [log_prob for attempt in tries for call in attempt.calls for log_prob in call.log_probs]
    return {
        "reward": fmean(rewards) if rewards else None,
        "success": fmean(map(is_solved, rewards)) if rewards else None,
        "entropy": -fmean(log_probs) if log_probs else None,
        "length": len(log_probs) / len(tries),
        "sampled_tokens": len(log_probs),
        "cut_off_tries": sum(attempt.ending != "finished" for attempt in tries),
        "broken_tries": len(tries) - len(rewards),
    }
