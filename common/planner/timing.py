"""How long a plan's steps take, by arithmetic: what they compute, dequantize and send, against the hardware's rates."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from .plan import Plan

DEFAULT_SAMPLES, DEFAULT_HOURLY_RATE = 10_000, 35.0

_DENSE_SHARE_OF_PEAK, _ROUTED_SHARE_OF_PEAK = (0.40, 0.15), (0.25, 0.06)  # assumed, and not measured on a GPU
_PCIE_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 20e9, 1e9


@dataclass(frozen=True)
class Workload:
    """What a run computes."""

    conversations: float  # over all epochs
    tokens_each: float
    shared: float = 0.0  # the share of those tokens that a tree computes only once
    mean_depth: float | None = None  # the keys that a token attends to
    sampled_tokens: float = 0.0  # of a try. Then a "conversation" is a task, with all its tries.

    @classmethod
    def assumed(cls, plan: Plan, samples: int, tokens_each: float | None = None) -> Self:
        settings = plan.settings
        seen = settings.max_steps * settings.global_batch if settings.max_steps else samples * settings.epochs
        return cls(seen, tokens_each or settings.max_seq_length / 2)

    def saved_in(self, plan: Plan) -> float:
        return self.shared if plan.layout.packing == "tree" else 0.0


@dataclass(frozen=True)
class Price:
    """An hourly rate in USD, and what was assumed for it."""

    hourly_rate: float  # for all of the hardware
    assumption: str | None = None

    @classmethod
    def typical(cls, plan: Plan) -> Self:
        each, count = plan.machine.usd_an_hour, plan.settings.gpus * plan.settings.nnodes
        if not each:
            return cls(0.0, "no rent for this machine")
        return cls(round(each * count, 2), f"a typical ${each:.2f} an hour for each {plan.machine.name}")


class StepCost(NamedTuple):
    """What one rank does in a usual step. Sizes are bytes."""

    tokens: float  # that it computes
    operations: float
    gathered: float  # weights that it receives, and gradients
    exchanged: float  # tokens that it sends to experts, and their results and gradients
    dequantized: float  # as they are written
    offloaded_seconds: float

    @property
    def moved(self) -> float:
        return self.gathered + self.exchanged


def share_of_peak(plan: Plan) -> tuple[float, float]:
    """The best and the worst that a step is assumed to reach."""
    return _ROUTED_SHARE_OF_PEAK if plan.architecture.routed else _DENSE_SHARE_OF_PEAK


def hours(plan: Plan, workload: Workload) -> tuple[float, float]:
    """Of all steps, at best and at worst."""
    best, worst = step_seconds(plan, workload)
    steps = workload.conversations / plan.settings.global_batch
    least, most = sampling_seconds(plan, workload)
    return steps * (best + least) / 3600, steps * (worst + most) / 3600


def sampling_seconds(plan: Plan, workload: Workload) -> tuple[float, float]:
    """Of a step's tries, without their commands. Each pass reads all weights, and each token is computed once."""
    settings, model = plan.settings, plan.architecture
    if not workload.sampled_tokens or settings.sampler_url:
        return 0.0, 0.0
    tries = settings.tries * settings.global_batch / settings.ranks
    passes = workload.sampled_tokens * math.ceil(tries / settings.tries_at_once)
    reading = passes * plan.memory.float_bytes * model.active_parameters / plan.machine.memory_speed
    operations = 2 * model.active_parameters * step_cost(plan, workload).tokens
    fastest, slowest = (reading + operations / (plan.machine.flops * share) for share in share_of_peak(plan))
    return fastest, slowest


def step_seconds(plan: Plan, workload: Workload) -> tuple[float, float]:
    """At best, gathers and offloads hide behind the work. The work always waits for tokens and for dequantizing."""
    settings, machine, cost = plan.settings, plan.machine, step_cost(plan, workload)
    flops = machine.flops / (settings.ranks / settings.nnodes if machine.device == "cpu" else 1)
    among_all = machine.link_speed if settings.nnodes == 1 else machine.network_speed
    among_experts = machine.link_speed if plan.layout.expert_ranks <= settings.gpus else machine.network_speed
    exposed = cost.exchanged / among_experts + 2 * cost.dequantized / machine.memory_speed  # written, then read
    hidden = cost.gathered / among_all + cost.offloaded_seconds
    fastest, slowest = (cost.operations / (flops * share) + exposed for share in share_of_peak(plan))
    return max(fastest, hidden), slowest + hidden


