"""Shapes: detects what kind of row this is, and makes a Conversation of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...errors import UserError, suggest
from ..conversation import BadRow, Conversation
from .calls import read_tools
from .messages import REASONING_FIELDS, read_messages, unread_keys_of_turns
from .tables import column_name
from .values import Notes, as_switch, as_text, check_nesting, decoded, first_of, has_any, key_read, refuse_media

CHAT = ("messages", "conversations", "conversation")
QUESTION = ("instruction", "prompt", "question", "query", "problem", "user")
INPUT = ("input", "context")
ANSWER = ("output", "completion", "response", "answer", "solution", "assistant")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions")
_TEXT = ("text", "content")
LABELS = ("label", "kto_tag")
_TEMPLATE_OPTIONS = ("reasoning_effort", "chat_template_kwargs")
_CHATML_TURN = re.compile(r"\s*<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>\s*", re.DOTALL)
_TEMPLATED = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|\[gMASK\]<sop>|<｜begin▁of▁sentence｜>)?\s*"
    r"(<\|(?:im_start|im_system|im_user|start_header_id|start|system|user)\|>|<start_of_turn>|<｜User｜>|\[INST\]|\[SYSTEM_PROMPT\])"
)

FIELDS = frozenset((*CHAT, *QUESTION, *INPUT, *ANSWER, *SYSTEM, *TOOLS, *_TEXT, *REASONING_FIELDS, "history"))
_RIVALS = (CHAT, QUESTION, INPUT, ANSWER, SYSTEM, TOOLS, _TEXT, REASONING_FIELDS, ("history",))

Row = dict[str, Any]


def parse_columns(pairs: Sequence[str]) -> dict[str, str]:
    """--column, as the column for each field."""
    columns = {}
    for pair in pairs:
        field, equals, column = pair.partition("=")
        if not equals:
            raise UserError(f"--column {pair!r} has no '='. Write it as NAME=VALUE.")
        columns[column_name(field)] = column_name(column)
    for field in columns:
        if field not in FIELDS:
            swapped = f"Swap them: --column {columns[field]}={field}" if columns[field] in FIELDS else None
            remedy = swapped or suggest(field, FIELDS)
            raise UserError(f"--column takes FIELD=COLUMN, and {field!r} is no field. {remedy}")
    return columns


def named_fields(raw: Any, columns: Mapping[str, str]) -> Row:
    """The row with its keys in one spelling, and the user's columns under the fields that they were mapped to."""
    if isinstance(raw, list):
        return {"messages": raw}
    if not isinstance(raw, dict):
        raise BadRow("the row is not a JSON object")
    row = raw if raw.keys() <= FIELDS else {column_name(key): value for key, value in raw.items()}
    if len(row) < len(raw):
        raise BadRow("two of its keys differ only in letter case or spaces")
    mapped = {field: row[column] for field, column in columns.items() if column in row}
    if not mapped:
        return row
    # A mapped field outranks whatever else the row could be read as.
    replaced = {name for names in _RIVALS if has_any(mapped, names) for name in names}
    if has_any(mapped, _TEXT):
        replaced |= FIELDS
    elif has_any(mapped, QUESTION + ANSWER):
        replaced.update(CHAT)
    replaced.update(columns.values())
    return {key: value for key, value in row.items() if key not in replaced} | mapped


def read_conversation(row: Row, notes: Notes = None) -> tuple[str, Conversation]:
    """The name of the row's shape, and its conversation. With `notes`, it is read as a log is."""
    refuse_media(row)
    if (chat := first_of(row, CHAT)) is not None:
        shape = "messages" if row.get("messages") else "sharegpt"
        written = decoded(chat, "the messages")
    elif first_of(row, QUESTION + INPUT + ANSWER) is None and first_of(row, _TEXT) is not None:
        return _read_text(row)
    elif has_any(row, ANSWER) and has_any(row, QUESTION + INPUT):
        shape, written = _read_exchange(row)
    elif has_any(row, _TEXT) and not has_any(row, QUESTION + ANSWER):
        return _read_text(row)
    else:
        raise _unknown_shape(row)

    messages = read_messages(written, notes)
    if system := first_of(row, SYSTEM):
        opening = read_messages([{"role": "system", "content": system}], notes)
        if opening[0]["content"] and messages[:1] != opening:
            messages = opening + messages
    answers = [message for message in messages if message["role"] == "assistant"]
    reasoning = as_text(first_of(row, REASONING_FIELDS), "the reasoning")
    if answers and reasoning.strip():
        answers[-1].setdefault("reasoning", reasoning)
    if label_of(row):  # it judges the last answer alone
        for answer in answers[:-1]:
            answer["context_only"] = True
    conversation: Conversation = {"messages": messages}
    if has_any(row, _TEMPLATE_OPTIONS) and (options := template_options(row)):
        conversation["template_options"] = options
    if tools := read_tools(first_of(row, TOOLS)):
        conversation["tools"] = tools
    return shape, conversation


def is_conversation(raw: Any, columns: Mapping[str, str]) -> bool:
    """Whether its keys are those of a chat, or of a question with its answer."""
    if not isinstance(raw, dict):
        return isinstance(raw, list) and any(isinstance(each, dict) and "content" in each for each in raw)
    keys = {*map(column_name, raw)}
    keys.update(field for field, column in columns.items() if column in keys)
    has_a_question = keys.intersection(QUESTION + INPUT)
    has_an_answer = keys.intersection((*ANSWER, "answers", "chosen"))
    return bool(keys.intersection(CHAT) or "rejected" in keys or (has_a_question and has_an_answer))


