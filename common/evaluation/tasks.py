"""`eval --tasks`: base and tuned each try the tasks. Every try is kept as it ends, so an interruption loses none."""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import xxhash

from ..console import counted, say, warn
from ..dataset.order import shuffled
from ..dataset.read.sources import SPLITS, split_named
from ..errors import TrainingError, UserError
from ..inference import Side
from ..inference.loading import LoadedModels
from ..inference.result import Result
from ..runs.run import TRIES
from ..runs.trained_tasks import TrainedTasks
from ..serving.model import ServedModel
from ..settings.paths import cache_folder
from ..settings.recipes import located
from ..settings.schema import TaskSettings
from ..settings.validation import validate_tasks
from ..storage import explaining_failed_writes, remove, replace_text
from ..tasks.models import with_a_place_for_tools
from ..tasks.running import Job, Runner, jobs_for
from ..tasks.sandboxes import agent_folders
from ..tasks.splits import split_tasks
from ..tasks.task import PromptTask, Task, digest_of, read_tasks
from ..tasks.tries import Row, append_rows, is_solved

_Z, _USUAL_TRIES = 1.96, 4
_MOST_BROKEN = 0.25  # of a side's tries
_AS_IN_THE_RUN = ("agent", "max_turns", "max_new_tokens", "temperature")  # none of which opens the sandbox


def open_trial(result: Result, given: dict[str, Any], most: int, notes: list[str]) -> "TaskTrial | None":
    """On the tasks that are given, or else on those that the run held out, with its agent and limits.

    Of tasks with splits of their own, it takes the held-out ones.
    """
    run, record, values = result.settings, result.record, {"tries": _USUAL_TRIES, **given}
    if "tasks" in given:
        splits = read_tasks(Path(given["tasks"]).expanduser())
    else:
        path = Path(located(record, str(run.tasks)))
        splits, values["tasks"] = split_tasks(run.replace(tasks=path)), path
        if digest_of(sum(splits.values(), [])) != record["data"]["fingerprint"]:
            raise UserError(f"{path} has changed since the run. Name tasks with --tasks, or pass --no-held-out.")
        if not (splits["test"] or splits["validation"]):
            notes.append("The run held out no tasks. --tasks names some.")
            return None
        if run.reward and "reward" not in given:
            raise UserError(f"A run's folder may not choose code to run. Pass --reward {run.reward}, or --no-held-out.")
    split = next(split for split in reversed(SPLITS) if splits[split])
    tasks = splits[split]
    is_held_out = split != "train" or _lies_in_a_held_out_split(Path(values["tasks"]).expanduser().resolve())
    known = TrainedTasks.of(result.folder if result.run else None)
    untrained = [task for task in tasks if task.problem_digest not in known.trained]
    if 0 < len(untrained) < len(tasks):
        notes.append(f"Left out {counted(len(tasks) - len(untrained), 'task')} that the run had for training.")
        tasks = untrained
    is_held_out = is_held_out or any(task.problem_digest in known.held_out for task in tasks)
    if len(tasks) > most:
        notes.append(f"{most:,} of the {len(tasks):,} tasks were drawn. --max-samples allows more.")
        tasks = [tasks[number] for number in sorted(shuffled(np.arange(len(tasks)), 0)[:most])]
    settings = validate_tasks(values)
    if "tasks" not in given:
        settings = settings.replace(**{name: getattr(run, name) for name in _AS_IN_THE_RUN if name not in given})
    return TaskTrial(result, tasks, settings, is_held_out=is_held_out, is_trained_on=not untrained)


def _lies_in_a_held_out_split(path: Path) -> bool:
    """Further up, a folder called test may be anything, unless one called train stands beside it."""
    own = [path, path.parent] if (path / "task.toml").exists() else [path]
    further_up = [folder for folder in path.parents if (folder.parent / "train").is_dir()]
    return any(split_named(each.name) in ("validation", "test") for each in own + further_up)


