"""Checks and cleans each conversation that the scan finds, and writes it to an index."""

import itertools
import json
import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
import xxhash

from ...errors import UserError
from ...settings.schema import DataSettings
from ..clean.redaction import Redactor
from ..conversation import BadRow, Conversation, Message, is_answer
from .calls import note_calls, order_results, without_call_ids
from .dialects import fill_placeholders
from .history import turn_keys
from .logs.reading import Place
from .near_copies import NearCopies
from .pairs import has_equal_sides
from .sources import Source, place_in

NO_ANSWER = "no assistant answer to train on"
EXACT_COPY = "an exact copy of another"
EQUAL_SIDES = "a pair whose sides are equal"
MAX_TURNS = 2000  # of the assistant, in one conversation
MAX_TRACKED = 1000  # bounds what a column of unique values, or data of endless variety, can cost

# `digest` keeps conversations on one side of the split, and `content` is the same for exact copies.
ENTRY = np.dtype(
    [(name, "<u8") for name in ("offset", "digest", "content")]
    + [(name, "<u4") for name in ("size", "row", "file", "line")]
    + [(name, "<u2") for name in ("model", "log")]
)
# One for each turn to be trained. A document or a pair has one, at position 0. `characters` lead up to its end.
TURN = np.dtype([("key", "<u8"), *((name, "<u4") for name in ("entry", "position", "characters"))])
_PACK_ENTRY, _PACK_TURN = struct.Struct("<3Q4I2H").pack, struct.Struct("<Q3I").pack
_ENCODE = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_PLACES_NAMED = 5
_COMPARED_FOR_THE_SPLIT = 10_000  # characters

# Cutting before a lone space, or else after a line, leaves the tokens on both sides as they were.
_CUTS = (re.compile(r"(?<=\S)(?= \S)"), re.compile(r"(?<=\S\n)(?=\S)"))
_CUT_SEARCH = 200
_CONTEXT = 64
_WINDOWS_IN_A_LONG_DOCUMENT = 8
_CHARACTERS_PER_TOKEN = 3


@dataclass
class Summary:
    """What reading the files found, and what it dropped. A log's conversation counts as one row."""

    rows: int = 0
    shapes: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)
    secrets: Counter[str] = field(default_factory=Counter)  # by kind; each counts once in a conversation
    secret_places: list[str] = field(default_factory=list)
    kept_secrets: int = 0
    personal_data: Counter[str] = field(default_factory=Counter)
    sessions: Counter[str] = field(default_factory=Counter)  # those selected, and what happened in them
    agents_models: Counter[str] = field(default_factory=Counter)  # these two count sessions, selected or not
    projects: Counter[str] = field(default_factory=Counter)
    dates: list[str] = field(default_factory=list)  # the first and the last
    pairs: int = 0  # of the kept rows
    largest_chat: int = 0  # bytes
    warnings: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=lambda: [""])  # values of the `model` column; entries point here
    self_naming: Counter[str] = field(default_factory=Counter)  # for each, the rows whose answer says that value
    logs: list[dict[str, Any]] = field(default_factory=lambda: [{}])  # each format's use of tools; entries point here
    logged_calls: bool = False  # whether any conversation of a log has tools
    links: list[tuple[int, int]] = field(default_factory=list)  # digests that belong on one side of the split
    first_of_each_form: list[int] = field(default_factory=list)  # entries to try on the template before training
    tried_tasks: list[str] = field(default_factory=list)  # digests of the tasks whose tries are rows for training

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Summary":
        counters = {name: Counter(value) for name, value in stored.items() if isinstance(value, dict)}
        return cls(**{**stored, **counters})

    def warn(self, message: str) -> None:
        if len(self.warnings) < 2 * _PLACES_NAMED and message not in self.warnings:
            self.warnings.append(message)


class IndexFiles(NamedTuple):
    """The conversations as lines of JSON, an ENTRY for each, their TURNs, and the skipped rows as lines of JSON."""

    records: IO[bytes]
    entries: IO[bytes]
    turns: IO[bytes]
    bad_rows: IO[bytes]


