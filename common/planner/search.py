"""Chooses the precision, sharding, checkpointing and pack size with which a run fits."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..errors import DoesNotFit, UserError
from ..settings.schema import Precision, Settings
from ..settings.shardings import DDP, EXPERTS, FSDP, ONE_DEVICE, ZERO2, ZERO3, Sharding
from .architecture import Architecture
from .hardware import GIB, GPU_TYPES, Machine, is_installed, typical_machine
from .memory import Layout, MemoryModel
from .plan import MOST_TOKENS_WITHOUT_TILES, SHARE_FOR_LARGER_PACKS, TILE_TOKENS, Plan
from .timing import DEFAULT_SAMPLES, Workload, step_seconds

# Beyond these sizes a pack only gains when its sequences share a long beginning.
_ENOUGH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 16384}
_MOST_BYTES = 2**60
_SHORTEST_WORTH_NAMING = 256
_OPEN_LAYOUT: dict[str, Any] = {
    "sharding": "auto",
    "offload": None,
    "gradient_checkpointing": None,
    "pack_tokens": None,
}
_OPEN_LAYOUT |= {"tile_tokens": None, "offload_activations": "auto"}


def make_plan(
    architecture: Architecture,
    settings: Settings,
    machine: Machine,
    longest: int,
    workload: Workload | None = None,
    tiles: bool = True,
) -> Plan:
    """The fastest sharding that fits, without offload if any does; else the most frugal."""
    plans = plans_by_sharding(architecture, settings, machine, longest, tiles)
    fitting = [plan for plan in plans if plan.fits]
    best = [plan for plan in fitting if _is_roomy(plan)] or [plan for plan in fitting if not plan.layout.offload]
    if len(best) > 1:
        work = workload or Workload.assumed(best[0], DEFAULT_SAMPLES, longest / 2)
        return min(best, key=lambda plan: sum(step_seconds(plan, work)))
    return (best or fitting or plans[-1:])[0]


def plans_by_sharding(
    architecture: Architecture, settings: Settings, machine: Machine, longest: int, tiles: bool = True
) -> list[Plan]:
    """One for each sharding that the settings allow, the most frugal last."""
    precision, plans = _precision(settings, machine, architecture), list[Plan]()
    for sharding, offload in _shardings(settings, machine, precision, architecture):
        if offload and any(map(_is_roomy, plans)):
            break
        model = MemoryModel(architecture, settings, machine.device, precision, _optimizer(settings, machine, offload))
        layout, tried = Layout(sharding.name, offload, settings.packing, longest, False), []
        for variant in _expert_layouts(layout, settings, architecture) if sharding.owns_experts else [layout]:
            plan = Plan(model, machine, variant, longest)
            tried.append(_with_tiles(plan) if tiles and settings.packing == "tree" else _with_whole_packs(plan))
            if _is_roomy(tried[-1]):
                break
        plans.append(tried[-1])
    return plans


def _is_roomy(plan: Plan) -> bool:
    """Whether it fits, and a usual pass needs no offload."""
    unaided = plan.with_layout(room=[plan.layout.room[0], 0, 0]) if plan.layout.room else plan
    usual = unaided.for_pass(min(plan.longest, _ENOUGH_TOKENS[plan.machine.device] // 2))
    return plan.fits and not plan.layout.offload and not usual.needs_activation_offload


def _expert_layouts(layout: Layout, settings: Settings, architecture: Architecture) -> Iterator[Layout]:
    """Groups of as few machines as hold the experts, and the rest of the model whole if it can be."""
    experts, machines = architecture.routed[0].total, range(1, settings.nnodes + 1)
    sizes = [settings.gpus * count for count in machines if settings.nnodes % count == 0]
    for size in (size for size in sizes if min(2, settings.ranks) <= size <= experts):
        yield from (replace(layout, expert_ranks=size, shards_rest=shards_rest) for shards_rest in (False, True))


def _why_no_expert_sharding(settings: Settings, architecture: Architecture) -> str | None:
    if not architecture.routed:
        return f"{settings.base_model} has no routed experts in transformers' fused layout"
    if any(each.gate_up.size % 64 or each.down.size % 64 for each in architecture.routed):
        return "an expert's matrix is no whole number of quantization blocks"
    if not any(_expert_layouts(Layout("", False, "", 0, False), settings, architecture)):
        return f"its {architecture.routed[0].total} experts do not give each of {settings.ranks} ranks one"
    return None


def _with_whole_packs(plan: Plan) -> Plan:
    """Without tiles, every pass has one layout, and holds the longest sequence."""
    asked = plan.settings.gradient_checkpointing
    for checkpointing in (False, True) if asked is None else (asked,):
        plan = plan.with_layout(
            pack_tokens=max(plan.longest, plan.settings.pack_tokens or 0), gradient_checkpointing=checkpointing
        )
        if plan.fits:
            return _with_spared_layers(_with_pack_size(plan))
    return plan


def _with_tiles(plan: Plan) -> Plan:
    """Its layout is that of the largest pass which the run must take. Smaller passes may take faster ones."""
    settings, machine, device = plan.settings, plan.machine, plan.machine.device
    host = machine.host_memory - plan.memory.host_bytes(plan.layout)
    room = plan.device_budget, host / plan.ranks_here, (machine.disk - plan.result_bytes) / plan.ranks_here
    tile_tokens = 0 if settings.gradient_checkpointing is False else TILE_TOKENS[device][0]
    plan = plan.with_layout(room=[int(min(max(size, 0), _MOST_BYTES)) for size in room], tile_tokens=tile_tokens)
    pack_tokens = settings.pack_tokens or _pack_size(plan)
    return replace(plan, layout=replace(plan.for_pass(max(pack_tokens, plan.longest)).layout, pack_tokens=pack_tokens))


def _pack_size(plan: Plan) -> int:
    """As large as needs no recomputing. Where every pass needs all ranks, as large as needs no small tiles."""
    settings, device, is_in_step = plan.settings, plan.machine.device, plan.layout.parallelism.is_in_step
    step_tokens = plan.longest * settings.batch_size * settings.grad_accum
    most = min(step_tokens, (MOST_TOKENS_WITHOUT_TILES if is_in_step else _ENOUGH_TOKENS)[device])

    def is_too_large(tokens: int) -> bool:
        fast_enough = plan.choices_for(tokens)[: 3 if is_in_step else 1]
        return not any(each.has_room() and not each.needs_activation_offload for each in fast_enough)

    least = min(most, _ENOUGH_TOKENS[device] // 4)  # a smaller pass loses more than recomputing does
    if is_too_large(least):
        without_offload = plan.with_layout(room=[plan.layout.room[0], 0, 0])
        return max(without_offload.most_with_room(least), min(plan.longest, least))
    return least + bisect_left(range(least + 1, most + 1), True, key=is_too_large)


def longest_that_fits(plan: Plan, most: int) -> int:
    """Up to `most` tokens, under the plan's own sharding. It is 0 if none does."""
    if plan.layout.room:
        return plan.most_with_room(most)

    def is_too_long(tokens: int) -> bool:
        found = make_plan(plan.architecture, plan.settings, plan.machine, tokens)
        return not found.fits or found.layout.offload > plan.layout.offload

    return bisect_left(range(1, most + 1), True, key=is_too_long)


