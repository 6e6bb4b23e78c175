import io
import json
import random
import re
import signal
import socket
import stat
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx
import openai
import psutil
import pytest
from transformers import AutoTokenizer

from common.cli import main
from common.dataset.chat.calls import answer_text, call_syntax
from common.dataset.chat.labels import Labeller
from common.dataset.read.shapes import read_conversation
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.serving import exchange, guard
from common.serving.app import Server, in_the_background
from common.serving.model import ServedModel
from common.serving.recording import Recorder
from common.serving.replies import Splitter
from common.serving.responses import Responses

from ..helpers import read_lines, trained_spans, write_rows
from ..small_models import family_and_template, make_tokenizer
from . import session
from .session import ARGUMENTS, ASKED, CALLS, SESSION, TOOL, TOOLS, TURNS, WAYS, anthropic_at, openai_at, serving

BODIES = {
    "/v1/chat/completions": {"messages": [ASKED]},
    "/v1/responses": {"input": [ASKED]},
    "/v1/messages": {"messages": [ASKED]},
}


@pytest.fixture(scope="module")
def agent(twin, tmp_path_factory):
    """A twin that knows one session by heart."""
    folder = tmp_path_factory.mktemp("served")
    data = write_rows(folder / "rows.jsonl", [{"messages": SESSION, "tools": TOOLS}])
    flags = ["--base-model", twin, "--data", data, "--chat-template", "chatml-tools", "--no-use-lora", "--lr", 5e-3]
    flags += ["--max-steps", 120, "--report-to", "none", "--output-dir", folder / "agent"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEN_TRAINER_DEVICE", "cpu")
        assert main(["train", *map(str, flags)]) == 0
    return folder / "agent"


@pytest.fixture
def served(agent, tmp_path):
    """The server in this process. `answers` are all that reached the sampler, which steps while it is `running`."""
    result = Result(agent)
    sampler, answers = LoadedModels(result, LoadOptions())["tuned"].sampler, []
    submit = sampler.submit
    sampler.submit = lambda answer: answers.append(answer) or submit(answer)
    model, recorder = ServedModel("agent", result.labeller, sampler), Recorder(tmp_path / "recorded", None)
    running, has_ended = threading.Event(), threading.Event()

    def step():
        while running.wait() and not has_ended.is_set():
            with suppress(RuntimeError):
                sampler.step(0.02)

    running.set()
    stepping = threading.Thread(target=step)
    stepping.start()
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = Server(model, guard.Guard(), recorder.write)
    with listener, in_the_background(server.app, listener), httpx.Client(base_url=url, timeout=30) as client:
        yield SimpleNamespace(url=url, answers=answers, running=running, http=client, model=model)
    has_ended.set()
    running.set()
    stepping.join()


def trained_prompts(cli, data, agent, *flags):
    dumped = cli("check-data", data, "--base-model", agent, "--val-split", 0, "--dump", *flags).sequences
    tokenizer = AutoTokenizer.from_pretrained(agent)
    return [prompt for each in dumped for prompt, _ in trained_spans(tokenizer, each["input_ids"], each["labels"])]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_calls_tools_on_the_prompts_that_were_trained_and_are_recorded(way, stream, served, agent, cli):
    turns, cached_tokens = way(served.url, stream)
    first, second = served.answers
    assert turns == TURNS and cached_tokens == len(first.prompt) + len(first.tokens) - 1
    prompts = [first.prompt, second.prompt]
    assert trained_prompts(cli, agent.parent / "rows.jsonl", agent) == prompts
    assert trained_prompts(cli, "recorded", agent) == prompts
    assert len(cli("check-data", "recorded", "--base-model", agent, "--val-split", 0, "--dump").sequences) == 1


def test_a_recording_has_the_served_prompts_where_thinking_is_on_and_the_answer_has_no_reasoning(served, agent, cli):
    tokenizer = served.model.labeller.tokenizer
    tokenizer.chat_template = "{{ 'Think. ' if enable_thinking else '' }}" + tokenizer.chat_template
    Path("switch.jinja").write_text(tokenizer.chat_template)
    served.model.thinks = True
    late = {"role": "system", "content": "Be brief."}
    history = [ASKED, late, *SESSION[1:4], {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]
    forced = {"logit_bias": {"70": 100, "600": 99}, "frequency_penalty": 2, "temperature": 0}
    assert served.http.post("/v1/chat/completions", json={"messages": history, **forced}).is_success
    (answer,) = served.answers
    assert tokenizer.decode(answer.prompt).startswith("Think. ") and answer.stop_reason == "stop"
    assert trained_prompts(cli, "recorded", agent, "--chat-template", "switch.jinja") == [answer.prompt]


def test_codex_gets_custom_and_namespaced_calls_back_in_their_own_form():
    tools = [{"type": "custom", "name": "patch"}, {"type": "namespace", "name": "mcp", "tools": [TOOL]}]
    api = Responses({"input": "Go.", "tools": [*tools, {"type": "web_search"}]}, "agent")
    names = [tool["function"]["name"] for tool in api.read(Counter()).conversation["tools"]]
    calls = [{"id": f"call_{name}", "name": name, "arguments": {"input": "a"}} for name in names]
    answer = SimpleNamespace(prompt=[1], tokens=[2], cached_tokens=0)
    reply = SimpleNamespace(answer=answer, parts={}, calls=calls, was_cut_off=False, reasoning_tokens=0)
    custom, namespaced = items = api.response([reply])["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "a")
    assert (namespaced["namespace"], namespaced["name"]) == ("mcp", "sky")
    again = Responses({"input": [ASKED, *items], "tools": tools}, "agent").read(Counter()).conversation
    assert [(call["name"], call["arguments"]) for call in again["messages"][1]["tool_calls"]] == [
        (name, {"input": "a"}) for name in names
    ]


def test_ordinary_options_work(served):
    def choices(**fields):
        body = {"messages": [ASKED], "tools": TOOLS, "temperature": 0, "max_tokens": 40, **fields}
        return served.http.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"]

    (stopped,) = choices(stop="it.")
    assert (stopped["message"]["content"], stopped["finish_reason"]) == ("Wa", "stop")
    for harmless in ({"stop": []}, {"stop": None}, {"frequency_penalty": -0.01}, {"top_k": 3, "min_p": 0.1}):
        assert choices(**harmless)[0]["message"]["reasoning_content"] == "Hm."
    (biased,) = choices(logit_bias={"70": 100}, max_tokens=3, logprobs=True)
    assert served.answers[-1].tokens == [70] * 3 and biased["finish_reason"] == "length"
    assert [each["logprob"] for each in biased["logprobs"]["content"]] == served.answers[-1].log_probs
    wild = {"temperature": 9, "seed": 1, "n": 2, "max_tokens": 5}
    first, second = (choice["message"] for choice in choices(**wild))
    assert first != second and [choice["message"] for choice in choices(**wild)] == [first, second]
    assert len(choices(parallel_tool_calls=False, max_tokens=200)[0]["message"]["tool_calls"]) == 1

    tools = [{"name": "sky", "description": "Look", "input_schema": TOOL["parameters"]}]
    body = {"messages": [ASKED], "tools": tools, "stop_sequences": ["it."]}
    message = served.http.post("/v1/messages", json=body).json()
    assert (message["content"][-1]["text"], message["stop_reason"], message["stop_sequence"]) == (
        "Wa",
        "stop_sequence",
        "it.",
    )
    response = served.http.post("/v1/responses", json={"input": "Go.", "max_output_tokens": 2}).json()
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


def test_a_prompt_that_is_too_long_gets_the_error_that_makes_each_client_compact(served, monkeypatch):
    encoder, encoded = served.model.labeller.encoder, []
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda text: encoded.append(len(text)) or encode(text))
    for size in (5000, 3_000_000):
        messages = [{"role": "user", "content": "a " * size}]
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4095 maximum"):
            anthropic_at(served.url).messages.create(model="agent", messages=messages, max_tokens=1)
        with pytest.raises(openai.BadRequestError) as refusal:
            openai_at(served.url).chat.completions.create(model="agent", messages=messages)
        (failed,) = openai_at(served.url).responses.create(model="agent", input=messages, stream=True)
        assert (failed.type, failed.response.error.code) == ("response.failed", refusal.value.code)
        assert refusal.value.code == "context_length_exceeded"
    assert sum(encoded) < 500_000 and not served.answers


@pytest.mark.parametrize("path", BODIES)
def test_bad_requests_are_refused_in_each_apis_form(path, served):
    (field,) = BODIES[path]
    wrong = [{field: value} for value in ([], None, 3, [3], [{}], [{"role": []}], [{"type": None, "role": 1}])]
    wrong += [{"temperature": -1}, {"top_p": "1"}, {"stream": "no"}, {"logit_bias": {"99999": 1}}, {"tools": [1]}]
    wrong += [{"tools": "a"}, {"tool_choice": "required"}, {"chat_template_kwargs": {"tokenize": True}}]
    contents = [json.dumps(BODIES[path] | change) for change in wrong]
    contents += ["", "[]", "{", "[" * 9999, b"\xff", json.dumps({field: [{"role": "user", "content": "\udfff"}]})]
    for content in contents:
        reply = served.http.post(path, content=content)
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error"), content
        assert ("type" in reply.json()) == (path == "/v1/messages")
    assert served.http.get(path).status_code == 405 and not served.answers


def test_other_hosts_and_origins_are_refused(served):
    for headers in ({"host": "pages.example"}, {"host": "10.0.0.1"}, {"origin": "http://pages.example"}):
        for path, body in BODIES.items():
            assert served.http.post(path, json=body, headers=headers).status_code == 403
    for origin in ("null", "http://127.0.0.1:1"):
        assert served.http.get("/v1/models", headers={"origin": origin}).status_code == 403
    for headers in ({"host": "localhost:9"}, {"host": "[::1]:9"}, {"origin": served.url}):
        assert served.http.get("/v1/models", headers=headers).is_success


def test_waiting_clients_are_pinged_the_queue_has_a_limit_and_a_hang_up_frees_a_place(served, monkeypatch):
    monkeypatch.setattr(exchange, "SECONDS_BETWEEN_PINGS", 0.02)
    monkeypatch.setattr(guard, "MOST_REQUESTS", 1)
    served.running.clear()
    time.sleep(0.1)
    for (path, body), ping in zip(
        BODIES.items(), (": ping", "event: response.in_progress", "event: ping"), strict=True
    ):
        with served.http.stream("POST", path, json=body | {"stream": True}) as stream:
            pings = filter(ping.__eq__, stream.iter_lines())
            assert next(pings) == next(pings)
            assert served.http.post(path, json=body).status_code == 429 and served.http.get("/health").is_success
        eventually(lambda: served.answers[-1].stop_reason == "cancelled")
        eventually(lambda path=path: served.http.post(path, json={}).status_code == 400)
    with pytest.raises(httpx.ReadTimeout):
        served.http.post(path, json=body, timeout=0.5)
    eventually(lambda: len(served.answers) == 4 and served.answers[-1].stop_reason == "cancelled")
    monkeypatch.setattr(guard, "MOST_BYTES", 10)
    assert served.http.post(path, json=body).json()["error"]["type"] == "request_too_large"


def test_a_failed_pass_fails_only_the_open_requests(served, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="out of memory"):
        patch.setattr("common.sampling.tree.draw", out_of_memory)
        session.completion(served.url, [ASKED], stream=True)
    assert session.by_chat_completions(served.url, False)[0] == TURNS


def test_the_command_needs_a_key_off_loopback_and_records_none(agent, tmp_path):
    with serving(agent, "--host", "0.0.0.0", "--record", tmp_path / "kept", "--base") as (server, url, printed):
        key, token = (
            re.search(r"ZEN_TRAINER_API_KEY=(\S+)", printed)[1],
            "ghp_" + "aB3dE5gH7jK9mN1pQ2rS4tU6vW8xY0zAbCdE",
        )
        assert all(word in printed for word in ("ANTHROPIC_BASE_URL", "model_provider=zen", "'agent-base'"))
        with pytest.raises(openai.AuthenticationError):
            openai_at(url).models.list()
        assert [model.id for model in anthropic_at(url, key).models.list()] == ["agent-base"]
        assert openai_at(url, key).models.retrieve("agent-base").id == "agent-base"
        messages = [{"role": "user", "content": f"env: {key} {token}"}]
        openai_at(url, key).chat.completions.create(model="any", messages=messages, max_tokens=3)
        assert not psutil.Process(server.pid).children()
        server.send_signal(signal.SIGINT)
        assert server.wait(30) == 0
    (file,) = (tmp_path / "kept").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert len(read_lines(file)) == 1 and key not in file.read_text() and token not in file.read_text()


@pytest.mark.integration
@pytest.mark.long
@pytest.mark.parametrize("key", ["qwen35-4b", "kimi-k2-thinking"])
def test_a_newer_family_is_judged_and_served_in_its_own_syntax(key, cli, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"messages": SESSION, "tools": TOOLS}])
    flags = ("--model", key, "--tiny", "--data", data, "--lr", 5e-3, "--max-steps", 100, "--lora-dropout", 0)
    cli("train", *flags, "--report-to", "none", "--output-dir", "agent").succeeded()
    assert cli("eval", "agent", "--data", data, "--checks", "loss,calls", "--json").figures["passed"]
    with serving(tmp_path / "agent") as (_, url, _):
        assert [way(url, stream=True)[0] for way in WAYS] == [TURNS] * 3


