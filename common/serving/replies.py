"""Splits an answer, as it is written, into reasoning, text and tool calls."""

from typing import Any, Literal, NamedTuple

from ..dataset.chat.calls import CallSyntax, typed
from ..dataset.chat.template import THINK_TAGS, Tools
from ..dataset.conversation import Message, ToolCall
from ..sampling.sampler import Answer
from ..sampling.text import AnswerText, start_of_a_marker
from .api import Request, new_id

Part = Literal["reasoning", "text"]
_OPENING, _CLOSING = THINK_TAGS
_TOKENS_OF_AN_OPENING = 8


class Delta(NamedTuple):
    """More of a reply's reasoning or of its text."""

    choice: int
    part: Part
    text: str


class Splitter:
    """Text is passed on once it cannot be the start of a marker. Calls come at the end, and stay text if malformed.

    Space at both ends of a part is left out, since a template adds its own.
    """

    def __init__(self, prompt: str, syntax: CallSyntax | None, tools: Tools) -> None:
        self._syntax, self._tools = syntax if tools else None, tools
        self._part: Part | None = "reasoning" if prompt.rstrip().endswith(_OPENING) else None
        self._held, self._has_begun = "", False

    def feed(self, text: str) -> list[tuple[Part, str]]:
        self._held += text
        if self._part is None:
            start = self._held.lstrip()
            if _OPENING.startswith(start) and start != _OPENING:
                return []
            self._part = "reasoning" if start.startswith(_OPENING) else "text"
            self._held = start.removeprefix(_OPENING)
        if self._part == "reasoning":
            passed = self._pass_on(_CLOSING)
            if not self._held.startswith(_CLOSING):
                return passed
            self._part, self._held, self._has_begun = "text", self._held.removeprefix(_CLOSING), False
            return passed + self.feed("")
        opening = self._syntax.opening if self._syntax else ""
        is_bare = len(opening) == 1  # then a call is the whole answer
        if opening and self._held.lstrip().startswith(opening) and not (is_bare and self._has_begun):
            return []
        return self._pass_on("" if is_bare else opening)

    def finish(self) -> tuple[list[tuple[Part, str]], list[tuple[str, dict[str, Any]]]]:
        """What was held back: as text, or else as calls."""
        calls = self._syntax.read(self._held) if self._syntax and self._part == "text" else []
        rest = self._held.rstrip() if self._has_begun else self._held.strip()
        if calls or not rest:
            return [], [typed(call, self._tools) for call in calls]
        return [(self._part or "text", rest)], []

    def _pass_on(self, marker: str) -> list[tuple[Part, str]]:
        text = self._held if self._has_begun else self._held.lstrip()
        is_whole = bool(marker) and marker in text
        end = text.index(marker) if is_whole else start_of_a_marker(text, marker)
        ready = text[:end].rstrip()
        self._held = text[end:] if is_whole and self._part == "reasoning" else text[len(ready) :]
        self._has_begun |= bool(ready)
        return [(self._part or "text", ready)] if ready else []


class Reply:
    """One answer, as a client is to get it."""

    def __init__(self, choice: int, answer: Answer, request: Request, tokenizer: Any, syntax: CallSyntax | None):
        self._choice, self.answer, self._request, self.tokenizer = choice, answer, request, tokenizer
        self._decoded = AnswerText(tokenizer, request.stop_strings)
        prompts_end = tokenizer.decode(answer.prompt[-_TOKENS_OF_AN_OPENING:])
        self._splitter = Splitter(prompts_end, syntax, request.conversation.get("tools"))
        self.parts: dict[Part, str] = {"reasoning": "", "text": ""}
        self.calls: list[ToolCall] = []
        self.has_ended, self.reasoning_tokens = False, 0

    @property
    def stop_string(self) -> str | None:
        return self._decoded.stop_string

    @property
    def was_cut_off(self) -> bool:
        return self.answer.stop_reason == "length" and not self.stop_string

    @property
    def whole_text(self) -> str:
        """With its reasoning and its calls, as they were written."""
        return self._decoded.so_far

    def as_a_message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.parts["text"]}
        if self.parts["reasoning"]:
            message["reasoning"] = self.parts["reasoning"]
        if self.calls:
            message["tool_calls"] = self.calls
        return message

    def grown(self) -> list[Delta]:
        """What has come since the last call."""
        if self.has_ended:
            return []
        has_ended = bool(self.answer.stop_reason)
        pieces = self._splitter.feed(self._decoded.grown(self.answer))
        if has_ended or self.stop_string:
            self.answer.cancel()
            rest, calls = self._splitter.finish()
            pieces, self.has_ended = pieces + rest, True
            for name, arguments in calls if self._request.allows_parallel_calls else calls[:1]:
                self.calls.append({"id": new_id("call_"), "name": name, "arguments": arguments})
        for part, text in pieces:
            self.parts[part] += text
            if part == "reasoning":
                self.reasoning_tokens = len(self.answer.tokens)
        return [Delta(self._choice, part, text) for part, text in pieces]
