"""The user's reward function, called as TRL calls it."""

import asyncio
import importlib.util
import inspect
import math
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import UserError, first_line
from .task import PromptTask


class NoReward(Exception):
    """Says why a try has none."""


class RewardFunction:
    """It is called by one thread at a time, with all tries of one task."""

    def __init__(self, written: str, tasks: Sequence[PromptTask]) -> None:
        """`written` is FILE.py:FUNCTION. Refuses one that needs a column which the rows lack."""
        self.path, name = split_reference(written)
        self._function, self._lock = _load(self.path, name), threading.Lock()
        self._columns = list(dict.fromkeys(key for task in tasks for key in task.columns if key != "prompt"))
        parameters = inspect.signature(self._function).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        offered = ["prompts", "completions", "completion_ids", *self._columns]
        self._passed = [key for key in offered if takes_all or key in (each.name for each in parameters)]
        for each in parameters:
            is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_named and each.default is each.empty and each.name not in offered:
                raise UserError(f"{written} needs {each.name!r}, and it is given only {', '.join(offered)}.")

    def rewards(self, task: PromptTask, texts: list[str], ids: list[list[int]]) -> list[float | NoReward]:
        """If it raises, each try is asked for alone, so that one odd answer costs the others nothing."""
        is_a_chat = isinstance(task.columns["prompt"], list)
        arguments = {key: [task.columns.get(key)] * len(texts) for key in self._columns}
        arguments |= {"prompts": [task.columns["prompt"]] * len(texts), "completion_ids": list(ids)}
        arguments["completions"] = [[{"role": "assistant", "content": text}] if is_a_chat else text for text in texts]
        try:
            with self._lock:
                found = self._function(**{key: arguments[key] for key in self._passed})
                found = asyncio.run(found) if inspect.iscoroutine(found) else found
        except Exception as error:  # noqa: BLE001 - it is the user's code, and each try says what it raised
            if len(texts) > 1:
                return [self.rewards(task, [text], [own])[0] for text, own in zip(texts, ids, strict=True)]
            return [NoReward(f"the reward function raised {_described(error, self.path)}")]
        if isinstance(found, str) or not hasattr(found, "__len__") or len(found) != len(texts):
            raise UserError(
                "The reward function must return a list with a number for each completion. "
                f"It was given {len(texts)}, and returned {found!r:.80}"
            )
        return list(map(_checked, found))


def split_reference(written: str) -> tuple[Path, str]:
    file, _, name = written.rpartition(":")
    if not (file and name.isidentifier()):
        raise UserError(f"--reward takes FILE.py:FUNCTION, not {written!r}.")
    if not Path(file).expanduser().is_file():
        raise UserError(f"There is no file {file}. Check --reward.")
    return Path(file).expanduser().resolve(), name


def _load(path: Path, name: str) -> Any:
    spec = importlib.util.spec_from_file_location(f"zen_reward_{path.stem}", path)
    if not (spec and spec.loader):
        raise UserError(f"{path} is no Python file. Check --reward.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for its own modules beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{path} fails to load, with {_described(error, path)}.") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name}. Check --reward.")
    return getattr(module, name)


def _checked(reward: Any) -> float | NoReward:
    try:
        if not isinstance(reward, str) and math.isfinite(reward):
            return float(reward)
    except TypeError:
        pass
    return NoReward(f"the reward function returned {reward!r:.40}")


def _described(error: Exception, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{type(error).__name__}{f' in {path.name}, line {lines[-1]}' if lines else ''}: {first_line(error):.200}"