class TaskTrial:
    """Making one refuses what cannot run. `is_held_out` keeps its tries out of what `--data RUN/tries` trains."""

    def __init__(
        self, result: Result, tasks: list[Task], settings: TaskSettings, *, is_held_out: bool, is_trained_on: bool
    ) -> None:
        self._result, self._tasks, self._settings = result, tasks, settings
        self.is_trained_on = is_trained_on
        self._runner = Runner(tasks, settings)
        if not (self._runner.needs_tools or result.is_chat_model):
            raise UserError("The model has no chat template, so it cannot be given these prompts.")
        self._labeller = with_a_place_for_tools(result.labeller) if self._runner.needs_tools else result.labeller
        self.folder = result.folder / TRIES if result.run else Path("output", f"{result.folder.name}-{TRIES}")
        self._split = "validation" if is_held_out else "train"
        self._digest_of_the_files = digest_of(tasks, agent_folders(tasks, settings))
        self.rows: dict[Side, list[Row]] = {}  # the first of each try
        self.files: dict[Side, str] = {}

    def measure(self, side: Side, models: LoadedModels, fingerprint: Any) -> None:
        """The base's tries are also kept in the cache, for any run on the same weights."""
        command = f"{self._split}/eval-{side}-{self._digest_of_the_command(fingerprint)}"
        name = f"{command}-{self._digest_of_the_files}.jsonl"
        path = cache_folder(TRIES) / name if side == "base" else self.folder / name
        done = {(row["task"], row["try"], row["greedy"]) for row in _resumed(path)}
        every_job = jobs_for(self._tasks, self._settings.tries, [self._settings.seed], with_greedy=True)
        jobs = [job for job in every_job if (job.task.name, job.number, job.is_greedy) not in done]
        if done:
            say(f"{len(done):,} of the {side} model's {len(every_job):,} tries are known from before.")
        if jobs:
            self._run(side, models, jobs, path)
        rows = list(map(json.loads, path.read_text().splitlines()))
        by_task, with_kept_tries = _by_task(rows), {name for name, _, _ in done}
        for task in self._tasks:
            if isinstance(task, PromptTask) and task.name in with_kept_tries:
                self._runner.reward_again(task, by_task[task.name])
        _replace_rows(self.folder / name, rows)
        for outdated in set(self.folder.glob(f"{command}-*.jsonl")) - {self.folder / name}:
            remove(outdated)  # --data would train on the rewards of tests that are gone
            say(f"The tasks or the agent have changed, so these tries replace the {side} model's earlier ones.")
        self.files[side], self.rows[side] = name, [row for row in rows if "calls" in row]
        reasons = Counter(row["broken"] for row in self.rows[side] if row["broken"])
        if not _sampled_rewards(self.rows[side]):
            raise TrainingError(
                f"Every try of the {side} model broke, most often because {reasons.most_common(1)[0][0]}."
            )
        for reason, count in reasons.most_common(3):
            warn(f"{count:,} of the {side} model's tries broke, and have no reward: {reason}.")

    def mean_rewards(self) -> dict[Side, float]:
        """Of each side so far, over the tasks at which all have a reward, if there are any."""
        rewards = {side: _sampled_rewards(rows) for side, rows in self.rows.items()}
        shared = set.intersection(*map(set, rewards.values()))
        return {side: fmean(fmean(own[name]) for name in shared or own) for side, own in rewards.items()}

    def why_undecided(self) -> str | None:
        """The tries that break are seldom a fair draw: a test may write its reward only when it passes."""
        remedy = "check-tasks names the faulty tasks" if self._runner.needs_tools else "Check the reward function"
        for side, rows in self.rows.items():
            if (broken := _counts(rows)["broken"]) > _MOST_BROKEN * len(rows):
                return f"{broken:,} of the {side} model's {len(rows):,} tries broke, too many to judge by. {remedy}."
        return None

    def figures(self) -> dict[str, Any]:
        """What `eval --json` has under `tasks`."""
        found: dict[str, Any] = {side: _counts(rows) for side, rows in self.rows.items()}
        rewards = {side: _sampled_rewards(rows) for side, rows in self.rows.items()}
        if len(rewards) == 2:
            found["difference"] = difference(rewards["base"], rewards["tuned"])
        by_task: dict[str, dict[str, Any]] = {task.name: {"name": task.name} for task in self._tasks}
        for side, rows in self.rows.items():
            for name, own in _by_task(rows).items():
                by_task[name][side] = _counts(own)
        return found | {"count": len(self._tasks), "by_task": list(by_task.values()), "files": self.files}

    def _run(self, side: Side, models: LoadedModels, jobs: list[Job], path: Path) -> None:
        model = ServedModel(side, self._labeller, models[side].sampler, self._result.was_trained_to_think)
        say(f"The {side} model tries {counted(len(self._tasks), 'task')} ({len(jobs):,} tries).")
        self._runner.run_with_progress(model, jobs, lambda attempt: append_rows(path, attempt.rows(side=side)))

    def _digest_of_the_command(self, fingerprint: Any) -> str:
        """With that of the files, of all that a try depends on, but for a reward function, which is asked anew."""
        settings = self._settings.model_dump(mode="json", exclude={"tasks", "reward", "tries_at_once", "sampler_url"})
        model = [fingerprint, self._labeller.tokenizer.chat_template, self._result.was_trained_to_think]
        tasks = [str(Path(self._settings.tasks or "").resolve()), *(task.name for task in self._tasks)]
        return xxhash.xxh3_64_hexdigest(json.dumps([model, settings, tasks]).encode())


