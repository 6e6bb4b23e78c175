"""Guesses at an answer's next tokens, from the answers so far. An agent's calls are mostly the same few words.

A pass checks a whole draft at once. Each token is still drawn from the model, so a draft changes only the time.
"""

from collections.abc import Sequence
from typing import NamedTuple

_CONTEXT_LENGTHS = (4, 2, 1)
_LEAST_CHANCE = 0.6  # below it, a drafted token costs a CPU more than it saves
_LONGEST_DRAFT, _MOST_CONTEXTS = 24, 50_000
_REMEMBERED = 32  # sightings of a context, so that the guesses follow a model that is learning


class _Guess(NamedTuple):
    token: int
    hits: float
    sightings: float

    @property
    def chance(self) -> float:
        return self.hits / (self.sightings + 1)


class Drafts:
    """For each run of a few tokens, the token that most often came next."""

    def __init__(self) -> None:
        self._guesses: dict[tuple[int, ...], _Guess] = {}

    def learn(self, before: Sequence[int], token: int) -> None:
        for length in _CONTEXT_LENGTHS:
            context = tuple(before[-length:])
            guess, hits, sightings = self._guesses.pop(context, (token, 0, 0))
            kept = min(_REMEMBERED / (sightings + 1), 1)
            hits, sightings = kept * hits + (token == guess), kept * sightings + 1
            is_still_best = 2 * hits >= sightings
            self._guesses[context] = _Guess(guess, hits, sightings) if is_still_best else _Guess(token, 1, 2)
            if len(self._guesses) > _MOST_CONTEXTS:
                del self._guesses[next(iter(self._guesses))]

    def after(self, before: Sequence[int], most: int, stop_ids: Sequence[int]) -> list[int]:
        tokens, chance = list(before), 1.0
        for _ in range(min(most, _LONGEST_DRAFT)):
            found = (self._guesses.get(tuple(tokens[-length:])) for length in _CONTEXT_LENGTHS)
            best = max(filter(None, found), key=lambda guess: guess.chance, default=None)
            if best is None or best.token in stop_ids or (chance := chance * best.chance) < _LEAST_CHANCE:
                break
            tokens.append(best.token)
        return tokens[len(before) :]


def last_tokens(prompt: list[int], answer: list[int]) -> list[int]:
    """As many as a guess looks at."""
    return (prompt[-_CONTEXT_LENGTHS[0] :] + answer[-_CONTEXT_LENGTHS[0] :])[-_CONTEXT_LENGTHS[0] :]
