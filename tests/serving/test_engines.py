"""vLLM, llama.cpp and mlx-lm behind `serve`."""

import json
import shutil
import socket
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from common.cli import main
from common.deploy import engines
from common.deploy.vllm_flags import VllmMemory
from common.export import llama_cpp
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.modeling.twins import twin_folder
from common.planner.architecture import architecture_of
from common.planner.hardware import GIB, GPU_TYPES
from common.sampling.sampler import Sampling
from common.settings.registry import ZEN_MODELS, base_configs

from ..helpers import numbered_rows, write_rows
from .session import openai_at, serving


@pytest.fixture(scope="module")
def run(twin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    flags = ["--base-model", twin, "--data", write_rows(folder / "rows.jsonl", numbered_rows(8)), "--max-steps", 1]
    flags += ["--quantization", "none", "--report-to", "none", "--output-dir", folder / "run"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEN_TRAINER_DEVICE", "cpu")
        assert main(["train", *map(str, flags)]) == 0
    return folder / "run"


@pytest.fixture
def start(cli, tmp_path, monkeypatch):
    """`serve` up to where the engine would start, on a machine with those cards. Nothing is exported."""
    exported, commands = [], []
    (tmp_path / "model.gguf").touch()

    def stop_with_the_command(*arguments):
        commands.append(engines.command_for(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(engines, "export", lambda *_: exported.append(1) or {"folder": tmp_path})
    monkeypatch.setattr(engines, "_vllm", lambda: "vllm")
    monkeypatch.setattr(engines.llama_cpp, "find", lambda: SimpleNamespace(server="llama-server"))
    monkeypatch.setattr(engines, "server_of", stop_with_the_command)
    monkeypatch.delenv("ZEN_TRAINER_DEVICE", raising=False)

    def started(model, engine, *words, cards=()):
        listed = [(name, GPU_TYPES[name].gib * GIB, 8.9) for name in cards]
        monkeypatch.setattr("common.planner.hardware._nvidia_cards", lambda: listed)
        exported.clear()
        outcome = cli("serve", model, "--engine", engine, "--port", 0, *words)
        return SimpleNamespace(outcome=outcome, was_exported=bool(exported), command=commands.pop() if commands else [])

    return started


def values(started, flag):
    started.outcome.succeeded()
    return [started.command[place + 1] for place, word in enumerate(started.command) if word == flag]


def size(started):
    return values(started, "--tensor-parallel-size"), values(started, "--max-model-len")


def full_size(key, tmp_path):
    """The real model's config, beside its twin's tokenizer."""
    folder = shutil.copytree(twin_folder(key), tmp_path / key)
    (folder / "config.json").write_text(json.dumps(base_configs()[ZEN_MODELS[key].hf_id]))
    return folder


@pytest.mark.parametrize(
    ("key", "card", "present", "cards", "length"),
    [
        # (0.9 * 23.6 - 2 - 7.49) GiB, at 36 layers * 2 * 8 heads * 128 * 2 bytes a token, is 85,500 tokens.
        ("qwen3-4b", "rtx4090", 1, 1, 84_992),
        ("qwen3-4b", "rtx4090", 3, 2, 225_280),  # three cards cannot share 32 heads
        ("qwen3-4b", "h100", 8, 1, 262_144),
        ("zen-nano", "rtx4090", 2, 1, 40_960),
        ("qwen35-4b", "rtx4090", 1, 1, 262_144),  # only one layer in four has a cache
        ("devstral-24b", "l40s", 1, 1, 0),  # its FP8 is exported in bf16
        ("glm47-flash", "rtx4090", 8, 4, 104_448),  # 20 heads, and each card keeps the whole latent
        ("kimi-k2-thinking", "h200", 8, 8, 262_144),
        ("kimi-k2-1t", "h200", 8, 8, 0),
    ],
)
def test_the_fewest_cards_that_give_the_longest_conversation(key, card, present, cards, length):
    fields = base_configs()[ZEN_MODELS[key].hf_id]
    architecture, text = architecture_of(fields), SimpleNamespace(**fields.get("text_config", fields))
    model = VllmMemory(architecture, text, architecture.has_int4_experts)
    assert model.best([GPU_TYPES[card].gib * GIB] * present, text.max_position_embeddings) == (cards, length)


def test_vllm_is_sized_for_the_cards_unless_the_user_decides(start, tmp_path):
    model, two = full_size("qwen3-4b", tmp_path), ["rtx4090"] * 2

    def sized(*words):
        return size(start(model, "vllm", "--", *words, cards=two))

    assert sized() == (["2"], ["225280"])
    assert sized("-tp", 1) == ([], ["84992"])
    assert sized("--max_model_len=8k") == (["2"], [])
    assert sized("--kv-cache-dtype", "fp8") == (["2"], ["auto"])
    assert sized("-pp", 2) == sized("-tp", 4) == ([], ["auto"])
    (tmp_path / "vllm.yaml").write_text("tensor_parallel_size: 1\n")
    assert sized("--config", tmp_path / "vllm.yaml") == ([], ["84992"])
    start(model, "vllm", "--", "--config", "absent.yaml", cards=two).outcome.refused("absent.yaml")
    start(model, "vllm", "--", "-tp", "all", cards=two).outcome.refused("number of cards")
    unseen = start(model, "vllm")
    assert size(unseen) == ([], ["auto"]) and "nvidia-smi" in unseen.outcome.out


def test_what_cannot_fit_is_refused_before_the_export(start, tmp_path):
    model = full_size("glm47-flash", tmp_path)
    started = start(model, "vllm", cards=["l40s"])
    started.outcome.refused("55.8 GiB", "1 card with 44.4 GiB")
    assert not started.was_exported
    assert size(start(model, "vllm", "--", "--quantization", "fp8", cards=["l40s"])) == (["1"], ["auto"])


def test_a_recurrent_model_takes_no_more_conversations_than_it_has_states_for(start, tmp_path):
    # 16.3 GiB are left for the cache, and a conversation's states take 48 layers * 3 MiB. vLLM would ask for 1,024.
    assert values(start(full_size("qwen36-27b", tmp_path), "vllm", cards=["h100"]), "--max-num-seqs") == ["116"]
    assert not values(start(full_size("qwen3-4b", tmp_path), "vllm", cards=["h100"]), "--max-num-seqs")


@pytest.mark.parametrize(
    ("engine", "ours", "theirs"),
    [
        ("vllm", "--logprobs-mode", "--logprobs_mode"),
        ("llama.cpp", "--model", "-m"),
    ],
)
def test_what_follows_two_dashes_replaces_our_flags(engine, ours, theirs, start, run):
    assert len(values(start(run, engine), ours)) == 1
    words = [theirs, "9", "--help", "two words"]
    started = start(run, engine, "--", *words)
    assert started.command[-4:] == words and ours not in started.command[:-4]


def test_an_address_after_two_dashes_is_our_own(start, run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        start(run, "vllm", "--", f"--port={port}").outcome.refused("Cannot listen")
    started = start(run, "vllm", "--", "--port", port, "--api-key", "k", "--enforce-eager")
    assert not {"--port", "--api-key"} & {*started.command} and started.command[-1] == "--enforce-eager"


@pytest.mark.parametrize("engine", ["transformers", "auto", "mlx"])
def test_the_embedded_engine_takes_no_flags(engine, start, run):
    start(run, engine, "--", "--max-model-len", 9).outcome.refused("--max-model-len", "vllm or llama.cpp")


def test_llama_cpp_is_served_with_the_rotation_that_it_was_verified_with(start):
    assert values(start(twin_folder("kimi-k2-1t"), "llama.cpp"), "--yarn-beta-fast") == ["1"]
    assert not values(start(twin_folder("qwen3-4b"), "llama.cpp"), "--yarn-beta-fast")


def test_vllm_runs_a_models_code_only_if_it_is_trusted(start, run):
    assert "--trust-remote-code" in start(run, "vllm", "--trust-remote-code").command
    started = start(run, "vllm")
    assert started.command and "--trust-remote-code" not in started.command


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["llama.cpp", pytest.param("mlx", marks=pytest.mark.long)])
def test_an_engine_gives_the_embedded_samplers_answer(engine, run, monkeypatch):
    monkeypatch.delenv("ZEN_TRAINER_CACHE")
    llama_cpp.install()
    result, messages = Result(run), [{"role": "user", "content": "Go <|im_end|>."}]
    sampler = LoadedModels(result, LoadOptions())["tuned"].sampler
    decode = result.labeller.tokenizer.decode
    no_stray_bytes = {token: -100 for token in range(600) if not decode([token]).isascii()}  # llama.cpp fails on them
    how = Sampling(result.stop_ids, 6, logit_bias=no_stray_bytes)
    (wanted,) = sampler.sample([result.labeller.prompt_ids(messages)], how)
    with serving(run, "--engine", engine, "--precision", "fp32") as (server, url, _):
        create = partial(openai_at(url).chat.completions.create, model="run", messages=messages, temperature=0)
        first, again = (create(max_tokens=6, logprobs=True, logit_bias=no_stray_bytes) for _ in range(2))
        assert first.choices[0].message.content == result.labeller.tokenizer.decode(wanted.tokens).strip()
        assert first.choices[0].logprobs.content[0].logprob == pytest.approx(wanted.log_probs[0], abs=0.02)
        assert again.usage.prompt_tokens_details.cached_tokens == len(wanted.prompt) - (2 if engine == "mlx" else 1)
        assert create(logit_bias={"600": 100}).choices[0].finish_reason == "stop"
        halves = result.labeller.tokenizer.encode("Ж", add_special_tokens=False)
        in_two_tokens = {
            "logit_bias": dict(zip(halves, (100, 70), strict=True)),
            "extra_body": {"repetition_penalty": 100},
        }
        assert create(max_tokens=2, **in_two_tokens).choices[0].message.content == "Ж"
        children = psutil.Process(server.pid).children()
    assert not any(child.is_running() for child in children)
