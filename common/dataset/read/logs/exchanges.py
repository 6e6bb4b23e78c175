"""Requests to an API with their responses. Only a response is trained: each earlier answer has a row of its own."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import xxhash

from ...conversation import Conversation, Message
from ..calls import numbered_call_id
from ..files import parse_json
from ..messages import CUT_OFF, read_messages
from ..shapes import read_conversation, template_options
from ..values import has_any
from . import gemini, responses
from .message_lists import note_outcomes
from .reading import Cursor, Piece
from .transcript import BLIND, Event, Session, is_cut_off

_ANSWERS = ("choices", "output", "candidates", "role")
_OF_THE_PROMPT = ("system", "tools", "reasoning_effort", "chat_template_kwargs")
_SESSION_IN_A_USER_ID = re.compile(r"session(?:_id)?\W*_?([\w-]{8,})")
_SHOWN = ("role", "content", "reasoning", "tool_calls", "tool_call_id", "name")
_BILLING = "x-anthropic-billing-header"
_DELTAS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}


class _Exchange(NamedTuple):
    session: str
    time: Any
    model: Any
    conversations: list[Conversation]
    link: tuple[Event, Event] | None  # the request and the response, if they must wait for the rest of their chain


def recognizes(row: Event) -> bool:
    """Whether the row is a request to an API with its response."""
    if isinstance(row.get("output"), list):
        return str(row.get("id")).startswith("resp") and "input" in row  # a stored response, with its input
    if "response" not in row:
        return False
    request, response = _request_and_response(row)
    if not has_any(request, ("messages", "contents", "input")):
        return False
    return not isinstance(row["response"], str) if "request" in row else has_any(response, _ANSWERS)


def read_request(request: Event, notes: Counter[str]) -> Conversation:
    """What the model is shown for a request of Chat Completions, Messages or Responses. `serve` reads with this too."""
    if "messages" not in request:
        transcript = responses.begin(Session(notes=notes), request)
        transcript.is_context = True
        responses.add_input(transcript, request["input"])
        conversation = transcript.conversation()
        if options := template_options(request):
            conversation["template_options"] = options
        return conversation
    fields = {name: request[name] for name in _OF_THE_PROMPT if name in request}
    if request.get("tool_choice") in ("none", {"type": "none"}):
        fields.pop("tools", None)
    if isinstance(fields.get("system"), list):  # Claude Code's first block changes from one request to the next
        fields["system"] = [block for block in fields["system"] if not str(block.get("text")).startswith(_BILLING)]
    history = [message | {"weight": 0} for message in request["messages"]]
    _, conversation = read_conversation(fields | {"messages": history}, notes)
    return conversation


def gather(row: Event, cursor: Cursor) -> Piece | None:
    """Keeps an exchange under its session's id, or without one under its opening request and answer."""
    request, response = _request_and_response(row)
    if isinstance(stream := response.get("body_raw") or response.get("body"), str):
        response = _response_of_stream(stream)
    if not has_any(response, _ANSWERS):
        cursor.notes["exchanges left out whose response is an error, or a stream that cannot be read"] += 1
        return None
    if "served_with" in row:
        return _as_served(row, request, response, cursor)
    previous = request.get("previous_response_id") or response.get("previous_response_id")
    conversations = [] if previous else _conversations(request, response, cursor)
    session = _session_id(row, request) or (str(previous) if previous else _opening(conversations))
    time = row.get("timestamp") or row.get("logged_at") or response.get("created") or response.get("created_at")
    model = response.get("model") or request.get("model")
    if "output" not in response:
        return Piece((session,), tuple(_Exchange(session, time, model, conversations, None)))
    link = (request | {"previous_response_id": previous}, response)
    chain = [str(name) for name in (previous, response.get("id")) if name]
    return Piece((session, *chain), tuple(_Exchange(session, time, model, [], link)))