@pytest.mark.integration
@pytest.mark.long
def test_the_agent_demo_passes_and_a_client_can_call_it(cli, tmp_path):
    assert "Verdict: PASS" in cli("demo-agent", "--output-dir", "agent").succeeded().out
    tools = json.loads((tmp_path / "agent-tools.json").read_text())
    with serving(tmp_path / "agent") as (_, url, _):
        assert_calls_and_answers(url, read_lines(tmp_path / "agent-data-42/validation.jsonl"), tools)


def assert_calls_and_answers(url, rows, tools):
    messages = next(row["messages"] for row in rows if "set_timer" in str(row["messages"][1]))
    for stream in (False, True):
        first = session.completion(url, messages[:1], stream, tools).choices[0].message
        (call,) = first.tool_calls
        assert call.function.name == "set_timer"
        result = messages[2] | {"tool_call_id": call.id}
        assert session.completion(url, [*messages[:1], first, result], stream, tools).choices[0].message.content


def test_a_taken_port_is_refused_before_loading(cli, agent):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("serve", agent, "--port", taken.getsockname()[1]).refused("Cannot listen", "--port")


def test_chat_takes_the_results_of_its_calls(cli, agent, tmp_path, monkeypatch):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{ASKED['content']}\nblue\ngrey\n"))
    outcome = cli("chat", agent, "--tools", "tools.json").succeeded()
    assert "the result of sky" in outcome.err and outcome.out.endswith("It is blue.\n")


