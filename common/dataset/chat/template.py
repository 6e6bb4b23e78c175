"""A model's chat template, and what probing it shows: how a turn ends, and what it does with tools and reasoning."""

from __future__ import annotations

import copy
import inspect
import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from jinja2 import TemplateError, TemplateSyntaxError

from ...errors import UserError, first_line
from ..conversation import BadRow, Message, ToolCall, map_strings
from ..read.calls import numbered_call_id
from ..read.messages import REASONING_FIELDS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tools = list[dict[str, Any]] | None

THINK_TAGS = ("<think>", "</think>")
OTHER_TEMPLATE = "pass another template with --chat-template FILE"

_LOOKS_LIKE_A_MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>")
_TOOL_TAG = re.compile(r"</?(?:tool|function|arg)\w*>")
# Probes use words that begin with "Zq", which no template prints by itself.
_ASKED: Message = {"role": "user", "content": "ZqAsked"}
_ANSWERED: Message = {"role": "assistant", "content": "ZqAnswered"}
_ASKED_AGAIN: Message = {"role": "user", "content": "ZqAgain"}
# Put inside a quoted marker, it hides that marker from the template and the tokenizer. No valid text holds it.
QUOTE = "\udfff"
_SEAM_CONTEXT = 64
_SLICE = 2**15  # characters
_TOKENS_FROM_A_CUT = 8  # at most, that slicing a text adds
_CHARACTERS_A_TOKEN = 8  # few texts have more
_ALWAYS_COUNTED = 2**17  # characters; past the limit too, so that the advice on lengths is exact


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the words, as group 1; with no words, nothing."""
    alternatives = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")


def quote(text: str, markers: re.Pattern[str]) -> tuple[str, int]:
    """The text with each marker hidden, and how many there were."""
    return markers.subn(lambda match: match[0][0] + QUOTE + match[0][1:], text)


class Estimate(NamedTuple):
    """Of a whole text, from its beginning."""

    tokens: int
    characters_read: int


class Encoder:
    """Text to token ids, with quoted control tokens kept as ordinary text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_tokens = {token.content for token in added.values() if token.special}
        self.special_tokens.update(tokenizer.all_special_tokens)
        self._special = any_of(self.special_tokens)
        self._markers = any_of(self.added_tokens)
        self._marker_ids = set(self.added_tokens.values())
        self._special_ids = set(tokenizer.convert_tokens_to_ids(list(self.special_tokens))) - {tokenizer.unk_token_id}

    def encode(self, text: str) -> list[int]:
        if QUOTE not in text:
            return self._ids(text)
        ids: list[int] = []
        pending = ""
        for piece in self._special.split(text):
            if QUOTE in piece:
                ids += self._ids(pending) + self._ordinary_ids(piece)
                pending = ""
            else:
                pending += piece
        return ids + self._ids(pending)

    def encode_after(self, before: str, text: str) -> tuple[list[int], bool]:
        """The ids of `text` where it follows `before`, and whether encoding both at once gives the same ids."""
        tail = before[-_SEAM_CONTEXT:]
        tail_ids, joined = self.encode(tail), self.encode(tail + text)
        if joined[: len(tail_ids)] == tail_ids:
            return joined[len(tail_ids) :], True
        return self.encode(text), False

    def estimate_past(self, text: str, limit: int) -> Estimate | None:
        """For a text that has far more than `limit` tokens; None for any other.

        Tokenizing takes over 100 bytes a character, so such a text is counted in slices, up to the limit.
        """
        if len(text) <= max(_CHARACTERS_A_TOKEN * limit, _ALWAYS_COUNTED):
            return None
        tokens = end = 0
        while tokens <= limit or end < _ALWAYS_COUNTED:
            if end >= len(text):
                return None
            tokens += len(self.encode(text[end : end + _SLICE])) - _TOKENS_FROM_A_CUT
            end += _SLICE
        return Estimate(tokens * len(text) // min(end, len(text)), min(end, len(text)))

    def ends_of_markers(self, text: str, ids: list[int]) -> list[tuple[int, int]]:
        """The characters and the tokens up to the end of each added token, which no merge crosses."""
        in_text = list(self._markers.finditer(text))
        in_ids = [end for end, token in enumerate(ids, 1) if token in self._marker_ids]
        if [self.added_tokens[marker[0]] for marker in in_text] != [ids[end - 1] for end in in_ids]:
            return []
        return [(marker.end(), end) for marker, end in zip(in_text, in_ids, strict=True)]

    def _ids(self, text: str, **options: bool) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False, **options) if text else []

    def _ordinary_ids(self, text: str) -> list[int]:
        """Encodes text that holds no real special token, and at least one quoted marker."""
        whole = self._ids(text.replace(QUOTE, ""), split_special_tokens=True)
        pieces = [token for piece in text.split(QUOTE) for token in self._ids(piece)]
        # Tokenizers split only the tokens flagged as special, and some not even those. Cutting always works.
        added = self._special_ids.union(self.added_tokens.values())
        same_markers = [token for token in whole if token in added] == [token for token in pieces if token in added]
        return whole if same_markers else pieces


