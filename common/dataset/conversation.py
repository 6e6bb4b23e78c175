"""What every row becomes, whatever its shape, and what that becomes once it is tokenized."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

IGNORED_LABEL = -100
_NO_TOKENS = np.empty(0, dtype=np.int32)


class BadRow(ValueError):
    """A malformed row. It stops the run, unless bad rows are skipped."""

    unparsed: str | list[str] | None = None  # what the file held, where that could not be made into a row
    is_cut_short = False  # it is the file's last line, and has no end


class ToolCall(TypedDict):
    """One call in an assistant's turn."""

    id: str
    name: str
    arguments: dict[str, Any]


class Message(TypedDict):
    """One turn of a conversation."""

    role: str  # system, user, assistant or tool
    content: str
    reasoning: NotRequired[str]
    as_written: NotRequired[str]  # the content with its reasoning tags, where the reasoning came inline
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    context_only: NotRequired[bool]  # an assistant turn that is not trained
    # What a log's reader tells the scan, which takes these out.
    is_error: NotRequired[bool]  # of a result, where the log says so
    outcomes: NotRequired[list[str]]  # of a turn's calls that did not succeed
    withheld: NotRequired[str]  # why a turn must not be trained
    turn_id: NotRequired[str]  # what every copy of a turn has, and no other turn


class Conversation(TypedDict):
    """A chat, or with `text` a document. Plain dictionaries, since millions of them pass through JSON."""

    messages: NotRequired[list[Message]]
    rejected: NotRequired[list[Message]]  # in a preference pair, the whole worse conversation
    tools: NotRequired[list[dict[str, Any]]]
    template_options: NotRequired[dict[str, Any]]  # such as reasoning_effort
    from_log: NotRequired[bool]
    text: NotRequired[str]
    preceded_by: NotRequired[str]  # in a passage of a long document, the end of the passage before
    continues: NotRequired[bool]  # another passage follows


class TokenSequence:
    """Tokens with their labels. `input_ids` and `trained` have the shape (length,).

    An untrained `context` may come before those that are given. It views an array's beginning, so that the
    sequences of a long conversation hold their common beginning once.
    """

    def __init__(
        self, input_ids: NDArray[np.int32], trained: NDArray[np.bool_], context: NDArray[np.int32] = _NO_TOKENS
    ) -> None:
        self._ids, self._trained, self._context = input_ids, trained, context
        self.values: Mapping[str, NDArray[np.float32]] = {}  # for an objective; each has one for every trained token

    @classmethod
    def of(cls, input_ids: list[int], trained: list[bool]) -> "TokenSequence":
        return cls(np.array(input_ids, dtype=np.int32), np.array(trained, dtype=np.bool_))

    @classmethod
    def answering(cls, prompt: list[int], answer: list[int]) -> "TokenSequence":
        return cls.of(prompt + answer, [False] * len(prompt) + [True] * len(answer))

    def with_values(self, **values: ArrayLike) -> "TokenSequence":
        """A copy whose trained tokens carry these. Each is one number for all of them, or a number for each."""
        carrying = copy(self)
        added = {name: np.full(self.supervised_tokens, value, dtype=np.float32) for name, value in values.items()}
        carrying.values = {**self.values, **added}
        return carrying

    def __len__(self) -> int:
        return len(self._context) + len(self._ids)

    @property
    def input_ids(self) -> NDArray[np.int32]:
        return np.concatenate([self._context, self._ids]) if len(self._context) else self._ids

    @property
    def trained(self) -> NDArray[np.bool_]:
        """Whether each token is a target. The first never is."""
        return np.pad(self._trained, (len(self._context), 0)) if len(self._context) else self._trained

    @cached_property
    def targets(self) -> NDArray[np.intp]:
        """The positions of the trained tokens."""
        return np.flatnonzero(self._trained) + len(self._context)

    def part(self, start: int, stop: int) -> NDArray[np.int32]:
        """As `input_ids[start:stop]`, at the cost of those alone."""
        skipped = len(self._context)
        if start >= skipped:
            return self._ids[start - skipped : max(stop - skipped, 0)]
        return np.concatenate([self._context[start:stop], self._ids[: max(stop - skipped, 0)]])

    def common_context(self, other: "TokenSequence") -> int:
        """How many first tokens they are known to share, by viewing the same array."""
        is_same = self._context.base is not None and self._context.base is other._context.base
        return min(len(self._context), len(other._context)) if is_same else 0

    @property
    def labels(self) -> NDArray[np.int32]:
        return np.where(self.trained, self.input_ids, IGNORED_LABEL)

    @property
    def supervised_tokens(self) -> int:
        return int(self._trained.sum())


@dataclass
class Example:
    """One conversation's sequences. With none, `dropped` says why."""

    sequences: list[TokenSequence] = field(default_factory=list)
    dropped: str | None = None
    notes: Counter[str] = field(default_factory=Counter)
    turn_lengths: list[int] = field(default_factory=list)  # the length that each turn needs, kept or not
    turns: int = 0  # those that are trained, and the calls in them
    tool_calls: int = 0
    rejected: int = 0  # in a preference pair, how many of the last sequences are the worse side


class Batch:
    """The conversations of one step, over all ranks, or some that are held out."""

    def __init__(self, examples: Iterable[Example], step: int = 0) -> None:
        self.step = step  # from 1
        # Copies, since sequences are told apart by their identity, and a conversation can come twice in a step.
        self.examples = [replace(example, sequences=list(map(copy, example.sequences))) for example in examples]
        self.sequences = sequences_of(self.examples)
        self.trained_tokens = supervised_tokens(self.sequences)
        self.metrics: dict[str, Any] = {}  # what its source measured while making it

    @classmethod
    def of(cls, sequences: Iterable[TokenSequence], step: int = 0) -> "Batch":
        """Each sequence is a conversation."""
        return cls([Example([sequence]) for sequence in sequences], step)


def is_answer(message: Message) -> bool:
    """An assistant turn that is meant to be trained and says something."""
    return (
        message["role"] == "assistant"
        and not message.get("context_only")
        and bool(message["content"].strip() or "tool_calls" in message or "reasoning" in message)
    )


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested lists and dictionaries, with every string and key changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    if isinstance(value, dict):
        return {change(key): map_strings(item, change) for key, item in value.items()}
    return value


def supervised_tokens(sequences: Iterable[TokenSequence]) -> int:
    """How many of their tokens are trained."""
    return sum(sequence.supervised_tokens for sequence in sequences)


def sequences_of(examples: Iterable[Example]) -> list[TokenSequence]:
    """All of theirs, in order."""
    return [sequence for example in examples for sequence in example.sequences]
