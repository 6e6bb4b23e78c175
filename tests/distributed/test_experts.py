"""Expert parallelism on real CPU ranks, against one process."""

import os
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from common.distributed import experts
from common.modeling import loading
from common.modeling.quantization import CODECS
from common.modeling.twins import twin_config
from common.modeling.twins.writing import write_twin
from common.planner import search
from common.planner.hardware import typical_machine
from common.settings.recipes import TRAIN_RECIPE, resolve
from common.train.fit import find_architecture
from common.train.torch_backend import TorchBackend

from ..forked_ranks import run_alone, run_ranks
from ..helpers import column, record_of, weights_of
from .runs import EXACT, KIMI, assert_same_run, two_machines, uneven_flags

GLM = ("--model", "glm47-flash", "--tiny", "--quantization", "4bit")
ON_EXPERTS = ("--lora-targets", "experts", "--lora-targets", "attention")
IN_TILES = ("--tile-tokens", 70)


def one_then_spread(flags, count, tmp_path, before=None):
    flags = (*flags, *EXACT, *uneven_flags(tmp_path))
    assert run_alone(*flags, "--batch-size", 4, "--output-dir", "one", before=before) == 0
    spread = ("--batch-size", 4 // count, "--sharding", "experts", "--output-dir", "spread")
    assert run_ranks(*flags, *spread, count=count, before=before) == [0] * count, (
        tmp_path / "stderr-0.txt"
    ).read_text()
    assert_same_run(tmp_path / "spread", tmp_path / "one")
    return record_of(tmp_path / "spread")


def route_to_the_first_experts():
    """The first of four ranks owns both."""
    start = loading.Loader.load_layers

    def load_layers(loader, *arguments, **options):
        start(loader, *arguments, **options)
        for module in loader.model.modules():
            if hasattr(module, "e_score_correction_bias"):
                module.e_score_correction_bias[:2] += 10

    loading.Loader.load_layers = load_layers


def with_the_rest_sharded():
    every = search._expert_layouts
    search._expert_layouts = lambda *arguments: (layout for layout in every(*arguments) if layout.shards_rest)


def as_two_machines_with_the_rest_sharded():
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    with_the_rest_sharded()


CASES = [
    pytest.param(
        (*model, *targets, *tiles), count, is_forced, marks=[pytest.mark.integration, pytest.mark.long],
        id=f"{model[1]}-{count}{'-adapted' * bool(targets)}{'-tiles' * bool(tiles)}{'-forced' * is_forced}",
    )
    for model, tiles in ((KIMI, ()), (GLM, IN_TILES))
    for count in (2, 4)
    for targets in ((), ON_EXPERTS)
    for is_forced in (False, True)
]  # fmt: skip


@pytest.mark.parametrize(("flags", "count", "is_forced"), [((*GLM, *ON_EXPERTS, *IN_TILES), 4, True), *CASES])
def test_the_run_is_that_of_one_process(flags, count, is_forced, tmp_path):
    record = one_then_spread(flags, count, tmp_path, route_to_the_first_experts if is_forced else None)
    assert (record["layout"]["expert_ranks"], record["layout"]["shards_rest"]) == (count, False)
    loads = column(tmp_path / "spread", "rank_load")
    assert loads == [count] * 3 if is_forced else all(1 <= load < count for load in loads)


def test_two_groups_with_the_rest_under_fsdp(tmp_path):
    flags = (*KIMI, *ON_EXPERTS, *EXACT, *uneven_flags(tmp_path), "--keep-best", "--eval-steps", 1, "--lr", 0.03)
    assert run_alone(*flags, "--batch-size", 4, "--output-dir", "one") == 0
    spread = ("--batch-size", 1, "--sharding", "experts", "--master-addr", "127.0.0.1", "--output-dir", "spread")
    assert run_ranks(*flags, *spread, count=4, before=as_two_machines_with_the_rest_sharded) == [0] * 4
    assert_same_run(tmp_path / "spread", tmp_path / "one")
    layout = record_of(tmp_path / "spread")["layout"]
    assert (layout["expert_ranks"], layout["shards_rest"]) == (2, True)


@pytest.mark.integration
@pytest.mark.long
@pytest.mark.parametrize("flags", [(*KIMI, *ON_EXPERTS), GLM])
def test_two_launchers_as_two_machines(flags, cli, tmp_path):
    flags = (*flags, *EXACT, *uneven_flags(tmp_path))
    cli("train", *flags, "--batch-size", 4, "--output-dir", "one").succeeded()
    two_machines(tmp_path, *flags, "--batch-size", 1, "--gpus", 2, "--sharding", "experts")
    assert_same_run(tmp_path / "0/run", tmp_path / "one")
    assert record_of(tmp_path / "0/run")["layout"]["expert_ranks"] == 2


@pytest.mark.integration
def test_three_ranks_share_twenty_experts_in_8_bits_without_packing(tmp_path):
    flags = (*KIMI, *ON_EXPERTS, *EXACT, *uneven_flags(tmp_path)[:-2], "--quantization", "8bit", "--packing", "none")
    flags += ("--gradient-checkpointing",)
    assert run_alone(*flags, "--batch-size", 3, "--output-dir", "one") == 0
    assert run_ranks(*flags, "--batch-size", 1, "--sharding", "experts", "--output-dir", "three", count=3) == [0] * 3
    assert_same_run(tmp_path / "three", tmp_path / "one")


def killed_at_the_third_step():
    real = TorchBackend.train_step
    TorchBackend.train_step = lambda self, batch, *rest: os._exit(9) if batch.step == 3 else real(self, batch, *rest)


def test_a_killed_run_goes_on_under_any_sharding(tmp_path):
    flags = (*KIMI, *ON_EXPERTS, *EXACT, *uneven_flags(tmp_path), "--save-steps", 2)
    experts = (*flags, "--batch-size", 2, "--sharding", "experts")
    assert run_ranks(*experts, "--output-dir", "whole") == [0, 0]
    assert run_ranks(*experts, "--output-dir", "cut", before=killed_at_the_third_step) == [9, 9]
    for name in ("zero3", "alone"):
        shutil.copytree(tmp_path / "cut", tmp_path / name)
    assert run_ranks(*experts, "--output-dir", "cut") == [0, 0]
    whole, resumed = weights_of(tmp_path / "whole"), weights_of(tmp_path / "cut")
    assert all(torch.equal(tensor, resumed[key]) for key, tensor in whole.items())
    assert run_alone(*flags, "--batch-size", 4, "--output-dir", "alone") == 0
    assert_same_run(tmp_path / "alone", tmp_path / "whole")
    assert run_ranks(*flags, "--batch-size", 2, "--sharding", "zero3", "--output-dir", "zero3") == [0, 0]
    assert_same_run(tmp_path / "zero3", tmp_path / "whole")


@pytest.mark.parametrize("quantization", CODECS)
@pytest.mark.parametrize("experts", [range(0, 3), range(3, 8), range(7, 16)])
def test_a_part_of_a_group_keeps_its_values(quantization, experts):
    codec = CODECS[quantization]((16, 40, 64), torch.float32)
    packed = codec.pack(torch.randn(codec.shape, generator=torch.Generator().manual_seed(0)))
    own_codec, own = codec.part(packed, experts)
    assert own_codec.unpack(own).equal(codec.unpack(packed)[experts.start : experts.stop])
    assert (own.shape, own.dtype) == (own_codec.empty("meta").shape, own_codec.empty("meta").dtype)


def test_a_busy_rank_takes_no_more_rows_at_once_than_the_plan_allows():
    loads = torch.tensor([10, 0, 4, 10, 10, 1]).numpy()
    assert list(experts._senders_within(loads, 15)) == [slice(0, 3), slice(3, 4), slice(4, 6)]


def test_what_cannot_be_shared_out_is_refused_before_loading(cli, rows_file):
    train = partial(cli, "train", "--tiny", "--data", rows_file, "--sharding", "experts")
    train("--model", "qwen3-4b", "--gpus", 2).refused("no routed experts")
    train("--model", "glm47-flash", "--gpus", 21).refused("20 experts", "21 ranks")
    train("--model", "glm47-flash", "--gpus", 2, "--no-use-lora", "--quantization", "none").refused("frozen")


def test_the_plan_takes_the_fastest_sharding(cli):
    kimi = ("plan", "--model", "kimi-k2-1t", "--gpus", 8, "--gpu-type", "h200")
    experts, zero3 = cli(*kimi, "--json").figures["shardings"]
    assert (experts["sharding"], zero3["sharding"]) == ("experts", "zero3")
    assert experts["gib_dequantized"] < zero3["gib_dequantized"] / 7 and experts["gib_moved"] < zero3["gib_moved"]
    assert experts["tokens_per_second"] > zero3["tokens_per_second"]
    assert "by arithmetic" in cli(*kimi).out

    def layout(machine, **flags):
        settings = resolve(TRAIN_RECIPE, {"model": "kimi-k2-1t", "gpus": 8, **flags})
        return search.make_plan(find_architecture(settings), settings, machine, 4096).layout

    h200 = typical_machine("h200", 8)
    assert layout(h200, nnodes=2).expert_ranks == 8
    assert layout(typical_machine("a100-40gb", 8), nnodes=8, sharding="experts").expert_ranks == 32
    assert layout(typical_machine("h100", 8), sharding="experts").shards_rest
    # With memory to spare and a slow link, large passes gather less than their tokens would send.
    assert layout(replace(h200, device_memory=2**39, link_speed=1e9), grad_accum=64).sharding == "zero3"


def test_the_cache_gives_the_same_run_and_notices_damage_and_other_weights(cli, rows_file, tmp_path):
    write_twin("kimi-k2-1t", twin_config("kimi-k2-1t"), tmp_path / "kimi")
    flags = ("--base-model", "kimi", *EXACT, "--data", rows_file, "--max-steps", 1, "--grad-accum", 1, "--val-split", 0)

    def train(name):
        outcome = cli("train", *flags, "--batch-size", 2, "--cache-quantized", "--output-dir", name).succeeded()
        assert_same_run(tmp_path / name, tmp_path / "spread")
        return outcome, record_of(tmp_path / name)["checkpoint_bytes_read_per_rank"]

    spread = ("--batch-size", 1, "--sharding", "experts", "--cache-quantized", "--output-dir", "spread")
    assert run_ranks(*flags, *spread) == [0, 0]
    files = sorted((tmp_path / "cache/quantized").glob("*/*"))
    outcome, least = train("cached")
    assert f"Took {len(files)} of {len(files)}" in outcome.out and not outcome.err

    files[0].write_bytes(files[0].read_bytes()[:-9] + b"something")
    files[1].write_bytes(files[1].read_bytes()[:100])
    assert "2 weights again, whose files in the cache were damaged" in train("mended")[0].err
    next((tmp_path / "kimi").glob("*.safetensors")).touch()
    outcome, most = train("stale")
    assert "other weights" in outcome.err and "Took 0 of" in outcome.out
    assert least < most / 3 and record_of(tmp_path / "spread")["checkpoint_bytes_read_per_rank"] < 0.6 * most