def what_would_fit(plan: Plan) -> list[str]:
    """Changes to the run or the hardware, each in a few words."""
    settings, machine, architecture = plan.settings, plan.machine, plan.architecture

    def fits(longest: int = plan.longest, **changes: object) -> bool:
        return make_plan(architecture, settings.replace(**changes), machine, longest).fits

    found = []
    if fits(plan.longest, **_OPEN_LAYOUT):
        found.append("leaving the sharding, offload, checkpointing and pack size to the plan")
    if not settings.use_lora and fits(use_lora=True):
        found.append("--use-lora")
    elif settings.quantization != "4bit" and fits(use_lora=True, quantization="4bit"):
        found.append("--quantization 4bit" if settings.use_lora else "--use-qlora")
    lengths = [2**power for power in range(plan.longest.bit_length(), 0, -1) if 2**power < plan.longest]
    if length := next((n for n in lengths if n >= _SHORTEST_WORTH_NAMING and fits(longest=n)), None):
        found.append(f"--max-seq-length {length}")
    if plan.layout.offload and plan.device_bytes <= plan.device_budget:
        found.append(f"{plan.host_bytes / GIB:,.0f} GiB of host memory")
    gpus = dict.fromkeys([machine.name if machine.name in GPU_TYPES else "rtx4090", "a100-80gb", "h200"])
    clusters = filter(None, (smallest_cluster(plan, gpu) for gpu in gpus))
    return found + [f"{count} x {gpu}" for count, gpu in clusters]


def smallest_cluster(plan: Plan, gpu: str, fewest: int = 1) -> tuple[int, str] | None:
    """The fewest such GPUs that hold the run at its full length, without offload."""
    for count in (fewest, *(2**power for power in range(fewest.bit_length(), 9))):
        if plan.memory.weight_bytes / 2 > count * GPU_TYPES[gpu].gib * GIB:  # halved, since it may be in fp32 here
            continue
        found = plan_on(plan, count, gpu)
        if _is_roomy(found) if count > 1 else found.fits:
            return count, gpu
    return None


def recommended_cluster(plan: Plan, fewest: int = 1) -> tuple[int, str]:
    """The fewest GPUs of the usual kinds, and then the smallest kind."""
    clusters = [found for gpu in ("rtx4090", "a100-80gb", "h200") if (found := smallest_cluster(plan, gpu, fewest))]
    if not clusters:
        raise DoesNotFit("The run does not fit 256 x h200. Lower its length, or train an adapter.")
    return min(clusters, key=lambda cluster: cluster[0])


