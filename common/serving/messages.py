"""Anthropic's Messages, as Claude Code speaks it."""

import json
from collections import Counter
from collections.abc import Iterator

from pydantic import Field

from ..dataset.read.logs.exchanges import read_request
from .api import Api, ApiError, Json, Options, Request, StopStrings, Tokens, event, refuse_unless
from .replies import Delta, Part, Reply

_SIGNATURE = "zen-trainer"  # clients keep only signed thinking, and send it back with its text
_ERRORS = {
    **{400: "invalid_request_error", 401: "authentication_error", 403: "permission_error", 404: "not_found_error"},
    **{405: "invalid_request_error", 413: "request_too_large", 429: "rate_limit_error"},
}


class _Options(Options):
    READ_ELSEWHERE = (*Options.READ_ELSEWHERE, "system", "context_management", "cache_control")

    messages: list[Json] = Field(min_length=1)
    max_tokens: Tokens | None = None
    stop_sequences: StopStrings = []
    tool_choice: Json = {"type": "auto"}
    thinking: Json = {}
    output_config: Json = {}


class Messages(Api):
    """A stream has one block for the reasoning, one for the text, and one for each call."""

    id_prefix = "msg_"

    def read(self, notes: Counter[str]) -> Request:
        options = _Options.of(self.body)
        refuse_unless(options.tool_choice.get("type") in ("auto", "none"), "a tool_choice but auto and none")
        refuse_unless(not options.output_config.get("format"), "output_config.format")
        refuse_unless(options.messages[-1].get("role") != "assistant", "prefilling the assistant's message")
        self._blocks, self._open_part = 0, list[Part]()
        return Request(
            read_request(self.body, notes),
            options,
            max_tokens=options.max_tokens,
            stop_strings=options.stop_sequences,
            allows_parallel_calls=not options.tool_choice.get("disable_parallel_tool_use"),
            thinks=False if options.thinking.get("type") == "disabled" else None,
        )

    def response(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        content = [_block(part, text) for part, text in reply.parts.items() if text]
        content += [
            {"type": "tool_use", "id": c["id"], "name": c["name"], "input": c["arguments"]} for c in reply.calls
        ]
        return self._message(content, _usage(reply)) | _ending(reply)

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        message = self._message([], {"input_tokens": prompt_tokens, "output_tokens": 0})
        yield event({"type": "message_start", "message": message})

    def events(self, delta: Delta) -> Iterator[str]:
        if self._open_part != [delta.part]:
            yield from self._end_the_part()
            self._open_part = [delta.part]
            yield self._of_the_block("start", content_block=_block(delta.part, ""))
        kind = "thinking" if delta.part == "reasoning" else "text"
        yield self._of_the_block("delta", delta={"type": f"{kind}_delta", kind: delta.text})

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        (reply,) = replies
        yield from self._end_the_part()
        for call in reply.calls:
            block = {"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}}
            yield self._of_the_block("start", content_block=block)
            arguments = {"type": "input_json_delta", "partial_json": json.dumps(call["arguments"])}
            yield self._of_the_block("delta", delta=arguments)
            yield self._of_the_block("stop")
            self._blocks += 1
        yield event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
        yield event({"type": "message_stop"})

    def ping(self) -> str:
        return event({"type": "ping"})

    def failure(self, error: ApiError) -> str:
        return event(self.error(error))

    @staticmethod
    def error(error: ApiError) -> Json:
        return {"type": "error", "error": {"type": _ERRORS.get(error.status, "api_error"), "message": error.message}}

    def _message(self, content: list[Json], usage: Json) -> Json:
        fields = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return fields | {"stop_reason": None, "stop_sequence": None, "usage": usage}

    def _of_the_block(self, stage: str, **fields: Json) -> str:
        return event({"type": f"content_block_{stage}", "index": self._blocks, **fields})

    def _end_the_part(self) -> Iterator[str]:
        if not self._open_part:
            return
        if self._open_part.pop() == "reasoning":
            yield self._of_the_block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._of_the_block("stop")
        self._blocks += 1


def _block(part: Part, text: str) -> Json:
    if part == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}


def _ending(reply: Reply) -> Json:
    reason = "stop_sequence" if reply.stop_string else "end_turn"
    if reply.was_cut_off or reply.calls:
        reason = "max_tokens" if reply.was_cut_off else "tool_use"
    return {"stop_reason": reason, "stop_sequence": reply.stop_string}


def _usage(reply: Reply) -> Json:
    """In this API, the input's tokens are those that were not cached."""
    answer = reply.answer
    return {
        "input_tokens": len(answer.prompt) - answer.cached_tokens,
        "cache_read_input_tokens": answer.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(answer.tokens),
    }
