"""A conversation's turns, each as a server sees it, and the token sequences that they become.

Text that the prompts share is tokenized once.
"""

import itertools
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..conversation import BadRow, Message, TokenSequence
from .template import OTHER_TEMPLATE, QUOTE, THINK_TAGS, ChatTemplate, Encoder, Tools

_WINDOWED_FROM_TURNS = 5
_EMPTY_REASONING = re.compile(r"\A\s*<think>\s*</think>\s*")
_END_OF_HISTORY = f"Zq{QUOTE}End"  # no valid text holds it
_SHARED_FROM_TOKENS = 256


class Turn(NamedTuple):
    """An assistant's turn."""

    prompt: str
    answer: str  # ends in the stop token


class _Edit(NamedTuple):
    """A turn, with its prompt given by how it differs from the prompt before."""

    kept: int  # characters
    added: str
    answer: str


def serving_turns(
    template: ChatTemplate, messages: list[Message], tools: Tools, wanted: Sequence[int]
) -> Iterator[Turn]:
    """The turns of the assistant messages at the `wanted` positions, one at a time."""
    edits = _edits(template, messages, tools) if len(wanted) >= _WINDOWED_FROM_TURNS else None
    if edits is None:
        yield from (last_turn(template, messages[: position + 1], tools) for position in wanted)
        return
    prompt = ""
    wanted_positions = set(wanted)
    for position, (kept, added, answer) in edits.items():
        prompt = prompt[:kept] + added
        if position in wanted_positions:
            yield Turn(prompt, answer)


def _edits(template: ChatTemplate, messages: list[Message], tools: Tools) -> dict[int, _Edit] | None:
    """All turns in linear time, or None where the template needs the whole history for each.

    A turn is rendered after only the conversation's opening and a window: the turn before it or, after a new request,
    the whole request before, whose reasoning many templates then drop. Renderings of the whole history must agree at
    doubling lengths, at the first turn of each kind, and at the end.
    """
    positions = [position for position, message in enumerate(messages) if position and message["role"] == "assistant"]
    opening = messages[: positions[0]]
    request_start = positions[0]
    kinds = set()
    try:
        prompt, answer = last_turn(template, messages[: positions[0] + 1], tools)
        edits = {positions[0]: _Edit(0, prompt, answer)}
        for count, (previous, position) in enumerate(itertools.pairwise(positions), 1):
            roles = frozenset(message["role"] for message in messages[previous + 1 : position])
            start = previous
            if "user" in roles:
                start, request_start = request_start, position
            thought = "reasoning" in messages[previous]
            before = template.render(opening + messages[start:previous], tools, prompt=True, thinking=thought)
            after, answer = last_turn(template, opening + messages[start : position + 1], tools)
            common = common_length(before, after)
            if not prompt.endswith(before[common:]):
                return None
            edit = edits[position] = _Edit(len(prompt) - len(before) + common, after[common:], answer)
            prompt = prompt[: edit.kept] + edit.added
            kind = roles, *(key in messages[n] for n in (previous, position) for key in ("reasoning", "tool_calls"))
            is_a_power_of_two = count.bit_count() == 1
            is_checked = is_a_power_of_two or kind not in kinds or position == positions[-1]
            kinds.add(kind)
            if is_checked and (prompt, answer) != last_turn(template, messages[: position + 1], tools):
                return None
    except BadRow:
        return None  # it may be the window that the template refuses; the real history decides
    return edits


