"""From logs to the index: runs a format's reader, selects its sessions, and trains each turn only once."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

from ...errors import UserError
from ..conversation import BadRow, Conversation, Message
from .bad_rows import cause_of, refuse_row
from .files import Rows
from .history import turn_keys
from .indexing import EXACT_COPY, MAX_TRACKED, IndexWriter
from .logs import EXCHANGES, LogFormat, exchanges
from .logs.reading import Cursor, Place
from .logs.transcript import FAILED, REFUSED, STOPPED, Event, Session
from .spool import Spool
from .tables import column_name
from .where import NOT_SELECTED, Day, Names, Where

_MALFORMED = (LookupError, TypeError, AttributeError, RecursionError, ValueError)
_COUNTED_AS = {FAILED: "failed_calls", REFUSED: "refusals", STOPPED: "stopped_calls"}
_COPIED = "turns not trained because they are copies, as in a fork or a resumed session"
_READERS_KEYS = ("is_error", "outcomes", "withheld", "turn_id")  # of a message; the index holds none


class SessionReader:
    """Reads logs of any format. Sessions that cross files wait in `spool` until `read_gathered`."""

    def __init__(self, writer: IndexWriter, where: Where, spool: Spool) -> None:
        self._writer, self._where, self._spool = writer, where, spool
        self._summary = writer.summary
        self._row_columns: dict[str, set[str]] = {}  # by format, the columns of --where tested on its rows
        self._session_of_turn: dict[int, int] = {}  # a turn's key, and the digest of the first session with it

    def read_events(self, log: LogFormat, file: int, rows: Rows) -> None:
        """Reads a file whose rows are events."""
        cursor = self._cursor(Place(file, 1))
        events = self._events(log, file, rows)
        if log.gather is None:
            self._read(log, cursor.follow(events), cursor)
            return
        for event_place, event in events:
            cursor.place = event_place
            cursor.first = cursor.first or event
            self._gather(log, event, cursor)

    def read_row(self, log: LogFormat, row: Event, place: Place) -> None:
        """Reads a row that holds a whole log. --where may name its columns, or facts of its session."""
        fields = {column_name(key): value for key, value in row.items() if column_name(key) in self._where.columns}
        self._row_columns.setdefault(log.name, set()).update(fields)
        if not self._where.selects(fields, only=fields):
            self._writer.drop(NOT_SELECTED)
        elif log.gather:
            self._gather(log, row, self._cursor(place))
        else:
            self._read(log, row, self._cursor(place))
        if not log.gather:  # they say nothing of the next row
            self._row_columns.pop(log.name)

    def read_gathered(self) -> None:
        """Reads the sessions in the spool, once all files have been seen."""
        for log, place, pieces in self._spool.sessions():
            cursor = self._cursor(place)
            self._read(log, cursor.follow(pieces), cursor)

    def _cursor(self, place: Place) -> Cursor:
        return Cursor(self._writer.sources[place.file].path, place, self._summary.notes)

    def _events(self, log: LogFormat, file: int, rows: Rows) -> Iterator[tuple[Place, Event]]:
        for line, row in rows:
            if isinstance(row, dict):
                yield Place(file, line), row
            else:
                error = row if isinstance(row, BadRow) else BadRow("the event is not a JSON object")
                self._refuse(log, Place(file, line), row, error)

    def _gather(self, log: LogFormat, event: Event, cursor: Cursor) -> None:
        try:
            if log.gather and (piece := log.gather(event, cursor)):
                self._spool.add(log, piece, cursor.place)
        except _MALFORMED as error:
            self._refuse(log, cursor.place, event, error)

    def _read(self, log: LogFormat, content: Any, cursor: Cursor) -> None:
        start = cursor.place  # for a file of events, its first line
        try:
            for session in log.read(content, cursor):
                self._select(log, session, start)
        except _MALFORMED as error:
            self._refuse(log, cursor.place, content if isinstance(content, dict) else None, error)

    def _refuse(self, log: LogFormat, place: Place, raw: Any, error: Exception) -> None:
        if isinstance(error, UserError):  # a ValueError too, but not this row's fault
            raise error
        refuse_row(self._writer, place, raw, cause_of(error, log.name), is_log=True)

    def _select(self, log: LogFormat, session: Session, place: Place) -> None:
        """Counts a session, and writes it if --where selects it."""
        summary = self._summary
        conversations = [each for each in session.conversations() if _has_begun(each)]
        facts = _facts_of(session, conversations, log.name)
        self._writer.columns.update(facts)
        if not conversations:
            summary.notes.update(session.notes)
            summary.notes["sessions left out that hold no answer"] += 1
            return
        _count_names(summary.agents_models, session.models)
        _count_names(summary.projects, [session.project])

        untested = set(self._where.columns) - self._row_columns.get(log.name, set())
        if not self._where.selects(facts, only=untested):
            for _ in conversations:
                self._writer.drop(NOT_SELECTED)
        elif self._writer.as_format_1 and log is EXCHANGES:  # which were not kept together
            for conversation in conversations:
                self._write(log, Session(), [conversation], place)
        elif log is EXCHANGES:
            self._write(log, session, exchanges.joined(conversations, session.notes), place)
        else:
            self._write(log, session, conversations, place)

    def _write(self, log: LogFormat, session: Session, conversations: list[Conversation], place: Place) -> None:
        """Writes the conversations under one digest: of the session's name, or else of the first of them."""
        summary = self._summary
        summary.notes.update(session.notes)
        summary.sessions.update(sessions=1, refusals=session.undone_refusals, interruptions=session.interruptions)
        summary.sessions["interrupted_sessions"] += session.interruptions > 0
        if session.date:
            dates = [session.date, *summary.dates]
            summary.dates = [min(dates), max(dates)]
        redactor = self._writer.redactor(is_log=True)
        name_digest = _digest_of(session.name) if session.name else 0
        digest = name_digest
        for conversation in conversations:
            conversation["from_log"] = True
            keys = turn_keys(conversation, name_digest)
            originals = self._withhold_turns(conversation, keys, name_digest)
            for message in conversation["messages"]:
                for key in _READERS_KEYS:
                    message.pop(key, None)  # type: ignore[misc]
            cause_if_empty = EXACT_COPY if originals else session.unusable
            digest = self._writer.add(log.name, conversation, place, keys, redactor, digest, cause_if_empty)
            summary.links += [(digest, original) for original in originals if digest and original]
        if digest and not self._writer.as_format_1:
            summary.links += [(digest, _digest_of(relative)) for relative in session.relatives]

    def _withhold_turns(self, conversation: Conversation, keys: dict[int, int], digest: int) -> set[int]:
        """Makes context of the turns that must not be trained. Returns the sessions that some were copied from."""
        originals = set()
        drops_copies = self._writer.settings.dedup != "none"
        for position, key in keys.items():
            turn = conversation["messages"][position]
            if turn.get("context_only"):
                continue
            reason = None if self._writer.as_format_1 else _why_withheld(turn)
            if drops_copies and "turn_id" in turn and key in self._session_of_turn:
                reason = _COPIED
                originals.add(self._session_of_turn[key])
            else:
                self._summary.sessions.update(_COUNTED_AS[outcome] for outcome in turn.get("outcomes", ()))
                if "turn_id" in turn:
                    self._session_of_turn[key] = digest
            if reason:
                turn["context_only"] = True
                self._summary.notes[reason] += 1
        return originals