def read(pieces: Iterable[Any], cursor: Cursor) -> Iterator[Session]:
    """The exchanges of one session."""
    session = Session()
    links = []
    texts: dict[str, str] = {}
    for exchange in map(_Exchange._make, pieces):
        session.name = session.name or exchange.session
        session.describe(time=exchange.time, model=exchange.model)
        if exchange.link:
            links.append(exchange.link)
        for conversation in exchange.conversations:
            for message in conversation["messages"]:  # each request repeats the history, which is then held once
                message["content"] = texts.setdefault(message["content"], message["content"])
            session.parts.append(conversation)
    _add_chains(session, links)
    conversations = session.conversations()
    session.parts = list(conversations)
    _copy_outcomes(conversations)
    yield session


def _as_served(row: Event, request: Event, response: Event, cursor: Cursor) -> Piece:
    """A row of `serve --record`. Its prompt is read as the server read it, with the template's options of then."""
    if "output" in response:
        conversation, transcript = read_request(request, cursor.notes), Session(notes=cursor.notes).transcript()
        responses.add_output(transcript, response)
        conversation["messages"] += transcript.conversation()["messages"]
        _number_calls(conversation["messages"])
        conversations = [conversation]
    else:
        conversations = _conversations(request, response, cursor)
    for conversation in conversations:
        if row["served_with"]:
            conversation["template_options"] = row["served_with"]
        if any("tool_calls" in message for message in conversation["messages"]):
            conversation.setdefault("tools", [])  # or a list would be derived from the calls
    session = _session_id(row, request) or _opening(conversations)
    exchange = _Exchange(session, row.get("timestamp"), response.get("model"), conversations, None)
    return Piece((session,), tuple(exchange))


def _number_calls(messages: list[Message]) -> None:
    """Numbers the last turn's calls on from the earlier ones, as they are when it has become history."""
    earlier = sum(len(message.get("tool_calls", ())) for message in messages[:-1])
    for number, call in enumerate(messages[-1].get("tool_calls", ()), earlier):
        call["id"] = numbered_call_id(number)


def joined(conversations: list[Conversation], notes: Counter[str]) -> list[Conversation]:
    """Where a request goes on from an earlier exchange, the two become one, in which both turns are trained."""
    kept: dict[int, Conversation] = {}
    latest: dict[bytes, int] = {}  # by its digest, the number of a conversation that no other has continued
    for number, conversation in enumerate(conversations):
        digests = list(_digests(conversation))
        if digests[-1] in latest:
            notes["exchanges left out that repeat the one before"] += 1
            continue
        for length in range(len(digests) - 1, 0, -1):
            if digests[length - 1] in latest:
                conversation["messages"][:length] = kept.pop(latest.pop(digests[length - 1]))["messages"]
                break
        kept[number] = conversation
        latest[digests[-1]] = number
    return list(kept.values())


def _digests(conversation: Conversation) -> Iterator[bytes]:
    """Of all that a template is given, up to each message."""
    digest = xxhash.xxh3_128(json.dumps([conversation.get("tools"), conversation.get("template_options")]).encode())
    for message in conversation["messages"]:
        digest.update(json.dumps([message.get(key) for key in _SHOWN]).encode())
        yield digest.digest()


def _copy_outcomes(conversations: list[Conversation]) -> None:
    """Tells each response what became of its calls, which shows only in the next request."""
    turns = [message for each in conversations for message in each["messages"] if "tool_calls" in message]
    outcomes = {_calls_of(turn): turn["outcomes"] for turn in turns if "outcomes" in turn}
    if not outcomes:
        return
    for turn in turns:
        if not turn.get("context_only") and _calls_of(turn) in outcomes:
            turn["outcomes"] = outcomes[_calls_of(turn)]


def _request_and_response(row: Event) -> tuple[Event, Event]:
    """A row's two sides. Proxies keep each as an object, or as the `body` of one."""
    sides = (side if isinstance(side, dict) else {} for side in (row.get("request", row), row.get("response", row)))
    request, response = (side["body"] if isinstance(side.get("body"), dict) else side for side in sides)
    return request, response


