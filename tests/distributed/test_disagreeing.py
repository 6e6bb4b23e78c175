"""Whatever each rank chooses alone, the ranks' update is that of one process."""

import os
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from common.distributed import zero_config
from common.distributed.ranks import TIMEOUT, Ranks
from common.modeling.kernels.checks import Checker
from common.train import torch_backend
from common.train.torch_backend import TorchBackend

from ..forked_ranks import run_ranks
from ..helpers import chat, column, record_of, weights_of, write_rows
from .runs import KIMI

LORA = ("--lora-rank", 4, "--lora-dropout", 0)
SGD = ("--optim", "sgd", "--lr", 0.1, "--val-split", 0, "--epochs", 1, "--grad-accum", 1)
SGD += ("--report-to", "none")
DENSE = ("--model", "qwen3-4b", "--tiny", "--quantization", "none")
MODELS = {
    "dense": (*DENSE, *LORA),
    "experts' adapters": (*KIMI, *LORA, "--lora-targets", "experts", "--lora-targets", "attention"),
    "experts in full": ("--model", "glm47-flash", "--tiny", "--no-use-lora"),
    "recurrent": ("--model", "qwen35-4b", "--tiny", "--quantization", "none", *LORA),
}
SHARDINGS = ("ddp", "zero2", "zero3", "fsdp", "experts")
FAULTS = ("none", "a rank's kernels fail", "a rank loses the tree", "a rank's kernels fail, without tiles")


def disagree(seed, fault):
    """As the plan does, a pass's layout follows from its length. The ranks' passes have other lengths."""

    def drawn(plan, tokens):
        draw = random.Random(f"{seed} {tokens}")
        plain = replace(plan.layout, pack_tokens=tokens, gradient_checkpointing=False, spared_layers=0)
        plain = replace(plain, keeps_attention=False, offload_activations="none")
        tiled = replace(plain, gradient_checkpointing=True, tile_tokens=draw.choice([30, 70, 512]))
        layouts = [
            plain,
            replace(tiled, keeps_attention=draw.random() < 0.5, offload_activations=draw.choice(["none", "disk"])),
            replace(tiled, keeps_attention=True, spared_layers=draw.randrange(1, len(plan.architecture.layers))),
        ]
        return replace(plan, layout=draw.choice(layouts)) if plan.layout.tile_tokens else plan

    def tiles_for(backend, piece):
        layout = drawn(backend.plan, len(piece)).layout
        return layout if layout.is_tiled else None

    zero_config._LARGEST_BUCKET = 5000  # several in a pass, as a real model has
    TorchBackend._tiles_for = tiles_for
    if int(os.environ["RANK"]) == seed % int(os.environ["WORLD_SIZE"]):
        if "kernels" in fault:
            Checker.why_different = lambda *_: "it was made to fail"
        if "tree" in fault:
            check = torch_backend.why_no_tree
            torch_backend.why_no_tree = lambda *given, **named: check(*given, **named) or "it was made to fail"


def error_of_the_update(run, expected, start):
    ours, wanted, first = map(weights_of, (run, expected, start))
    error, size = (
        torch.cat([(one[name] - other[name]).flatten() for name in first]).norm()
        for one, other in [(ours, wanted), (wanted, first)]
    )
    return float(error / size)


def mixture(seed, model, ranks, shardings, fault="none", slow=True):
    name = f"{seed}-{model}-{ranks}-{fault}"
    return pytest.param(
        seed, model, ranks, shardings, fault, id=name, marks=[pytest.mark.integration, pytest.mark.long] * slow
    )


