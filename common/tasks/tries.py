"""A try: one agent's attempt at one task, with each model call as it was sampled. And the rows in which it is kept."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..dataset.conversation import Conversation, TokenSequence
from ..dataset.read.logs.exchanges import joined
from ..dataset.read.writing import as_row
from ..storage import append_privately, failed_write

Ending = Literal["finished", "cut off", "out of turns", "out of time", "out of context"]
Row = dict[str, Any]


class ModelCall(NamedTuple):
    """The ids that the model was given, and those that it drew."""

    prompt: list[int]
    tokens: list[int]
    log_probs: list[float]

    def as_a_sequence(self) -> TokenSequence:
        return TokenSequence.answering(self.prompt, self.tokens)


@dataclass
class Try:
    """Without a `reward`, `broken` says why it has none."""

    task: str
    number: int
    is_greedy: bool = False
    task_digest: str = ""  # the task's `problem_digest`, by which a run on these rows knows it
    calls: list[ModelCall] = field(default_factory=list)
    conversations: list[Conversation] = field(default_factory=list)  # of each call, with its answer
    ending: Ending = "finished"
    reward: float | None = None
    broken: str | None = None
    test_output: str = ""
    answer_text: str = ""  # at a row, as its reward function gets it

    @property
    def ran_out(self) -> bool:
        return self.ending.startswith("out of")

    def rows(self, **columns: Any) -> list[Row]:
        """One for each of its conversations, as `--data` reads them. The first also has the calls."""
        own = {"task": self.task, "try": self.number, "greedy": self.is_greedy, **columns, "reward": self.reward}
        own |= {"broken": self.broken, "ending": self.ending, "task_digest": self.task_digest}
        conversations = joined([{**each, "messages": list(each["messages"])} for each in self.conversations], Counter())
        first, *others = [own | as_row(each) for each in conversations or [Conversation(messages=[])]]
        first |= {"test_output": self.test_output, "answer_text": self.answer_text, "calls": list(self._stored_calls())}
        return [first, *others]

    def _stored_calls(self) -> Iterator[Row]:
        """A prompt is the first `kept` ids of the call before it, prompt and answer, and then its own `prompt_ids`."""
        before: list[int] = []
        for prompt, tokens, log_probs in self.calls:
            kept = len(os.path.commonprefix([before, prompt]))
            yield {"kept": kept, "prompt_ids": prompt[kept:], "ids": tokens, "log_probs": log_probs}
            before = prompt + tokens


def is_solved(reward: float | None) -> bool:
    return reward is not None and reward >= 1


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """To a file that is its owner's alone, since tasks may be private."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        append_privately(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
    except OSError as error:
        raise failed_write(path.parent, error) from error
