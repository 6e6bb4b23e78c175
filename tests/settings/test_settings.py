"""Precedence, YAML, and the refusal of bad input before any weights load."""

import importlib.util
import json
import runpy
import shutil
import socket
from pathlib import Path

import pytest

from common import ZEN_MODELS, UserError
from common.settings.recipes import resolve, resolve_family

from ..helpers import ROOT, chat, run_python, write_rows


def recipe(script):
    return runpy.run_path(str(ROOT / "scripts" / f"{script}.py"))["RECIPE"]


def yaml_file(text):
    Path("settings.yaml").write_text(text)
    return "settings.yaml"


def test_the_registry():
    rows = {k: (m.max_seq_length, m.lora_r, m.batch_size, m.grad_accum, m.learning_rate) for k, m in ZEN_MODELS.items()}
    assert rows == {
        "qwen3-4b": (4096, 64, 4, 4, 2e-4),
        "devstral-24b": (8192, 32, 2, 8, 1e-4),
        "devstral-123b": (8192, 16, 1, 16, 5e-5),
        "glm47-flash": (2048, 64, 2, 4, 1e-4),
        "glm47-358b": (8192, 16, 1, 16, 5e-6),
        "kimi-k2-1t": (4096, 16, 1, 16, 5e-5),
        "zen-nano": (2048, 16, 4, 4, 2e-4),
        "zen-coder": (4096, 64, 4, 4, 2e-4),
        "zen-next": (2048, 32, 4, 4, 3e-4),
        "zen-omni": (2048, 128, 1, 16, 5e-5),
        "qwen35-4b": (4096, 64, 4, 4, 2e-4),
        "qwen36-27b": (8192, 32, 2, 8, 1e-4),
        "qwen36-35b": (8192, 32, 2, 8, 1e-4),
        "kimi-k2-thinking": (4096, 16, 1, 16, 5e-5),
        "kimi-k27-code": (4096, 16, 1, 16, 5e-5),
    }


def test_precedence_is_registry_recipe_yaml_flags():
    config = yaml_file("learning_rate: 3e-4\nnum_epochs: 5\nmax_steps: 9\nseed: 7")
    settings = resolve(recipe("train_coder_flash"), {"config": config, "epochs": "6"})
    assert (settings.lora_rank, settings.save_steps, settings.lr, settings.seed) == (64, 100, 3e-4, 7)
    assert (settings.epochs, settings.max_steps) == (6, None)


def test_data_replaces_the_identity_set_unless_a_name_is_given():
    script = recipe("train_coder_max")
    assert resolve(script, {}).identity == "Zen Coder Max"
    assert resolve(script, {"data": ["x"]}).identity is None
    assert resolve(script, {"data": ["x"], "identity": "Ada"}).identity == "Ada"


def test_the_family_takes_its_variants_settings_and_folder():
    family = recipe("train_family")
    omni = resolve_family(family, {"config": yaml_file("model_variant: zen-omni")})
    assert (omni.base_model, omni.lora_rank, omni.lr, omni.use_lora) == (ZEN_MODELS["zen-omni"].hf_id, 128, 5e-5, True)
    assert omni.output_dir == Path("checkpoints/zen-omni")
    thinking = resolve_family(family, {"stage": "thinking"})
    assert (thinking.use_lora, thinking.output_dir) == (False, Path("checkpoints/zen-nano-thinking"))
    assert resolve_family(family, {"use_qlora": True}).quantization == "4bit"
    assert resolve_family(family, {"config": yaml_file("dataset_path: mine")}).data == ["mine/instruct_training.jsonl"]


