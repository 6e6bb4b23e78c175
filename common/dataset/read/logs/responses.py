"""The one parser of the items of OpenAI's Responses API; and rows of them, with an `output` or under `messages`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..calls import read_tools
from ..messages import HIDDEN_REASONING, UNKNOWN
from .reading import Cursor
from .transcript import BLIND, Event, Session, Transcript

_WITHOUT_A_ROLE = ("reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
_ITEMS = ("message", *_WITHOUT_A_ROLE)
_CIPHERTEXT = re.compile(r"gAAAAA[\w=-]{40,}")
PLAIN_REASONING = "zen-trainer:"  # begins the `encrypted_content` that `serve` writes, which is the text itself
_ENCRYPTED = "[encrypted]"
_BLIND_TO_ITS_TASK = "turns not trained because their task is encrypted"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def recognizes(row: Event) -> bool:
    """Whether the row is of this format."""
    if isinstance(row.get("messages"), list):
        for item in row["messages"]:
            if isinstance(item, dict) and "role" not in item and item.get("type") in _WITHOUT_A_ROLE:
                return True
        return False
    items = row["output"] if isinstance(row.get("output"), list) else row.get("input")
    return isinstance(items, list) and any(isinstance(item, dict) and item.get("type") in _ITEMS for item in items)


def read(row: Event, cursor: Cursor) -> Iterator[Session]:
    """One conversation, in which every turn is trained."""
    session = Session()
    session.describe(time=row.get("created_at"), model=row.get("model"))
    transcript = begin(session, row)
    add_input(transcript, row.get("messages") or row.get("input"))
    add_output(transcript, row)
    yield session


def begin(session: Session, request: Event) -> Transcript:
    """A conversation with the request's instructions and tools."""
    transcript = session.transcript()
    transcript.system(request.get("instructions"))
    if request.get("tool_choice") != "none":
        transcript.tools = read_response_tools(request.get("tools") or ())
    return transcript


def add_input(transcript: Transcript, items: Any) -> None:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items or ():
        add_item(transcript, item)
    transcript.end_turn()


def add_output(transcript: Transcript, response: Event) -> None:
    for item in response.get("output") or ():
        add_item(transcript, item)
    transcript.withhold_if_cut_off(response.get("status"))
    transcript.end_turn()


def add_item(transcript: Transcript, item: Event) -> None:
    """Adds an item. A turn is a run of the model's: reasoning, perhaps a message, and any calls."""
    kind = item.get("type", "message")
    if kind == "message":
        by_role: dict[str, Any] = {"user": transcript.user, "assistant": transcript.say}
        by_role.get(item["role"], transcript.system)(item["content"])
    elif kind == "reasoning" and item.get("content"):
        transcript.think(item["content"])
    elif kind == "reasoning" and str(item.get("encrypted_content")).startswith(PLAIN_REASONING):
        transcript.think(item["encrypted_content"].removeprefix(PLAIN_REASONING))
    elif kind == "reasoning":
        transcript.notes[HIDDEN_REASONING] += 1  # its summary is another model's headline
    elif kind == "function_call":
        _add_function_call(transcript, item)
    elif kind == "custom_tool_call":
        transcript.call(item["call_id"], _full_name(item.get("namespace"), item["name"]), {"input": item["input"]})
    elif kind == "local_shell_call":
        transcript.call(item["call_id"], "local_shell", item["action"])
    elif kind in ("function_call_output", "custom_tool_call_output", "local_shell_call_output"):
        transcript.result(item["call_id"], item["output"])
        transcript.end_turn()
    elif kind == "additional_tools" or (kind == "tool_search_output" and transcript.tools):
        tools = [*transcript.tools, *read_response_tools(item.get("tools") or ())]
        transcript.tools = list({tool["function"]["name"]: tool for tool in tools}.values())
    elif kind == "agent_message":
        _add_agents_message(transcript, item["content"])
    elif kind in ("compaction", "compaction_summary", "item_reference"):
        transcript.withheld = BLIND  # what the model knew from here on is with its provider
    else:
        transcript.notes["calls of the provider's own tools left out" if kind.endswith("_call") else UNKNOWN] += 1
    if item.get("status") == "incomplete":
        transcript.withhold_if_cut_off(item["status"])


def read_response_tools(tools: Any, namespace: str | None = None) -> list[dict[str, Any]]:
    """The tools as functions, named as their calls are. The provider's own have no name, and are left out."""
    functions = []
    for tool in tools:
        if tool.get("type") == "namespace":
            functions += read_response_tools(tool["tools"], tool["name"])
        elif "function" in tool:
            functions += read_tools([tool])
        elif "name" in tool:
            if tool.get("type") == "custom":
                tool = {"name": tool["name"], "description": tool.get("description", ""), "parameters": _FREE_TEXT}
            functions += read_tools([tool | {"name": _full_name(namespace, tool["name"])}])
    return functions


def tools_by_name(request: Event) -> dict[str, tuple[str | None, Event]]:
    """Each of a request's tools with its namespace, under the name by which the model calls it."""
    items = request["input"] if isinstance(request["input"], list) else []
    found: dict[str, tuple[str | None, Event]] = {}
    for tool in (tool for holder in (request, *items) for tool in holder.get("tools") or ()):
        namespace = tool["name"] if tool.get("type") == "namespace" else None
        for each in tool["tools"] if namespace else [tool]:
            if "name" in each:
                found[_full_name(namespace, each["name"])] = namespace, each
    return found


def _full_name(namespace: str | None, name: str) -> str:
    """A tool's name with its namespace, since two can hold the same. That of plain functions is left out."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and namespace != "functions" else name


def _add_function_call(transcript: Transcript, item: Event) -> None:
    arguments = item["arguments"] if isinstance(item["arguments"], str) else json.dumps(item["arguments"])
    arguments, encrypted = re.subn(f'(?<!\\\\)"{_CIPHERTEXT.pattern}"', f'"{_ENCRYPTED}"', arguments)
    transcript.call(item["call_id"], _full_name(item.get("namespace"), item["name"]), arguments)
    if encrypted:
        transcript.withhold("turns not trained because a call's arguments are encrypted")


def _add_agents_message(transcript: Transcript, content: Any) -> None:
    """Adds another agent's message. With some providers, its `encrypted_content` is plain text."""
    parts = [part.get("encrypted_content", part) for part in content] if isinstance(content, list) else [content]
    readable = [_ENCRYPTED if isinstance(part, str) and _CIPHERTEXT.match(part) else part for part in parts]
    transcript.user(readable)
    if transcript.withheld in (None, _BLIND_TO_ITS_TASK):
        transcript.withheld = _BLIND_TO_ITS_TASK if readable != parts else None
