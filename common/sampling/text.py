"""An answer's text, as its tokens come."""

from collections.abc import Sequence
from typing import Any

from .sampler import Answer

_MOST_TOKENS_OF_A_LETTER = 8


class AnswerText:
    """With its markers, which some syntaxes of calls are made of, and without its stop token or stop string."""

    def __init__(self, tokenizer: Any, stop_strings: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        self.so_far = ""  # all that `grown` has given
        self.stop_string: str | None = None  # the one that it ended at
        self._held = ""  # it may be the start of a stop string
        self._context = self._decoded = 0  # tokens. Those between the two show whether the next begins with a space.

    def grown(self, answer: Answer) -> str:
        """What is certain, of the text that has come since the last call."""
        if self.stop_string:
            return ""
        has_ended = bool(answer.stop_reason)  # read first, since another thread may be adding tokens
        self._held += self._newly_decoded(answer, has_ended)
        found = [(self._held.index(stop), stop) for stop in self._stop_strings if stop in self._held]
        if found:
            end, self.stop_string = min(found)
        elif has_ended:
            end = len(self._held)
        else:
            end = min((start_of_a_marker(self._held, stop) for stop in self._stop_strings), default=len(self._held))
        ready, self._held = self._held[:end], self._held[end:]
        self.so_far += ready
        return ready

    def _newly_decoded(self, answer: Answer, has_ended: bool) -> str:
        tokens = [token for token in answer.tokens[self._context :] if token not in answer.sampling.stop_ids]
        known = self._decoded - self._context
        before, text = self._tokenizer.decode(tokens[:known]), self._tokenizer.decode(tokens)
        may_end_inside_a_letter = text.endswith("\ufffd") and len(tokens) - known < _MOST_TOKENS_OF_A_LETTER
        if len(tokens) == known or (may_end_inside_a_letter and not has_ended):
            return ""
        self._context, self._decoded = self._decoded, self._context + len(tokens)
        return text[len(before) :]


def start_of_a_marker(text: str, marker: str) -> int:
    """From where the text's end could grow into the marker; its length, if from nowhere."""
    starts = range(max(len(text) - len(marker), 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))
