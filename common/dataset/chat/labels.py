"""Conversations to token sequences with labels."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import UserError
from ...families import family_of, hub
from ...settings.paths import template_file
from ...settings.schema import Settings
from ..conversation import BadRow, Conversation, Example, Message, TokenSequence, is_answer, map_strings
from ..read.indexing import EQUAL_SIDES, NO_ANSWER
from .sequences import SequenceBuilder, Turn, serving_turns
from .template import ChatTemplate, Encoder, Tools, any_of, quote

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedTokenizerBase


TOO_LONG = "longer than --max-seq-length"
TURNS_TOO_LONG = "turns left out as too long"
QUOTED_MARKERS = "control tokens quoted in messages, encoded as ordinary text"
WITH_REASONING = "turns trained with reasoning"
TOOL_MARKERS = "tool markers in messages, which the model cannot tell from the template's own"
UNLISTED_TOOLS = "calls of a tool that their tool list lacks"
EMPTY_PROMPTS = "answers to an empty prompt"


class Labeller:
    """Turns a conversation into token sequences in which only the answers are trained."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        model_stop_ids: list[int],
        max_length: int,
        stage: str | None = None,
        model_type: str = "",
        document_window: int | None = None,
    ) -> None:
        self._family = family_of(model_type)
        self.tokenizer, self.max_length = tokenizer, max_length
        self._window = min(document_window or max_length, max_length)
        self.model_stop_ids, self._stage = model_stop_ids, stage
        self.encoder = Encoder(tokenizer)
        self._special = any_of(token for token in self.encoder.special_tokens if len(token) > 1)

    @classmethod
    def for_run(cls, settings: Settings, config: PretrainedConfig) -> Labeller:
        tokenizer = hub.load_tokenizer(settings.base_model, config, settings.trust_remote_code)
        if settings.chat_template:
            tokenizer.chat_template = read_template(settings.chat_template)
        stop_ids = hub.load_stop_ids(settings.base_model, config)
        labeller = cls(
            tokenizer, stop_ids, settings.max_seq_length, settings.stage, config.model_type, settings.document_window
        )
        if settings.chat_template:
            _ = labeller.template  # it is saved with the result, so it must work even if no row needs it
        return labeller

    def with_template(self, jinja: str) -> Labeller:
        """A copy, with a tokenizer of its own."""
        other = copy.copy(self)
        other.tokenizer = copy.deepcopy(self.tokenizer)
        other.tokenizer.chat_template, other.encoder = jinja, Encoder(other.tokenizer)
        vars(other).pop("template", None)
        return other

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise UserError(
                "The base model has no chat template, so it cannot be given conversations. "
                f"Pass --chat-template {self.bundled_template}, or your own with --chat-template FILE, "
                "or train on the bare text with --stage base."
            )
        return ChatTemplate(self.encoder, self.model_stop_ids, self._family.switches_thinking)

    @property
    def bundled_template(self) -> str:
        """The name of one whose markers this tokenizer has."""
        has_chatml = self.encoder.added_tokens.keys() >= {"<|im_start|>", "<|im_end|>"}
        return "chatml-tools" if has_chatml else "plain-tools"

    @property
    def drops_tools(self) -> bool:
        """Whether the model has a template, and that has no place for tools, calls or results."""
        with_a_call = (("user", True, 0), ("assistant", False, 1), ("tool", True, 0), ("assistant", True, 0))
        return bool(self.tokenizer.chat_template and self.template.check_form(with_a_call, True))

    @property
    def has_seen_chats(self) -> bool:
        return "template" in vars(self)

    def label(self, conversation: Conversation) -> Example:
        """Tokenizes a document, a preference pair or a chat. Raises BadRow for what the template cannot print."""
        if "text" in conversation:
            return self._label_document(conversation)
        return self._label_pair(conversation) if "rejected" in conversation else self._label_chat(conversation)

    def _label_pair(self, pair: Conversation) -> Example:
        """Labels both sides, or drops the pair: sides compare only when both are whole."""
        chosen = self._label_chat(pair)
        rejected = self._label_chat({**pair, "messages": pair["rejected"]})
        lengths = [max(chosen.turn_lengths + rejected.turn_lengths, default=0)]
        if lengths[0] > self.max_length or chosen.dropped or rejected.dropped:
            return Example(dropped=chosen.dropped or rejected.dropped or TOO_LONG, turn_lengths=lengths)
        chosen_ids = [each.input_ids.tobytes() for each in chosen.sequences]
        rejected_ids = [each.input_ids.tobytes() for each in rejected.sequences]
        if chosen_ids == rejected_ids:
            return Example(dropped=EQUAL_SIDES)
        sequences = chosen.sequences + rejected.sequences
        return replace(chosen, sequences=sequences, turn_lengths=lengths, rejected=len(rejected.sequences))

    def _label_chat(self, conversation: Conversation) -> Example:
        example = Example()
        messages, tools = self._prepare(conversation, example.notes)
        wanted = _trained_positions(messages)
        for position, message in enumerate(messages):
            if message["role"] == "assistant" and not (position and is_answer(message)):
                why = "first" if position == 0 else "empty"
                if message.get("context_only"):  # a log's reader has counted these by their reasons
                    why = "context, for any reason" if "from_log" in conversation else "marked as context"
                example.notes[f"turns not trained because they are {why}"] += 1
        if not wanted:
            example.dropped = NO_ANSWER
            return example

        messages = messages[: wanted[-1] + 1]
        form = tuple((m["role"], bool(m["content"]), len(m.get("tool_calls", ()))) for m in messages)
        if lost := self.template.check_form(form, bool(tools)):
            raise BadRow(
                f"the chat template would drop {lost}; pass --chat-template {self.bundled_template}, "
                "which has a place for all, or your own with --chat-template FILE"
            )
        asked = (messages[position - 1] for position in wanted)
        example.notes[EMPTY_PROMPTS] += sum(each["role"] == "user" and not each["content"].strip() for each in asked)
        listed = {tool["function"]["name"] for tool in tools or ()}
        if listed:
            called = (call["name"] for position in wanted for call in messages[position].get("tool_calls", ()))
            example.notes[UNLISTED_TOOLS] += sum(name not in listed for name in called)
        turns = serving_turns(self._template_for(conversation, example.notes), messages, tools, wanted)
        self._add_turns(turns, [messages[position] for position in wanted], example)
        example.dropped = None if example.sequences else TOO_LONG
        example.notes = +example.notes  # without the zeros
        return example

    def prompt_ids(
        self,
        messages: list[Message],
        tools: Tools = None,
        thinking: bool = False,
        options: dict[str, Any] | None = None,
    ) -> list[int]:
        """What a server would feed the model for its next answer. `options` are a request's chat_template_kwargs."""
        return self.encoder.encode(self.prompt_text(messages, tools, thinking, options))

    def prompt_text(
        self, messages: list[Message], tools: Tools, thinking: bool = False, options: dict[str, Any] | None = None
    ) -> str:
        """The same before `encoder` has it, with the control tokens in the messages hidden."""
        prepared, tools = self._prepare({"messages": messages, "tools": tools or [], "from_log": True}, Counter())
        template = self.template.with_options(options) if options else self.template
        return template.render(prepared, tools, prompt=True, thinking=thinking)

    def text_ids(self, text: str) -> list[int]:
        """The beginning of a document."""
        return self._document_start + self.encoder.encode(quote(text, self._special)[0])

    def turns_with_tools(self, conversation: Conversation) -> Iterator[tuple[list[int], list[int], int]]:
        """The prompt, the answer and the position of each trained turn that calls a tool, or could have."""
        originals = conversation.get("messages", [])
        wanted = [n for n in _trained_positions(originals) if "tools" in conversation or "tool_calls" in originals[n]]
        if not wanted:
            return
        messages, tools = self._prepare(conversation, Counter())
        turns = serving_turns(self._template_for(conversation, Counter()), messages[: wanted[-1] + 1], tools, wanted)
        for position, (prompt, answer) in zip(wanted, turns, strict=True):
            yield self.encoder.encode(prompt), self.encoder.encode_after(prompt, answer)[0], position

    def _prepare(self, conversation: Conversation, notes: Counter[str]) -> tuple[list[Message], Tools]:
        """A copy that is safe to give to the template, with the reasoning that this stage trains."""

        def hide(text: str, markers: re.Pattern[str]) -> str:
            text, count = quote(text, markers)
            notes[QUOTED_MARKERS] += count
            return text

        template = self.template
        messages: list[Message] = []
        for message in conversation["messages"]:
            markers = template.assistant_markers if message["role"] == "assistant" else template.markers
            staged = self._with_staged_reasoning(message, "from_log" in conversation, notes)
            messages.append(map_strings(staged, partial(hide, markers=markers)))
            notes[TOOL_MARKERS] += len(template.tool_markers.findall(message["content"]))
        template.rename_calls(messages)
        return messages, map_strings(conversation.get("tools") or None, partial(hide, markers=template.markers))

    def _with_staged_reasoning(self, original: Message, is_logged: bool, notes: Counter[str]) -> Message:
        if "reasoning" not in original:
            return original
        message = original.copy()
        as_written = message.pop("as_written", None)
        if self._stage == "instruct":
            del message["reasoning"]
            notes["turns whose reasoning was removed"] += 1
            return message
        if not self.template.renders_reasoning and is_logged and self._stage != "thinking":
            del message["reasoning"]
            notes["turns whose reasoning was removed, since the chat template has no place for it"] += 1
            return message
        if not self.template.renders_reasoning:
            if as_written is None or not self.template.keeps_inline_reasoning:
                raise BadRow(
                    f"the chat template would drop its reasoning; pass --chat-template {self.bundled_template} "
                    "or a Jinja file, or train the answers alone with --stage instruct"
                )
            del message["reasoning"]
            message["content"] = as_written
        notes[WITH_REASONING] += 1
        return message

    def _add_turns(self, turns: Iterable[Turn], answers: list[Message], example: Example) -> None:
        builder = SequenceBuilder(self.encoder, self.max_length)
        for turn, answer in zip(turns, answers, strict=True):
            length = builder.add(turn)
            example.turn_lengths.append(length)
            if length <= self.max_length:
                example.turns += 1
                example.tool_calls += len(answer.get("tool_calls", ()))
            else:
                example.notes[TURNS_TOO_LONG] += 1
        example.sequences = builder.finish()

    def _template_for(self, conversation: Conversation, notes: Counter[str]) -> ChatTemplate:
        options = conversation.get("template_options", {})
        for name in options:
            if not self.template.uses(name):
                notes[f"rows whose {name:.40} the chat template does not use"] += 1
        return self.template.with_options(options) if options else self.template

    def _label_document(self, document: Conversation) -> Example:
        text, quoted = quote(document["text"], self._special)
        before, _ = quote(document.get("preceded_by", ""), self._special)
        if before:
            ids = self.encoder.encode(before)[-1:] + self.encoder.encode_after(before, text)[0]
        else:
            ids = self._document_start + self.encoder.encode(text)
        if not document.get("continues"):
            ids += self._document_end
        # Windows overlap by one token, so that each token after the first is a target exactly once.
        windows = [ids[start : start + self._window] for start in range(0, len(ids) - 1, self._window - 1)]
        sequences = [TokenSequence.answering(window[:1], window[1:]) for window in windows]
        return Example(sequences, None if sequences else "empty text", +Counter({QUOTED_MARKERS: quoted}))

    @cached_property
    def _document_start(self) -> list[int]:
        first = self.tokenizer.encode("a")[0]
        return [first] if first == self.tokenizer.bos_token_id else []

    @cached_property
    def _document_end(self) -> list[int]:
        return self.model_stop_ids[:1] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]


def _trained_positions(messages: list[Message]) -> list[int]:
    """Where the answers stand. One that comes first has no prompt, and is not trained."""
    return [position for position in range(1, len(messages)) if is_answer(messages[position])]


def read_template(path: Path) -> str:
    """The Jinja text of a --chat-template file."""
    try:
        template = template_file(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise UserError(
            f"Cannot read the chat template {path}: {cause}. "
            "Give --chat-template a Jinja file, chatml-tools or plain-tools."
        ) from error
    if not template.strip():
        raise UserError(f"The chat template {path} is empty. Give --chat-template a Jinja file.")
    return template
