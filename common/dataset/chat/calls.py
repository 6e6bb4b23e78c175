"""Reads the tool calls in a model's answer. `eval`, `chat` and `serve` all read them this way."""

import json
import re
from typing import Any, NamedTuple

from ...families import all_families
from ...families.calls import Call, Syntax, Untyped
from ..conversation import BadRow, Conversation
from ..read.values import check_nesting
from .labels import Labeller
from .template import THINK_TAGS, Tools

_OPENING = re.compile(r"<[^<>]+>|\[\w+\]|[\[{]")


class CallSyntax(NamedTuple):
    """How one template writes calls: what begins them, and what reads them."""

    opening: str
    reader: Syntax

    def read(self, text: str) -> list[Call]:
        """None of them, if one cannot be read. Reasoning is passed over."""
        try:
            calls = list(self.reader(text.rpartition(THINK_TAGS[1])[2].strip()))
            # A call comes back, in the next request or as data, so it must be one that the readers take.
            for _, arguments in calls:
                check_nesting(arguments)
            json.dumps(calls, ensure_ascii=False, default=repr).encode()  # half of a surrogate pair raises
        except (ValueError, RecursionError, BadRow):
            return []
        return calls if all(name for name, _ in calls) else []


def call_syntax(labeller: Labeller) -> CallSyntax | None:
    """The one that reads a trial call as the template writes it, if any does."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
    tools = [{"type": "function", "function": {"name": "probe", "description": "A tool", "parameters": schema}}]
    trial: Conversation = {"messages": [{"role": "user", "content": "Go."}], "tools": tools}
    call: Any = {"id": "call00000", "name": "probe", "arguments": {"key": "value"}}
    trial["messages"].append({"role": "assistant", "content": "", "tool_calls": [call]})
    try:
        (_, answer, _), *_ = labeller.turns_with_tools(trial)
    except BadRow:
        return None
    text = answer_text(labeller, answer).rpartition(THINK_TAGS[1])[2].strip()
    opening = _OPENING.match(text)
    if not opening:
        return None
    for family in all_families():
        for reader in family.call_syntaxes:
            syntax = CallSyntax(opening[0], reader)
            if [typed(each, tools) for each in syntax.read(text)] == [("probe", {"key": "value"})]:
                return syntax
    return None


def answer_text(labeller: Labeller, tokens: list[int]) -> str:
    """With its markers, which some syntaxes are made of, and without its stop."""
    return labeller.tokenizer.decode(tokens[:-1] if tokens[-1] in labeller.template.stop_ids else tokens)


def typed(call: Call, tools: Tools) -> Call:
    """An argument that a syntax leaves untyped is text if its schema says so, and else JSON where it can be."""
    name, arguments = call
    schemas = (tool["function"].get("parameters") or {} for tool in tools or () if tool["function"]["name"] == name)
    properties = next(schemas, {}).get("properties") or {}

    def value_of(key: str, value: Any) -> Any:
        if not isinstance(value, Untyped):
            return value
        try:
            return value.text if properties.get(key, {}).get("type") == "string" else json.loads(value.text)
        except ValueError:
            return value.text

    return name, {key: value_of(key, value) for key, value in arguments.items()}