def common_length(first: str, second: str) -> int:
    """The length of two texts' common prefix, by bisection: comparing slices is far quicker than a loop."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def last_turn(template: ChatTemplate, messages: list[Message], tools: Tools) -> Turn:
    """The turn of the last message, rendered after all the others."""
    *history, message = messages
    thinking = "reasoning" in message
    prompt = template.render(history, tools, prompt=True, thinking=thinking)
    whole = template.render(messages, tools, thinking=thinking)
    answer = whole[len(prompt) :] if whole.startswith(prompt) else _answer_after_other_text(template, messages, tools)
    if thinking and template.prints_reasoning_only_with_calls and "tool_calls" not in message:
        answer = answer.replace(THINK_TAGS[1], message["reasoning"] + THINK_TAGS[1], 1)
    if not (thinking or template.options.get("enable_thinking") or template.opens_every_turn_with_reasoning):
        # One revision of Qwen3-2507 prints this in a last turn, though that model never writes it.
        answer = _EMPTY_REASONING.sub("", answer)
    return Turn(prompt, template.until_stop(answer, "tool_calls" in message))


def _answer_after_other_text(template: ChatTemplate, messages: list[Message], tools: Tools) -> str:
    """The last answer, where it is printed after other text than its prompt. Compares what follows the history."""
    *earlier, latest, message = messages
    history: list[Message] = [*earlier, {**latest, "content": latest["content"] + _END_OF_HISTORY}]
    thinking = "reasoning" in message

    def after_history(*turn: Message) -> str:
        text = template.render([*history, *turn], tools, prompt=not turn, thinking=thinking)
        _, found, rest = text.partition(_END_OF_HISTORY)
        if not found:
            raise _not_a_continuation()
        return rest

    cue, whole = after_history(), after_history(message)
    if whole.startswith(cue):
        return whole[len(cue) :]
    # The prompt holds more than a finished turn does, such as an open <think>. A stand-in shows where the turn begins.
    stand_in: Message = {"role": "assistant", "content": "ZqAnswered"}
    if thinking:
        stand_in["reasoning"] = "ZqReasoned"
    lead = re.split("ZqAnswered|ZqReasoned", after_history(stand_in))[0]
    start = common_length(lead, whole)
    opens_reasoning = cue.rstrip().endswith("<think>")
    header = re.sub(r"\s|</?think>", "", lead)
    begins_alike = not lead[start:].strip() and re.sub(r"\s", "", cue).startswith(header)
    if not begins_alike or (thinking and not opens_reasoning):
        raise _not_a_continuation()
    return ("\n</think>\n\n" if opens_reasoning and not thinking else "") + whole[start:]


def _not_a_continuation() -> BadRow:
    return BadRow(f"the chat template prints this turn in a way that does not follow its prompt; {OTHER_TEMPLATE}")


class SequenceBuilder:
    """A turn joins the sequence before it when its prompt's ids extend that sequence; else it starts one."""

    def __init__(self, encoder: Encoder, max_length: int) -> None:
        self._encoder, self._max_length = encoder, max_length
        self._text = ""  # of the sequence that is being built
        self._ids = array("i")
        self._trained = bytearray()  # for each id, 1 if it is trained
        self._can_extend = False
        self._fitting = 0  # the length up to the last turn that fits
        self._anchors = [(0, 0)]  # characters and tokens, up to places from which tokenizing can go on
        self._too_long = "", 0.0  # a beginning that cannot fit, and its tokens for each character
        self._sequences: list[TokenSequence] = []
        self._branches: list[tuple[int, NDArray[np.int32], NDArray[np.bool_]]] = []  # each after so many of the ids

    def add(self, turn: Turn) -> int:
        """Adds a turn, and returns the tokens that it needs: an estimate, if far past the limit."""
        prompt, answer = turn
        if estimate := self._estimate_past_the_limit(prompt + answer):
            return estimate
        is_joined = self._can_extend and prompt.startswith(self._text) and self._append(prompt[len(self._text) :])
        if not is_joined:
            shared = bisect_right(self._anchors, common_length(self._text, prompt), key=lambda anchor: anchor[0])
            self._go_back(shared)
            if not self._append(prompt[len(self._text) :]):
                self._go_back(1)
                self._append(prompt)
        ids, self._can_extend = self._encoder.encode_after(prompt, answer)
        self._text += answer
        self._ids.extend(ids)
        self._trained += b"\1" * len(ids)
        if len(self._ids) <= self._max_length:
            self._fitting = len(self._ids)
        return len(self._ids)

    def finish(self) -> list[TokenSequence]:
        self._go_back(1)
        return self._sequences

    def _append(self, context: str) -> bool:
        """Adds untrained text. False, with nothing added, if its tokens would merge with those before."""
        ids, is_seamless = self._encoder.encode_after(self._text, context)
        if is_seamless:
            for characters, tokens in self._encoder.ends_of_markers(context, ids):
                self._anchors.append((len(self._text) + characters, len(self._ids) + tokens))
            self._text += context
            self._ids.extend(ids)
            self._trained += bytes(len(ids))
        return is_seamless

    def _go_back(self, anchors: int) -> None:
        """Ends the sequence, and keeps the text up to the last of so many anchors as the next one's context."""
        del self._anchors[anchors:]
        characters, tokens = self._anchors[-1]
        if self._fitting:
            shared = min(tokens, self._trained.index(1))
            if shared < _SHARED_FROM_TOKENS:
                shared = 0
            ids, trained = self._ids[shared : self._fitting], self._trained[shared : self._fitting]
            self._branches.append((shared, np.array(ids, dtype=np.int32), np.array(trained, dtype=np.bool_)))
        longest = max((shared for shared, _, _ in self._branches), default=0)
        if tokens < longest or not tokens:
            trunk = np.array(self._ids[:longest], dtype=np.int32)
            self._sequences += (TokenSequence(ids, mask, context=trunk[:start]) for start, ids, mask in self._branches)
            self._branches = []
        self._text = self._text[:characters]
        self._trained = bytearray(tokens)
        self._fitting = 0
        del self._ids[tokens:]

    def _estimate_past_the_limit(self, text: str) -> int | None:
        """The tokens of a text that is far too long, or None. Later turns begin alike, and are not counted again."""
        beginning, tokens_a_character = self._too_long
        if beginning and text.startswith(beginning):
            return round(tokens_a_character * len(text))
        estimate = self._encoder.estimate_past(text, self._max_length)
        if estimate:
            self._too_long = text[: estimate.characters_read], estimate.tokens / len(text)
        return estimate.tokens if estimate else None
