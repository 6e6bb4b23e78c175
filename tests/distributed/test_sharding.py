"""Two real CPU ranks under each engine, against one process."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from common.modeling.twins import twin_config, twin_folder
from common.modeling.twins.writing import write_twin
from common.train.torch_backend import TorchBackend

from ..forked_ranks import run_ranks
from ..gathered_bytes import measure_gathered_bytes
from ..helpers import ROOT, chat, needs_deepspeed, record_of, run_python, steps_of, weights_of, write_rows
from ..small_models import make_model, save_twin
from .runs import EXACT, KIMI, assert_same_run, free_port, two_machines, uneven_flags

MODELS = {
    "dense": ("--model", "qwen3-4b", "--tiny", "--quantization", "none"),
    "kimi": KIMI,
    "kimi's experts, in tiles": (
        *(*KIMI, "--lora-targets", "experts", "--lora-targets", "attention"),
        *("--tile-tokens", 70, "--offload-activations", "disk", "--train-control-tokens"),
    ),
}
SHARDINGS = ("ddp", "fsdp", "zero2", "zero3")
SLOW = pytest.mark.integration
SCRIPT = ROOT / "scripts/train_coder_max.py"


@pytest.fixture
def uneven(tmp_path):
    return uneven_flags(tmp_path)


@pytest.mark.parametrize("model", ["dense", *(pytest.param(name, marks=SLOW) for name in list(MODELS)[1:])])
def test_every_sharding_gives_the_run_of_one_process(model, cli, uneven, tmp_path):
    flags = (*MODELS[model], *EXACT, *uneven)
    cli("train", *flags, "--batch-size", 4, "--output-dir", "one").succeeded()
    assert len(steps_of(tmp_path / "one")) == 3
    whole = record_of(tmp_path / "one")["weight_bytes_per_rank"]
    checkpoint = record_of(tmp_path / "one")["checkpoint_bytes_read_per_rank"]
    for sharding in SHARDINGS if model == "dense" else (*SHARDINGS, "experts"):
        assert run_ranks(*flags, "--batch-size", 2, "--sharding", sharding, "--output-dir", sharding) == [0, 0], (
            sharding
        )
        assert_same_run(tmp_path / sharding, tmp_path / "one")
        record = record_of(tmp_path / sharding)
        assert (record["world_size"], record["layout"]["packing"]) == (2, "tree")
        assert record["backend"] == ("deepspeed" if "zero" in sharding else "transformers")
        share = 0.5 if sharding in ("zero3", "fsdp") else 1
        if sharding == "experts":
            assert 0.5 * whole < record["weight_bytes_per_rank"] < 0.9 * whole
        else:
            assert record["weight_bytes_per_rank"] == pytest.approx(share * whole, rel=0.01)
        assert record["checkpoint_bytes_read_per_rank"] < 0.6 * checkpoint
    cli("train", *flags, "--batch-size", 4, "--gpus", 2, "--sharding", "layers", "--output-dir", "layers").succeeded()
    assert_same_run(tmp_path / "layers", tmp_path / "one")


@pytest.mark.parametrize(
    ("sharding", "flags"),
    [
        ("zero3", ("--model", "glm47-flash", "--no-use-lora", "--optim", "sgd", "--lr", 0.1)),
        ("fsdp", ("--model", "qwen3-4b", "--no-use-lora", "--optim", "sgd", "--lr", 0.1)),
        ("fsdp", ("--model", "zen-omni", *EXACT, "--gradient-checkpointing")),
        ("zero3", ("--model", "qwen3-4b", *EXACT, "--train-control-tokens")),
        # In these two, a recomputed layer ends in a module that is trained.
        ("zero3", (*KIMI, *EXACT, "--gradient-checkpointing")),
        ("zero3", ("--model", "qwen3-4b", "--no-use-lora", "--optim", "sgd", "--lr", 0.1, "--tile-tokens", 70)),
        ("fsdp", ("--model", "glm47-flash", "--no-use-lora", "--optim", "sgd", "--lr", 0.1, "--tile-tokens", 70)),
    ],
)
def test_full_fine_tuning_towers_and_tied_tokens_shard_too(sharding, flags, cli, uneven, tmp_path):
    cli("train", "--tiny", *flags, *uneven, "--batch-size", 4, "--output-dir", "one").succeeded()
    assert run_ranks("--tiny", *flags, *uneven, "--batch-size", 2, "--sharding", sharding, "--output-dir", "two") == [
        0,
        0,
    ]
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_offload_no_packing_and_a_config_of_the_users_own(cli, uneven, tmp_path):
    flags = (*KIMI, *EXACT, *uneven[:-2], "--packing", "none")
    cli("train", *flags, "--batch-size", 4, "--max-grad-norm", 0.05, "--output-dir", "one").succeeded()
    own = {
        "zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}, "stage3_prefetch_bucket_size": 1234},
        "bf16": {"enabled": "auto"},
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.05,
    }
    (tmp_path / "own.json").write_text(json.dumps(own))
    assert run_ranks(*flags, "--deepspeed-config", "own.json", "--output-dir", "own") == [0, 0]
    assert_same_run(tmp_path / "own", tmp_path / "one")
    used = json.loads((tmp_path / "own/ds_config.json").read_text())["zero_optimization"]
    assert used["stage3_prefetch_bucket_size"] == 1234 and used["offload_optimizer"]["device"] == "cpu"
    cli("train", *flags, "--deepspeed-config", "own.json", "--batch-size", 3).refused("--batch-size 2")


@pytest.mark.parametrize("sharding", ["zero3", *(pytest.param(name, marks=SLOW) for name in ("fsdp", "experts"))])
def test_identity_replay_on_a_sharded_model(sharding, cli, tmp_path):
    flags = (*KIMI, *EXACT, "--max-samples", 7, "--max-steps", 2, "--grad-accum", 1)
    cli("train", *flags, "--batch-size", 4, "--output-dir", "one").succeeded()
    assert run_ranks(*flags, "--batch-size", 2, "--sharding", sharding, "--output-dir", "two") == [0, 0]
    assert (tmp_path / "two/replay.json").read_text() == (tmp_path / "one/replay.json").read_text()
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("sharding", ["zero3", "fsdp"])
def test_the_plan_counts_what_is_gathered(sharding, rows_file, tmp_path):
    """As in Kimi, a layer's experts far outweigh the embedding here."""
    write_twin(
        "kimi-k2-1t", twin_config("kimi-k2-1t", n_routed_experts=128, moe_intermediate_size=256), tmp_path / "kimi"
    )
    flags = (
        "--gradient-checkpointing",
        "--base-model",
        "kimi",
        *EXACT,
        "--data",
        rows_file,
        "--val-split",
        0,
        "--output-dir",
        "run",
    )
    steps = ("--max-steps", 3, "--batch-size", 1, "--grad-accum", 1)  # ZeRO-3 prefetches once it knows the order
    assert run_ranks(*flags, *steps, "--sharding", sharding, before=measure_gathered_bytes) == [0, 0]
    one_layers_experts = 128 * 3 * 128 * 256 / 2
    for rank in (0, 1):
        peak, planned = map(int, (tmp_path / f"gathered-{rank}.txt").read_text().split())
        assert one_layers_experts < peak <= planned


