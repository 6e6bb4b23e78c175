"""CSV and TSV, as people type them and spreadsheets save them."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from ..conversation import BadRow

_HEADER_SEARCH_LINES = 30
_QUOTING_SEARCH_LINES = 1000
_FENCE = "```"
_QUOTED_CELL_WITH_A_QUOTE = re.compile(r'(?:^|\t)"[^\t"]*""[^\t]*"(?:\t|\r?$)')


def column_name(header: str) -> str:
    """The one spelling of a header or a key."""
    return header.strip().lower().replace(" ", "_")


def table_rows(
    lines: Iterator[str], path: Path, delimiters: str, known_columns: Collection[str], warn: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    """Each row with its line. `known_columns` tell the header from a title above it."""
    top = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not "".join(top).strip():
        return
    skipped, delimiter = _find_header(top, path, delimiters, known_columns)
    is_spaced = f"{delimiter} " in top[skipped]  # typed by hand, as "question, answer"
    remaining = _Lines(itertools.chain(top[skipped:], lines), skipped)
    reader = csv.reader(remaining, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)

    def next_cells(line: int) -> list[str]:
        try:
            return next(reader)
        except csv.Error as error:
            # A stray quote swallows the lines after it, so skipping "the row" would lose them uncounted.
            raise UserError(f"{path}, line {line}: broken quotes. Write a quote in a cell twice.") from error

    header = [column_name(cell) for cell in next_cells(skipped + 1)]
    if repeated := [name for name in header if name in known_columns and header.count(name) > 1]:
        raise UserError(f"{path}, line {skipped + 1}: two columns are called {repeated[0]!r}. Rename one.")
    named = max(number for number, name in enumerate(header, 1) if name)
    keys = [name or f"unnamed_column_{number}" for number, name in enumerate(header[:named], 1)]
    keys[0] = header[0]  # without a name, it is the index that pandas writes
    may_be_plain = delimiter == "\t" and not _was_written_with_quoting(top[skipped], remaining)
    is_fenced = any(line.startswith(_FENCE) for line in top[:skipped])  # as a chat gives a table
    while (text := remaining.peek()) and not (is_fenced and text.strip() == _FENCE):
        line = remaining.count + 1
        if may_be_plain and _has_quotes_as_text(remaining, len(header)):
            cells = _plain_cells(next(remaining))
            if _leaves_a_quote_open(text) and '"' in remaining.peek(skip_blank=True):
                warn(f"{path}: a quote that its line does not close is read as text, since the next line is a row too.")
        else:
            cells = next_cells(line)
        if not any(cell.strip() for cell in cells) or [column_name(cell) for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[named:]):
            cause = f"{len(cells)} cells under {named} columns, so one stands under no name"
            bad = BadRow(f"{cause}; quote cells that hold {delimiter!r}")
            bad.unparsed = cells
            yield line, bad
        else:
            yield line, dict(zip(keys, cells, strict=False))
    for text in remaining:
        if text.strip() not in ("", _FENCE):
            yield remaining.count, BadRow("it stands below the fence that ends the table, so remove it")


class _Lines(Iterator[str]):
    """Counts the lines that were taken, and shows those to come."""

    def __init__(self, lines: Iterator[str], count: int) -> None:
        self._lines, self.count = lines, count
        self._ahead: deque[str] = deque()

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else next(self._lines)
        self.count += 1
        return line

    def peek(self, after: int = 0, skip_blank: bool = False) -> str:
        """A line to come, `after` so many others. Empty at the end of the file."""
        for place in itertools.count(after):
            missing = max(place + 1 - len(self._ahead), 0)
            self._ahead.extend(itertools.islice(self._lines, missing))
            if place >= len(self._ahead):
                break
            if self._ahead[place].strip() or not skip_blank:
                return self._ahead[place]
        return ""


def _was_written_with_quoting(header: str, lines: _Lines) -> bool:
    ahead = map(lines.peek, range(_QUOTING_SEARCH_LINES))
    return header.startswith('"') or any(map(_QUOTED_CELL_WITH_A_QUOTE.search, ahead))


def _has_quotes_as_text(lines: _Lines, columns: int) -> bool:
    """Whether the next line is plain TSV, which has no quoting: a whole row as it stands, before another."""
    line = lines.peek()
    if '"' not in line or len(_plain_cells(line)) != columns:
        return False
    if not _leaves_a_quote_open(line):
        try:
            return len(next(csv.reader([line], delimiter="\t", strict=True))) < columns
        except csv.Error:
            return True
    following = lines.peek(1, skip_blank=True)
    return not following or (len(_plain_cells(following)) == columns and not following.startswith("\t"))


def _leaves_a_quote_open(line: str) -> bool:
    return len(list(csv.reader([line, "\n"], delimiter="\t"))) == 1


def _plain_cells(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _find_header(top: list[str], path: Path, delimiters: str, known_columns: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names; the earliest of equals."""

    def known(candidate: tuple[int, str]) -> int:
        number, delimiter = candidate
        cells = next(csv.reader([top[number]], delimiter=delimiter), [])
        return len({column_name(cell) for cell in cells}.intersection(known_columns))

    best = max(itertools.product(range(len(top)), delimiters), key=known)
    if not known(best):
        first = next(line.strip() for line in top if line.strip())
        raise UserError(
            f"{path} has no header with a known column; it begins {first[:80]!r}. "
            "Add a header such as 'instruction,output', or map yours: --column instruction=NAME --column output=NAME"
        )
    return best
