"""Loading and a step of each twin, on fake CUDA tensors."""

import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.gpu_checks import hold_routing_fixed
from benchmarks.sampling_checks import (
    allowed_error,
    busy_answers,
    log_prob_errors,
    plain_log_probs,
    step_on_rewards,
    with_a_learned_adapter,
)
from benchmarks.stepping import RECIPE, open_backend, random_rows, take_step
from common.distributed import experts as expert_parallelism
from common.modeling import attention, device, quantization, skeleton, spill, weight_files
from common.modeling.experts import ExpertAdapter, GroupedExperts
from common.modeling.kernels.swapping import Kernels
from common.modeling.recurrence import FlaDeltaRule
from common.modeling.twins import VOCABULARY, twin_folder
from common.planner import plan as plan_module
from common.planner.architecture import Projection
from common.planner.hardware import this_cpu, typical_machine
from common.planner.search import make_plan
from common.sampling import cached_pass
from common.sampling.drafts import Drafts
from common.sampling.sampler import Sampling
from common.sampling.tree import TreeSampler
from common.settings.recipes import resolve
from common.settings.registry import ZEN_MODELS
from common.train.fit import find_architecture

from ..helpers import distance
from .card_tensors import rehearsing

CARDS = {80: "a100-80gb", 89: "rtx4090", 90: "h100"}
ONE_KEY_FOR_EACH_BASE = list({model.hf_id: key for key, model in ZEN_MODELS.items()}.values())
ROWS = random_rows(random.Random(0), [150, 170], VOCABULARY, shared=140) + random_rows(
    random.Random(1), [40], VOCABULARY
)


def plan_for(key, machine, **flags):
    settings = resolve(RECIPE, {"base_model": str(twin_folder(key)), "quantization": "4bit", **flags})
    return make_plan(find_architecture(settings), settings, machine, 170)


@contextmanager
def on_a_card(key, architecture, **flags):
    plan = plan_for(key, typical_machine(CARDS[architecture], 1), pack_tokens=256, **flags)
    try:
        with rehearsing(architecture) as card:
            yield open_backend(plan), card
    finally:
        quantization._levels.cache_clear()  # it would keep a tensor of this card


def step(backend):
    """The loss, and the gradients of an adapter that is not zero."""
    trained, draw, gradients = backend.engine.trained, torch.Generator().manual_seed(0), {}
    for name, parameter in trained.items():
        if "lora_B" in name:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=draw))

    def keep(*_):
        gradients.update({name: parameter.grad.cpu() for name, parameter in trained.items()})

    with backend.engine.optimizer.register_step_pre_hook(keep):
        return take_step(backend, 1, ROWS, 0.0).loss, gradients


def extra_waits(backend, card):
    """Beyond the loss, the gradient's norm, and the routing of each layer of experts."""
    take_step(backend, 1, ROWS, 1e-4)
    card.waits.clear()
    take_step(backend, 2, ROWS, 1e-4)
    return card.waits.total() - 2 - sum(bool(layer.experts) for layer in backend.plan.architecture.layers)


def has_experts(key):
    return bool(find_architecture(resolve(RECIPE, {"model": key, "tiny": True})).routed)


# Only the product of experts depends on the card.
@pytest.mark.parametrize(
    ("key", "architecture"),
    [
        (key, card)
        for key in ONE_KEY_FOR_EACH_BASE
        for card in (CARDS if key == "glm47-flash" else [90 if has_experts(key) else 89])
    ],
)
def test_a_step_in_bf16_takes_every_kernel_and_hardly_waits(key, architecture):
    with on_a_card(key, architecture) as (backend, card):
        assert (backend.plan.precision, backend.plan.layout.packing) == ("bf16", "tree")
        assert (
            not backend.kernels.failures
            and {"attention", "flash attention", "loss", "norm"} <= backend.kernels.in_use.keys()
        )
        assert ("product of experts" in backend.kernels.in_use) == (has_experts(key) and architecture == 90)
        assert ("INT4" in backend.kernels.in_use) == backend.plan.memory.keeps_int4
        assert ("delta rule" in backend.kernels.in_use) == key.startswith(("qwen35", "qwen36"))
        assert extra_waits(backend, card) == 0, card.waits


