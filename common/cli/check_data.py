"""Shows what a model would be trained on, without loading its weights."""

import contextlib
import json
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from ..console import counted, notices_to_stderr, say, stdout, warn
from ..dataset.conversation import Example, TokenSequence, sequences_of
from ..dataset.order import epoch_order
from ..dataset.packing import saved_by_sharing
from ..dataset.read.sources import Split, find_sources, place_in
from ..dataset.read.writing import write_conversations
from ..dataset.splits import split_items, why_little_is_held_out
from ..dataset.training_data import Tally, label_item, nothing_to_train
from ..errors import UserError, printable
from ..families import hub
from ..settings.recipes import resolve
from ..settings.schema import SETTING_NAMES, DataSettings, Settings
from ..train.corpora import read_corpus
from ..train.data import announce_findings, following_the_data, labeller_for, with_real_base
from .flags import Parser

_DATA_SETTINGS = [name for name in SETTING_NAMES if name in DataSettings.__annotations__ and "replay" not in name]
_OF_THE_MODEL = ["model", "base_model", "from_run", "tiny", "trust_remote_code"]
_SETTINGS = [*_OF_THE_MODEL, *_DATA_SETTINGS, "batch_size", "grad_accum", "seed"]
_OF_SESSIONS = ("sessions", "failed_calls", "refusals", "stopped_calls", "interruptions", "interrupted_sessions")
_SAMPLE_ROWS = 2
_NAMES_LISTED = 8
_BAD_ROWS_LISTED = 20
_STEPS_FOR_SHARING = 50
_SHOWN_CHARACTERS = 400  # of each end of a long span


def main(argv: list[str], description: str) -> None:
    parser = Parser("zen-trainer check-data", description, usage="%(prog)s FILE... [options]")
    parser.add_argument("files", nargs="*", metavar="FILE", help="file, folder, glob or hub data set")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--dump", action="store_true", help="print each token sequence as a JSON line")
    parser.add_argument("--write", type=Path, metavar="FILE.jsonl", help="save the kept rows, cleaned, as messages")
    parser.add_argument("--overwrite", action="store_true", help="replace the file of --write, if it exists")
    parser.add_settings(_SETTINGS)
    flags = parser.typed(argv)
    as_json, dump = flags.pop("json", False), flags.pop("dump", False)
    target, overwrite = flags.pop("write", None), flags.pop("overwrite", False)
    target = target and target.expanduser()
    if overwrite and not target:
        parser.error("--overwrite has no effect without --write")
    if as_json and dump:
        parser.error("choose one of --json and --dump")
    if files := [*flags.pop("files", []), *flags.pop("data", [])]:
        flags["data"] = files
    settings = resolve({}, flags)
    if not settings.data:
        parser.error("name the data to check")
    notices = notices_to_stderr if as_json or dump else contextlib.nullcontext
    with notices():
        if target:
            _refuse_to_replace(target, settings, overwrite)
        check = DataCheck(settings)
    if dump:
        check.dump()
    elif as_json:
        print(json.dumps(check.figures(), indent=2))
    else:
        check.show()
    if target:
        with notices():
            check.write(target)


def _refuse_to_replace(target: Path, settings: Settings, overwrite: bool) -> None:
    if target.suffix.lower() != ".jsonl" or target.is_dir():
        raise UserError(f"--write takes a file whose name ends in .jsonl, not {target}.")
    if target.exists() and any(source.path.samefile(target) for source in find_sources(settings.data)):
        raise UserError(f"--write would replace {target}, which is part of the data. Name another file.")
    if (target.exists() or target.is_symlink()) and not overwrite:
        raise UserError(f"{target} exists. Name another file, or replace it with --overwrite.")