def plan_on(plan: Plan, count: int, gpu: str) -> Plan:
    """The same run at its full length on that many rented GPUs, without offload."""
    changes = {"gpus": min(count, 8), "nnodes": max(count // 8, 1), "backend": "auto", "precision": None}
    settings = plan.settings.replace(**_OPEN_LAYOUT | changes | {"offload": False})
    return make_plan(plan.architecture, settings, typical_machine(gpu, settings.gpus), settings.max_seq_length)


def _precision(settings: Settings, machine: Machine, architecture: Architecture) -> Precision:
    asked = settings.precision
    if machine.device == "cpu":
        if asked == "fp16":
            raise UserError("fp16 needs a GPU, and this machine has none. Use --precision bf16 or fp32.")
        # fp32 is exact, and bf16 is over ten times slower on a CPU that lacks its instructions.
        return asked or ("bf16" if machine.has_bf16 and architecture.total_parameters > 10**9 else "fp32")
    if asked == "bf16" and not machine.has_bf16:
        raise UserError("This GPU has no bf16 arithmetic. Use --precision fp16, or leave the choice open.")
    return asked or ("bf16" if machine.has_bf16 else "fp16" if machine.device == "cuda" else "fp32")


def _optimizer(settings: Settings, machine: Machine, offload: bool) -> str:
    on_gpu = machine.device == "cuda" and not offload
    name = settings.optim or ("adamw_8bit" if on_gpu else "adamw_torch")
    if name.startswith("paged_") and not on_gpu:
        return "adamw_8bit" if name.endswith("8bit") else "adamw_torch"
    return name


def _shardings(
    settings: Settings, machine: Machine, precision: Precision, architecture: Architecture
) -> Iterator[tuple[Sharding, bool]]:
    """Each with whether it offloads."""
    named = settings.named_sharding
    needs_zero = settings.backend == "deepspeed" or settings.offload or (named and named.zero_stage)
    if needs_zero and precision == "fp16":
        raise UserError("DeepSpeed runs here in bf16 or fp32, not in fp16. Use --sharding ddp or fsdp.")
    # A plan for another machine assumes the packages that the cuda extra installs.
    has_zero = not machine.is_local or is_installed("deepspeed")
    may_use_zero = needs_zero or (has_zero and settings.backend == "auto" and precision != "fp16")
    if named and named.owns_experts and (reason := _why_no_expert_sharding(settings, architecture)):
        raise UserError(f"--sharding {named.name} cannot be used: {reason}. Leave the sharding open.")
    if named:
        candidates = [named]
    elif settings.ranks == 1 and not needs_zero:
        candidates = [ONE_DEVICE, ZERO3] if may_use_zero and machine.device == "cuda" else [ONE_DEVICE]
    elif settings.optim == "adafactor":
        candidates = [DDP]
    else:
        candidates = [ZERO2, ZERO3] if may_use_zero else [DDP, FSDP]
        if settings.use_lora and not needs_zero and not _why_no_expert_sharding(settings, architecture):
            candidates.insert(1, EXPERTS)
    if settings.tasks and not settings.sampler_url:  # each rank samples by itself, and needs all weights
        candidates = [sharding for sharding in candidates if not sharding.is_in_step]
    may_offload = machine.device == "cuda" if settings.offload is None else settings.offload
    for sharding in candidates:
        serves_only_to_offload = sharding != ONE_DEVICE and ONE_DEVICE in candidates
        if not (settings.offload or serves_only_to_offload):
            yield sharding, False
        if sharding.can_offload and may_offload:
            yield sharding, True


def _with_spared_layers(plan: Plan) -> Plan:
    """Where the plan itself chose checkpointing, it takes no more layers than it must."""
    settings, layout = plan.settings, plan.layout
    if not layout.gradient_checkpointing or settings.gradient_checkpointing or layout.parallelism.splits_layers:
        return plan
    if not settings.pack_tokens:  # a spared layer gains more than a larger pack, beyond the room for some sharing
        enough = max(_ENOUGH_TOKENS[plan.machine.device] // 4, 2 * plan.longest)
        layout = replace(layout, pack_tokens=min(layout.pack_tokens, enough))
    for spared in range(len(plan.architecture.layers) - 1, 0, -1):
        roomier = replace(plan, layout=replace(layout, spared_layers=spared))
        if roomier.device_bytes <= SHARE_FOR_LARGER_PACKS * plan.device_budget:
            return roomier
    return plan


def _with_pack_size(plan: Plan) -> Plan:
    settings = plan.settings

    if settings.pack_tokens or settings.packing == "none" or not plan.fits:
        return plan
    one_ranks_step = plan.longest * settings.batch_size * settings.grad_accum
    enough = min(max(_ENOUGH_TOKENS[plan.machine.device], 2 * plan.longest), one_ranks_step)
    low, high, room = plan.longest, enough, SHARE_FOR_LARGER_PACKS * plan.device_budget
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if plan.with_layout(pack_tokens=middle).device_bytes <= room else (low, middle - 1)
    return plan.with_layout(pack_tokens=low)