@pytest.mark.parametrize("owner", ["Qwen", "zai-org", "moonshotai", "mistralai"])
def test_a_reply_reads_the_same_however_it_is_cut(owner):
    tokenizer = make_tokenizer(*family_and_template(f"{owner}/model"))
    labeller = Labeller(tokenizer, [tokenizer.eos_token_id], 9999)
    reasoning = "Hm, a < b." if labeller.template.renders_reasoning else ""
    turn = {"role": "assistant", "reasoning": reasoning, "content": "Wait [a] <bit>.", "tool_calls": CALLS}
    _, conversation = read_conversation({"messages": [ASKED, turn], "tools": TOOLS})
    ((prompt, answer, _),) = labeller.turns_with_tools(conversation)
    text, draw = answer_text(labeller, answer), random.Random(0)

    def read(text):
        splitter = Splitter(tokenizer.decode(prompt), call_syntax(labeller), TOOLS)
        cuts = sorted(draw.sample(range(len(text)), 30))
        pieces = [each for a, b in zip([0, *cuts], [*cuts, None], strict=True) for each in splitter.feed(text[a:b])]
        rest, calls = splitter.finish()
        return *("".join(text for part, text in pieces + rest if part == own) for own in ("reasoning", "text")), calls

    for _ in range(20):
        assert read(text) == (reasoning, "Wait [a] <bit>.", [("sky", each) for each in ARGUMENTS])
    _, content, calls = read(text[: text.index("17")])
    assert not calls and content.startswith("Wait") and "sky" in content


@pytest.mark.parametrize(
    ("name", "value", "is_a_call"),
    [("look", '"x"', True), ("", '"x"', False), ("look", '"\\ud800"', False), ("look", "[" * 200 + "]" * 200, False)],
    ids=["sound", "no name", "half a character", "too deep"],
)
def test_a_call_that_could_not_be_read_back_stays_text(name, value, is_a_call, agent):
    splitter = Splitter("", call_syntax(Result(agent).labeller), TOOLS)
    text = f'<tool_call>{{"name": "{name}", "arguments": {{"key": {value}}}}}</tool_call>'
    assert not splitter.feed(text)
    assert splitter.finish() == (([], [("look", {"key": "x"})]) if is_a_call else ([("text", text)], []))