class DataCheck:
    """One pass over every row, holding none of them."""

    def __init__(self, settings: Settings) -> None:
        settings = with_real_base(settings)
        self._corpus = read_corpus(settings)
        announce_findings(self._corpus, settings)
        config = hub.load_config(settings.base_model, settings.trust_remote_code)
        settings = following_the_data(settings, self._corpus, config)
        self._settings, self._labeller = labeller_for(settings, self._corpus, config)
        self._tally = Tally()
        self._lengths: Counter[int] = Counter()  # sequences, by the power of two that holds them
        self._kept = np.zeros(len(self._corpus.contents), dtype=np.bool_)

    def dump(self) -> None:
        for item, example in self._examples():
            sides = ["chosen"] * (len(example.sequences) - example.rejected) + ["rejected"] * example.rejected
            for sequence, name in zip(example.sequences, sides, strict=True):
                ids = {"input_ids": sequence.input_ids.tolist(), "labels": sequence.labels.tolist()}
                side = {"side": name} if example.rejected else {}
                sys.stdout.write(json.dumps({"row": self._corpus.row(item), **side, **ids}) + "\n")
        for reason, count in (self._corpus.dropped + self._tally.dropped).items():
            warn(f"{counted(count, 'row')} dropped: {reason}")
        if advice := self._tally.length_advice(self._settings.max_seq_length):
            warn(advice)

    def figures(self) -> dict[str, Any]:
        for _, example in self._examples():
            self._lengths.update(_next_power_of_two(len(sequence)) for sequence in example.sequences)
        corpus, tally = self._corpus, self._tally
        usable: dict[Split, Any] = {split: items[self._kept[items]] for split, items in corpus.splits.items()}
        splits = split_items(corpus, usable, self._settings)
        counts = {split: len(items) for split, items in splits.items()}
        summary = corpus.summary
        dropped = corpus.dropped + tally.dropped
        bad_rows = [*islice(corpus.bad_rows(), _BAD_ROWS_LISTED), *tally.bad_rows][:_BAD_ROWS_LISTED]
        return {
            "rows": corpus.rows,
            "conversations": corpus.rows - dropped.total(),
            "dropped": dict(dropped),
            "turns": tally.totals["turns"],
            "tool_calls": tally.totals["tool_calls"],
            "pairs": tally.totals["pairs"],
            **{name: summary.sessions[name] for name in _OF_SESSIONS},
            "models": dict(summary.agents_models.most_common()),
            "projects": dict(summary.projects.most_common()),
            "dates": summary.dates,
            "secrets": dict(summary.secrets),
            "personal_data": dict(summary.personal_data),
            "tokens": tally.totals["tokens"],
            "supervised_tokens": tally.totals["supervised_tokens"],
            "sequences": self._lengths.total(),
            "shapes": dict(summary.shapes),
            "unread_columns": corpus.unread_columns,
            "notes": dict(corpus.notes + tally.notes),
            "splits": counts,
            "validation_advice": why_little_is_held_out(corpus, counts, self._settings),
            "duplicates": int(self._kept.sum()) - len(np.unique(corpus.contents[self._kept])),
            "overlap": sum(count for reason, count in dropped.items() if reason.startswith("also in")),
            "saved_by_sharing": round(saved_by_sharing(self._first_steps(splits["train"])), 4),
            "sequences_up_to_length": dict(sorted(self._lengths.items())),
            "length_advice": tally.length_advice(self._settings.max_seq_length),
            "first_bad_rows": [{key: row[key] for key in ("file", "line", "reason")} for row in bad_rows],
        }

    def show(self) -> None:
        figures = self.figures()
        _show_figures(figures, self._settings.global_batch)
        has_colour = stdout.color_system and not stdout.no_color
        marked = "green" if has_colour else "between ⟦ and ⟧"
        for item in np.flatnonzero(self._kept)[:_SAMPLE_ROWS].tolist():
            file, line = self._corpus.locate(item)
            example = self._labeller.label(self._corpus.conversation(item))
            sequences = example.sequences[: len(example.sequences) - example.rejected]
            which = f", the first of {len(sequences)} sequences" if len(sequences) > 1 else ""
            say(f"\n{place_in(file, line)}{which}; trained text is {marked}:")
            stdout.print(self._coloured(sequences[0], brackets=not has_colour))
            if example.rejected:
                say("Its rejected side:")
                stdout.print(self._coloured(example.sequences[len(sequences)], brackets=not has_colour))

    def write(self, target: Path) -> None:
        """Writes the kept rows. Call it after `dump`, `figures` or `show`, which find them."""
        items = np.flatnonzero(self._kept).tolist()
        try:
            rows = write_conversations(target, map(self._corpus.conversation, items), self._corpus.is_private)
        except OSError as error:
            raise UserError(f"Cannot write {target}: {error.strerror}. Check --write.") from error
        template = self._settings.chat_template
        remark = f" Train them with --chat-template {template}, as here." if template else ""
        say(f"Wrote {counted(rows, 'row')} to {target}.{remark}")

    def _examples(self) -> Iterator[tuple[int, Example]]:
        corpus, settings = self._corpus, self._settings
        for item in map(int, np.sort(np.concatenate(list(corpus.splits.values())))):
            example = label_item(corpus, self._labeller.label, item, settings.skip_bad_rows, self._tally)
            del self._tally.bad_rows[_BAD_ROWS_LISTED:]
            self._kept[item] = bool(example.sequences)
            yield item, example
        if not self._kept.any():
            raise nothing_to_train(corpus, self._tally, settings.max_seq_length)

    def _first_steps(self, items: Any) -> Iterator[list[TokenSequence]]:
        size, shuffled = self._settings.global_batch, items[epoch_order(len(items), self._settings.seed, 0)]
        for start in range(0, len(items), size)[:_STEPS_FOR_SHARING]:
            conversations = map(self._corpus.conversation, shuffled[start : start + size].tolist())
            yield sequences_of(map(self._labeller.label, conversations))

    def _coloured(self, sequence: TokenSequence, brackets: bool) -> Text:
        text = Text()
        pairs = zip(sequence.trained.tolist(), sequence.input_ids.tolist(), strict=True)
        for trained, span in groupby(pairs, key=lambda pair: pair[0]):
            words = printable(self._labeller.tokenizer.decode([token for _, token in span]))
            if (hidden := len(words) - 2 * _SHOWN_CHARACTERS) > 100:
                words = f"{words[:_SHOWN_CHARACTERS]} [{hidden:,} more characters] {words[-_SHOWN_CHARACTERS:]}"
            text.append(f"⟦{words}⟧" if trained and brackets else words, style="bold green" if trained else "dim")
        return text


