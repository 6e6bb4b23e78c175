"""OpenAI's Responses, without stored state, as Codex speaks it."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..dataset.conversation import ToolCall
from ..dataset.read.logs.exchanges import read_request
from ..dataset.read.logs.responses import PLAIN_REASONING, tools_by_name
from .api import Api, ApiError, Json, Options, PromptTooLong, Request, Tokens, event, new_id, refuse_unless
from .replies import Delta, Part, Reply


class _Options(Options):
    READ_ELSEWHERE = (*Options.READ_ELSEWHERE, "instructions", "store", "include", "user", "stream_options")
    READ_ELSEWHERE += ("prompt_cache_key", "client_metadata", "safety_identifier")

    input: list[Json] | str
    max_output_tokens: Tokens | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: Json = {}
    truncation: str = "disabled"


class Responses(Api):
    """The output is an item of reasoning, one of text, and one for each call."""

    id_prefix = "resp_"

    def __init__(self, body: Json, model: str) -> None:
        super().__init__(body, model)
        self._numbers = itertools.count()
        self._item_ids = {"reasoning": new_id("rs_"), "text": new_id("msg_")}
        self._streamed: dict[Part, str] = {}

    def read(self, notes: Counter[str]) -> Request:
        options = _Options.of(self.body)
        for name in ("previous_response_id", "conversation", "background", "prompt", "top_logprobs"):
            refuse_unless(not self.body.get(name), f"{name}; it stores nothing, so send the whole input")
        refuse_unless(options.tool_choice in ("auto", "none"), "a tool_choice but auto and none")
        refuse_unless(options.text.get("format") in (None, {"type": "text"}), "a text.format but text")
        refuse_unless(options.truncation == "disabled", "truncation")
        items = options.input if isinstance(options.input, list) else []
        refuse_unless(all(item.get("type") != "item_reference" for item in items), "item_reference; send the item")
        conversation = read_request(self.body, notes)
        self._tools = tools_by_name(self.body)
        return Request(
            conversation,
            options,
            max_tokens=options.max_output_tokens,
            allows_parallel_calls=options.parallel_tool_calls,
            thinks=False if options.reasoning.get("effort") == "none" else None,
        )

    def response(self, replies: list[Reply]) -> Json:
        (reply,) = replies
        answer, status = reply.answer, "incomplete" if reply.was_cut_off else "completed"
        output = [self._item(part, text) for part, text in reply.parts.items() if text]
        usage = {
            "input_tokens": len(answer.prompt),
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(answer.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": len(answer.prompt) + len(answer.tokens),
        }
        return self._response(status) | {
            "output": output + list(map(self._call_item, reply.calls)),
            "usage": usage,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.was_cut_off else None,
        }

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.ping()

    def events(self, delta: Delta) -> Iterator[str]:
        if delta.part not in self._streamed:
            yield from self._end_the_item()
            self._streamed[delta.part] = ""
            empty = self._item(delta.part, "") | {"content": [], "status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._streamed) - 1, item=empty)
            yield self._of_the_part("content_part.added", part=_content(delta.part, ""))
        self._streamed[delta.part] += delta.text
        yield self._of_the_part(f"{_content(delta.part, '')['type']}.delta", delta=delta.text, logprobs=[])

    def closing(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._end_the_item()
        response = self.response(replies)
        for index in range(len(self._streamed), len(response["output"])):
            item = response["output"][index]
            field = "input" if item["type"] == "custom_tool_call" else "arguments"
            place = {"item_id": item["id"], "output_index": index}
            yield self._event("output_item.added", output_index=index, item=item | {field: "", "status": "in_progress"})
            yield self._event(f"{item['type']}_{field}.delta", **place, delta=item[field])
            yield self._event(f"{item['type']}_{field}.done", **place, name=item["name"], **{field: item[field]})
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def ping(self) -> str:
        """Codex counts only events, and no comments."""
        return self._event("in_progress", response=self._response("in_progress"))

    def streams(self, error: ApiError) -> bool:
        return isinstance(error, PromptTooLong) and self.body.get("stream") is True

    def failure(self, error: ApiError) -> str:
        cause = {"code": error.code or "server_error", "message": error.message}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    def _response(self, status: str) -> Json:
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "status": status},
            **{"output": [], "error": None, "store": False, "tools": []},
            "tool_choice": self.body.get("tool_choice") or "auto",
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
        }

    def _item(self, part: Part, text: str) -> Json:
        item = {"id": self._item_ids[part], "status": "completed", "content": [_content(part, text)]}
        if part == "text":
            return item | {"type": "message", "role": "assistant"}
        # Codex sends back only this field of an item of reasoning.
        return item | {"type": "reasoning", "summary": [], "encrypted_content": PLAIN_REASONING + text}

    def _call_item(self, call: ToolCall) -> Json:
        """Under its tool's own name and namespace. A custom tool takes text, which the model gave as `input`."""
        namespace, tool = self._tools.get(call["name"], (None, {}))
        item = {"id": call["id"].replace("call_", "fc_"), "call_id": call["id"], "status": "completed"}
        item |= {"name": tool.get("name", call["name"]), **({"namespace": namespace} if namespace else {})}
        if tool.get("type") == "custom":
            text = call["arguments"].get("input", call["arguments"])
            return item | {"type": "custom_tool_call", "input": text if isinstance(text, str) else json.dumps(text)}
        return item | {"type": "function_call", "arguments": json.dumps(call["arguments"])}

    def _event(self, name: str, /, **fields: Any) -> str:
        return event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})

    def _of_the_part(self, name: str, **fields: Any) -> str:
        """Of the one part of the item that is being streamed."""
        index, item_id = len(self._streamed) - 1, self._item_ids[next(reversed(self._streamed))]
        return self._event(name, item_id=item_id, output_index=index, content_index=0, **fields)

    def _end_the_item(self) -> Iterator[str]:
        if not self._streamed:
            return
        part, text = next(reversed(self._streamed.items()))
        content = _content(part, text)
        yield self._of_the_part(f"{content['type']}.done", text=text, logprobs=[])
        yield self._of_the_part("content_part.done", part=content)
        yield self._event("output_item.done", output_index=len(self._streamed) - 1, item=self._item(part, text))


def _content(part: Part, text: str) -> Json:
    if part == "text":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "reasoning_text", "text": text}