def _conversations(request: Event, response: Event, cursor: Cursor) -> list[Conversation]:
    """One for each of the response's choices."""
    if "output" in response:
        session = Session()  # only to tell its opening; it is read again, and counted, with its chain
        _add_chains(session, [(request, response)])
        return session.conversations()
    if "candidates" in response:
        session = Session(notes=cursor.notes)
        for candidate in response["candidates"]:
            gemini.add_exchange(session, request, candidate)
        return session.conversations()
    conversations = []
    for choice in response.get("choices", [{"message": response, "finish_reason": response.get("stop_reason")}]):
        conversation = read_request(request, cursor.notes)
        answers = read_messages([{"role": "assistant"} | choice["message"]], cursor.notes)
        conversation["messages"] += answers
        note_outcomes(conversation["messages"])
        if is_cut_off(choice.get("finish_reason")):
            conversation["messages"][-1]["withheld"] = CUT_OFF
        conversations.append(conversation)
    return conversations


def _add_chains(session: Session, links: list[tuple[Event, Event]]) -> None:
    """Adds a conversation for each chain of responses that name the one before, while its instructions stay."""
    numbers = {response.get("id"): number for number, (_, response) in enumerate(links)}
    parents = [numbers.get(request.get("previous_response_id") or "") for request, _ in links]
    settings = [(request.get("instructions"), request.get("tools")) for request, _ in links]
    continued = {
        parent for number, parent in enumerate(parents) if parent is not None and settings[parent] == settings[number]
    }
    trained: set[int] = set()
    for last in sorted(set(range(len(links))) - continued):
        chain: dict[int, None] = {}
        number: int | None = last
        while number is not None and number not in chain:
            chain[number] = None
            number = parents[number]
        transcript = responses.begin(session, links[last][0])
        first_request, _ = links[list(chain)[-1]]
        if first_request.get("previous_response_id"):
            transcript.withheld = BLIND
        for number in reversed(chain):
            request, response = links[number]
            transcript.is_context = True
            responses.add_input(transcript, request.get("input"))
            transcript.is_context = number in trained or settings[number] != settings[last]
            responses.add_output(transcript, response)
            if not transcript.is_context:
                trained.add(number)


def _session_id(row: Event, request: Event) -> str | None:
    metadata = request["metadata"] if isinstance(request.get("metadata"), dict) else {}
    for fields in (row, metadata):
        for key in ("session_id", "sessionId", "conversation_id"):
            if fields.get(key):
                return str(fields[key])
    found = _SESSION_IN_A_USER_ID.search(str(metadata.get("user_id")))  # as Claude Code writes it
    return found[1] if found else None


def _opening(conversations: list[Conversation]) -> str:
    said: list[Any] = []
    messages = conversations[0]["messages"] if conversations else []
    for message in messages:
        if message["role"] != "system":
            said += [message["content"].strip(), [call["arguments"] for call in message.get("tool_calls", ())]]
        if message["role"] == "assistant":
            break
    return xxhash.xxh3_64_hexdigest(json.dumps(said).encode())


def _calls_of(turn: Message) -> str:
    return json.dumps(turn["tool_calls"])


def _response_of_stream(text: str) -> Event:
    """Joins server-sent events into one response. Empty for any API but Anthropic's and Responses."""
    lines = (line.removeprefix("data:").strip() for line in text.split("\n")[:-1] if line.startswith("data:"))
    events = [parse_json(line) for line in lines if line.startswith("{")]
    if events and "response" in events[-1]:
        return events[-1]["response"]
    if not events or events[0].get("type") != "message_start":
        return {}
    message = events[0]["message"] | {"stop_reason": "aborted"}
    pieces: dict[int, list[str]] = {}
    blocks: dict[int, Event] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
            pieces[event["index"]] = []
        elif event["type"] == "content_block_delta" and event["delta"]["type"] in _DELTAS:
            pieces[event["index"]].append(event["delta"][_DELTAS[event["delta"]["type"]]])
        elif event["type"] == "message_delta":
            message["stop_reason"] = event["delta"].get("stop_reason")
    for index, block in blocks.items():
        if joined := "".join(pieces[index]):
            block[block["type"] if block["type"] in ("text", "thinking") else "input"] = joined
    return message | {"content": list(blocks.values())}
