"""`--sampler-url`, beside a stand-in for vLLM on loopback, which loads each adapter with PEFT and samples from it."""

import json
import socket
import threading
from contextlib import contextmanager

import pytest
import torch
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import PlainTextResponse
from peft import PeftModel
from transformers import AutoModelForCausalLM

from common.serving.app import in_the_background

from ..helpers import column
from .test_learning import on_rows  # noqa: F401 - a fixture

# The fields of vLLM's request types that we use. `test_vllms_own_types_take_our_requests` checks them against it.
FIELDS = {
    "CompletionRequest": "model prompt stream stream_options seed temperature top_k top_p min_p max_tokens logprobs "
    "frequency_penalty presence_penalty repetition_penalty logit_bias stop_token_ids ignore_eos add_special_tokens "
    "return_token_ids",
    "LoadLoRAAdapterRequest": "lora_name lora_path",
    "UnloadLoRAAdapterRequest": "lora_name",
}


class StandIn:
    def __init__(self, base, ignores_adapters=False):
        self.app, self.models, self.requests, self.most_loaded = FastAPI(), {}, [], 0
        lock = threading.Lock()

        async def body_of(request, kind):
            self.requests.append((kind, body := await request.json()))
            if body.keys() != set(FIELDS[kind].split()):
                raise HTTPException(400, "unknown fields")
            return body

        @self.app.get("/v1/models")
        def models():
            return {"data": [{"id": "base", "max_model_len": 512}]}

        @self.app.post("/v1/load_lora_adapter")
        async def load(request: Request):
            body = await body_of(request, "LoadLoRAAdapterRequest")
            model = AutoModelForCausalLM.from_pretrained(base)
            self.models[body["lora_name"]] = (
                model if ignores_adapters else PeftModel.from_pretrained(model, body["lora_path"])
            )
            self.most_loaded = max(self.most_loaded, len(self.models))

        @self.app.post("/v1/unload_lora_adapter")
        async def unload(request: Request):
            del self.models[(await body_of(request, "UnloadLoRAAdapterRequest"))["lora_name"]]

        @self.app.post("/v1/completions")
        async def complete(request: Request):
            body = await body_of(request, "CompletionRequest")
            ids, dice, events = list(body["prompt"]), torch.Generator().manual_seed(body["seed"]), []
            for left in reversed(range(body["max_tokens"])):
                with lock, torch.no_grad():
                    log_probs = self.models[body["model"]](torch.tensor([ids])).logits[0, -1].log_softmax(0)
                drawn = (
                    torch.multinomial(log_probs.exp(), 1, generator=dice) if body["temperature"] else log_probs.argmax()
                )
                ids.append(int(drawn))
                reason = "stop" if ids[-1] in body["stop_token_ids"] else None if left else "length"
                logged = {"token_logprobs": [float(log_probs[ids[-1]])]}
                events.append({"choices": [{"token_ids": ids[-1:], "logprobs": logged, "finish_reason": reason}]})
                if reason:
                    break
            events.append({"choices": [], "usage": {}})
            return PlainTextResponse("".join(f"data: {json.dumps(each)}\n\n" for each in events) + "data: [DONE]\n\n")

    @contextmanager
    def url(self):
        with socket.create_server(("127.0.0.1", 0)) as listener, in_the_background(self.app, listener):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"


def test_each_adapter_gets_a_new_name_and_tries_are_one_step_stale_at_most(on_rows, twin, cli, tmp_path):  # noqa: F811
    server = StandIn(twin)
    with server.url() as url:
        flags = ("--max-steps", 4, "--batch-size", 1, "--val-split", 0)
        cli("train", *on_rows, *flags, "--sampler-url", url).succeeded()
    asked = [body for kind, body in server.requests if kind == "CompletionRequest"]
    by_task = {tuple(body["prompt"]): int(body["model"].rpartition("-")[2]) for body in asked}
    assert sorted(by_task.values()) == [0, 0, 1, 2] and len(asked) == 32
    fresh, *stale = column(tmp_path / "run", "logprob_gap")
    assert fresh < 1e-4 < min(stale) and (server.models, server.most_loaded) == ({}, 2)


@pytest.mark.integration
def test_vllms_own_types_take_our_requests(on_rows, twin, cli):  # noqa: F811
    completion = pytest.importorskip("vllm.entrypoints.openai.completion.protocol", reason="vLLM is not installed.")
    adapters = pytest.importorskip("vllm.entrypoints.serve.lora.protocol")
    server = StandIn(twin)
    with server.url() as url:
        cli("train", *on_rows, "--batch-size", 1, "--sampler-url", url).succeeded()
    assert {kind for kind, _ in server.requests} == FIELDS.keys()
    for kind, body in server.requests:
        own_type = getattr(completion if kind == "CompletionRequest" else adapters, kind)
        assert body.keys() <= own_type.model_fields.keys()
        request = own_type.model_validate(body)
        if kind == "CompletionRequest":
            sampling = request.to_sampling_params(body["max_tokens"], {})
            assert (sampling.top_p, sampling.top_k, sampling.seed, sampling.logprobs) == (1, 0, body["seed"], 0)


def test_a_server_that_samples_another_model_stops_the_run(on_rows, twin, cli):  # noqa: F811
    with StandIn(twin, ignores_adapters=True).url() as url:
        outcome = cli("train", *on_rows, "--max-steps", 9, "--batch-size", 1, "--lr", 3e-2, "--sampler-url", url)
    assert outcome.status == 1 and "serves the same base" in outcome.err
