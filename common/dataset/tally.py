"""Counts what tokenizing conversations gave and lost."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from .conversation import Example

# Below this share of lost turns, a longer limit is rarely worth its memory.
_MUCH_IS_LOST = 0.05
_KEPT_SHARE = 0.95


@dataclass
class Tally:
    totals: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    turn_lengths: Counter[int] = field(default_factory=Counter)
    bad_rows: list[dict[str, Any]] = field(default_factory=list)

    def add(self, example: Example) -> None:
        self.totals["tokenized"] += 1
        self.totals["tokens"] += sum(map(len, example.sequences))
        self.totals["supervised_tokens"] += sum(sequence.supervised_tokens for sequence in example.sequences)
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
