"""Tells the user what became of the data before training starts."""

from ..config import Settings
from ..console import counted, say, warn
from .labels import WITH_REASONING
from .training_data import TrainingData

_COLUMNS_NAMED = 12


def announce(data: TrainingData, settings: Settings) -> None:
    summary = data.summary()
    if settings.data:
        shapes = ", ".join(data.corpus.shapes)
        say(f"Read {counted(summary['rows'], 'row')} ({shapes}), and kept {summary['conversations']:,}.")
        announce_unread(data.corpus.unread_columns)
    say(
        "Conversations: "
        + ", ".join(f"{summary[s]:,} {s}" for s in ("train", "validation", "test") if summary[s])
        + "."
    )
    if not data.is_whole:
        say(f"Tokenized a sample of {summary['tokenized']:,}. The rest is tokenized, and counted, as its step comes.")
    announce_losses(data, settings)
    if not summary["validation"] and settings.val_split != 0:
        say("Too few distinct conversations to hold any out, so there will be no validation loss.")
    if settings.stage == "thinking" and WITH_REASONING not in summary["notes"]:
        warn("--stage thinking trains reasoning, and no kept row has any. Only answers will be trained.")


def announce_unread(columns: list[str]) -> None:
    if columns:
        more = f" and {len(columns) - _COLUMNS_NAMED:,} more" if len(columns) > _COLUMNS_NAMED else ""
        say(f"Columns that are not read: {', '.join(columns[:_COLUMNS_NAMED])}{more}. --column FIELD=COLUMN reads one.")


def announce_losses(data: TrainingData, settings: Settings) -> None:
    summary = data.summary()
    for reason, count in summary["dropped"].items():
        say(f"  {counted(count, 'row')} dropped: {reason}")
    for note, count in summary["notes"].items():
        say(f"  {note}: {count:,}")
    if advice := data.tally.length_advice(settings.max_seq_length):
        warn(advice)