def interrupt_the_fourth_step():
    real = TorchBackend.train_step
    TorchBackend.train_step = lambda self, batch, *rest: os._exit(9) if batch.step == 4 else real(self, batch, *rest)


@pytest.mark.integration
@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_sharded_run_in_bf16_with_an_8bit_optimizer_goes_on_exactly(sharding, rows_file, tmp_path):
    flags = (*KIMI, "--data", rows_file, "--max-steps", 4, "--save-steps", 2, "--batch-size", 1, "--grad-accum", 1)
    flags += ("--sharding", sharding, "--precision", "bf16", "--optim", "adamw_8bit", "--lora-rank", 64)
    assert run_ranks(*flags, "--output-dir", "whole") == [0, 0]
    assert run_ranks(*flags, "--output-dir", "cut", before=interrupt_the_fourth_step) == [9, 9]
    assert run_ranks(*flags, "--output-dir", "cut") == [0, 0]
    whole, resumed = weights_of(tmp_path / "whole"), weights_of(tmp_path / "cut")
    assert all(tensor.dtype == torch.float32 and torch.equal(tensor, resumed[key]) for key, tensor in whole.items())
    assert record_of(tmp_path / "cut")["layout"]["packing"] == "tree"


@SLOW
def test_make_starts_two_ranks(tmp_path):
    command = [
        "make",
        "--dry-run",
        "--no-print-directory",
        "coder-max",
        "GPUS=2",
        "TINY=1",
        f"OUTPUT={tmp_path / 'run'}",
    ]
    printed = subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True).stdout
    line = printed.splitlines()[-1].replace(".venv/bin/python", sys.executable)
    result = subprocess.run(
        f"{line} --max-steps 2 --max-samples 9", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and not result.stderr, result.stderr
    assert "on the CPU" in result.stdout and result.stdout.count("Done.") == 1
    assert record_of(tmp_path / "run")["world_size"] == 2


@needs_deepspeed
@pytest.mark.integration
@pytest.mark.long
def test_two_launchers_as_two_machines(cli, uneven, tmp_path):
    flags = (*KIMI, *EXACT, *uneven)
    cli("train", *flags, "--batch-size", 4, "--output-dir", "one").succeeded()
    two_machines(tmp_path, *flags, "--batch-size", 2, "--sharding", "zero3")
    assert_same_run(tmp_path / "0/run", tmp_path / "one")
    assert not list((tmp_path / "1").iterdir())


@pytest.mark.integration
@pytest.mark.long
def test_the_printed_launch_command_runs(uneven, tmp_path):
    flags = ("--tiny", "--gpus", 2, "--sharding", "ddp", "--max-steps", 1, *uneven)
    printed = run_python(SCRIPT, *flags, "--dry-run", cwd=tmp_path).stdout
    assert "Memory" in printed and not (tmp_path / "output").exists()
    command = printed.partition("Launch command: ")[2]
    assert "torch.distributed.run" in command
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert record_of(tmp_path / "output/zen-coder-max-lora")["world_size"] == 2


def test_a_ranks_refusal_is_one_message(cli, tmp_path):
    data = write_rows(tmp_path / "long.jsonl", [chat("Hi", "word " * 100)])
    cli("train", *KIMI, "--gpus", 2, "--sharding", "ddp", "--data", data, "--max-seq-length", 20).refused(
        "nothing to train"
    )


@pytest.mark.parametrize("victim", ["a rank", "the launcher", "a frozen rank"])
@pytest.mark.integration
def test_one_death_ends_all(victim, rows_file, tmp_path):
    twin_folder("kimi-k2-1t")
    flags = (
        "--tiny",
        "--gpus",
        2,
        "--sharding",
        "fsdp",
        "--data",
        rows_file,
        "--max-steps",
        10**6,
        "--output-dir",
        "run",
    )
    launcher = subprocess.Popen([sys.executable, SCRIPT, *map(str, flags)], stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "run/metrics.jsonl").exists():
        assert launcher.poll() is None
        time.sleep(0.1)
    ranks = sorted(psutil.Process(launcher.pid).children(), key=lambda child: child.environ()["RANK"])
    meeting_place = Path(ranks[0].cmdline()[-1])
    assert list(meeting_place.iterdir())
    if victim == "a frozen rank":
        ranks[1].suspend()
        assert any(line.startswith("Warning: Rank 1 ") for line in launcher.stderr)
        launcher.terminate()
    else:
        os.kill(ranks[1].pid if victim == "a rank" else launcher.pid, signal.SIGKILL)
    error = launcher.communicate(timeout=60)[1]  # the pipe closes only when the ranks are gone too
    if victim == "a rank":
        assert launcher.returncode == 1 and "Rank 1 was killed by SIGKILL" in error
    if victim == "a frozen rank":
        assert launcher.returncode == 1 and "Error: Rank 1 " in error
    psutil.wait_procs(ranks, timeout=1)
    assert not [rank for rank in ranks if rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE]
    assert not meeting_place.exists()


def test_a_loss_that_is_not_finite_ends_every_rank(rows_file, tmp_path):
    model = make_model()
    model.lm_head.weight.data[0] = torch.nan
    flags = ("--base-model", save_twin(tmp_path / "base", model), "--data", rows_file, "--output-dir", "run")
    assert run_ranks(*flags, "--sharding", "zero2") == [1, 1]
    assert record_of(tmp_path / "run")["status"] == "failed"


@pytest.mark.integration
@needs_deepspeed
@pytest.mark.long
def test_the_deepspeed_launcher(uneven, tmp_path):
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    launcher = (
        "-m",
        "deepspeed.launcher.runner",
        "--hostfile",
        "hosts",
        "--master_addr",
        "127.0.0.1",
        "--no_ssh_check",
    )
    flags = ("--tiny", "--sharding", "zero3", "--max-steps", 1, *uneven, "--output-dir", "run")
    result = run_python(*launcher, "--master_port", free_port(), SCRIPT, *flags, cwd=tmp_path, DS_ACCELERATOR="cpu")
    assert result.returncode == 0, result.stdout + result.stderr
    assert record_of(tmp_path / "run")["world_size"] == 2