def prompt_of(row: Row, with_answer: bool = False) -> list[Any]:
    """The messages, as they are written, of a row that need not have an answer."""
    if (chat := first_of(row, CHAT)) is not None:
        written = decoded(chat, "the messages")
        if not isinstance(written, list) or not written:
            raise BadRow("the messages are not a list of at least one")
        return written
    if first_of(row, QUESTION + INPUT) is None:
        raise BadRow("it has no prompt: give it as 'prompt' or 'messages'")
    if with_answer:
        return _read_exchange(row)[1]
    _, written = _read_exchange(row | {"output": " "})  # a stand-in, which outranks the row's own answer
    return written[:-1]


def unread_keys(row: Row, shape: str) -> Iterator[str]:
    """The keys of a row, and of its turns, that its shape does not read."""
    chat = key_read(row, CHAT)
    if len(row) > 1 or not chat:
        read = _keys_read(row, shape, is_chat=bool(chat))
        for key, value in row.items():
            is_an_empty_field = key in FIELDS and value in (None, "", [])
            if key not in read and not is_an_empty_field:
                yield key
    if chat:
        turns = decoded(row[chat], "the messages")
        if isinstance(turns, list):
            yield from (f"{chat}[].{key}" for key in unread_keys_of_turns(turns))


def _keys_read(row: Row, shape: str, is_chat: bool) -> set[str | None]:
    groups: list[tuple[str, ...]]
    if shape.endswith("text"):
        groups = [_TEXT]
    elif is_chat:
        groups = [CHAT, SYSTEM, TOOLS, REASONING_FIELDS]
    else:
        groups = [QUESTION, INPUT, ANSWER, ("history",), SYSTEM, TOOLS, REASONING_FIELDS]
    read = {"model", "task_digest", "", *(key_read(row, names) for names in groups)}
    if label_of(row) is not None:
        read.update(LABELS)
    if shape != "text":
        read.update(_TEMPLATE_OPTIONS)
    return read


def rival_of(key: str, row: Row) -> str | None:
    """The column of the same meaning that is read in place of this one, if there is any."""
    rival = next((key_read(row, names) for names in _RIVALS if key in names), None)
    return None if rival == key else rival


def label_of(row: Row) -> bool | None:
    """Whether the answer is marked as good or bad, as in KTO's data. A number is no mark: it may be a class."""
    label = first_of(row, LABELS)
    return as_switch(label) if str(label).strip().lower() in ("true", "false") else None


def template_options(row: Row) -> dict[str, Any]:
    """What a row or a request passes to the chat template."""
    options = decoded(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise BadRow("chat_template_kwargs is not an object")
    check_nesting(options)
    return options | ({"reasoning_effort": row["reasoning_effort"]} if row.get("reasoning_effort") else {})


def _read_text(row: Row) -> tuple[str, Conversation]:
    """Reads a document, or the chat in ChatML's text, which as a document would be trained prompt and all."""
    text = as_text(first_of(row, _TEXT), "the text")
    marker = _TEMPLATED.match(text)
    if marker is None:
        return "text", {"text": text}
    turns = []
    position = marker.start(1)
    while turn := _CHATML_TURN.match(text, position):
        turns.append({"role": turn[1], "content": turn[2]})
        position = turn.end()
    is_all_chatml = text[position:].strip() in ("", "<|endoftext|>")
    if not is_all_chatml or any("<tool_call>" in turn["content"] for turn in turns):
        raise BadRow(f"its text is already templated ({marker[1]}); give the conversation as 'messages'")
    return "templated text", {"messages": read_messages(turns)}


def _read_exchange(row: Row) -> tuple[str, list[Any]]:
    question, answer = first_of(row, QUESTION), first_of(row, ANSWER)
    shape = "prompt/completion" if "prompt" in row else "question/answer"
    if "instruction" in row:
        shape = "alpaca"
    history = decoded(row.get("history"), "the history") or []
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise BadRow("the history is not a list of [question, answer] pairs")
    written: list[Any] = []
    for asked, answered in history:
        written += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]

    if _is_chat(question):
        written += [{**message, "weight": 0} for message in question]
    else:
        parts = (as_text(question, "the question"), as_text(first_of(row, INPUT), "the input"))
        if not "".join(parts).strip():
            raise BadRow("its question is empty")
        written.append({"role": "user", "content": "\n\n".join(part for part in parts if part.strip())})
    return shape, written + (answer if _is_chat(answer) else [{"role": "assistant", "content": answer}])


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "role" in item for item in value)


def _unknown_shape(row: Row) -> BadRow:
    if has_any(row, CHAT):
        return BadRow("its messages are null")
    if len(row) == 1 and all(isinstance(value, list) and value for value in row.values()):
        return BadRow(f"it is a list under the key {next(iter(row))!r}; if those are the rows, save that list alone")
    keys = ", ".join(repr(key[:30]) for key in list(row)[:12]) or "none"
    return BadRow(
        f"its keys ({keys}) make no known shape: 'messages', 'conversations', 'text', or a question with an answer "
        "such as 'instruction' and 'output'; map other names with --column instruction=NAME --column output=NAME"
    )
