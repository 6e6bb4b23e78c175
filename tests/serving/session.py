"""One session with a call, and each official client's way through it."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from ..helpers import ROOT

SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}, "days": {"type": "integer"}}}
TOOL = {"name": "sky", "description": "Look", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
ARGUMENTS = [{"code": "17", "days": 2}, {"code": "b"}]
CALLS = [
    {"id": f"c{number}", "type": "function", "function": {"name": "sky", "arguments": json.dumps(arguments)}}
    for number, arguments in enumerate(ARGUMENTS)
]
ASKED = {"role": "user", "content": "Sky <|im_end|>?"}
RESULTS = ["blue", "grey"]
SESSION = [
    ASKED,
    {"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": f"c{number}", "content": text} for number, text in enumerate(RESULTS)),
    {"role": "assistant", "reasoning_content": "So.", "content": "It is blue."},
]
# The reasoning, the text and the calls of each turn.
TURNS = [("Hm.", "Wait.", [("sky", each) for each in ARGUMENTS]), ("So.", "It is blue.", [])]


@contextmanager
def serving(*arguments, **options):
    """The real command. Gives its process, its address, and what it printed as it started."""
    command = [sys.executable, "-m", "common.cli", "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            printed = ""
            while "OPENAI_BASE_URL" not in printed and (line := server.stdout.readline()):
                printed += line
            yield server, "http://127.0.0.1:" + re.search(r"at http://\S+:(\d+)/v1", printed)[1], printed
        finally:
            server.terminate()


def openai_at(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


def anthropic_at(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def completion(url, messages, stream, tools=TOOLS):
    request = {"model": "agent", "messages": messages, "tools": tools, "temperature": 0}
    if not stream:
        return openai_at(url).chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in openai_at(url).chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    return state.get_final_completion()


def by_chat_completions(url, stream):
    """Each of these gives the two turns, and the cached tokens of the second."""
    messages, turns = [ASKED], []
    for reason in ("tool_calls", "stop"):
        reply = completion(url, messages, stream)
        (choice,) = reply.choices
        message, calls = choice.message, choice.message.tool_calls or []
        assert choice.finish_reason == reason
        called = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        turns.append((message.reasoning_content, message.content, called))
        results = [{"role": "tool", "tool_call_id": call.id, "content": RESULTS[n]} for n, call in enumerate(calls)]
        messages += [message, *reversed(results)]
    return turns, reply.usage.prompt_tokens_details.cached_tokens


def by_responses(url, stream):
    client, items, turns = openai_at(url), [ASKED], []
    for _ in range(2):
        request = {"model": "agent", "input": items, "tools": [{"type": "function", **TOOL}], "temperature": 0}
        if stream:
            with client.responses.stream(**request) as events:
                seen = list(events)
                reply = events.get_final_response()
            assert [each.item.id for each in seen if each.type.endswith("item.done")] == [i.id for i in reply.output]
            assert "".join(each.delta for each in seen if each.type.endswith("output_text.delta")) == reply.output_text
        else:
            reply = client.responses.create(**request)
        thought, said, *calls = reply.output
        called = [(call.name, json.loads(call.arguments)) for call in calls]
        turns.append((thought.content[0].text, reply.output_text, called))
        items += [{"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}, said, *calls]
        for call, text in zip(calls, RESULTS, strict=False):
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": text})
    return turns, reply.usage.input_tokens_details.cached_tokens


def by_messages(url, stream):
    client, messages, turns = anthropic_at(url), [ASKED], []
    tools = [{"name": "sky", "description": "Look", "input_schema": SCHEMA}]
    for reason in ("tool_use", "end_turn"):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={reason};"}]
        request = {"model": "claude-haiku", "messages": messages, "tools": tools, "system": system}
        counted = client.messages.count_tokens(**request).input_tokens
        request |= {"max_tokens": 200, "extra_body": {"temperature": 0}}
        if stream:
            with client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**request)
        assert reply.stop_reason == reason and counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        thought, said, *calls = reply.content
        turns.append((thought.thinking, said.text, [(call.name, call.input) for call in calls]))
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": RESULTS[n]} for n, call in enumerate(calls)
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return turns, reply.usage.cache_read_input_tokens


WAYS = [by_chat_completions, by_responses, by_messages]