def _facts_of(session: Session, conversations: list[Conversation], agent: str) -> dict[str, Any]:
    """What --where selects a session by. Subagents' turns count, and copies of turns do not."""
    messages = [message for conversation in conversations for message in conversation["messages"]]
    turns = [each for each in messages if each["role"] == "assistant" and not each.get("context_only")]
    outcomes = Counter(outcome for turn in turns for outcome in turn.get("outcomes", ()))
    return {
        "agent": Names([agent, agent.replace(" ", "-"), agent.partition(" ")[0]]),
        "model": Names(session.models),
        "project": Names(filter(None, [session.folder, session.project])),
        "date": Day(session.date),
        "turns": len(turns),
        "tool_calls": sum(len(turn.get("tool_calls", ())) for turn in turns),
        "failed_calls": outcomes[FAILED],
        "refusals": outcomes[REFUSED] + session.undone_refusals,
        "interruptions": session.interruptions,
    }


def _has_begun(conversation: Conversation) -> bool:
    return any(message["role"] != "system" for message in conversation["messages"])


def _why_withheld(turn: Message) -> str | None:
    for outcome in (REFUSED, STOPPED):
        if outcome in turn.get("outcomes", ()):
            return f"turns not trained because the user {outcome} a call"
    return turn.get("withheld")


def _count_names(counts: Counter[str], names: Iterable[str]) -> None:
    for name in names:
        if name and (name in counts or len(counts) < MAX_TRACKED):
            counts[name] += 1


def _digest_of(session_name: str) -> int:
    return xxhash.xxh3_64_intdigest(ascii(session_name).encode())
