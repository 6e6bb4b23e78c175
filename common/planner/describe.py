"""A plan as figures and as text."""

from typing import Any

from ..families import advice_for_targets
from .cache import planned_cache
from .hardware import GIB
from .plan import Plan
from .search import plans_by_sharding, what_would_fit
from .timing import Price, Workload, hours, share_of_peak, step_cost, step_seconds

_WORTH_A_CACHE = 50 * GIB  # of a checkpoint


def figures(plan: Plan, workload: Workload, price: Price) -> dict[str, Any]:
    """What `plan --json` prints."""
    model, span = plan.architecture, hours(plan, workload)
    cached = plan.cached_bytes if plan.settings.cache_quantized else 0
    tokens, size = planned_cache(plan) if plan.settings.tasks and not plan.settings.sampler_url else (0, 0)
    of_tries: dict[str, float] = {"tries_per_step": plan.settings.global_batch * plan.settings.tries}
    of_tries |= {"sampler_cache_tokens": tokens, "sampler_cache_gib": _gib(size)}
    return {
        "model": plan.settings.model,
        "base_model": plan.settings.base_model,
        "gpus": plan.settings.gpus * plan.settings.nnodes,
        "gpu_type": plan.machine.name,
        "fits": plan.fits,
        "needs_offload": plan.layout.offload,
        "needs_activation_offload": plan.layout.offload_activations != "none",
        "offload_activations": plan.layout.offload_activations,
        "tile_tokens": plan.layout.tile_tokens if plan.layout.is_tiled else None,
        "longest_sequence": plan.longest,
        "total_parameters": model.total_parameters,
        "active_parameters": model.active_parameters,
        "trained_parameters": plan.memory.trained,
        "gib_per_gpu": _gib(plan.device_bytes),
        "gib_by_part": {name: _gib(size) for name, size in plan.parts.items()},
        "host_gib": _gib(plan.host_bytes),
        "download_gib": _gib(model.stored_bytes),
        "disk_gib": _gib(model.stored_bytes + plan.result_bytes + plan.spilled_disk_bytes + cached),
        "precision": plan.precision,
        "sharding": plan.layout.sharding,
        "shardings": compare_shardings(plan, workload),
        "gradient_checkpointing": plan.layout.gradient_checkpointing,
        "checkpointed_layers": plan.checkpointed_layers,
        "pack_tokens": plan.layout.pack_tokens,
        "hours": [_rounded(value) for value in span],
        "cost_usd": [_rounded(value * price.hourly_rate) for value in span],
        "hourly_rate": price.hourly_rate,
        "assumptions": assumptions(plan, workload, price),
        "would_fit": [] if plan.fits else what_would_fit(plan),
        **(of_tries if plan.settings.tasks else {}),
    }


def compare_shardings(plan: Plan, workload: Workload) -> list[dict[str, Any]]:
    """The plan's own, then the others that fit. Sizes are for one rank in one step, and rates for all ranks."""
    settings = plan.settings
    others = plans_by_sharding(plan.architecture, settings, plan.machine, plan.longest) if settings.ranks > 1 else []
    rows = []
    for each in [plan, *(each for each in others if each.fits and each.layout.sharding != plan.layout.sharding)]:
        cost, seconds = step_cost(each, workload), step_seconds(each, workload)
        rows.append(
            {
                "sharding": each.layout.sharding,
                "gib_moved": _rounded(cost.moved / GIB),
                "gib_dequantized": _rounded(cost.dequantized / GIB),
                "tokens_per_second": [
                    _rounded(workload.tokens_each * settings.global_batch / s) for s in seconds[::-1]
                ],
            }
        )
    return rows