@pytest.mark.parametrize("use_lora", [True, False])
def test_a_yaml_file_with_every_earlier_field_loads(use_lora):
    fields = (
        "model_variant: zen-nano;base_model: Qwen/Qwen3-4B;training_stage: instruct;num_epochs: 3;batch_size: 4;"
        "gradient_accumulation_steps: 4;learning_rate: 2e-4;warmup_ratio: 0.1;max_seq_length: 2048;lora_r: 16;"
        "lora_alpha: 32;lora_dropout: 0.05;lora_target_modules: [q_proj, v_proj];use_qlora: false;quantization_bits: 4;"
        "use_bitdelta: false;bitdelta_ratio: 0.1;dataset_path: ./data;train_split: 0.9;validation_split: 0.05;"
        "test_split: 0.05;output_dir: ./checkpoints;logging_dir: ./logs;save_steps: 500;eval_steps: 100;fp16: false;"
        "bf16: true;gradient_checkpointing: true;optim: adamw_torch;use_flash_attention: true;use_deepspeed: false;"
        f"deepspeed_config: null;use_lora: {use_lora}"
    )
    settings = resolve_family(recipe("train_family"), {"config": yaml_file(fields.replace(";", "\n"))})
    assert (settings.lr, settings.precision, settings.use_lora, settings.test_split) == (2e-4, "bf16", use_lora, 0.05)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "is empty"),
        ("# only a comment", "is empty"),
        ("- a list", "keys and values"),
        ("seed: 1\nlr: [1", "line 2"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("learning_rte: 1e-4", "Did you mean 'learning_rate'"),
        ("lr: 1e-4\nlearning_rate: 2e-4", "under two names"),
        ("num_epochs: true", "not a switch"),
        ("num_epochs: 1.5", "whole number"),
        ("fp16: true\nbf16: true", "both"),
        ("quantization_bits: 3", "4 or 8"),
        ("quantization_bits: 8", "no effect"),
        ("train_split: 0.5\nvalidation_split: 0.1\ntest_split: 0.1", "add up to 1"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_bad_yaml(train, text, phrase):
    train("--config", yaml_file(text)).refused(phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--model qwen3-4", "Did you mean 'qwen3-4b'"),
        ("--epoch 3", "Did you mean '--epochs'"),
        ("--learning-rate 1e-4", "Did you mean '--lr'?"),
        ("--gradient_accumulation_steps=2", "Did you mean '--grad-accum'?"),
        ("--epochs 0", "--epochs cannot be '0'"),
        ("--lr nan", "--lr cannot be"),
        ("--val-split 1", "less than 1"),
        ("--quantization 3bit", "'4bit'"),
        ("--config missing.yaml", "missing.yaml"),
        ("--data rowz.jsonl", "Did you mean 'rows.jsonl'"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--base-model ./no/such/folder", "neither a folder nor a hub id"),
        ("--lora-targets qq_proj", "q_proj, k_proj"),
        ("--no-use-lora --lora-rank 4", "no effect"),
        ("--no-use-lora --quantization 4bit", "cannot be trained"),
        ("--packing none --pack-tokens 9", "no effect"),
        ("--data rows.jsonl --maker Acme", "no effect"),
        ("--data rows.jsonl --max-seq-length 4", "would keep 95%"),
        ("--bitdelta-ratio 0.5", "without --use-bitdelta"),
        ("--from elsewhere", "is not a run's folder"),
        ("--flavor h200", "Use --backend hf-jobs"),
        ("--precision fp16", "needs a GPU"),
    ],
)
def test_bad_flags(train, rows_file, tmp_path, flags, phrase):
    train(*flags.split()).refused(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("rows", [[], [chat("Only a question")], [chat("Empty answer", " ")]])
def test_nothing_to_train_on(train, tmp_path, rows):
    train("--data", write_rows(tmp_path / "rows.jsonl", rows)).refused("nothing to train on")


def test_a_dry_run_needs_no_model_and_writes_nothing(cli, tmp_path):
    assert '"lora_alpha": 32' in cli("train", "--model", "kimi-k2-1t", "--dry-run").succeeded().out
    assert not (tmp_path / "output").exists()


def test_missing_packages(train, monkeypatch):
    bare = run_python("-S", ROOT / "scripts/train_4b.py")
    assert bare.returncode == 2 and "make setup" in bare.stderr and "Traceback" not in bare.stderr
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if "bits" in name else find_spec(name, *rest)
    )
    train("--quantization", "4bit").refused("pip install bitsandbytes")


@pytest.mark.integration
@pytest.mark.long
def test_a_hub_that_cannot_be_reached(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run_python(ROOT / "scripts/train_4b.py", cwd=tmp_path, HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path))
    assert result.returncode == 2 and "Cannot reach" in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.integration
def test_remote_code_runs_only_when_asked_for(twin, rows_file, tmp_path):
    base = shutil.copytree(twin, tmp_path / "base")
    (base / "custom.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((base / "config.json").read_text())
    config |= {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"},
    }
    (base / "config.json").write_text(json.dumps(config))
    command = (ROOT / "scripts/train_4b.py", "--base-model", base, "--data", rows_file, "--max-steps", 1)
    refused = run_python(*command, cwd=tmp_path, HF_HOME=str(tmp_path))
    assert refused.returncode == 2 and "--trust-remote-code" in refused.stderr and not (tmp_path / "ran").exists()
    allowed = run_python(*command, "--trust-remote-code", cwd=tmp_path, HF_HOME=str(tmp_path))
    assert allowed.returncode == 0 and (tmp_path / "ran").exists(), allowed.stderr


def test_the_family_refuses_other_models():
    with pytest.raises(UserError, match="not a member"):
        resolve_family(recipe("train_family"), {"model": "kimi-k2-1t"})
