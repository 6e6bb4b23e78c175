"""The tries that a report shows turn by turn, from the rows in a run's tries/."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from .run import TRIES

Shown = dict[str, Any]
_MOST_CHARACTERS, _MOST_OF_A_MESSAGE, _TASKS_EARLY_AND_LATE = 4_000_000, 4000, 12


def base_beside_tuned(folder: Path, tasks: dict[str, Any]) -> dict[str, list[tuple[Shown | None, ...]]]:
    """For each task of an evaluation, pairs of tries. Each task's first pair comes before any task's second."""
    files = (tasks["files"].get(side) for side in ("base", "tuned"))
    base, tuned = (_by_task(folder / TRIES / name) if name else {} for name in files)
    pairs = {
        task["name"]: list(zip_longest(base.get(task["name"], ()), tuned.get(task["name"], ())))
        for task in tasks["by_task"]
    }
    shown: dict[str, list[tuple[Shown | None, ...]]] = {name: [] for name in pairs}
    characters = 0
    for same_number in zip_longest(*pairs.values()):
        for name, pair in zip(pairs, same_number, strict=True):
            characters += len(json.dumps(pair))
            if pair and characters <= _MOST_CHARACTERS:
                shown[name].append(pair)
    return shown


def early_beside_late(folder: Path) -> dict[str, Any] | None:
    """Of a run on tasks: a sampled try at some held-out tasks in its first and its last validation, or else steps."""
    for split in ("validation", "train"):
        files = sorted((folder / TRIES / split).glob("step-[0-9]*.jsonl"))
        if len(files) > 1:
            early, late = ([tries[-1] for tries in _by_task(path).values()] for path in (files[0], files[-1]))
            steps = [int(path.stem.removeprefix("step-")) for path in (files[0], files[-1])]
            return {"steps": steps, "pairs": list(zip(early, late, strict=False))[:_TASKS_EARLY_AND_LATE]}
    return None


def _by_task(path: Path) -> dict[str, list[Shown]]:
    """The greedy try comes first. A try that had several conversations has them one after another."""
    tries: dict[str, dict[tuple[bool, int], Shown]] = defaultdict(dict)
    for row in _rows(path):
        facts = {key: row.get(key) for key in ("task", "try", "greedy", "reward", "broken", "ending")}
        attempt = tries[row["task"]].setdefault((not row["greedy"], row["try"]), facts | {"turns": []})
        attempt["turns"] += [{"role": message["role"], "text": _text(message)} for message in row["messages"]]
        attempt.setdefault("tested", row.get("test_output", "")[-_MOST_OF_A_MESSAGE:])
    return {task: [own[key] for key in sorted(own)] for task, own in tries.items()}


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open() as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))  # a kill can cut the last


def _text(message: dict[str, Any]) -> str:
    calls = [f"{call['function']['name']} {call['function']['arguments']}" for call in message.get("tool_calls", ())]
    text = "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))
    return (
        text
        if len(text) <= _MOST_OF_A_MESSAGE
        else f"{text[:_MOST_OF_A_MESSAGE]} [and {len(text) - _MOST_OF_A_MESSAGE:,} more characters]"
    )
