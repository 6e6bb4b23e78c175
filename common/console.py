"""Terminal output. Markup is off, since paths and rows often hold square brackets."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from datetime import timedelta
from typing import TextIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from .errors import printable

T = TypeVar("T")
_SECONDS_BETWEEN_LINES = 10

stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    """A line on standard output."""
    stdout.print(printable(message))


def warn(message: str) -> None:
    """A warning on standard error."""
    stderr.print(f"Warning: {printable(message)}", style="yellow")


def silence() -> None:
    """For all ranks but the first, which would only repeat it."""
    stdout.quiet = stderr.quiet = True


def counted(count: int, noun: str) -> str:
    """As in '1 row' and '2,000 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress(total: int, noun: str = "done") -> Iterator[Callable[..., None]]:
    """A terminal shows a bar, and a log gets a line now and then.

    Gives a function to call with how many are done and, where others are under way, with the share of all the work.
    """
    started = said = time.monotonic()
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=stdout, transient=True, disable=not stdout.is_terminal) as bar:
        task = bar.add_task(f"0 of {total:,} {noun}", total=1)

        def update(done: int, share: float | None = None) -> None:
            nonlocal said
            share = done / total if share is None else share
            if not share:
                return
            now = time.monotonic()
            left = timedelta(seconds=round((now - started) * (1 - share) / share))
            line = f"{done:,} of {total:,} {noun}, {left} left"
            bar.update(task, completed=share, description=line)
            if bar.disable and now - said > _SECONDS_BETWEEN_LINES:
                said = now
                say(f"  {line}")

        yield update


def with_progress(items: Sequence[T], size: int = 1, noun: str = "done") -> Iterator[Sequence[T]]:
    """In slices of that size."""
    with progress(len(items), noun) as update:
        for start in range(0, len(items), size):
            update(start)
            yield items[start : start + size]


def in_batches(items: Sequence[T], size: int, task: str) -> Iterator[Sequence[T]]:
    """Says what is being done, and how far it is."""
    if items:
        say(f"{task} ({len(items):,}).")
    return with_progress(items, size)


def notices_to_stderr() -> AbstractContextManager[TextIO]:
    """For commands whose standard output is read by a program."""
    return redirect_stdout(sys.stderr)
