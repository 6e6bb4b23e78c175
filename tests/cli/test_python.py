"""The Python interface: its documented examples, its names and its defaults."""

import inspect
import re

import pytest
from datasets import Dataset

import common
from common import DeepSpeedTrainer, MLXTrainer, TrainingConfig, UnslothTrainer, UserError, ZenTrainer
from common import ZenTrainingConfig as FamilyConfig

from ..helpers import ROOT, column, numbered_rows, read_lines, record_of, run_python, weights_of, write_rows


def defaults(function):
    return {name: p.default for name, p in inspect.signature(function).parameters.items() if p.kind != p.VAR_KEYWORD}


@pytest.mark.integration
def test_every_example_of_the_docs(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    write_rows(tmp_path / "chats.jsonl", numbered_rows(24))
    result = run_python("-c", f"for example in {examples!r}: exec(example, {{}})", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    finished = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.glob("[oc]*/*/run.json")}
    assert finished == {
        *("output/first", "output/rows", "output/steps", "output/mlx", "output/zen-coder-qwen3-4b"),
        *("checkpoints/zen-coder-base", "checkpoints/zen-coder"),
    }
    assert all(record_of(tmp_path / folder)["status"] == "finished" for folder in finished)


def test_the_public_names():
    from common import models, trainer

    of_trainers = {"ZenTrainer", "TrainingConfig", "ZenTrainingConfig", "train_all_models", "BaseTrainer"}
    of_trainers |= {"MLXTrainer", "UnslothTrainer", "DeepSpeedTrainer"}
    of_models = {"ZEN_MODELS", "ModelConfig", "get_model_config", "estimate_training_cost"}
    assert set(common.__all__) == of_trainers | of_models | {"Run", "UserError", "TrainingError"}
    for module, names in ((trainer, of_trainers), (models, of_models)):
        assert all(getattr(module, name) is getattr(common, name) for name in names)
    assert common.BaseTrainer.__abstractmethods__ == {"can_run", "train"}
    assert list(defaults(ZenTrainer)) == ["model_key", "dataset_path", "output_dir", "backend", "callbacks"]
    cost = {"num_samples": 10000, "hourly_rate": 35.0}
    assert cost.items() < defaults(common.estimate_training_cost).items()
    assert cost.items() < defaults(ZenTrainer.estimate_cost).items()
    expected = {"dataset_path": "hanzoai/zen-agentic-dataset", "output_base": "./output", "models": None}
    assert defaults(common.train_all_models) == expected
    fields = "name hf_id size_b vram_qlora max_seq_length batch_size grad_accum learning_rate lora_r lora_alpha"
    fields += " supports_mlx supports_unsloth supports_deepspeed"
    assert set(fields.split()) <= set(dir(common.get_model_config("qwen3-4b")))


def test_the_defaults_of_both_configs():
    config = TrainingConfig("devstral-24b", "rows.jsonl", "out")
    assert config.to_dict() == {
        **{"model_key": "devstral-24b", "dataset_path": "rows.jsonl", "output_dir": "out", "epochs": 2},
        **dict.fromkeys(("max_seq_length", "batch_size", "learning_rate", "lora_r", "lora_alpha")),
        **{"lora_dropout": 0.05, "num_gpus": 1, "use_4bit": True, "logging_steps": 10, "save_steps": 500},
        "report_to": "tensorboard",
    }
    assert UnslothTrainer(config).get_effective_config() == {
        **{"model_id": "mistralai/Devstral-Small-2-24B-Instruct-2512", "max_seq_length": 8192, "batch_size": 2},
        **{"learning_rate": 1e-4, "lora_r": 32, "lora_alpha": 64, "grad_accum": 8},
    }
    family = FamilyConfig().to_dict()
    assert family == {
        **{"model_variant": "zen-nano", "base_model": "Qwen/Qwen3-4B", "training_stage": "instruct", "num_epochs": 3},
        **{"batch_size": 4, "gradient_accumulation_steps": 4, "learning_rate": 2e-4, "warmup_ratio": 0.1},
        **{"max_seq_length": 2048, "use_lora": True, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05},
        **{"lora_target_modules": ["q_proj", "v_proj"], "use_qlora": False, "quantization_bits": 4},
        **{"use_bitdelta": False, "bitdelta_ratio": 0.1, "dataset_path": "./data", "train_split": 0.9},
        **{"validation_split": 0.05, "test_split": 0.05, "output_dir": "./checkpoints", "logging_dir": "./logs"},
        **{"save_steps": 500, "eval_steps": 100, "optim": "adamw_torch", "use_flash_attention": True},
        **dict.fromkeys(("fp16", "bf16", "gradient_checkpointing", "deepspeed_config")),
        "use_deepspeed": False,
    }
    # What a config shows as its defaults is what it trains with.
    for spelled_out, bare in ((TrainingConfig(**config.to_dict()), config), (FamilyConfig(**family), FamilyConfig())):
        first, second = (each.to_settings() for each in (spelled_out, bare))
        unlike = {"data", "lora_alpha", "val_split"}
        assert first.model_dump(exclude=unlike) == second.model_dump(exclude=unlike) and first.alpha == second.alpha


def test_only_given_values_override_the_variant(tmp_path):
    (tmp_path / "omni.yaml").write_text("model_variant: zen-omni\nlearning_rate: 2e-4\n")
    config = FamilyConfig.from_yaml(tmp_path / "omni.yaml")
    assert (config.lora_r, config.learning_rate, config.base_model) == (128, 2e-4, "Qwen/Qwen3-Omni-30B-A3B-Instruct")
    config.lora_r = 16
    settings = config.to_settings()
    assert (settings.lora_rank, settings.lr, settings.batch_size, settings.use_lora) == (16, 2e-4, 1, True)


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: TrainingConfig(epoch=3), "Did you mean 'epochs'"),
        (lambda: ZenTrainer("qwen3"), "Unknown model"),
        (lambda: ZenTrainer(lr=1e-4, learning_rate=2e-4), "different values"),
        (lambda: ZenTrainer(use_4bit=False, quantization="4bit"), "different values"),
        (lambda: ZenTrainer(FamilyConfig(train_split=0.99, test_split=0.5)), "add up to 1"),
        (lambda: ZenTrainer(tiny=True, num_gpus=2).setup_model(), "Call train"),
        (lambda: ZenTrainer(tiny=True).setup_trainer([], []), "load_datasets"),
        (lambda: MLXTrainer(TrainingConfig(backend="unsloth")).train(), "names the backend"),
    ],
)
def test_bad_input(make, phrase):
    with pytest.raises(UserError, match=phrase):
        make()