def describe(plan: Plan, workload: Workload, price: Price | None = None) -> str:
    """The plan as a table."""
    settings, layout, model = plan.settings, plan.layout, plan.architecture
    active = (
        f" ({in_short(model.active_parameters)} active)" if model.active_parameters < model.total_parameters else ""
    )
    method = "every weight trained" if not settings.use_lora else f"LoRA of rank {settings.lora_rank}"
    stored = "" if settings.quantization == "none" else f" on {settings.quantization} weights"
    if plan.memory.keeps_int4:
        stored = " on the weights as they ship, with experts in INT4"
    packs = "trees" if layout.packing == "tree" else f"{layout.packing} batches"
    packing = "no packing" if layout.packing == "none" else f"{packs} of up to {layout.pack_tokens:,} tokens"
    if layout.room and not settings.pack_tokens:
        packing += " (more if they are one conversation or share much)"
    twin = " in its twin" if settings.tiny else ""
    offload = " with host offload" if layout.offload else ""
    if layout.parallelism.owns_experts:
        offload = f" over {layout.expert_ranks} ranks, the rest {'under FSDP2' if layout.shards_rest else 'on each'}"
    checkpointing = "on" if layout.gradient_checkpointing else "off"
    if layout.spared_layers:
        checkpointing += f" in {plan.checkpointed_layers} of {len(model.layers)} layers"
    if layout.is_tiled:
        checkpointing += (
            f"{'' if settings.recomputes else ' in the largest pass'}, in tiles of up to {layout.tile_tokens:,}"
        )
    if layout.offload_activations != "none":
        checkpointing += f", with activations offloaded to {layout.offload_activations}"
    low, high = hours(plan, workload)
    rows = {
        "Model": f"{settings.base_model}, {in_short(model.total_parameters)} parameters{active}{twin}",
        "Training": f"{method}{stored}, in {plan.precision}; sequences of up to {plan.longest:,} tokens",
        "Hardware": _hardware(plan),
        "Layout": f"sharding {layout.sharding}{offload}, {packing}, gradient checkpointing {checkpointing}",
        "Memory": f"{plan.device_bytes / GIB:,.1f} of {plan.device_budget / GIB:,.1f} usable GiB in each "
        + ("GPU: " if plan.machine.device == "cuda" else "process: ")
        + ", ".join(f"{name} {size / GIB:,.1f}" for name, size in plan.parts.items() if size >= 0.05 * GIB),
        "Host": f"{plan.host_bytes / GIB:,.1f} of {plan.machine.host_memory / GIB:,.0f} GiB of memory",
        "Disk": f"{model.stored_bytes / GIB:,.1f} GiB of weights, downloaded once, "
        f"and up to {(plan.result_bytes + plan.spilled_disk_bytes) / GIB:,.1f} for the run",
        "Time": " to ".join(dict.fromkeys([_duration(low), _duration(high)])),
    }
    if settings.tasks:
        rows["Tries"] = _tries_line(plan)
    if settings.cache_quantized:
        rows["Cache"] = f"{plan.cached_bytes / GIB:,.1f} GiB of quantized weights stay on disk, for a restart"
    elif settings.quantization != "none" and not plan.memory.keeps_int4 and model.stored_bytes > _WORTH_A_CACHE:
        rows["Cache"] = f"with --cache-quantized, a restart reads {plan.cached_bytes / GIB:,.0f} GiB and converts none"
    if settings.ranks > 1:
        lines = ["by arithmetic, for each rank:", *map(_sharding_line, compare_shardings(plan, workload))]
        rows["A step"] = f"\n{'':14}".join(lines)
    if price and price.hourly_rate and plan.fits:
        rate = price.hourly_rate
        rows["Cost"] = f"{_dollars(low * rate)} to {_dollars(high * rate)}, at ${rate:,.2f} an hour in all"
    rows["Assumed"] = "; ".join(assumptions(plan, workload, price))
    is_mlx = settings.backend == "mlx" or (settings.backend == "auto" and plan.machine.device == "mps")
    targets = model.lora_targets(settings.lora_targets) if settings.use_lora and not is_mlx else []
    if advice := advice_for_targets(targets):
        rows["Serving"] = advice
    return "\n".join(["Plan", *(f"  {name:10}{text}" for name, text in rows.items())])


