"""Errors that end in one message and no traceback."""

import difflib
import re
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message gives the cause and the remedy, and the command exits with 2."""


class DoesNotFit(UserError):
    """The plan says that the memory or the disk is too small."""


class BackendRefusal(UserError):
    """A backend cannot train this run. Another may."""

    _BETWEEN = " cannot train this run: "

    @classmethod
    def of(cls, backend: str, reason: str) -> "BackendRefusal":
        return cls(f"--backend {backend}{cls._BETWEEN}{reason}.")

    @property
    def reason(self) -> str:
        return str(self).partition(self._BETWEEN)[2].removesuffix(".")


class TrainingError(RuntimeError):
    """A run that started and cannot go on. The command exits with 1."""


class Stopped(KeyboardInterrupt):
    """A run that was asked to stop, and did."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or lists them all."""
    words = sorted(known)
    longer = [known_word for known_word in words if known_word.startswith(f"{word.lower()}-")]
    if len(longer) > 1:
        return f"Did you mean {' or '.join(map(repr, longer))}?"
    nearest = difflib.get_close_matches(word.lower(), words, n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(words)}."


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, so that a row or a model's answer cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