class IndexWriter:
    """Takes each conversation that the scan finds, and counts it in `summary`.

    `as_format_1` reads as the release did that wrote runs of that format: it trained every turn of a log, and
    redacted only logs' secrets.
    """

    def __init__(self, sources: Sequence[Source], settings: DataSettings, files: IndexFiles, as_format_1: bool) -> None:
        self.sources, self.settings, self.files, self.as_format_1 = sources, settings, files, as_format_1
        self.summary = Summary()
        self.columns: set[str] = set()
        self.unread_columns: set[str] = set()
        self._tried_tasks: set[str] = set()
        self._models = {"": 0}  # each name's number in the entries
        self._logs = {"": 0}
        self._forms: set[Any] = set()
        self._offset = self._count = 0
        self._near_copies = NearCopies(None if settings.dedup == "near" else _COMPARED_FOR_THE_SPLIT)

    def finish(self) -> Summary:
        summary = self.summary
        summary.columns = sorted(self.columns)
        summary.unread = sorted(self.unread_columns)
        summary.tried_tasks = sorted(self._tried_tasks)
        summary.models = list(self._models)
        summary.notes = +summary.notes  # without the zeros
        return summary

    def drop(self, reason: str) -> None:
        self.summary.dropped[reason] += 1
        self.summary.rows += 1

    def redactor(self, is_log: bool) -> Redactor:
        """One that does what --secrets and --personal-data ask for."""
        secrets = self.settings.secrets or ("keep" if self.as_format_1 and not is_log else "redact")
        personal_data = self.settings.personal_data or ("redact" if is_log and not self.as_format_1 else "keep")
        return Redactor(secrets != "keep", personal_data == "redact")

    def add_row(self, shape: str, conversation: Conversation, place: Place, model: Any, task_digest: Any) -> None:
        """Adds the conversation of a plain row. `model` and `task_digest` are its columns of those names."""
        messages = conversation.get("messages", [])
        self._fill_placeholders([*messages, *conversation.get("rejected", ())], place)
        keys = turn_keys(conversation) if messages and "rejected" not in conversation else {}
        entries_before = self._count
        self.add(shape, conversation, place, keys, self.redactor(is_log=False), model=model)
        if task_digest and self._count > entries_before and self.sources[place.file].split == "train":
            self._tried_tasks.add(str(task_digest))

    def add(
        self,
        shape: str,
        conversation: Conversation,
        place: Place,
        keys: dict[int, int],
        redactor: Redactor,
        session_digest: int = 0,
        cause_if_empty: str | None = None,
        model: Any = None,
    ) -> int:
        """Cleans and writes a conversation, or drops it. Returns `session_digest`, or else its own."""
        summary = self.summary
        is_log = "from_log" in conversation
        if self.settings.stage == "base":
            conversation = _as_document(conversation)
        cause = self._reason_to_drop(conversation, cause_if_empty or NO_ANSWER)
        if cause is None:
            record = _encode(conversation, is_log)
            cleaned = redactor.redact(conversation)
            cause = self._note_findings(redactor, place)
            if cleaned is not conversation:
                conversation, record = cleaned, _encode(cleaned, is_log)
        summary.shapes[shape] += 1
        if cause:
            self.drop(cause)
            return session_digest

        # The split goes by the row as it was written, so that sorting its results moves no row to another side.
        digest = session_digest or xxhash.xxh3_64_intdigest(record)
        drops_near_copies = self.settings.dedup == "near"
        original = self._near_copies.original_of(conversation, digest) if is_log or drops_near_copies else None
        if original is not None:
            if drops_near_copies and self.sources[place.file].split == "train":
                self.drop("a near copy of another")
                return session_digest
            if original != digest:
                summary.links.append((digest, original))
        chosen_moved = order_results(conversation.get("messages", []))
        rejected_moved = order_results(conversation.get("rejected", []))
        if chosen_moved or rejected_moved:
            summary.notes["rows whose tool results were put in the order of their calls"] += 1
            record = _encode(conversation, is_log)

        self._note_form(conversation)
        summary.pairs += "rejected" in conversation
        model_number = self._note_model(model, conversation)
        log_number = self._note_log(shape, conversation) if is_log else 0
        origin = (summary.rows, place.file, place.line, model_number, log_number)
        if "text" in conversation:
            for passage in _passages(conversation["text"], self.settings.document_window):
                record = _encode(passage, is_log)
                key = xxhash.xxh3_64_intdigest(record)
                self._write_turn(key, 0, 0)
                self._write_entry(record, digest if is_log else key, record, origin)
        else:
            has_own_ids = not is_log and b'"tool_calls":' in record
            content = _encode(without_call_ids(conversation), is_log) if has_own_ids else record
            self._write_turns(conversation, keys, content)
            self._write_entry(record, digest, content, origin)
            summary.largest_chat = max(summary.largest_chat, len(record))
        summary.rows += 1
        return digest

    def _write_entry(self, record: bytes, digest: int, content: bytes, origin: tuple[int, ...]) -> None:
        """Appends a record and its ENTRY, whose last five fields are `origin`."""
        content_hash = xxhash.xxh3_64_intdigest(content)
        self.files.entries.write(_PACK_ENTRY(self._offset, digest, content_hash, len(record), *origin))
        self.files.records.write(record)
        self.files.records.write(b"\n")
        self._offset += len(record) + 1
        self._count += 1

    def _write_turns(self, conversation: Conversation, keys: dict[int, int], content: bytes) -> None:
        characters = len(str(conversation.get("tools", "")))
        for position, message in enumerate(conversation["messages"]):
            characters += len(message["content"]) + len(str(message.get("tool_calls", "")))
            if position in keys and position and is_answer(message):
                self._write_turn(keys[position], position, characters + len(message.get("reasoning", "")))
        if "rejected" in conversation:
            self._write_turn(xxhash.xxh3_64_intdigest(content), 0, characters)

    def _write_turn(self, key: int, position: int, characters: int) -> None:
        self.files.turns.write(_PACK_TURN(key, self._count, position, min(characters, 2**32 - 1)))

    def _note_findings(self, redactor: Redactor, place: Place) -> str | None:
        """Counts what the redactor found. Returns a reason, if that drops the conversation."""
        summary = self.summary
        if redactor.personal_data:
            summary.personal_data.update(redactor.personal_data)
        if not redactor.secrets:
            return None
        summary.secrets.update(redactor.secrets)
        if len(summary.secret_places) < _PLACES_NAMED:
            where = place_in(self.sources[place.file].path, place.line)
            summary.secret_places.append(f"{where}: {', '.join(sorted(redactor.secrets))}")
        if not redactor.replaces_secrets:
            summary.kept_secrets += redactor.secrets.total()
        return "it holds a secret" if self.settings.secrets == "drop" else None

    def _fill_placeholders(self, messages: list[Message], place: Place) -> None:
        if not fill_placeholders(messages, self.settings.identity or "", self.settings.maker):
            return
        if self.settings.identity is None:
            raise UserError(
                f"{place_in(self.sources[place.file].path, place.line)} would teach the model to call itself "
                "{{name}} or its maker {{author}}. Give the names to fill in: --identity NAME --maker NAME"
            )
        self.summary.notes["rows whose {{name}} or {{author}} was filled in"] += 1

    def _reason_to_drop(self, conversation: Conversation, cause_if_empty: str) -> str | None:
        if "messages" in conversation:
            if sum(message["role"] == "assistant" for message in conversation["messages"]) > MAX_TURNS:
                return f"more than {MAX_TURNS:,} turns"
            if "rejected" in conversation and has_equal_sides(conversation):
                return EQUAL_SIDES
            for side in ("messages", "rejected"):
                if side in conversation and not any(map(is_answer, conversation[side][1:])):
                    return cause_if_empty
            return None
        if not conversation["text"].strip():
            return "empty text"
        if self.settings.stage in ("instruct", "thinking"):
            return "plain text, which only --stage base or no stage trains"
        return None

    def _note_log(self, shape: str, conversation: Conversation) -> int:
        """Counts the conversation's calls for its format, and returns that format's number."""
        if shape not in self._logs:
            self._logs[shape] = len(self.summary.logs)
            self.summary.logs.append({})
        usage = self.summary.logs[self._logs[shape]]
        if "tools" not in conversation:
            note_calls(usage, conversation)
        self.summary.logged_calls |= "tools" in conversation or bool(usage.get("tools"))
        return self._logs[shape]

    def _note_form(self, conversation: Conversation) -> None:
        """Notes a conversation whose form is new. A template refuses a row for its form, not for its words."""
        forms = [_form_of(message) for message in conversation.get("messages", ())]
        features = {"tools" in conversation, *itertools.pairwise([None, *forms])}
        is_new = not features.issubset(self._forms)
        if is_new and len(self.summary.first_of_each_form) < MAX_TRACKED:
            self._forms |= features
            self.summary.first_of_each_form.append(self._count)

    def _note_model(self, model: Any, conversation: Conversation) -> int:
        """Counts a row whose answers say the value of its `model` column, and returns that value's number."""
        if not isinstance(model, str) or (model not in self._models and len(self._models) >= MAX_TRACKED):
            return 0
        key = name_key(model)
        answers = (each["content"] for each in conversation.get("messages", ()) if each["role"] == "assistant")
        if key and any(key in name_key(answer[:2000]) for answer in answers):
            self.summary.self_naming[model] += 1
        return self._models.setdefault(model, len(self._models))