def test_the_steps_give_the_run_of_one_call(twin, rows_file, tmp_path):
    options = {"base_model": twin, "use_4bit": False, "max_steps": 2, "report_to": "none"}
    whole = ZenTrainer("zen-nano", rows_file, tmp_path / "whole", **options).train()
    trainer = ZenTrainer("zen-nano", rows_file, tmp_path / "steps", **options)
    trainer.setup_model()
    train, validation = trainer.load_datasets()
    assert (len(train), len(validation)) == (35, 5) and not [each for each in validation if each in train]
    trainer.setup_trainer(train, validation)
    assert record_of(trainer.save_model())["status"] == "unfinished"
    assert trainer.trainer.train().is_finished
    saved, expected = weights_of(trainer.save_model()), weights_of(whole.folder)
    assert all(saved[key].equal(expected[key]) for key in expected)


def test_estimates(twin):
    small, large = (common.estimate_training_cost(key, 1000, 10.0) for key in ("qwen3-4b", "kimi-k2-1t"))
    assert (small["recommended_platform"], large["recommended_platform"]) == ("1 x rtx4090", "8 x h200")
    assert large["cost_estimate_usd"] == pytest.approx([10 * hours for hours in large["hours_estimate"]], rel=1e-3)
    assert small["vram_required_gb"] < 24 < 500 < large["vram_required_gb"]
    assert small == ZenTrainer("qwen3-4b").estimate_cost(1000, 10.0) and small["samples"] == 1000
    assert small["model"] == common.get_model_config("qwen3-4b").name
    assert ZenTrainer(base_model=str(twin)).estimate_cost()["model"] == str(twin)


@pytest.mark.parametrize(
    ("key", "stage"), [("qwen3-4b", 2), ("devstral-24b", 2), ("devstral-123b", 3), ("kimi-k2-1t", 3)]
)
def test_the_zero_stage_follows_the_size(key, stage):
    zero = DeepSpeedTrainer(TrainingConfig(key, num_gpus=2)).generate_ds_config()["zero_optimization"]
    assert zero["stage"] == stage and ("offload_param" in zero) == (key == "kimi-k2-1t")


def test_all_models_skips_and_goes_on(cli, rows_file, tmp_path):
    (tmp_path / "all").mkdir()
    (tmp_path / "all/zen-coder-zen-nano").write_text("in the way")
    flags = ("--data", rows_file, "--output-dir", "all", "--max-steps", 1)
    outcome = cli("train-all", *flags, "--tiny", "--model", "zen-nano", "--model", "glm47-flash")
    assert outcome.status == 1 and re.search(r"zen-nano +failed .*glm47-flash +finished", outcome.out, re.DOTALL)
    assert record_of(tmp_path / "all/zen-coder-glm47-flash")["status"] == "finished"
    cli("train-all", "--data", "missing.jsonl").refused("missing.jsonl")
    assert re.search("kimi-k2-1t +skipped", cli("train-all", *flags, "--model", "kimi-k2-1t").succeeded().out)


@pytest.mark.parametrize("ranks", [1, 2])
def test_rows_in_memory_train_as_a_file_does_and_callbacks_get_each_line(twin, rows_file, tmp_path, ranks):
    flags = {
        "base_model": twin,
        "use_4bit": False,
        "max_steps": 2,
        "report_to": "none",
        "lora_dropout": 0,
        "grad_accum": 1,
    }
    ZenTrainer(None, rows_file, "file", batch_size=4, **flags).train()
    rows, lines = read_lines(rows_file), []
    flags |= {"batch_size": 2, "gpus": 2, "sharding": "ddp"} if ranks == 2 else {"batch_size": 4}
    ZenTrainer(None, Dataset.from_list(rows) if ranks == 1 else rows, "run", callbacks=[lines.append], **flags).train()
    assert lines == read_lines(tmp_path / "run/metrics.jsonl") and len(lines) == 3
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "file", "loss"), rel=1e-4)