@pytest.mark.parametrize("key", ONE_KEY_FOR_EACH_BASE)
def test_a_step_in_fp32_equals_the_reference(key):
    wanted_loss, wanted = step(open_backend(plan_for(key, this_cpu(), packing="none", precision="fp32")))
    with on_a_card(key, 89, precision="fp32", tile_tokens=140, offload_activations="host") as (backend, _):
        loss, gradients = step(backend)
    assert loss == pytest.approx(wanted_loss, rel=1e-5) and distance(gradients, wanted) < 1e-4


@pytest.mark.parametrize(("key", "offload"), [("qwen3-4b", "none"), ("kimi-k2-1t", "none"), ("qwen3-4b", "disk")])
def test_tiles_in_bf16_take_flash_attention_and_wait_only_for_routing(key, offload):
    with on_a_card(key, 90, tile_tokens=140, offload_activations=offload) as (backend, card):
        assert "flash attention" in backend.kernels.in_use
        extra_waits(backend, card)
        # The spill's copies block a thread of their own.
        assert len([place for place in card.waits if not place.startswith(("spill.py", "experts.py"))]) == 2, card.waits


def send_all_tokens_to_the_same_experts(model):
    for router in (module for module in model.modules() if hasattr(module, "e_score_correction_bias")):
        router.e_score_correction_bias[:2] = 10


@pytest.mark.parametrize("key", ["qwen3-4b", "glm47-flash"])
def test_tiles_in_bf16_build_no_mask_and_stay_near_the_reference(key, monkeypatch):
    reference = open_backend(plan_for(key, this_cpu(), packing="none", precision="fp32"))
    send_all_tokens_to_the_same_experts(reference.model)
    wanted = step(reference)[1]
    monkeypatch.setitem(attention._MOST_KEYS_AT_ONCE, "cuda", 100)  # several blocks in a tile
    with on_a_card(key, 90, tile_tokens=140) as (backend, _):
        send_all_tokens_to_the_same_experts(backend.model)
        monkeypatch.setattr(attention.Tree, "mask", lambda _, block, *rest: block.is_masked and pytest.fail() or None)
        assert distance(step(backend)[1], wanted) < 0.05


def test_experts_adapters_take_as_many_launches_for_any_number_of_experts():
    def outcome(counts, device):
        draw = torch.Generator().manual_seed(0)
        adapter = ExpertAdapter(mock.Mock(own=range(len(counts)), shape=Projection(24, 40)), 4, 2.0, 0.0)
        for name, factor in list(adapter.named_parameters()):
            setattr(adapter, name, torch.nn.Parameter(torch.randn(factor.shape, generator=draw).to(device)))
        rows = torch.randn(sum(counts), 24, generator=draw).to(device).requires_grad_()
        output = adapter(rows, counts)
        return [output, *torch.autograd.grad(output.square().sum(), [rows, *adapter.parameters()])]

    launches = set()
    for counts in ([3, 0, 9], [0, 0, 50, 1], random.Random(0).choices([0, 1, 2, 7, 60], k=300)):
        with rehearsing(89) as card:
            found = outcome(counts, "cuda")
            launches.add(card.launches)
            assert card.waits.total() == 3  # this test's own uploads
            found = [each.detach().cpu() for each in found]
        torch.testing.assert_close(found, outcome(counts, "cpu"), rtol=1e-4, atol=0.05)
    assert len(launches) == 1