def _probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


class ChatTemplate:
    """Renders conversations as a server would, and knows the tokens at which a turn stops."""

    def __init__(self, encoder: Encoder, model_stop_ids: Sequence[int], switches_thinking: bool = True) -> None:
        """Probes the template. Without `switches_thinking`, it is never told `enable_thinking=False`."""
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self.plain_options: dict[str, bool] = {"enable_thinking": False} if switches_thinking else {}
        self.options: dict[str, Any] = {}  # a row's own
        self._added = any_of({*encoder.added_tokens, *encoder.special_tokens})
        self._reasoning_field: str | None = None
        self.prints_reasoning_only_with_calls = False
        self._arguments_as_text = False
        self._call_ids = "as given"
        self.check_form = lru_cache(maxsize=4096)(self._check_form)

        try:
            exchange = self.render([_ASKED, _ANSWERED, _ASKED_AGAIN], None, prompt=True)
            last_turn = self.render([_ASKED, _ANSWERED], None)
        except BadRow as error:
            raise UserError(f"On a plain question and answer, {error}.") from error
        if not all(message["content"] in exchange for message in (_ASKED, _ANSWERED, _ASKED_AGAIN)):
            raise UserError(f"The chat template does not print the messages it is given; {OTHER_TEMPLATE}.")
        self._probe_reasoning_field()
        self.opens_every_turn_with_reasoning = "".join(THINK_TAGS) + "ZqAnswered" in exchange
        inline: Message = {"role": "assistant", "content": "<think>ZqReasoned</think>ZqAnswered"}
        self.keeps_inline_reasoning = "ZqReasoned" in self._try([_ASKED, inline], None)
        tool_turn, tool_exchange = self._probe_tool_calls()
        self._check_single_ids(exchange + last_turn + tool_exchange)

        closing = self._added.search(last_turn.partition("ZqAnswered")[2])
        after_answer = exchange.partition("ZqAnswered")[2]
        self._answer_stop = closing[0] if closing else self._opening_token(after_answer) or self._end_of_text()
        self._call_stop = self._stop_after_call(tool_turn, tool_exchange, closes_turns=bool(closing))
        own_stops = self._tokenizer.convert_tokens_to_ids([self._answer_stop, self._call_stop])
        self.trained_stop_ids: list[int] = list(dict.fromkeys(own_stops))
        self.stop_ids: list[int] = list(dict.fromkeys([*own_stops, *model_stop_ids]))
        stops = {self._answer_stop, self._call_stop}
        stops.update(token for token, token_id in encoder.added_tokens.items() if token_id in self.stop_ids)
        self._stops = any_of(stops)

        turn_markers = set(self._added.findall(exchange + last_turn)).difference(THINK_TAGS)
        markers = {token for token in encoder.special_tokens | turn_markers | stops if len(token.strip()) > 1}
        self.markers = any_of(markers)
        # Templates cut an answer at these tags, wherever they stand in it.
        self.assistant_markers = any_of(markers.union(THINK_TAGS) if self._reasoning_field else markers)
        tool_markers = {*self._added.findall(tool_exchange), *_TOOL_TAG.findall(tool_exchange)}
        self.tool_markers = any_of(tag for tag in tool_markers.difference(markers, THINK_TAGS) if tag.strip())
        used = set(self._added.findall(exchange + last_turn + tool_exchange + self._reasoning_sample())) | stops
        self.control_ids: list[int] = sorted(self._tokenizer.convert_tokens_to_ids(list(used)))

    @property
    def renders_reasoning(self) -> bool:
        return self._reasoning_field is not None

    @property
    def lists_tools(self) -> bool:
        return "ZqListed" in self._try([_ASKED, _ANSWERED], [_probe_tool("ZqListed")])

    def uses(self, option: str) -> bool:
        return re.search(rf"\b{re.escape(option)}\b", str(self._tokenizer.chat_template)) is not None

    def with_options(self, options: dict[str, Any]) -> ChatTemplate:
        """A copy that renders with a request's chat_template_kwargs."""
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        if taken := sorted(reserved.intersection(options)):
            raise BadRow(f"chat_template_kwargs has {taken[0]!r}, which is no option of a template")
        changed = copy.copy(self)
        changed.options = map_strings(options, lambda text: quote(text, self.markers)[0])
        return changed

    def render(self, messages: Sequence[Message], tools: Tools, *, prompt: bool = False, thinking: bool = False) -> str:
        """The messages as text, with `prompt` up to where the next answer begins. Raises BadRow if refused."""
        options = {"enable_thinking": True} if thinking else self.plain_options
        try:
            return self._tokenizer.apply_chat_template(
                [self._as_served(message) for message in messages],
                tools=tools,
                tokenize=False,
                add_generation_prompt=prompt,
                **(options | self.options),
            )
        except TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error on line {error.lineno}: {error}; {OTHER_TEMPLATE}."
            ) from error
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise BadRow(f"the chat template refuses it ({first_line(error)}); {OTHER_TEMPLATE}") from error

    def accepts(self, messages: Sequence[Message]) -> bool:
        return bool(self._try(messages, None))

    def until_stop(self, answer: str, calls_tools: bool) -> str:
        """The answer up to the token at which a server stops, which some templates leave to the next turn."""
        stop = self._stops.search(answer)
        return answer[: stop.end()] if stop else answer + (self._call_stop if calls_tools else self._answer_stop)

    def rename_calls(self, messages: Sequence[Message]) -> None:
        """Gives calls and their results the form of id that this template needs, in place."""
        if self._call_ids == "as given":
            return
        renamed: dict[str, str] = {}
        count = 0
        for message in messages:
            for call in message.get("tool_calls", []):
                if self._call_ids == "named":
                    new_id = f"functions.{call['name']}:{count}"
                else:
                    new_id = call["id"] if len(call["id"]) == 9 and call["id"].isalnum() else numbered_call_id(count)
                renamed[call["id"]] = new_id
                call["id"] = new_id
                count += 1
            if "tool_call_id" in message:
                message["tool_call_id"] = renamed.get(message["tool_call_id"], message["tool_call_id"])

    def _check_form(self, form: tuple[tuple[str, bool, int], ...], has_tools: bool) -> str | None:
        """What the template would leave out of messages with these roles, texts and numbers of calls."""
        expected = {"ZqListed": "its tool list"} if has_tools else {}
        messages: list[Message] = []
        waiting: list[ToolCall] = []
        for position, (role, has_text, call_count) in enumerate(form):
            message: Message = {"role": role, "content": f"Zq{position}Text" if has_text else ""}
            if has_text:
                beside_calls = "the text beside a tool call" if call_count else f"a {role} message"
                expected[message["content"]] = "a tool's result" if role == "tool" else beside_calls
            if call_count:
                waiting = [_probe_call(position, number) for number in range(call_count)]
                message["tool_calls"] = list(waiting)
                expected.update({call["arguments"]["key"]: "its tool calls" for call in waiting})
            if role == "tool":
                call = waiting.pop(0) if waiting else _probe_call(position, 0)
                message["tool_call_id"] = call["id"]
            messages.append(message)
        tools = [_probe_tool("ZqListed")] if has_tools else None
        # Some templates print the system prompt only in a prompt, so both views count.
        text = self.render(messages, tools) + self.render(messages[:-1], tools, prompt=True)
        printed = set(re.findall(r"Zq(?:Listed|\d+Text|\d+x\d+Value)", text))
        lost = dict.fromkeys(what for word, what in expected.items() if word not in printed)
        return " and ".join(lost) or None

    def _as_served(self, message: Message) -> dict[str, Any]:
        served: dict[str, Any] = {"role": message["role"], "content": message["content"]}
        if "reasoning" in message and self._reasoning_field:
            served[self._reasoning_field] = message["reasoning"]
        if "tool_calls" in message:
            served["tool_calls"] = [self._served_call(call) for call in message["tool_calls"]]
        return served | {key: message.get(key) for key in ("tool_call_id", "name") if key in message}

    def _served_call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.dumps(call["arguments"], ensure_ascii=False) if self._arguments_as_text else call["arguments"]
        return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": arguments}}

    def _try(self, messages: Sequence[Message], tools: Tools, thinking: bool = False) -> str:
        """Renders a probe, for which a refusal is an answer too: the empty text."""
        try:
            return self.render(messages, tools, thinking=thinking)
        except BadRow:
            return ""

    def _reasoning_sample(self) -> str:
        return self._try([_ASKED, {**_ANSWERED, "reasoning": "ZqReasoned"}], None, thinking=True)

    def _probe_reasoning_field(self) -> None:
        """Tries each name under which a message may hold its reasoning, and keeps the one that is printed."""
        for field in REASONING_FIELDS:
            self._reasoning_field = field
            if "ZqReasoned" in self._reasoning_sample():
                return
        # Kimi K2 Thinking's drops an answer's reasoning as soon as that answer is whole.
        if "".join(THINK_TAGS) in self._reasoning_sample():
            calling: Message = {**_ANSWERED, "reasoning": "ZqReasoned", "tool_calls": [_probe_call(0, 0)]}
            for field in REASONING_FIELDS:
                self._reasoning_field = field
                if "ZqReasoned".join(THINK_TAGS) in self._try([_ASKED, calling], None, thinking=True):
                    self.prints_reasoning_only_with_calls = True
                    return
        self._reasoning_field = None

    def _probe_tool_calls(self) -> tuple[str, str]:
        """Settles the form of arguments and ids. Returns a rendered call, without and with its result."""

        def rendered(call_id: str, with_result: bool = True) -> str:
            call: ToolCall = {"id": call_id, "name": "ZqCalled", "arguments": {"key": "ZqValue"}}
            result: Message = {"role": "tool", "content": "ZqResult", "tool_call_id": call_id}
            messages: list[Message] = [_ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
            return self._try(messages if with_result else messages[:2], [_probe_tool("ZqListed")])

        call_id = numbered_call_id(0)
        as_object = rendered(call_id)
        self._arguments_as_text = "ZqValue" not in as_object or "'ZqValue'" in as_object
        exchange = rendered(call_id)
        if call_id in exchange and "ZqCalled" not in exchange:
            self._call_ids = "named"  # Kimi: the server reads the function's name from the id
        elif exchange and not rendered("call_1"):
            self._call_ids = "nine characters"
        return rendered(call_id, with_result=False), exchange

    def _stop_after_call(self, turn: str, exchange: str, closes_turns: bool) -> str:
        if "ZqValue" not in turn:
            return self._answer_stop
        ending = turn.partition("ZqValue")[2].rstrip()
        if closes_turns:
            tokens = self._added.findall(ending)
            ends_in_another = tokens and self._answer_stop not in tokens and ending.endswith(tokens[-1])
            return tokens[-1] if ends_in_another else self._answer_stop
        return self._opening_token(exchange.partition("ZqValue")[2].removeprefix(ending)) or self._answer_stop

    def _opening_token(self, text: str) -> str | None:
        token = self._added.match(text.lstrip())
        return token[0] if token else None

    def _end_of_text(self) -> str:
        if not self._tokenizer.eos_token:
            raise UserError(
                f"Neither the chat template nor the tokenizer has a token that ends a turn; {OTHER_TEMPLATE}."
            )
        return self._tokenizer.eos_token

    def _check_single_ids(self, sample: str) -> None:
        markers = dict.fromkeys(_LOOKS_LIKE_A_MARKER.findall(sample))
        if split := [marker for marker in markers if len(self._encoder.encode_after("\n", marker)[0]) != 1]:
            raise UserError(
                f"The chat template uses {', '.join(split)}, which this tokenizer does not have as single tokens, so "
                f"the model could not learn where a turn ends. Use a base model that has them, or {OTHER_TEMPLATE}."
            )


def _probe_call(position: int, number: int) -> ToolCall:
    arguments = {"key": f"Zq{position}x{number}Value"}
    return {"id": numbered_call_id(position * 100 % 100_000 + number), "name": "ZqCalled", "arguments": arguments}