def name_key(name: str) -> str:
    """Makes 'Zen Nano' and 'zen-nano' equal."""
    return re.sub(r"[\W_]+", "", name.casefold())


def _form_of(message: Message) -> tuple[Any, ...]:
    """A message's role, and which kinds of things it holds."""
    has_text = bool(message["content"])
    has_parallel_calls = len(message.get("tool_calls", ())) > 1
    return message["role"], has_text, len(message), "reasoning" in message, "tool_calls" in message, has_parallel_calls


def _encode(conversation: Conversation, is_log: bool) -> bytes:
    if is_log:  # other rows' bytes decide their side of the split, and so stay as `json` writes them
        with suppress(UnicodeEncodeError):
            return msgspec.json.encode(conversation)
    try:
        # Agents cut long output anywhere, also within an emoji.
        return _ENCODE(conversation).encode(errors="replace" if is_log else "strict")
    except UnicodeEncodeError as error:
        raise BadRow("its text is not valid UTF-8 (save the file as UTF-8) or holds half a surrogate pair") from error
    except TypeError as error:
        raise BadRow(f"a tool's argument cannot be written as JSON ({error})") from error


def _as_document(conversation: Conversation) -> Conversation:
    """Everything that a conversation says, in order, with no chat markers."""
    if "text" in conversation:
        return conversation
    parts = [json.dumps(tool, ensure_ascii=False) for tool in conversation.get("tools", [])]
    for message in conversation["messages"]:
        parts += [message.get("reasoning", ""), message["content"]]
        for call in message.get("tool_calls", []):
            parts.append(json.dumps({"name": call["name"], "arguments": call["arguments"]}, ensure_ascii=False))
    return {"text": "\n\n".join(part for part in parts if part)}


def _passages(text: str, max_seq_length: int) -> Iterator[Conversation]:
    """Cuts a long document into pieces of about a window, or a book would be a single step's single row."""
    size = max(_CHARACTERS_PER_TOKEN * max_seq_length, 2 * _CUT_SEARCH)
    if len(text) <= _WINDOWS_IN_A_LONG_DOCUMENT * size:
        yield {"text": text}
        return
    start = 0
    while start < len(text):
        end = min(start + size, len(text))
        cuts = (pattern.search(text, end, end + _CUT_SEARCH) for pattern in _CUTS)
        end = next((cut.start() for cut in cuts if cut), end)
        yield {
            "text": text[start:end],
            "preceded_by": text[max(0, start - _CONTEXT) : start],
            "continues": end < len(text),
        }
        start = end