def test_activations_on_the_host_take_slabs_of_one_size_and_stay_in_the_plan(monkeypatch):
    """Pushes of many sizes: layers' inputs, attention's results, and recurrent states at tiles' ends and branches."""
    for module in (spill, plan_module):
        monkeypatch.setattr(module, "PINNED_SLAB_BYTES", 2**12)
    rows = [each for seed in range(2) for each in random_rows(random.Random(seed), [30] * 4, VOCABULARY, shared=20)]
    with on_a_card("qwen35-4b", 89, tile_tokens=25, offload_activations="host") as (backend, card):
        card.pinned_blocks.clear()
        planned = backend.plan.for_pass(take_step(backend, 1, rows, 0.0).computed_tokens, len(rows))
    assert {block.nbytes for block in card.pinned_blocks} == {2**12}
    assert 0.6 < 2**12 * len(card.pinned_blocks) / planned.offloaded_bytes("host") <= 1


def test_a_fused_kernel_that_is_wrong_is_found(monkeypatch):
    monkeypatch.setattr("common.modeling.kernels.cuda_attention._as_bias", lambda mask, query: None)
    monkeypatch.setattr("common.modeling.kernels.cuda_attention._window", lambda paths: {})
    with on_a_card("qwen3-4b", 89) as (backend, _):
        assert (
            backend.kernels.failures and not {"flash attention", "efficient attention"} & backend.kernels.in_use.keys()
        )


def test_a_delta_rule_that_confuses_its_states_is_found(monkeypatch):
    run = FlaDeltaRule.run
    monkeypatch.setattr(
        FlaDeltaRule, "run", lambda self, plain, own, states, **more: run(self, plain, own, states[::-1], **more)
    )
    with on_a_card("qwen35-4b", 89) as (backend, _):
        assert "differs" in backend.kernels.failures[0] and "delta rule" not in backend.kernels.in_use


@pytest.mark.parametrize("tile_tokens", [None, 140])
def test_recurrent_layers_in_bf16_stay_near_the_reference(tile_tokens):
    wanted = step(open_backend(plan_for("qwen35-4b", this_cpu(), packing="none", precision="fp32")))[1]
    with on_a_card("qwen35-4b", 89, tile_tokens=tile_tokens) as (backend, _):
        assert distance(step(backend)[1], wanted) < 0.15


@pytest.mark.parametrize(("key", "tile_tokens"), [("kimi-k2-1t", None), ("kimi-k2-thinking", 140)])
def test_tokens_travel_to_their_experts_and_wait_once_a_layer(key, tile_tokens, monkeypatch):
    """On a group of one rank, which sends every token to itself."""

    def exchange(arrived, rows, received=None, sent=None, group=None):
        assert arrived.is_cuda and rows.is_cuda and rows.is_contiguous()
        arrived.copy_(rows)

    monkeypatch.setattr(expert_parallelism.dist, "all_to_all_single", exchange)
    with on_a_card(key, 90, tile_tokens=tile_tokens, lora_targets=["attention", "experts"]) as (backend, card):
        dispatcher = expert_parallelism.Dispatcher(
            mock.Mock(rank=lambda: 0), [range(20)], backend.engine.compute.device
        )
        for experts in backend.engine.model.modules():
            if isinstance(experts, GroupedExperts):
                experts.forward = partial(dispatcher.forward, experts)
        waits = extra_waits(backend, card)
        assert tile_tokens or waits == 0, card.waits
        assert [place.partition(":")[0] for place in card.waits].count("experts.py") == 1 and len(card.waits) == 3


def test_with_fixed_routing_experts_in_bf16_stay_near_the_reference():
    reference = open_backend(plan_for("glm47-flash", this_cpu(), packing="none", precision="fp32"))
    hold_routing_fixed(reference.engine.model)
    with on_a_card("glm47-flash", 90) as (backend, _):
        hold_routing_fixed(backend.engine.model)
        gradients = step(backend)[1]
    assert distance(gradients, step(reference)[1]) < 0.05


