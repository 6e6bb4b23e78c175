"""The real Unsloth: trained through its CPU fallback, and checked by name against its GPU classes."""

import json
import subprocess
import sys

import pytest
import xxhash
from peft import AutoPeftModelForCausalLM

from common.train import selection

from ..helpers import ROOT, column, distance, record_of, run_python, weights_of

pytestmark = pytest.mark.integration

# Without their dependencies, which would replace the installed torch with a CUDA build of several GB.
PACKAGES = [
    *(line for line in (ROOT / "requirements-unsloth.txt").read_text().splitlines() if line.startswith("unsloth")),
    *("triton==3.7.1", "torchao", "tyro", "docstring_parser", "typeguard", "msgspec", "cut_cross_entropy", "einops"),
    *("nest-asyncio", "structlog", "json5", "wheel"),
]
EXACT = ("--lora-rank", 4, "--lora-dropout", 0, "--optim", "adamw_torch", "--lr", 2e-3, "--report-to", "none")
GPU_SIGNATURES = """
import inspect, json, sys
from common.train import selection
selection.import_unsloth()
import unsloth
unsloth.models.rl._patch_trl_rl_trainers("sft_trainer")  # as it does by itself on a GPU
from common.cli.train import train
from common.planner.hardware import typical_machine
from common.planner.search import make_plan
from common.settings.recipes import TRAIN_RECIPE, resolve
from common.settings.schema import Settings
from common.train import unsloth_backend as ours
from common.train.fit import find_architecture
from unsloth_zoo.cpu import FastCPUModel

settings = resolve(TRAIN_RECIPE, {})
plan = make_plan(find_architecture(settings), settings, typical_machine("h100", 1), 512)
plan = selection.as_run_by("unsloth", plan)
calls = [
    (unsloth.FastLanguageModel.from_pretrained, ours.loading_arguments(plan)),
    (unsloth.FastModel.from_pretrained, ours.loading_arguments(plan)),
    (unsloth.FastLanguageModel.get_peft_model, ours.adapter_arguments(plan)),
    (unsloth.models.vision.FastBaseModel.get_peft_model, ours.adapter_arguments(plan)),
    (ours.SFTConfig, ours.trainer_arguments(plan)),
]
unknown = [name for function, names in calls for name in names if name not in inspect.signature(function).parameters]
overridden = ["training_step", "compute_loss", "_prepare_inputs"]
unknown += [name for name in overridden if not hasattr(ours.SFTTrainer, name)]

# Its kernels need a GPU, but the trainer that it writes for them also runs on its CPU model.
ours.FastLanguageModel = FastCPUModel
train(Settings.model_validate_json(sys.argv[1]), "unsloth")
print(json.dumps([unsloth.FastLanguageModel.__module__, ours.SFTTrainer.__name__, unknown]))
"""


@pytest.fixture(autouse=True)
def unsloth(monkeypatch):
    site = ROOT / ".venv" / f"unsloth-{xxhash.xxh32_hexdigest(' '.join(PACKAGES).encode())}"
    if not (site / "unsloth").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *PACKAGES], check=True)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setattr(selection, "is_installed", lambda _: True)  # it is on the path of child processes alone


@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-4), ("4bit", 1e-3)])
def test_it_takes_our_steps_in_a_process_of_its_own(train, rows_file, tmp_path, quantization, tolerance):
    flags = ("--data", rows_file, *EXACT, "--max-steps", 4, "--pack-tokens", 150, "--quantization", quantization)
    train(*flags, "--output-dir", "ours").succeeded()
    train(*flags, "--backend", "unsloth").succeeded()
    run, ours = tmp_path / "run", tmp_path / "ours"
    for name in ("loss", "grad_norm", "learning_rate", "supervised_tokens", "eval_loss"):
        assert column(run, name) == pytest.approx(column(ours, name), rel=tolerance), name
    assert distance(weights_of(run), weights_of(ours)) < 10 * tolerance
    assert record_of(run)["backend"] == "unsloth" and "unsloth" not in sys.modules
    assert {path.name for path in tmp_path.iterdir()} == {"cache", "ours", "rows.jsonl", "run"}
    assert {path.name for path in run.iterdir()} == {path.name for path in ours.iterdir()}
    assert AutoPeftModelForCausalLM.from_pretrained(run).peft_config["default"].r == 4


@pytest.mark.long
def test_an_identity_run_goes_on_from_its_checkpoint(train, tmp_path):
    flags = ("--backend", "unsloth", "--max-samples", 8, "--max-steps", 3, "--save-steps", 2, "--report-to", "none")
    train(*flags).succeeded()
    run = tmp_path / "run"
    expected = {key: tensor.clone() for key, tensor in weights_of(run).items()}
    (run / "run.json").write_text(json.dumps(record_of(run) | {"status": "interrupted"}))
    (run / "adapter_model.safetensors").unlink()
    train(*flags).succeeded()
    assert distance(weights_of(run), expected) < 1e-5 < distance(weights_of(run / "checkpoint-2"), expected)


@pytest.mark.long
def test_its_gpu_classes_take_our_arguments(train, rows_file, tmp_path):
    train("--data", rows_file, *EXACT, "--max-steps", 2, "--output-dir", "ours").succeeded()
    settings = record_of(tmp_path / "ours")["settings"] | {"backend": "unsloth", "output_dir": str(tmp_path / "run")}
    result = run_python("-c", GPU_SIGNATURES, json.dumps(settings), UNSLOTH_ALLOW_CPU="1", TORCHDYNAMO_DISABLE="1")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1]) == ["unsloth.models.loader", "UnslothSFTTrainer", []]
    assert "no padding-free" not in result.stderr
    for name in ("loss", "grad_norm", "eval_loss"):
        assert column(tmp_path / "run", name) == pytest.approx(column(tmp_path / "ours", name), rel=1e-4)


def test_a_merged_run_has_the_base_as_unsloth_rounded_it(train, cli, rows_file, tmp_path):
    flags = ("--data", rows_file, *EXACT, "--max-steps", 2, "--quantization", "4bit")
    train(*flags, "--backend", "unsloth").succeeded()
    cli("export", "run", "--format", "merged").succeeded()
    train(
        *flags, "--base-model", "run-merged", "--quantization", "none", "--lr", 1e-12, "--output-dir", "still"
    ).succeeded()
    assert column(tmp_path / "still", "eval_loss")[-1] == pytest.approx(
        column(tmp_path / "run", "eval_loss")[-1], rel=1e-4
    )


@pytest.mark.long
def test_gpu_check_times_it_and_compares_its_update(tmp_path):
    ended = run_python("-m", "benchmarks.gpu_check", "--json", tmp_path / "found.json", "--only", "beside Unsloth")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    found = json.loads((tmp_path / "found.json").read_text())["checks"]["beside Unsloth"]
    assert found["unsloth_times_as_fast"] > 0 and found["parts"]["update"]