def _next_power_of_two(number: int) -> int:
    return 2 ** (number - 1).bit_length()


def _show_figures(figures: dict[str, Any], global_batch: int) -> None:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)

    say(f"Rows           {figures['rows']:,} ({listed(figures['shapes'])})")
    say(f"Conversations  {figures['conversations']:,} kept ({listed(figures['splits'])})")
    say(f"Turns          {figures['turns']:,} trained, with {counted(figures['tool_calls'], 'tool call')}")
    if figures["sessions"]:
        calls = listed(
            {"failed": figures["failed_calls"], "refused": figures["refusals"], "stopped": figures["stopped_calls"]}
        )
        calls = f"{calls}. Those that only failed are trained" if calls else "none failed"
        dates = f", from {' to '.join(figures['dates'])}" if figures["dates"] else ""
        say(f"Sessions       {figures['sessions']:,}, {figures['interrupted_sessions']:,} of them interrupted{dates}")
        say(f"Calls          {calls}")
    for title in ("models", "projects"):
        if names := figures[title]:
            more = f", and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else ""
            say(f"{title.title():15}{listed(dict(islice(names.items(), _NAMES_LISTED)))}{more}")
    if figures["pairs"]:
        say(f"Pairs          {figures['pairs']:,}, for DPO")
    for reason, count in figures["dropped"].items():
        say(f"Dropped        {count:,} {reason}")
    for row in figures["first_bad_rows"]:
        say(f"               {row['file']}, line {row['line']}: {row['reason']}")
    for note, count in figures["notes"].items():
        say(f"Note           {count:,} {note}")
    sequences = counted(figures["sequences"], "sequence")
    say(f"Tokens         {figures['tokens']:,} in {sequences}, {figures['supervised_tokens']:,} of them trained")
    say(f"Duplicates     {figures['duplicates']:,} among the kept conversations")
    say(f"Overlap        {figures['overlap']:,} rows also stand in a held-out file, and are not trained on")
    say(f"Sharing        saves {figures['saved_by_sharing']:.0%} of the tokens, at {global_batch} conversations a step")

    histogram = Table("Tokens up to", "Sequences", "", box=None, pad_edge=False)
    most = max(figures["sequences_up_to_length"].values())
    for length, count in figures["sequences_up_to_length"].items():
        histogram.add_row(f"{length:,}", f"{count:,}", "#" * max(round(40 * count / most), 1))
    say("")
    stdout.print(histogram)
    if figures["validation_advice"]:
        say(figures["validation_advice"])
    if figures["length_advice"]:
        warn(figures["length_advice"])