def routes_in_training_as_in_serving():
    with on_a_card("glm47-flash", 89) as (backend, _):
        router = backend.engine.model.model.layers[1].mlp.gate
        hidden = torch.randn(2000, 128, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
        with backend.engine.compute.autocast():
            in_training = router(hidden)
        return all(ours.cpu().equal(theirs.cpu()) for ours, theirs in zip(in_training, router(hidden), strict=True))


def test_routers_escape_autocast(monkeypatch):
    assert routes_in_training_as_in_serving()
    monkeypatch.setattr(skeleton, "route_without_autocast", lambda _: None)
    assert not routes_in_training_as_in_serving()


def test_a_tensor_left_on_the_host_is_found(monkeypatch):
    monkeypatch.setattr("common.modeling.log_probs.upload", lambda values, _: torch.as_tensor(values))
    with pytest.raises(RuntimeError, match="on the same device"), on_a_card("qwen3-4b", 89) as (backend, _):
        take_step(backend, 1, ROWS, 0.0)


def test_a_blocking_copy_in_a_step_is_found(monkeypatch):
    monkeypatch.setattr(attention, "upload", lambda values, card: torch.as_tensor(values).to(card))
    with on_a_card("qwen3-4b", 89) as (backend, card):
        assert extra_waits(backend, card) > 0


def test_a_grouped_product_on_the_wrong_card_is_found(monkeypatch):
    monkeypatch.setattr(Kernels, "_has_grouped_kernel", lambda _: True)
    with on_a_card("glm47-flash", 89) as (backend, card):
        assert extra_waits(backend, card) > 0


def test_reading_an_fp8_matrix_takes_two_launches_and_never_waits(monkeypatch):
    files = weight_files.WeightFiles(str(twin_folder("kimi-k2-1t")), (128, 128))
    name = "model.layers.1.self_attn.o_proj.weight"
    with rehearsing(90) as card:
        values = files.read(name, torch.device("cuda", 0))
        assert (card.launches, card.waits.total()) == (2, 0)
        assert values.cpu().equal(files.read(name))
        monkeypatch.setattr(device, "_LARGEST_PINNED_COPY", 0)
        card.waits.clear()
        files.read(name, torch.device("cuda", 0))
        assert card.waits.total() == 2


def test_loading_kimi_does_not_wait_for_each_expert():
    with on_a_card("kimi-k2-1t", 90) as (_, card):
        loading = ("weight_files.py", "quantization.py", "checkpoint.py", "device.py: return")
        assert sum(count for place, count in card.waits.items() if place.startswith(loading)) <= 1, card.waits


@pytest.mark.parametrize(("key", "precision"), [("qwen3-4b", "bf16"), ("kimi-k2-1t", "fp32"), ("qwen35-4b", "bf16")])
def test_the_sampler_equals_a_plain_pass_and_waits_once_for_its_tokens(key, precision, monkeypatch):
    monkeypatch.setitem(cached_pass._KEYS_WORTH_A_KERNEL, "cuda", 16)
    with on_a_card(key, 90, precision=precision) as (backend, card):
        sampler = with_a_learned_adapter(backend).sampler
        answers = busy_answers(sampler)
        plain, step = plain_log_probs(backend, answers), step_on_rewards(backend, answers)
        sampler.drafts = Drafts()
        card.waits.clear()
        sampler.sample([[1]] * 2, Sampling([], 2, temperature=1, top_p=0.9, frequency_penalty=1))
        assert card.waits.total() == 2 * (1 + sum(bool(each.experts) for each in backend.plan.architecture.layers))
    in_fp32 = with_a_learned_adapter(open_backend(plan_for(key, this_cpu(), precision="fp32")))
    most = allowed_error(plain, plain_log_probs(in_fp32, answers))
    assert isinstance(sampler, TreeSampler) and max(log_prob_errors(in_fp32, answers)) <= most < 0.5
    assert step.grad_norm > 0 and step.more_metrics["logprob_gap"] <= most
