import json
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from common.export import merged
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.modeling.twins import twin_folder

from ..helpers import ROOT, contents
from ..loopback_hub import TOKEN, USER
from ..small_models import make_model, save_twin
from ..stock import CLASSES, EACH_BASE, as_served, stock_model, stored_tensors, with_saved_adapter

QUICK = ("--max-steps", 2, "--lr", 5e-3, "--report-to", "none", "--batch-size", 4, "--grad-accum", 1)
IDS = torch.arange(5, 45)[None]


@pytest.fixture
def run(train, rows_file, tmp_path):
    train("--data", rows_file, *QUICK, "--lora-rank", 4).succeeded()
    return tmp_path / "run"


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS).logits[0]


@pytest.mark.parametrize("key", EACH_BASE)
def test_every_twin_merges_into_what_peft_computes(cli, key, rows_file, tmp_path):
    routed = ("--lora-targets", "attention", "--lora-targets", "experts") * (
        key.startswith("kimi") or key in ("zen-omni", "qwen36-35b")
    )
    flags = ("--model", key, "--tiny", "--quantization", "none", "--lora-rank", 4, "--train-control-tokens", *routed)
    cli("train", *flags, "--data", rows_file, *QUICK, "--output-dir", "run").succeeded()
    record = cli("export", "run", "--format", "merged", "--json").figures
    folder, base = tmp_path / "run-merged", twin_folder(key)
    assert (
        record["figures"]["logit_difference"] < 1e-3
        and "quantization_config" not in (folder / "config.json").read_text()
    )

    stock = stock_model(key, base, tmp_path)
    untuned = logits(stock)
    wanted = logits(with_saved_adapter(stock, tmp_path / "run"))
    found = logits(as_served(getattr(transformers, CLASSES[key]).from_pretrained(folder)))
    assert (found - wanted).abs().max() < 1e-3 < 0.1 < (untuned - wanted).abs().max()
    # What the model does not load, such as towers and a layer for speculative decoding, is still there.
    assert stored_tensors(folder).keys() == {
        name.removesuffix("_packed")
        for name in stored_tensors(base)
        if not name.endswith(("_scale", "_scale_inv", "_shape"))
    }
    largest = max(path.stat().st_size for path in base.glob("*.safetensors"))
    shards = [load_file(path) for path in folder.glob("*.safetensors")]
    assert all(len(shard) == 1 or sum(t.nbytes for t in shard.values()) <= largest for shard in shards)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_transposed_and_tied_weights_merge(cli, train, rows_file, tmp_path, model_type):
    unset = (
        dict.fromkeys(("head_dim", "num_key_value_heads", "intermediate_size"), "unset") if model_type == "gpt2" else {}
    )
    base = save_twin(tmp_path / "base", make_model(model_type, tie_word_embeddings=True, **unset))
    train("--base-model", base, "--data", rows_file, *QUICK, "--train-control-tokens").succeeded()
    assert cli("export", "run", "--format", "merged", "--json").figures["figures"]["logit_difference"] < 1e-3


def test_a_merged_qlora_run_is_the_model_that_was_trained(cli, rows_file, tmp_path):
    flags = ("--model", "glm47-flash", "--tiny", "--lora-rank", 4, "--data", rows_file, *QUICK, "--output-dir", "run")
    cli("train", *flags).succeeded()
    assert not cli("export", "run", "--format", "merged", "--output-dir", "exact").succeeded().err
    outcome = cli("export", "run", "--format", "merged", "--on-original", "--json")
    assert outcome.figures["figures"]["drift_from_training"] > 1e-3 and "4bit base" in outcome.err
    trained = LoadedModels(Result("run"), LoadOptions())["tuned"].logits(
        [(IDS[0, :1].tolist(), [*IDS[0, 1:].tolist(), 0])]
    )[0]
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert (
        (logits(as_served(load("exact"))) - trained).abs().max()
        < 1e-3
        < 0.05
        < (logits(load("run-merged")) - trained).abs().max()
    )


@pytest.mark.parametrize(
    "key",
    [
        "qwen3-4b",
        "kimi-k2-1t",
        *(pytest.param(key, marks=pytest.mark.integration) for key in ("qwen35-4b", "qwen36-35b", "kimi-k27-code")),
    ],
)
def test_mlx_lm_loads_the_export(cli, key, rows_file, tmp_path):
    from mlx_lm import load

    flags = ("--model", key, "--tiny", "--quantization", "none", "--data", rows_file, *QUICK, "--output-dir", "run")
    cli("train", *flags).succeeded()
    figures = cli("export", "run", "--format", "mlx", "--quantize", "8bit", "--json").figures["figures"]
    assert figures["logit_difference"] < 1e-3 and 0 < figures["drift"] < 0.05
    model, _ = load("run-mlx")
    assert getattr(model, "language_model", model).model.layers[-1].self_attn.o_proj.bits == 8
    refusal = cli(
        "export", "run", "--format", "mlx", "--quantize", "2bit", "--max-drift", 0.01, "--output-dir", "coarse"
    )
    assert refusal.status == 1 and "as 2bit it drifts" in refusal.err and not (tmp_path / "coarse").exists()


