"""A run's data as a backend sees it: token sequences with labels, step by step.

Small data is tokenized whole before training. Of large data only a sample and one row of each form are; the rest is
tokenized when its step comes, so that a run on millions of rows starts at once.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..settings.schema import DataSettings, Settings
from .chat.labels import Labeller
from .conversation import BadRow, Batch, Conversation, Example
from .order import epoch_order
from .read.bad_rows import BAD_ROW, bad_row_error
from .read.corpus import READ_BEFORE, Corpus
from .read.sources import Split, place_in
from .read.where import NOT_SELECTED
from .splits import split_items

WHOLE_UP_TO = (20_000, 16 * 2**20)  # conversations, and their bytes
SAMPLE_UP_TO = (500, 4 * 2**20)


# Below this share of lost turns, a longer limit is rarely worth its memory.
_MUCH_IS_LOST = 0.05
_KEPT_SHARE = 0.95
_TOKENS_A_CHARACTER = (0.2, 3.0)  # bounds a fit to turns that are all of one length


@dataclass
class Tally:
    """Counts what tokenizing conversations gave and lost."""

    totals: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    turn_lengths: Counter[int] = field(default_factory=Counter)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)

    def add(self, example: Example) -> None:
        self.totals["tokenized"] += 1
        self.totals["tokens"] += sum(map(len, example.sequences))
        self.totals["supervised_tokens"] += sum(sequence.supervised_tokens for sequence in example.sequences)
        self.totals.update(turns=example.turns, tool_calls=example.tool_calls, pairs=int(example.rejected > 0))
        if example.dropped:
            self.dropped[example.dropped] += 1
        self.notes.update(example.notes)
        self.turn_lengths.update(example.turn_lengths)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Tally":
        lengths = Counter({int(length): count for length, count in stored["turn_lengths"].items()})
        counters = (Counter(stored[name]) for name in ("totals", "dropped", "notes"))
        return cls(*counters, lengths, stored["bad_rows"])  # type: ignore[call-arg, arg-type]

    def length_advice(self, max_length: int) -> str | None:
        """When much is lost to the length limit, a sentence that names the limit which keeps 95% of the turns."""
        total = self.turn_lengths.total()
        lost = sum(count for length, count in self.turn_lengths.items() if length > max_length)
        if lost <= _MUCH_IS_LOST * total:
            return None
        kept = 0
        for length in sorted(self.turn_lengths):
            kept += self.turn_lengths[length]
            if kept >= _KEPT_SHARE * total:
                break
        return (
            f"{lost:,} of {total:,} turns do not fit in {max_length:,} tokens. "
            f"--max-seq-length {length} would keep {_KEPT_SHARE:.0%} of them."
        )


def label_item(
    corpus: Corpus, label: Callable[[Conversation], Example], item: int, skip_bad_rows: bool, tally: Tally
) -> Example:
    """Tokenizes one of the corpus's conversations, and counts it."""
    conversation = corpus.conversation(item)
    try:
        example = label(conversation)
    except BadRow as cause:
        path, line = corpus.locate(item)
        if not skip_bad_rows:
            raise bad_row_error(path, line, cause) from cause
        tally.bad_rows.append({"file": str(path), "line": line, "reason": str(cause), "row": conversation})
        example = Example(dropped=BAD_ROW)
    tally.add(example)
    return example


def nothing_to_train(corpus: Corpus, tally: Tally, max_length: int) -> UserError:
    """The error for data of which no row is left, with the reasons."""
    reasons = "; ".join(f"{count:,} {reason}" for reason, count in (corpus.dropped + tally.dropped).most_common())
    first_bad = next(corpus.bad_rows(), None) or next(iter(tally.bad_rows), None)
    if advice := tally.length_advice(max_length):
        remedy = advice
    elif first_bad:
        remedy = f"The first bad row, line {first_bad['line']}: {first_bad['reason']}."
    elif READ_BEFORE in corpus.dropped:
        remedy = "Repeat the command when there is more data."
    elif set(corpus.dropped + tally.dropped) == {NOT_SELECTED}:
        remedy = "No row for training has what --where asks for."
    else:
        remedy = "Give --data a file whose rows have a question and an answer, which no token limit cut off."
    cause = f"of {corpus.rows:,} rows, these were dropped: {reasons}" if reasons else "no row is in the train split"
    return UserError(f"There is nothing to train on: {cause if corpus.rows else 'the data has no rows'}. {remedy}")


