"""Compares a model's answers with held-out turns that call tools, and with those that rightly do not."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..dataset.chat.calls import CallSyntax, answer_text, call_syntax
from ..dataset.chat.labels import Labeller
from ..dataset.conversation import Conversation
from ..families.calls import Call, Untyped
from .checks import Count, Figure

UNREADABLE, TOO_LONG = "in a syntax that is not known", "longer than --max-seq-length"
NO_CALL, PARSES, RIGHT_TOOLS, RIGHT_ARGUMENTS = range(4)
_CALLS_TO_JUDGE_A_TOOL = 3


def _same(written: Any, wanted: Any) -> bool:
    if isinstance(written, Untyped):
        try:
            return written.text == wanted if isinstance(wanted, str) else _same(json.loads(written.text), wanted)
        except ValueError:
            return False
    if isinstance(written, dict) and isinstance(wanted, dict):
        return written.keys() == wanted.keys() and all(_same(written[key], wanted[key]) for key in wanted)
    if isinstance(written, list) and isinstance(wanted, list):
        return len(written) == len(wanted) and all(map(_same, written, wanted))
    return written == wanted and isinstance(written, bool) == isinstance(wanted, bool)


@dataclass(frozen=True)
class ToolTurn:
    """A held-out turn with tools at hand. If nothing is `wanted`, the right answer is not to call."""

    question: str
    prompt: list[int]
    answer: list[int]
    wanted: list[Call]
    syntax: CallSyntax

    def grade(self, text: str) -> int:
        """How far its calls are right, from NO_CALL to RIGHT_ARGUMENTS. Order does not count."""
        calls, left = self.syntax.read(text), list(self.wanted)
        if sorted(name for name, _ in calls) != sorted(name for name, _ in left):
            return PARSES if calls else NO_CALL
        for name, arguments in calls:
            match = next((call for call in left if call[0] == name and _same(arguments, call[1])), None)
            if match is None:
                return RIGHT_TOOLS
            left.remove(match)
        return RIGHT_ARGUMENTS

    def is_right(self, text: str) -> bool:
        """A call that was begun counts as one, though it is cut short or malformed."""
        if self.wanted:
            return self.grade(text) == RIGHT_ARGUMENTS
        opening = self.syntax.opening
        return not (text.lstrip().startswith(opening) if len(opening) == 1 else opening in text)


def tool_turns(labeller: Labeller, rows: Sequence[Conversation], most: int) -> tuple[list[ToolTurn], Counter[str]]:
    """Up to `most` turns that call and half as many that do not, and why others were left out."""
    turns, left_out, counts = [], Counter[str](), Counter[bool]()
    rows = [row for row in rows if "messages" in row]
    syntax = call_syntax(labeller) if rows else None
    for row in rows:
        for prompt, answer, position in labeller.turns_with_tools(row):
            wanted = [(call["name"], call["arguments"]) for call in row["messages"][position].get("tool_calls", ())]
            turn = syntax and ToolTurn(row["messages"][position - 1]["content"], prompt, answer, wanted, syntax)
            if not (turn and turn.is_right(answer_text(labeller, answer))):
                left_out[UNREADABLE] += 1
            elif len(prompt) + len(answer) > labeller.max_length:
                left_out[TOO_LONG] += 1
            elif counts[bool(wanted)] >= (most if wanted else (most + 1) // 2):
                left_out["beyond --max-samples"] += 1
            else:
                counts[bool(wanted)] += 1
                turns.append(turn)
    return turns, left_out


def by_tool(turns: Sequence[ToolTurn], texts: Sequence[str]) -> dict[str, dict[str, Count]]:
    """For each tool, of the turns that should call it: those that do, and those whose calls are wholly right."""
    found = {}
    for name in sorted({name for turn in turns for name, _ in turn.wanted}):
        own = [(turn, text) for turn, text in zip(turns, texts, strict=True) if name in dict(turn.wanted)]
        called = Count.among(name in dict(turn.syntax.read(text)) for turn, text in own)
        found[name] = {"called": called, "right": Count.among(turn.is_right(text) for turn, text in own)}
    return found


def call_figures(turns: Sequence[ToolTurn], texts: Sequence[str]) -> dict[str, Figure]:
    """Under the names of their checks."""
    answered, figures = list(zip(turns, texts, strict=True)), dict[str, Figure]()
    if grades := [turn.grade(text) for turn, text in answered if turn.wanted]:
        levels = {"calls_parse": PARSES, "calls_tool": RIGHT_TOOLS, "calls_arguments": RIGHT_ARGUMENTS}
        figures |= {name: Count.among(grade >= level for grade in grades) for name, level in levels.items()}
    tools = [tool["called"] for tool in by_tool(turns, texts).values()]
    if len(tools) > 1 and (judged := [count for count in tools if count.of >= _CALLS_TO_JUDGE_A_TOOL]):
        figures["weakest_tool"] = min(judged, key=lambda count: count.rate)
    if restrained := [turn.is_right(text) for turn, text in answered if not turn.wanted]:
        figures["no_call"] = Count.among(restrained)
    return figures