@pytest.mark.parametrize(
    ("seed", "model", "ranks", "shardings", "fault"),
    [
        mixture(0, "dense", 2, SHARDINGS, slow=False),
        mixture(1, "experts' adapters", 4, ("zero2", "experts"), FAULTS[1], slow=False),
        *(
            mixture(seed, model, 2 + 2 * ((seed + seed // 4) % 2), SHARDINGS, fault)
            for seed, (model, fault) in enumerate(((model, fault) for model in MODELS for fault in FAULTS), 4)
        ),
    ],
)
def test_ranks_that_disagree_give_the_update_of_one_process(seed, model, ranks, shardings, fault, cli, tmp_path):
    """The last step has one conversation, so other ranks' shares are empty. Short rows leave experts without tokens."""
    draw = random.Random(seed)
    rows = [chat(f"{n}?", "and so on " * draw.choice([0, 1, draw.randrange(40)]) + str(n)) for n in range(17)]
    flags = (*MODELS[model], *SGD, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--pack-tokens", 150)
    flags += ("--no-gradient-checkpointing",) * ("without tiles" in fault)
    cli("train", *flags, "--batch-size", 8, "--output-dir", "one").succeeded()
    cli("train", *flags, "--max-steps", 1, "--lr", 1e-9, "--output-dir", "start")
    for sharding in shardings:
        if sharding != "experts" or model == "experts' adapters":
            spread = ("--batch-size", 8 // ranks, "--sharding", sharding, "--output-dir", sharding)
            assert run_ranks(*flags, *spread, count=ranks, before=partial(disagree, seed, fault)) == [0] * ranks
            run = tmp_path / sharding
            assert column(run, "grad_norm") == pytest.approx(column(tmp_path / "one", "grad_norm"), rel=1e-4), sharding
            assert error_of_the_update(run, tmp_path / "one", tmp_path / "start") < 1e-4, sharding


def lose_the_tree(dies_in_step=None):
    def train(backend, batch, *rest):
        return os._exit(9) if batch.step == dies_in_step else real(backend, batch, *rest)

    check, real, TorchBackend.train_step = torch_backend.why_no_tree, TorchBackend.train_step, train
    torch_backend.why_no_tree = lambda *given, **named: check(*given, **named) or "it was made to fail"


@pytest.mark.integration
@pytest.mark.parametrize("sharding", ["zero3", "fsdp"])
def test_a_resume_after_a_lost_tree_rounds_as_the_first_start_did(sharding, rows_file, tmp_path):
    """An engine's hooks decide the order in which gradients are added up, and in bf16 that shows."""
    flags = (*KIMI, *SGD, "--data", rows_file, "--precision", "bf16", "--sharding", sharding, "--batch-size", 1)
    flags += ("--max-steps", 2, "--save-steps", 1)
    assert run_ranks(*flags, "--output-dir", "whole", before=lose_the_tree) == [0, 0]
    assert 9 in run_ranks(*flags, "--output-dir", "run", before=partial(lose_the_tree, 2))
    assert run_ranks(*flags, "--output-dir", "run", before=lose_the_tree) == [0, 0]
    assert column(tmp_path / "run", "grad_norm") == column(tmp_path / "whole", "grad_norm")


def test_every_process_group_has_the_runs_timeout(rows_file, tmp_path):
    flags = (*MODELS["experts' adapters"], *SGD, "--data", rows_file, "--batch-size", 1, "--max-steps", 1)
    for sharding in ("experts", "zero2"):
        spread = ("--sharding", sharding, "--output-dir", sharding)
        assert run_ranks(*flags, *spread, before=check_timeouts_at_the_end) == [0, 0]


def check_timeouts_at_the_end():
    def leave(_):
        groups = torch.distributed.distributed_c10d._world.pg_map
        assert len(groups) > 1
        assert {group._get_backend(torch.device("cpu")).options._timeout for group in groups} == {TIMEOUT}

    Ranks.leave = leave


def run_out_of_memory_in_step_2():
    def backward(backend, batch, *rest):
        if (batch.step, os.environ["RANK"]) == (2, "1"):
            raise MemoryError
        return real(backend, batch, *rest)

    real, TorchBackend._backward = TorchBackend._backward, backward


@pytest.mark.parametrize("sharding", ["ddp", "zero2"])
def test_a_rank_without_memory_does_not_try_again_alone(sharding, rows_file, tmp_path):
    flags = (*MODELS["dense"], *SGD, "--data", rows_file, "--batch-size", 2, "--save-steps", 1, "--output-dir", "run")
    assert 0 not in run_ranks(*flags, "--sharding", sharding, before=run_out_of_memory_in_step_2)
    assert "ran out of memory" in (tmp_path / "stderr-1.txt").read_text()
    assert len(column(tmp_path / "run", "loss")) == 1 and record_of(tmp_path / "run")["status"] == "failed"