class TrainingData:
    """The three splits. A position is a conversation's number within its split."""

    def __init__(self, corpus: Corpus, labeller: Labeller, settings: DataSettings) -> None:
        self.corpus, self.labeller, self._settings = corpus, labeller, settings
        self.tallies = {name: Tally() for name in ("surveyed", "train", "validation", "test")}
        self._surveyed: dict[int, Example] = {}
        self._added: dict[Split, list[Example]] = {"train": [], "validation": [], "test": []}
        self._in_turn, self._in_an_epoch = list[Example](), 0
        self._thread, self._ahead = ThreadPoolExecutor(1), dict[int, Future[Example]]()

        self.is_whole = self._survey()
        dropped = [item for item, example in self._surveyed.items() if not example.sequences]
        usable = {split: items[~np.isin(items, dropped)] for split, items in corpus.splits.items()}
        if settings.data and (not len(usable["train"]) or len(dropped) == len(self._surveyed)):
            raise nothing_to_train(corpus, self.tally, settings.max_seq_length)
        self.items = split_items(corpus, usable, settings)

    def add(self, examples: list[Example], split: Split = "train") -> None:
        """Mixes in conversations that come from no file."""
        self._added[split] += examples

    def add_in_turn(self, examples: list[Example], in_an_epoch: int) -> None:
        """Each epoch trains so many of them, going on where the one before stopped."""
        self._in_turn, self._in_an_epoch = examples, in_an_epoch

    def count(self, split: Split) -> int:
        return len(self.items[split]) + len(self._added[split]) + (self._in_an_epoch if split == "train" else 0)

    def prepare_ahead(self, positions: list[int]) -> None:
        """Tokenizes these in a thread. They are counted, and a bad row is raised, only when they are asked for."""
        from_files = [position for position in positions if position < len(self.items["train"])]
        for item in set(self.items["train"][from_files].tolist()).difference(self._surveyed):
            self._ahead[item] = self._thread.submit(self.labeller.label, self.corpus.conversation(item))

    def example(self, split: Split, position: int, tally: Tally | None = None, epoch: int = 0) -> Example:
        """Without a tally, it is not counted."""
        items, added = self.items[split], self._added[split]
        if (place := position - len(items) - len(added)) >= 0:
            return self._in_turn[(epoch * self._in_an_epoch + place) % len(self._in_turn)]
        if position >= len(items):
            return added[position - len(items)]
        item = int(items[position])
        return self._surveyed.get(item) or self._label(item, tally or Tally())

    def as_read(self, split: Split, position: int) -> Conversation | None:
        """Before it was tokenized. Conversations that come from no file have no such form."""
        items = self.items[split]
        return self.corpus.conversation(int(items[position])) if position < len(items) else None

    @property
    def longest(self) -> int:
        """The longest sequence that a step can hold."""
        if not self.is_whole:
            return self._settings.max_seq_length
        examples = [*self._surveyed.values(), *(example for added in self._added.values() for example in added)]
        return max(len(sequence) for example in examples for sequence in example.sequences)

    @property
    def mean_tokens(self) -> float:
        """Of a conversation, over those tokenized before training."""
        examples = [example for example in (*self._surveyed.values(), *self._added["train"]) if example.sequences]
        return sum(len(sequence) for example in examples for sequence in example.sequences) / len(examples)

    def estimated_turn_lengths(self) -> NDArray[np.int64]:
        """Of all turns of chats, from their characters, by a line that is fitted to those tokenized before training."""
        corpus, turns = self.corpus, self.corpus.index.turns
        measured: list[tuple[int, int]] = []
        for item, example in self._surveyed.items():
            own = corpus.turns_of(item)
            characters = turns["characters"][own][~corpus.is_old[own]].tolist()
            if len(characters) == len(example.turn_lengths):
                measured += zip(characters, example.turn_lengths, strict=True)
        characters = turns["characters"][corpus.turns_in_use() & (turns["characters"] > 0)]
        if not measured:
            return characters[:0]
        sizes, lengths = np.array(measured, dtype=np.float64).T
        slope = np.clip(np.polyfit(sizes, lengths, 1)[0] if np.ptp(sizes) else 0, *_TOKENS_A_CHARACTER)
        return (slope * characters + np.mean(lengths - slope * sizes)).astype(np.int64)

    @property
    def tally(self) -> Tally:
        return sum(self.tallies.values(), Tally())

    def bad_rows(self) -> Iterator[dict[str, Any]]:
        yield from self.corpus.bad_rows()
        yield from self.tally.bad_rows

    def summary(self) -> dict[str, Any]:
        tally = self.tally
        dropped: Counter[str] = self.corpus.dropped + tally.dropped
        return {
            "fingerprint": self.corpus.fingerprint,
            "rows": self.corpus.rows,
            "conversations": self.corpus.rows - dropped.total(),
            "dropped": dict(dropped),
            "notes": dict(self.corpus.notes + tally.notes),
            "secrets": dict(self.corpus.summary.secrets),
            "private": self.corpus.is_private,
            **{name: tally.totals[name] for name in ("tokenized", "tokens", "supervised_tokens")},
            **{split: self.count(split) for split in self.items},
            "bundled": sum(map(len, self._added.values())) + self._in_an_epoch,
        }

    def _survey(self) -> bool:
        """Tokenizes all of the data, and says so, or else a sample of it."""
        corpus = self.corpus
        items = np.concatenate(list(corpus.splits.values()))
        sizes = corpus.sizes(items[: WHOLE_UP_TO[0] + SAMPLE_UP_TO[0]])
        whole = bool(len(items) <= WHOLE_UP_TO[0] and sizes.sum() <= WHOLE_UP_TO[1])
        if not whole:
            count = min(SAMPLE_UP_TO[0], int(np.searchsorted(np.cumsum(sizes), SAMPLE_UP_TO[1])) + 1)
            items = np.union1d(items[:count], items[np.isin(items, corpus.summary.first_of_each_form)])
        for item in np.sort(items).tolist():
            self._surveyed[item] = self._label(item, self.tallies["surveyed"])
        return whole

    def _label(self, item: int, tally: Tally) -> Example:
        def label(conversation: Conversation) -> Example:
            if not self._ahead:
                return self.labeller.label(conversation)
            # The tokenizer serves one thread at a time.
            return (self._ahead.pop(item, None) or self._thread.submit(self.labeller.label, conversation)).result()

        return label_item(self.corpus, label, item, self._settings.skip_bad_rows, tally)


