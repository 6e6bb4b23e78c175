"""The one parser of messages in the form of Chat Completions, Anthropic or ShareGPT, for rows, logs and requests.

A row was prepared for training, so what cannot be trained in it is refused. A log holds whatever happened: given
`notes`, the parser counts such things there, and leaves them out or puts a placeholder in their place.
"""

import re
from collections.abc import Iterator
from typing import Any

from ..conversation import BadRow, Message
from .calls import add_calls, link_results
from .values import (
    TEXT_PARTS,
    Notes,
    as_switch,
    as_text,
    decoded,
    first_of,
    has_any,
    is_media,
    key_read,
    media_placeholder,
    refuse_media,
    text_of,
)

UNKNOWN = "log events left out for their unknown type"
HIDDEN_REASONING = "blocks of hidden reasoning left out"
PROVIDERS_CALLS = "calls of the provider's own tools, which are only context"
CUT_OFF = "turns not trained because they were cut off"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
_PROVIDERS_CALLS = ("server_tool_use", "mcp_tool_use")
_OPENING_TAG = re.compile(r"\s*<(think|thinking)>")
_PLAIN_KEYS = {"role", "content"}
_TRAINING_FLAGS = ("weight", "loss_weight", "loss", "train", "training", "trainable", "loss_mask")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_ALWAYS_READ = {"name", "tool_call_id", *_TRAINING_FLAGS}
# The end of reasoning whose opening tag was in the prompt. After a space or a quote, the tag is only being named.
_LONE_CLOSING_TAG = re.compile(r"(?<![ `'\"])</think>(?![`'\"])")


def read_messages(value: Any, notes: Notes = None) -> list[Message]:
    """A list of messages in any known form, with each tool result linked to its call."""
    written = decoded(value, "the messages")
    if not isinstance(written, list | Iterator):
        raise BadRow("the messages are not a list")
    messages: list[Message] = []
    for item in written:
        for message in read_message(item, notes):
            is_late_system = message["role"] == "system" and messages and messages[-1]["role"] != "system"
            if is_late_system and notes is not None:
                message["role"] = "user"  # many templates refuse a system message once the conversation has begun
                if messages[-1]["role"] == "user":  # and some refuse two of the user's in a row
                    messages[-1]["content"] += f"\n\n{message['content']}"
                    continue
            if messages and _continues_turn(messages[-1], message):
                messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            else:
                messages.append(message)
    link_results(messages)
    return messages


def unread_keys_of_turns(written: list[Any]) -> Iterator[str]:
    """Keys of messages that have a value, and that nothing reads."""
    for item in written:
        if item.keys() == _PLAIN_KEYS:
            continue
        fields = {key.lower(): value for key, value in item.items()}
        read = {key_read(fields, names) for names in (_ROLE_KEYS, _CONTENT_KEYS, _CALL_KEYS, REASONING_FIELDS)}
        read |= _ALWAYS_READ
        yield from (key for key, value in fields.items() if key not in read and value not in (None, "", []))


def is_role(value: Any) -> bool:
    """Whether it names a speaker of a conversation."""
    return isinstance(value, str) and value.strip().lower() in _ROLES


def _continues_turn(previous: Message, message: Message) -> bool:
    """Whether it only adds calls to the turn before: some formats write each as a message of its own."""
    only_calls = "tool_calls" in message and not message["content"] and "reasoning" not in message
    is_trained_alike = previous.get("context_only") == message.get("context_only")
    return only_calls and previous["role"] == "assistant" and is_trained_alike


def read_message(item: Any, notes: Notes = None) -> list[Message]:
    """One message, after the calls and results that Anthropic's form keeps inside it."""
    if not isinstance(item, dict):
        raise BadRow("a message is not an object")
    plain = item.keys() == _PLAIN_KEYS
    fields = item if plain else {key.lower(): value for key, value in item.items()}
    written_role = first_of(fields, _ROLE_KEYS)
    role = _ROLES.get(str(written_role).strip().lower())
    if role is None:
        cause = "no role" if written_role is None else f"the unknown role {written_role!r:.40}"
        raise BadRow(f"a message has {cause} (known: system, user, assistant, tool)")

    content = first_of(fields, _CONTENT_KEYS)
    message: Message = {"role": "assistant" if role == "call" else role, "content": ""}
    earlier: list[Message] = []
    if role == "call":
        if isinstance(content, str) and _OPENING_TAG.match(content):
            message["reasoning"], content = _split_reasoning(content)
        add_calls(message, content, None)
    elif role == "tool":
        message["content"] = text_of(content, notes)
    elif isinstance(content, list) or (isinstance(content, dict) and "type" in content):
        *earlier, message = _read_parts(content if isinstance(content, list) else [content], role, notes)
    else:
        message["content"] = as_text(content, "a message's content")

    if not plain:
        _read_other_fields(fields, message, bool(content), notes)
    if role == "assistant" and "reasoning" not in message:
        _read_inline_reasoning(message, notes)
    if "reasoning" in message and not message["reasoning"].strip():
        del message["reasoning"]
        message.pop("as_written", None)
    if message["role"] != "assistant" and ("tool_calls" in message or "reasoning" in message):
        raise BadRow(f"a {role} message has tool calls or reasoning, which only the assistant can have")
    is_empty = not message["content"] and "tool_calls" not in message
    return earlier if earlier and is_empty else [*earlier, message]