def step_cost(plan: Plan, workload: Workload) -> StepCost:
    """Routing is taken to be even."""
    settings, layout, model, memory = plan.settings, plan.layout, plan.architecture, plan.memory
    tokens = workload.tokens_each * (1 - workload.saved_in(plan)) * settings.global_batch / settings.ranks
    depth = workload.mean_depth or workload.tokens_each / 2
    pass_tokens = max(min(layout.pack_tokens, tokens), 2 * depth, 1)
    usual, passes = plan.for_pass(int(pass_tokens)), max(tokens / pass_tokens, 1)
    repeated = usual.checkpointed_layers / max(len(model.layers), 1)
    scorings = 0.0
    if settings.objective == "dpo":  # by the reference, and with dropout before each step
        scorings = 1 / settings.epochs + (1 if settings.use_lora and settings.lora_dropout else 0)
    visits = 2 + repeated + scorings  # of each layer

    # A frozen weight has no gradient of its own, which saves one of three matrix products.
    multiplied = model.active_parameters - model.tower_weights - model.outer_weights + model.hidden * model.vocabulary
    products = 2 * multiplied * (visits if settings.use_lora else visits + 1)
    # Attention has two products forward, and five backward.
    attention = 2 * depth * sum(layer.query_width for layer in model.layers)
    attention *= 7 + 2 * scorings + (0 if usual.layout.keeps_attention else 2 * repeated)

    quantized = max(memory.quantized_weights - model.routed_weights * (1 - memory.share_of_experts(layout)), 0)
    unpackings = passes * visits * (1 + repeated * (usual.layout.tiles - 1))
    dequantized = unpackings * quantized * memory.float_bytes
    spilled = usual.offloaded_bytes("host") / _PCIE_BYTES_PER_SECOND
    spilled += usual.offloaded_bytes("disk") / _DISK_BYTES_PER_SECOND
    fetched = memory.weight_bytes / settings.ranks / _PCIE_BYTES_PER_SECOND if layout.offload else 0
    return StepCost(
        tokens,
        tokens * (products + attention),
        _gathered(plan, passes, scorings),
        tokens * visits * _exchanged_per_token(plan),
        dequantized,
        passes * (2 * spilled + (2 + scorings) * fetched),
    )


def _gathered(plan: Plan, passes: float, scorings: float) -> float:
    """A recomputed layer stays gathered for its backward pass."""
    memory, sharding, ranks = plan.memory, plan.layout.parallelism, plan.settings.ranks
    weights, trained, replicas = memory.weight_bytes, memory.trained, 0.0
    if sharding.owns_experts:
        weights, trained = weights - memory.routed_bytes, trained - memory.routed_trained
        own = memory.routed_trained * memory.share_of_experts(plan.layout)
        replicas = 2 * 4 * own * (1 - plan.layout.expert_ranks / ranks)
    if sharding.splits_weights:
        adapter = 4 * trained if plan.settings.use_lora else 0
        return passes * ((2 + scorings) * (weights + adapter) + 4 * trained) * (1 - 1 / ranks) + replicas
    return 2 * 4 * trained * (1 - 1 / ranks) + replicas


def _exchanged_per_token(plan: Plan) -> float:
    """In one visit of all layers. A token goes, with its routing, to each other rank that has one of its experts."""
    ranks, total = plan.layout.expert_ranks, 0.0
    for experts in plan.architecture.routed:
        elsewhere = experts.total - math.ceil(experts.total / ranks)
        is_needed = 1 - math.comb(elsewhere, experts.chosen) / math.comb(experts.total, experts.chosen)
        total += (ranks - 1) * is_needed * (2 * plan.architecture.hidden * plan.memory.float_bytes + 8 * experts.chosen)
    return total
