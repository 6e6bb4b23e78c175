"""Which tasks are trained on, and which are held out."""

import numpy as np

from ..dataset.order import hold_out
from ..dataset.read.sources import Split
from ..errors import UserError
from ..settings.schema import Settings
from .task import Task, read_tasks

_USUAL_SHARE, _USUAL_MOST, _FEWEST_TO_HOLD_OUT_OF = 0.1, 50, 10


def split_tasks(settings: Settings) -> dict[Split, list[Task]]:
    """As their folders or files are named. Else a tenth, up to 50, is held out, with equal tasks on one side."""
    assert settings.tasks
    splits = read_tasks(settings.tasks)
    total = len(splits["train"])
    usual = min(round(_USUAL_SHARE * total), _USUAL_MOST) if total >= _FEWEST_TO_HOLD_OUT_OF else 0
    shares: dict[Split, float | None] = {"validation": settings.val_split, "test": settings.test_split or None}
    for split, share in shares.items():
        if splits[split] and share:
            raise UserError(f"The tasks have a {split} split of their own, so leave its share out.")
        if share == 0:
            splits[split] = []
        elif not splits[split] and (share or split == "validation"):
            tasks, count = splits["train"], max(int(share * total), 1) if share else usual
            digests = np.array([int(task.digest, 16) for task in tasks], dtype=np.uint64)
            rest, held = hold_out(np.arange(len(tasks)), digests, count, settings.seed)
            splits["train"], splits[split] = [tasks[n] for n in rest], [tasks[n] for n in held]
    if not splits["train"]:
        raise UserError(f"No task of {settings.tasks} is left to train on. Lower --val-split, or add some.")
    return splits