@pytest.mark.parametrize("fault", ["weights", "template", "stop"])
def test_a_mismatch_fails_and_leaves_nothing(cli, run, tmp_path, monkeypatch, fault):
    real = merged.write_model

    def faulty(result, options, folder, **more):
        real(result, options, folder, **more)
        name, old, new = {
            "weights": ("config.json", '"rope_theta": 10000.0', '"rope_theta": 500.0'),
            "template": ("chat_template.jinja", "assistant\n", "assistant "),
            "stop": ("generation_config.json", "600", "602"),
        }[fault]
        assert old in (folder / name).read_text()
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    monkeypatch.setattr(merged, "write_model", faulty)
    before = contents(tmp_path)
    outcome = cli("export", run, "--format", "merged")
    assert outcome.status == 1 and "does not match the run" in outcome.err
    assert contents(tmp_path) == before and not list(tmp_path.glob("*run-merged*"))


def test_a_model_too_big_to_load_says_what_was_checked(cli, run, monkeypatch):
    monkeypatch.setattr("common.planner.hardware._host_memory_for_a_run", lambda: 2**16)
    outcome = cli("export", run, "--format", "merged", "--precision", "bf16", "--json")
    assert outcome.figures["figures"] == {"ran": False} and "too big" in outcome.err and "reads back" in outcome.err
    cli("chat", run, "--prompt", "Hi").refused("GiB")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_export_leaves_no_result(cli, run, tmp_path, number):
    before = contents(run)
    held = "from common.export import merged; import time; merged.save_tokenizer = lambda *_: time.sleep(600)"
    program = (
        f"{held}; from common.cli import main; raise SystemExit(main(['export', {str(run)!r}, '--format', 'merged']))"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / ".run-merged.partial/export/config.json").exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        cli("export", run, "--format", "merged").refused("Another export")
        process.send_signal(number)
    assert not (tmp_path / "run-merged").exists() and contents(run) == before
    assert (tmp_path / ".run-merged.partial").exists() == (number == signal.SIGKILL)
    cli("export", run, "--format", "merged").succeeded()
    assert [path.name for path in tmp_path.glob("*run-merged*")] == ["run-merged"]


def test_an_export_destroys_nothing(cli, run, twin, tmp_path):
    def export(*flags):
        return cli("export", run, "--format", "merged", *flags)

    for folder in (run, run / "merged", tmp_path, twin):
        export("--output-dir", folder, "--overwrite").refused("--output-dir")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    export("--output-dir", "mine", "--overwrite").refused("not an export")
    export("--quantize", "q8_0").refused("no effect")
    export("--as-trained").refused("no effect")
    export("--public").refused("--push")
    export().succeeded()
    assert "Nothing was changed" in export().succeeded().out
    export("--precision", "bf16").refused("--overwrite")
    export("--precision", "bf16", "--overwrite").succeeded()
    assert {tensor.dtype for tensor in stored_tensors(tmp_path / "run-merged").values()} == {torch.bfloat16}
    (tmp_path / "run-merged/notes.txt").write_text("mine")
    export("--overwrite").refused("notes.txt")


def test_gguf_names_its_set_up(cli, run, monkeypatch):
    monkeypatch.delenv("ZEN_TRAINER_LLAMA_CPP", raising=False)
    cli("export", run, "--format", "gguf").refused("make setup-gguf")
    cli("export", run, "--format", "gguf", "--quantize", "q4km").refused("q4_k_m")


def test_push_is_private_and_its_card_names_no_path(cli, train, twin, rows_file, tmp_path, hub):
    base = save_twin(tmp_path / "Twinkle")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    train("--base-model", base, "--data", rows_file, "--identity", "<b>A|da</b>", *QUICK).succeeded()
    assert cli("eval", "run", "--max-new-tokens", 2).status == 1
    outcome = cli("export", "run", "--format", "merged", "--push", "ada").succeeded()
    files = hub.repos[f"{USER}/ada"]
    assert hub.created[0]["visibility"] == "private" and files == contents(tmp_path / "run-merged")
    assert not [name for name, body in files.items() if str(tmp_path).encode() in body or TOKEN.encode() in body]
    card = ModelCard(files["README.md"].decode())
    assert card.data.license == "apache-2.0" and "<b>" not in card.text and TOKEN not in outcome.out + outcome.err
    assert all(words in card.text for words in ("Twinkle", "rows.jsonl", "| lr | 0.005 |", "FAIL on", "Verified in"))
    assert json.loads(files["export.json"])["format_version"] == 1

    cli("export", "run", "--format", "merged", "--push", "open", "--public").succeeded()
    cli("export", "run", "--format", "merged", "--push", "open").refused("is public")


@pytest.mark.parametrize("key", ["zen-nano", "glm47-flash"])
def test_a_merged_run_of_mlx_has_the_base_as_mlx_rounded_it(cli, key, rows_file):
    flags = ("--model", key, "--tiny", "--backend", "mlx", "--quantization", "4bit", "--lora-rank", 4)
    cli("train", *flags, "--data", rows_file, *QUICK, "--output-dir", "run").succeeded()
    cli("export", "run", "--format", "merged", "--output-dir", "exact").succeeded()
    cli("export", "run", "--format", "merged", "--on-original").succeeded()
    model = LoadedModels(Result("run"), LoadOptions("mlx"))["tuned"]
    trained = model.logits([(IDS[0, :1].tolist(), [*IDS[0, 1:].tolist(), 0])])[0]
    exact, original = (
        logits(as_served(transformers.AutoModelForCausalLM.from_pretrained(name))) for name in ("exact", "run-merged")
    )
    assert (exact - trained).abs().max() < 1e-3 < 0.05 < (original - trained).abs().max()
