"""OpenAI's Chat Completions."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from ..dataset.read.logs.exchanges import read_request
from .api import Api, ApiError, Json, Options, Request, StopStrings, Tokens, event, refuse_unless
from .replies import Delta, Reply

_MOST_CHOICES = 16


class _Options(Options):
    READ_ELSEWHERE = (*Options.READ_ELSEWHERE, "reasoning_effort", "user", "store", "prompt_cache_key")

    messages: list[Json] = Field(min_length=1)
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    stop: StopStrings | str = Field([], max_length=256)
    n: int = Field(1, ge=1, le=_MOST_CHOICES)
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Json = {"type": "text"}
    stream_options: Json = {}


class ChatCompletions(Api):
    """Reasoning is `reasoning_content`, as on vLLM and llama.cpp."""

    id_prefix = "chatcmpl-"

    def read(self, notes: Counter[str]) -> Request:
        options = self._options = _Options.of(self.body)
        refuse_unless(options.tool_choice in ("auto", "none"), "a tool_choice but auto and none")
        refuse_unless(options.response_format.get("type") == "text", "a response_format but text")
        refuse_unless(not options.top_logprobs, "top_logprobs")
        refuse_unless(not (self.body.get("functions") or self.body.get("function_call")), "functions; send tools")
        return Request(
            read_request(self.body, notes),
            options,
            max_tokens=options.max_completion_tokens or options.max_tokens,
            stop_strings=list(filter(None, [options.stop])) if isinstance(options.stop, str) else options.stop,
            choices=options.n,
            allows_parallel_calls=options.parallel_tool_calls,
            thinks=False if self.body.get("reasoning_effort") == "none" else None,
        )

    def response(self, replies: list[Reply]) -> Json:
        choices = []
        for number, reply in enumerate(replies):
            message: Json = {"role": "assistant", "content": reply.parts["text"] or (None if reply.calls else "")}
            if reply.parts["reasoning"]:
                message["reasoning_content"] = reply.parts["reasoning"]
            if reply.calls:
                message["tool_calls"] = _calls(reply)
            choices.append({"index": number, "message": message, **self._ending(reply)})
        return self._envelope("chat.completion", choices) | {"usage": _usage(replies)}

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for number in range(self._options.n):
            yield self._chunk(number, {"role": "assistant"})

    def events(self, delta: Delta) -> Iterator[str]:
        yield self._chunk(delta.choice, {"content" if delta.part == "text" else "reasoning_content": delta.text})

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        for number, reply in enumerate(replies):
            for place, call in enumerate(_calls(reply)):
                yield self._chunk(number, {"tool_calls": [{"index": place, **call}]})
            yield self._chunk(number, {}, **self._ending(reply))
        if self._options.stream_options.get("include_usage"):
            yield event(self._envelope("chat.completion.chunk", []) | {"usage": _usage(replies)})
        yield "data: [DONE]\n\n"

    def ping(self) -> str:
        return ": ping\n\n"

    def failure(self, error: ApiError) -> str:
        return event(self.error(error))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}

    def _chunk(self, number: int, delta: Json, **ending: Any) -> str:
        choice = {"index": number, "delta": delta, "finish_reason": None, **ending}
        return event(self._envelope("chat.completion.chunk", [choice]))

    def _ending(self, reply: Reply) -> Json:
        reason = "length" if reply.was_cut_off else "tool_calls" if reply.calls else "stop"
        if not self._options.logprobs:
            return {"finish_reason": reason, "logprobs": None}
        content: list[dict[str, Any]] = [
            {"token": reply.tokenizer.decode([token]), "logprob": log_prob, "bytes": None, "top_logprobs": []}
            for token, log_prob in zip(reply.answer.tokens, reply.answer.log_probs, strict=False)
        ]
        return {"finish_reason": reason, "logprobs": {"content": content}}


def _calls(reply: Reply) -> list[Json]:
    functions = ({"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in reply.calls)
    return [
        {"id": call["id"], "type": "function", "function": function}
        for call, function in zip(reply.calls, functions, strict=True)
    ]


def _usage(replies: list[Reply]) -> Json:
    first, written = replies[0].answer, sum(len(reply.answer.tokens) for reply in replies)
    return {
        "prompt_tokens": len(first.prompt),
        "completion_tokens": written,
        "total_tokens": len(first.prompt) + written,
        "prompt_tokens_details": {"cached_tokens": first.cached_tokens},
    }
