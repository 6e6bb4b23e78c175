"""One pass over all of a run's files, which tells rows from logs.

`files.py` gives a file's rows. A plain row becomes a conversation here, by `shapes.py`, and a log goes to
`sessions.py`. Both end in `indexing.py`, or if they are malformed in `bad_rows.py`.
"""

import itertools
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ...errors import UserError
from ..conversation import BadRow
from . import shapes
from .bad_rows import cause_of, refuse_row
from .dialects import in_plain_form, with_real_calls
from .files import TABLES, TEXT_FILES, CutShort, Rows, container_of, read_rows
from .indexing import MAX_TRACKED, IndexWriter, Summary
from .logs import format_of_events, format_of_row, is_side_file
from .logs.reading import Place
from .pairs import PAIR_FIELDS, is_pair, read_pair, without_answers
from .sessions import SessionReader
from .sources import Source
from .spool import Spool
from .where import NOT_SELECTED, Where

_BESIDE = "files beside the logs left out, such as notes and stored tool output"
_BEING_WRITTEN = "files whose end is left out, as they are still being written"
_ROWS_TO_RECOGNIZE = 30


def scan(writer: IndexWriter) -> Summary:
    """Reads all of the writer's sources into it."""
    try:
        with closing(Spool()) as spool:
            _Scan(writer, spool).run()
    except sqlite3.OperationalError as error:
        message = f"Cannot gather the sessions on disk ({error}). Make room, or name a folder in TMPDIR."
        raise UserError(message) from error
    return writer.finish()


def holds_logs(sources: Sequence[Source]) -> bool:
    """Whether any of these files is an agent's log."""
    for source in sources:
        if container_of(source.path) in TEXT_FILES + TABLES or is_side_file(source.path):
            continue
        try:
            first = [row for _, row in _first_rows(read_rows(source.path, (), lambda _: None))]
        except UserError:
            continue  # it is reported when its turn comes
        if format_of_events(first) or any(map(format_of_row, first)):
            return True
    return False


class _Scan:
    def __init__(self, writer: IndexWriter, spool: Spool) -> None:
        self._writer = writer
        self._summary = writer.summary
        self._mapped = shapes.parse_columns(writer.settings.column)
        self._where = Where(writer.settings.where)
        self._sessions = SessionReader(writer, self._where, spool)
        self._logs_found: dict[int | None, bool] = {}

    def run(self) -> None:
        for file, source in enumerate(self._writer.sources):
            if self._is_beside_the_logs(source):
                self._summary.notes[_BESIDE] += 1
            else:
                self._read_file(file, source)
        self._sessions.read_gathered()

    def _has_logs(self, value: int | None = None) -> bool:
        """Whether the files of that --data value, or of any, hold a log."""
        if value not in self._logs_found:
            sources = [source for source in self._writer.sources if value is None or source.value == value]
            self._logs_found[value] = holds_logs(sources)
        return self._logs_found[value]

    def _is_beside_the_logs(self, source: Source) -> bool:
        if is_side_file(source.path):
            return self._has_logs()
        return source.is_found and container_of(source.path) in TEXT_FILES and self._has_logs(source.value)

    def _read_file(self, file: int, source: Source) -> None:
        known_columns = shapes.FIELDS | PAIR_FIELDS | set(self._mapped.values())
        rows = read_rows(source.path, known_columns, self._summary.warn)
        is_plain = False  # rows that were prepared for training, of which none may be missing
        try:
            numbered = _first_rows(rows)
            first = [row for _, row in numbered]
            rows = itertools.chain(numbered, rows)
            if log := format_of_events(first):
                self._sessions.read_events(log, file, self._whole_rows(rows))
            elif any(map(format_of_row, first)):
                self._read_rows(file, self._whole_rows(rows))
            else:
                is_plain = not all(isinstance(row, BadRow) for row in first)
                if not self._passes_over(source, first):
                    self._read_rows(file, rows)
        except CutShort:
            if is_plain or not self._has_logs():
                raise
            self._summary.notes[_BEING_WRITTEN] += 1

    def _passes_over(self, source: Source, first: list[Any]) -> bool:
        """Whether to count the file and skip it: among logs, one that has only begun or holds no conversation."""
        has_only_begun = all(isinstance(row, BadRow) and row.is_cut_short for row in first)
        if has_only_begun and self._has_logs():
            self._summary.notes[_BEING_WRITTEN] += 1
            return True
        is_data = any(isinstance(row, BadRow) or shapes.is_conversation(row, self._mapped) for row in first)
        if is_data or not (source.is_found and self._has_logs(source.value)):
            return False
        self._summary.notes[_BESIDE] += 1
        if len(first) > 1 and container_of(source.path) != ".json":  # as the log of an unknown agent would be
            self._summary.warn(f"{source.path} is no log that can be read. To read its rows, give it to --data itself.")
        return True

    def _whole_rows(self, rows: Rows) -> Rows:
        """Leaves out an unfinished last row, since a log may end anywhere."""
        try:
            for line, row in rows:
                if isinstance(row, BadRow) and row.is_cut_short:
                    self._summary.notes[_BEING_WRITTEN] += 1
                else:
                    yield line, row
        except CutShort:
            self._summary.notes[_BEING_WRITTEN] += 1

    def _read_rows(self, file: int, rows: Rows) -> None:
        """Reads rows that each hold a conversation, or a whole log."""
        for line, raw in rows:
            place = Place(file, line)
            if isinstance(raw, dict) and len(self._writer.columns) < MAX_TRACKED:
                self._writer.columns.update(raw)
            if log := format_of_row(raw):
                self._sessions.read_row(log, raw, place)
                continue
            try:
                self._read_plain_row(raw, place)
            except (BadRow, RecursionError) as error:
                refuse_row(self._writer, place, raw, cause_of(error), is_log=self._has_logs())

    def _read_plain_row(self, raw: Any, place: Place) -> None:
        writer = self._writer
        if isinstance(raw, BadRow):
            raise raw
        if self._where.columns and not self._where.selects(shapes.named_fields(raw, {})):
            writer.drop(NOT_SELECTED)
            return
        row = shapes.named_fields(raw, self._mapped)
        if not writer.as_format_1:
            row = in_plain_form(row)
        if shapes.label_of(row) is False:
            writer.drop("labelled as a bad answer")
            return
        if is_pair(row):
            shape, conversation = "preference pairs", read_pair(row)
            self._note_unread(without_answers(row), shape)
        else:
            shape, conversation = shapes.read_conversation(row)
            self._note_unread(row, shape)
        if not writer.as_format_1:
            conversation = with_real_calls(conversation)
        writer.add_row(shape, conversation, place, row.get("model"), row.get("task_digest"))

    def _note_unread(self, row: shapes.Row, shape: str) -> None:
        unread = self._writer.unread_columns
        for key in shapes.unread_keys(row, shape):
            if key in unread or len(unread) >= MAX_TRACKED:
                continue
            unread.add(key)
            if rival := shapes.rival_of(key, row):
                warning = f"The column {key!r} is not read, since {rival!r} is. --column {rival}={key} takes it."
                self._summary.warn(warning)


def _first_rows(rows: Rows) -> list[tuple[int, Any]]:
    """Takes enough rows to tell a log by. One with a whole conversation settles it, and may be large."""
    first = []
    for line, row in itertools.islice(rows, _ROWS_TO_RECOGNIZE):
        first.append((line, row))
        is_plain = isinstance(row, dict) and ("messages" in row or "text" in row)
        if is_plain or format_of_row(row):
            break
    return first