def _read_other_fields(fields: dict[str, Any], message: Message, has_content: bool, notes: Notes) -> None:
    if notes is None:
        refuse_media(fields)
    if calls := first_of(fields, _CALL_KEYS):
        add_calls(message, calls, notes)
    if reasoning := as_text(first_of(fields, REASONING_FIELDS), "the reasoning"):
        message.setdefault("reasoning", reasoning)
    if message["role"] == "tool" and fields.get("tool_call_id"):
        message["tool_call_id"] = str(fields["tool_call_id"])
    if message["role"] != "assistant" and fields.get("name"):  # no prompt ever names the assistant
        message["name"] = str(fields["name"])

    for flag in _TRAINING_FLAGS:
        if fields.get(flag) not in (None, ""):
            is_trained = as_switch(fields[flag])
            if is_trained is None:
                raise BadRow(f"a message has the {flag} {fields[flag]!r:.20}; only 0 and 1 are supported")
            if not is_trained and message["role"] == "assistant":
                message["context_only"] = True

    says_nothing = not (has_content or calls or reasoning)
    if says_nothing and not has_any(fields, ("content", "value", "text")):
        # Text under a misspelt key would otherwise be trained as an empty message.
        harmless = ("role", "from", "name", "id", "tool_call_id", "tools", *_TRAINING_FLAGS)
        if others := [key for key, value in fields.items() if value and key not in harmless]:
            raise BadRow(f"a message has no 'content', but has {others[0]!r:.40}")


def _read_inline_reasoning(message: Message, notes: Notes) -> None:
    if "</think>" in message["content"] and _lacks_its_opening_tag(message["content"]):
        message["content"] = f"<think>\n{message['content']}"
    opening = _OPENING_TAG.match(message["content"])
    if opening and notes is not None and f"</{opening[1]}>" not in message["content"]:
        message["withheld"] = CUT_OFF
    elif opening:
        message["as_written"] = message["content"]
        message["reasoning"], message["content"] = _split_reasoning(message["content"])


def _lacks_its_opening_tag(content: str) -> bool:
    before = content.partition("</think>")[0]
    is_in_code = before.count("```") % 2 == 1
    if is_in_code or "<think" in before:
        return False
    return bool(_LONE_CLOSING_TAG.match(content, len(before)))


def _split_reasoning(content: str) -> tuple[str, str]:
    opening = _OPENING_TAG.match(content)
    assert opening
    reasoning, closed, answer = content[opening.end() :].partition(f"</{opening[1]}>")
    if not closed:
        raise BadRow(f"an answer opens <{opening[1]}> and never closes it")
    return reasoning.strip("\n"), answer.lstrip()


def _read_parts(parts: list[Any], role: str, notes: Notes) -> list[Message]:
    """The results among the parts, and then the message itself. A call that the provider ran ends a turn."""
    messages: list[Message] = []
    message: Message = {"role": role, "content": ""}
    for part in parts:
        if isinstance(part, str):
            part = {"text": part}
        if not isinstance(part, dict):
            raise BadRow("a part of a message is neither text nor an object")
        kind = str(part.get("type") or ("text" if "text" in part else next(iter(part), "")))
        body = first_of(part, ("text", "value", "content", kind))
        if kind in TEXT_PARTS:
            _add_text(message, as_text(body, "a text part"), notes)
        elif kind in ("thinking", "reasoning", "redacted_thinking"):
            _add_reasoning(message, text_of(body, notes), notes)
        elif kind in ("tool_use", "tool_call", "function_call"):
            add_calls(message, part if body is None else body, notes)
        elif kind in ("tool_result", "tool_response"):
            messages.append(_result(part, text_of(body, notes), notes))
        elif kind in _PROVIDERS_CALLS:
            add_calls(message, part, notes)
            message["context_only"] = True  # no client could run it
            _count(notes, PROVIDERS_CALLS)
        elif kind.endswith("_tool_result"):
            if "tool_calls" in message:
                messages.append(message)
                message = {"role": role, "content": ""}
            messages.append(_result(part, text_of(_without_ciphertext(body, notes), notes), notes))
        elif is_media(kind):
            _add_text(message, media_placeholder(kind, notes), notes)
        elif notes is None:
            raise BadRow(f"a message has a part of the unknown type {kind!r:.40}")
        else:
            notes[UNKNOWN] += 1
    return [*messages, message]


def _add_text(message: Message, text: str, notes: Notes) -> None:
    """Appends a part: in a row as a piece of one text, and in a log as a block of its own."""
    if notes is not None and message["content"] and text:
        text = ("\n\n" if message["role"] == "assistant" else "\n") + text
    message["content"] += text


def _add_reasoning(message: Message, reasoning: str, notes: Notes) -> None:
    if not reasoning.strip():
        _count(notes, HIDDEN_REASONING)
    else:
        message["reasoning"] = f"{message['reasoning']}\n\n{reasoning}" if "reasoning" in message else reasoning


def _result(part: dict[str, Any], text: str, notes: Notes) -> Message:
    call_id = str(first_of(part, ("tool_use_id", "tool_call_id")) or "")
    result: Message = {"role": "tool", "content": text, "tool_call_id": call_id}
    if notes is not None and part.get("is_error") is not None:
        result["is_error"] = bool(part["is_error"])
    return result


def _without_ciphertext(content: Any, notes: Notes) -> Any:
    if isinstance(content, list):
        return [_without_ciphertext(each, notes) for each in content]
    if isinstance(content, dict) and "encrypted_content" in content:
        _count(notes, "encrypted search results of which only the title and the address are kept")
        return {key: value for key, value in content.items() if key != "encrypted_content"}
    return content


def _count(notes: Notes, what: str) -> None:
    if notes is not None:
        notes[what] += 1