def _resumed(path: Path) -> list[Row]:
    """The rows of the tries that need not be made again. Broken ones, and a line that a kill cut, are removed."""
    if not path.exists():
        return []
    try:
        rows = [row for row in map(json.loads, path.read_text().split("\n")[:-1]) if not row["broken"]]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{path} is damaged. Remove it, and its tries are made again.") from error
    _replace_rows(path, rows)
    return rows


def _replace_rows(path: Path, rows: list[Row]) -> None:
    with explaining_failed_writes(path.parent):
        replace_text(path, "".join(json.dumps(row) + "\n" for row in rows), private=True)


def _counts(rows: list[Row]) -> dict[str, Any]:
    """`tries` and `greedy_tries` are those that have a reward."""
    sampled, greedy = (
        [row["reward"] for row in rows if row["greedy"] == is_greedy and not row["broken"]]
        for is_greedy in (False, True)
    )
    return {
        **{
            "tries": len(sampled),
            "solved": sum(map(is_solved, sampled)),
            "reward": fmean(sampled) if sampled else None,
        },
        **{"greedy_tries": len(greedy), "greedy_solved": sum(map(is_solved, greedy))},
        "broken": sum(bool(row["broken"]) for row in rows),
        "endings": dict(Counter(row["ending"] for row in rows if not row["broken"])),
    }


def _by_task(rows: list[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["task"]].append(row)
    return grouped


def _sampled_rewards(rows: list[Row]) -> dict[str, list[float]]:
    grouped = _by_task([row for row in rows if not (row["greedy"] or row["broken"])])
    return {name: [row["reward"] for row in own] for name, own in grouped.items()}


def difference(base: dict[str, list[float]], tuned: dict[str, list[float]]) -> dict[str, Any] | None:
    """Tuned less base, in a task's mean reward, with a 95% interval in which the tasks are the sample.

    The spread counts one more task that each side wins, or else a few tasks that agree would give no width at all.
    """
    gains = [fmean(tuned[name]) - fmean(base[name]) for name in sorted(base.keys() & tuned.keys())]
    if not gains:
        return None
    rewards = [reward for side in (base, tuned) for own in side.values() for reward in own]
    span = max(rewards) - min(rewards) or 1.0
    reach = _Z * stdev([*gains, span, -span]) / math.sqrt(len(gains))
    interval = [max(fmean(gains) - reach, -span), min(fmean(gains) + reach, span)]
    return {"reward": fmean(gains), "interval": interval, "tasks": len(gains)}