class Batches:
    """The data, cut into steps: the loop's source of batches. An epoch's last step may be short."""

    def __init__(self, data: TrainingData, settings: Settings) -> None:
        self._data, self._size, self._seed = data, settings.global_batch, settings.seed
        self.steps_per_epoch = math.ceil(data.count("train") / self._size)
        self.total_steps = settings.max_steps or settings.epochs * self.steps_per_epoch
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def batch(self, step: int) -> Batch:
        """Of a step, counted from 1. In large data, all of its conversations can turn out too long."""
        epoch = (step - 1) // self.steps_per_epoch
        tally = Tally() if epoch else self._data.tallies["train"]  # count each row once
        examples = [self._data.example("train", position, tally, epoch) for position in self.positions(step)]
        if step < self.total_steps:
            self._data.prepare_ahead(self.positions(step + 1))
        return Batch(examples, step)

    def look_ahead(self, steps: int) -> Iterator[Batch]:
        """So many first steps, within the first epoch. No row is counted."""
        for step in range(1, min(steps, self.steps_per_epoch) + 1):
            yield Batch([self._data.example("train", position) for position in self.positions(step)], step)

    def whole(self, split: Split) -> Iterator[Batch]:
        """All of a split, in its own order."""
        tally = self._data.tallies[split] = Tally()
        positions = range(self._data.count(split))
        for start in positions[:: self._size]:
            yield Batch([self._data.example(split, position, tally) for position in positions[start:][: self._size]])

    def origins(self, step: int) -> list[str]:
        """Where each of the step's conversations comes from."""
        items, added = self._data.items["train"], "a replayed answer, or a row of the bundled identity set"
        return [
            place_in(*self._data.corpus.locate(int(items[position]))) if position < len(items) else added
            for position in self.positions(step)
        ]

    def progress(self) -> dict[str, Any]:
        """What was counted during training, for a checkpoint to keep."""
        return vars(self._data.tallies["train"])

    def why_done(self) -> None:
        """Data never ends a run early."""

    def scores(self, split: Split, step: int) -> dict[str, float]:
        """Data is judged by its loss alone."""
        return {}

    def close(self) -> None:
        """Nothing is under way."""

    def restore(self, progress: dict[str, Any], step: int) -> None:
        self._data.tallies["train"] = Tally.from_json(progress)

    def positions(self, step: int) -> list[int]:
        epoch, within = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, epoch_order(self._data.count("train"), self._seed, epoch)
        return self._order[within * self._size : (within + 1) * self._size].tolist()
