"""Which tasks a run, and those that it came from, had for training. `eval` leaves them out."""

import json
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .run import TRAINED_TASKS, Run


class TrainedTasks(NamedTuple):
    """Each task by its `problem_digest`. Tries at the `held_out` ones must not become a later run's data."""

    trained: frozenset[str] = frozenset()
    held_out: frozenset[str] = frozenset()

    @classmethod
    def of(cls, run_folder: Path | None) -> "TrainedTasks":
        if run_folder is None or not (path := run_folder / TRAINED_TASKS).exists():
            return cls()
        try:
            stored = json.loads(path.read_bytes())
            return cls(frozenset(stored["trained"]), frozenset(stored["held_out"]))
        except (OSError, ValueError, TypeError, KeyError) as error:
            remedy = "Restore it, or remove it: the tasks then count as untrained."
            raise UserError(f"{path} is damaged. {remedy}") from error

    def write(self, run: Run, earlier: "TrainedTasks") -> None:
        """Together with those of the run that it starts from."""
        trained = self.trained | earlier.trained
        held_out = (self.held_out | earlier.held_out) - trained
        if trained:
            run.write_json(TRAINED_TASKS, {"trained": sorted(trained), "held_out": sorted(held_out)})