def verdict(plan: Plan) -> str:
    """Whether it fits, and else what would."""
    if not plan.fits:
        others = what_would_fit(plan)
        return f"It does not fit {_hardware(plan)}: {plan.shortfall}." + (
            f" What would fit: {'; '.join(others)}." if others else ""
        )
    if plan.layout.offload and plan.settings.offload is None:
        return f"It fits only with host offload, which needs {plan.host_bytes / GIB:,.0f} GiB of host memory."
    return "It fits."


def assumptions(plan: Plan, workload: Workload, price: Price | None) -> list[str]:
    """What the hours and the cost rest on."""
    (high, low), saved = share_of_peak(plan), workload.saved_in(plan)
    listed = [
        f"{workload.conversations:,.0f} conversations over all epochs, of {workload.tokens_each:,.0f} tokens each",
        f"shared prefixes save {saved:.0%} of them, as in the first steps" if saved else "no shared prefixes",
        f"{low:.0%} to {high:.0%} of {plan.machine.flops / 1e12:,.3g} TFLOPS",
        "the steps alone, without downloading, loading and validation",
    ]
    if workload.sampled_tokens:
        listed[:2] = [
            f"{workload.conversations * plan.settings.tries:,.0f} tries, each with {workload.sampled_tokens:,.0f} "
            f"sampled tokens of {workload.tokens_each / plan.settings.tries:,.0f}",
            "no time for their commands and tests",
        ]
    if plan.settings.ranks > 1:
        link = plan.machine.link_speed if plan.settings.nnodes == 1 else plan.machine.network_speed
        listed.append(f"{link / 1e9:,.0f} GB/s between ranks, and {plan.machine.memory_speed / 1e9:,.0f} in memory")
    if plan.layout.parallelism.owns_experts:
        listed.append("even routing")
    if plan.machine.host_memory_is_assumed:
        listed.append("a typical host's memory")
    if price and price.assumption:
        listed.append(price.assumption)
    return listed


def in_short(count: int) -> str:
    """As in 4.02B and 134.5M."""
    return f"{count / 1e9:,.2f}B" if count >= 1e9 else f"{count / 1e6:,.1f}M"


def _tries_line(plan: Plan) -> str:
    settings, (tokens, size) = plan.settings, planned_cache(plan)
    each_step = f"{settings.global_batch * settings.tries:,} a step, up to {settings.tries_at_once:,} at once on a rank"
    if settings.sampler_url:
        return f"{each_step}, sampled at {settings.sampler_url}"
    return f"{each_step}; the cache holds up to {tokens:,} tokens in {size / GIB:,.1f} GiB, and is freed for the update"


def _sharding_line(row: dict[str, Any]) -> str:
    moved, dequantized = (_size(row[name]) for name in ("gib_moved", "gib_dequantized"))
    rates = " to ".join(f"{float(f'{rate:.2g}'):,.0f}" for rate in row["tokens_per_second"])
    return f"{row['sharding']:8} moves {moved} and dequantizes {dequantized}; {rates} tokens a second in all"


def _size(gib: float) -> str:
    return f"{gib:,.1f} GiB" if gib >= 1 else f"{gib * 1024:,.1f} MiB"


def _hardware(plan: Plan) -> str:
    settings, machine = plan.settings, plan.machine
    devices = f"{'this' if machine.is_local else 'a'} {machine.name}"
    if machine.device == "cuda":
        devices = f"{settings.gpus} x {machine.name}"
    return f"{devices} on each of {settings.nnodes} machines" if settings.nnodes > 1 else devices


def _duration(span: float) -> str:
    if span >= 1.5:
        return f"{span:,.1f} h"
    return f"{span * 60:.0f} min" if span >= 1.5 / 60 else f"{max(span * 3600, 1):.0f} s"


def _dollars(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 10 else f"${amount:.2f}"


def _gib(size: float) -> float:
    return round(size / GIB, 3)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
