"""Writes conversations, as they were read and cleaned, as rows in OpenAI's form."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...storage import create, staged
from ..conversation import Conversation, Message


def write_conversations(path: Path, conversations: Iterable[Conversation], private: bool) -> int:
    """Writes JSON lines, and returns their number. A document's passages, if in order, are joined again."""
    rows = 0
    passages = []
    with staged(path) as made, create(made, private) as file:
        for conversation in conversations:
            if "text" in conversation:
                passages.append(conversation["text"])
                if conversation.get("continues"):
                    continue
            row = {"text": "".join(passages)} if passages else as_row(conversation)
            file.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
            rows += 1
            passages = []
    return rows


def as_row(conversation: Conversation) -> dict[str, Any]:
    """A chat or a pair, as `--data` reads it."""
    row: dict[str, Any] = {"messages": list(map(_as_message, conversation["messages"]))}
    if "rejected" in conversation:
        row = {"chosen": row["messages"], "rejected": list(map(_as_message, conversation["rejected"]))}
    if "tools" in conversation:
        row["tools"] = conversation["tools"]
    if "template_options" in conversation:
        row["chat_template_kwargs"] = conversation["template_options"]
    return row


def _as_message(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message["role"], "content": message.get("as_written", message["content"])}
    if "reasoning" in message and "as_written" not in message:
        written["reasoning_content"] = message["reasoning"]
    for call in message.get("tool_calls", ()):
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)}
        written.setdefault("tool_calls", []).append({"id": call["id"], "type": "function", "function": function})
    if message.get("context_only"):
        written["weight"] = 0
    return written | {key: message.get(key) for key in ("tool_call_id", "name") if key in message}
