"""Standard benchmarks, for `eval --tasks`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from ..planner.hardware import is_installed


class Benchmarks:
    """Standard benchmarks, through lm-eval, on a model that is already loaded."""

    def __init__(self, tasks: Sequence[str], folder: Path | None, limit: int | None) -> None:
        if not is_installed("lm_eval"):
            raise UserError(
                f"--tasks {tasks[0]} is no folder of tasks. For a task of lm-eval, run 'make setup-eval', or "
                "install the extra [eval]."
            )
        if folder and not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Check --task-folder.")
        from lm_eval.tasks import TaskManager

        self._tasks, self._limit = list(tasks), limit
        self._manager = TaskManager(include_path=folder and str(folder))
        if unknown := [task for task in tasks if task not in self._manager.all_tasks]:
            raise UserError(f"lm-eval has no task {unknown[0]!r}. 'lm-eval ls tasks' lists them.")

    def scores(self, model: Any, tokenizer: Any) -> dict[str, float]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        wrapped = HFLM(pretrained=model, tokenizer=tokenizer, backend="causal", batch_size=8)
        try:
            found = simple_evaluate(
                wrapped, tasks=self._tasks, limit=self._limit, task_manager=self._manager, bootstrap_iters=0
            )
        except (OSError, ValueError) as error:
            raise UserError(f"lm-eval cannot run {', '.join(self._tasks)}: {first_line(error)}") from error
        return {
            f"{task} {metric.removesuffix(',none')}": float(value)
            for task, metrics in found["results"].items()
            for metric, value in metrics.items()
            if "," in metric and "_stderr" not in metric and isinstance(value, int | float)
        }
