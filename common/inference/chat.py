"""`chat`: a conversation with a result in the terminal, and with its base beside it if asked."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..console import notices_to_stderr, stderr, warn
from ..dataset.chat.calls import call_syntax, typed
from ..dataset.chat.template import THINK_TAGS
from ..dataset.conversation import BadRow, Message, ToolCall
from ..dataset.read.calls import numbered_call_id, read_tools_file
from ..errors import UserError, printable
from ..sampling.sampler import Answer, Sampling
from ..sampling.text import AnswerText
from . import Side
from .loading import LoadedModels, LoadOptions
from .result import Result

_HELP = "/compare shows or hides the base's answers, /reset forgets the conversation, and /exit or Ctrl-D ends it."


@dataclass(frozen=True)
class ChatOptions:
    """The flags of `chat`."""

    system: str | None = None
    thinking: bool = False
    temperature: float = 0.0
    max_new_tokens: int = 512
    compare: bool = False
    tools: Path | None = None


class Chat:
    """Both sides answer the same history, which holds the tuned model's answers."""

    def __init__(self, result: Result, loading: LoadOptions, options: ChatOptions) -> None:
        self._result, self._options, self._compares = result, options, options.compare
        if not result.is_chat_model and (options.system or options.thinking or options.tools):
            raise UserError("The model has no chat template, so it takes no --system, --thinking or --tools.")
        if options.thinking and not result.labeller.template.renders_reasoning:
            raise UserError("The model's template has no reasoning, so --thinking has no effect. Leave it out.")
        self._tools = read_tools_file(options.tools.expanduser()) if options.tools else None
        self._syntax = call_syntax(result.labeller) if self._tools else None
        if self._tools and not self._syntax:
            raise UserError("The model's template writes no tool calls that can be read, so leave --tools out.")
        if options.compare:
            result.model_path("base")
        with notices_to_stderr():
            self._models = LoadedModels(result, loading, keeps_both=True)
            self._models["tuned"]
        self._history: list[Message] = []

    def converse(self) -> None:
        for line in _lines():
            try:
                if line == "/exit":
                    return
                if line == "/reset":
                    self._history = []
                elif line == "/compare":
                    self._result.model_path("base")
                    self._compares = not self._compares
                elif re.fullmatch(r"/[a-z]+", line):
                    warn(f"There is no command {line}. {_HELP}")
                elif line.strip():
                    self.answer(line)
            except UserError as error:
                if not sys.stdin.isatty():
                    raise
                warn(str(error))
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                print()  # Ctrl-C drops the answer, and keeps the conversation before it

    def answer(self, text: str) -> None:
        """After an answer with calls, each line is the next call's result."""
        waiting = self._waiting_calls()
        message: Message = {"role": "user", "content": text}
        if waiting:
            message = {"role": "tool", "content": text, "tool_call_id": waiting[0]["id"]}
        asked = [*self._history, message]
        if len(waiting) <= 1:
            prompt = self._prompt(asked)
            if self._compares:
                self._write("base", prompt)
            asked.append(self._as_message(self._write("tuned", prompt)))
        self._history = asked
        for call in self._waiting_calls()[:1]:
            stderr.print(printable(f"The next line is the result of {call['name']}."))

    def _waiting_calls(self) -> list[ToolCall]:
        answered = {message.get("tool_call_id") for message in self._history}
        return [
            call for message in self._history for call in message.get("tool_calls", ()) if call["id"] not in answered
        ]

    def _as_message(self, text: str) -> Message:
        """With its reasoning, which the template keeps or drops as it did in training."""
        reasoning, _, content = (part.strip() for part in text.rpartition(THINK_TAGS[1]))
        message: Message = {"role": "assistant", "content": content}
        if reasoning := reasoning.removeprefix(THINK_TAGS[0]).strip():
            message["reasoning"] = reasoning
        if self._syntax and (calls := self._syntax.read(content)):
            earlier = sum(len(each.get("tool_calls", ())) for each in self._history)
            message["content"] = content.partition(self._syntax.opening)[0].strip()
            message["tool_calls"] = [
                {"id": numbered_call_id(number), "name": name, "arguments": arguments}
                for number, (name, arguments) in enumerate((typed(call, self._tools) for call in calls), earlier)
            ]
        return message

    def _prompt(self, messages: list[Message]) -> list[int]:
        labeller, options = self._result.labeller, self._options
        system: list[Message] = [{"role": "system", "content": options.system}] if options.system else []
        try:
            "".join(message["content"] for message in (*system, messages[-1])).encode()
            if not self._result.is_chat_model:
                return labeller.text_ids(messages[-1]["content"])
            return labeller.prompt_ids(system + messages, self._tools, options.thinking)
        except BadRow as error:
            raise UserError(f"This message cannot be sent: {error}.") from error
        except UnicodeError as error:
            raise UserError("This message is not valid UTF-8 text.") from error

    def _write(self, side: Side, prompt: list[int]) -> str:
        result, options = self._result, self._options
        with notices_to_stderr():
            sampler = self._models[side].sampler
        if len(prompt) >= sampler.context:
            raise UserError(
                f"The model reads at most {sampler.context:,} tokens, and this is {len(prompt):,}. Try /reset."
            )
        text = AnswerText(result.labeller.tokenizer)

        def show(answer: Answer) -> None:
            print(printable(text.grown(answer)), end="", flush=True)

        print(f"{side}: " if self._compares else "", end="")
        answer = Answer(prompt, Sampling(result.stop_ids, options.max_new_tokens, options.temperature), show)
        try:
            sampler.complete([answer])
        finally:
            answer.cancel()
        print(flush=True)
        if answer.stop_reason == "length":
            warn(f"The answer was cut after {len(answer.tokens):,} tokens. --max-new-tokens allows more.")
        return text.so_far


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 - it gives input() editing and a history
    print(_HELP, file=sys.stderr)
    try:
        while True:
            yield input("> ")
    except (EOFError, KeyboardInterrupt):
        print()
