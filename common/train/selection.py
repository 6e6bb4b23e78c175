"""What each backend cannot do, and which one `auto` takes."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from ..console import say
from ..dataset.packing import saved_by_sharing
from ..dataset.training_data import Batches, TrainingData
from ..errors import BackendRefusal, UserError, first_line
from ..planner.hardware import GIB, is_installed, require_package
from ..planner.memory import Layout
from ..planner.plan import Plan
from ..settings.paths import cache_folder
from ..settings.registry import get_model_config
from ..settings.schema import Settings, flag_for
from ..settings.shardings import ONE_DEVICE

UNSLOTHS_ASSUMED_LEAD = 1.5  # times our speed on rows that share nothing. `make gpu-check` measures it.
_SHARING_AT_WHICH_THE_TREE_WINS = 1 - 1 / UNSLOTHS_ASSUMED_LEAD
MLX_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")

Limits = Iterator[tuple[object, str]]


def choose_backend(plan: Plan, data: TrainingData, refusals: Mapping[str, str]) -> str:
    """`refusals` are those that showed only when a backend was tried."""
    if plan.settings.backend != "auto":
        return plan.settings.backend
    passed_over = {}
    for name in ("unsloth", "deepspeed", "mlx", "transformers"):
        reason = _first(_unsuited(name, plan, data)) or refusals.get(name)
        if reason is None or name == "transformers":
            break
        passed_over[name] = reason
    say(f"Backend: {name}." + "".join(f"\n  Not {other}: {reason}." for other, reason in passed_over.items()))
    return name


def as_run_by(backend: str, plan: Plan) -> Plan:
    """The plan with the layout that this backend really takes."""
    if backend != "unsloth":
        return plan
    packing = "none" if plan.settings.packing == "none" else "padding-free"
    checkpointing = plan.settings.gradient_checkpointing is not False
    tokens = max(plan.layout.pack_tokens, plan.longest)
    return replace(plan, layout=Layout(ONE_DEVICE.name, False, packing, tokens, checkpointing))


def refuse_what_it_cannot_do(plan: Plan) -> None:
    """Raises if the backend that the settings name cannot train this run."""
    refuse_to_convert_int4(plan)
    if reason := _first(_limits(plan.settings.backend, plan)):
        raise BackendRefusal(plan.settings.backend, reason)


def refuse_to_convert_int4(plan: Plan) -> None:
    """Experts that ship in INT4 are neither quantized again nor cached."""
    if plan.memory.keeps_int4 and (plan.settings.quantization == "8bit" or plan.settings.cache_quantized):
        flag = "--cache-quantized" if plan.settings.cache_quantized else "--quantization 8bit"
        raise UserError(f"{plan.settings.base_model} is trained as it ships, in INT4. Leave out {flag}.")


def check_packages(plan: Plan, backend: str) -> None:
    """Refuses a run that needs a package that is missing."""
    settings, on_torch = plan.settings, backend != "mlx"
    needs = [
        (on_torch and settings.quantization != "none", "bitsandbytes", f"--quantization {settings.quantization}"),
        (on_torch and "bit" in plan.optim, "bitsandbytes", f"--optim {plan.optim}"),
        ("tensorboard" in settings.report_to, "tensorboard", "--report-to tensorboard"),
        (plan.layout.parallelism.zero_stage, "deepspeed", f"--sharding {plan.layout.sharding}"),
    ]
    for is_needed, package, option in needs:
        if is_needed:
            require_package(package, option)
    for name in set(settings.report_to).difference(["tensorboard", "none"]):
        if not is_installed(name):
            raise UserError(f"--report-to {name} needs that package. Run: {sys.executable} -m pip install {name}")


def _first(limits: Iterable[tuple[object, str]]) -> str | None:
    return next((reason for applies, reason in limits if applies), None)


def _unsuited(name: str, plan: Plan, data: TrainingData) -> Limits:
    settings, device = plan.settings, plan.machine.device
    if name == "unsloth":
        yield device != "cuda", "this machine has no NVIDIA GPU"
        yield from _limits(name, plan)
        first_steps = (batch.sequences for batch in Batches(data, settings).look_ahead(8))
        saved = saved_by_sharing(first_steps) if settings.packing == "tree" else 0
        yield saved >= _SHARING_AT_WHICH_THE_TREE_WINS, f"the tree saves {saved:.0%} of this data's tokens"
    elif name == "deepspeed" and not plan.layout.parallelism.zero_stage:
        yield plan.layout.parallelism == ONE_DEVICE, "the run is on one device"
        yield not is_installed("deepspeed"), "it is not installed"
        yield True, f"the run is sharded by {plan.layout.sharding}"
    elif name == "mlx":
        yield device != "mps", "the run is not on Apple Silicon"
        yield from _limits(name, plan)


def _limits(name: str, plan: Plan) -> Limits:
    settings, registered = plan.settings, get_model_config(plan.settings.model)
    if name not in ("mlx", "unsloth"):
        return
    for setting, alone in (("gpus", 1), ("nnodes", 1), ("sharding", "auto")):
        value = getattr(settings, setting)
        yield value != alone, f"it trains on one device, not with {flag_for(setting)} {value}"
    yield plan.architecture.has_int4_experts, "it does not hold experts in INT4 as they ship"
    yield settings.offload, "it has no --offload"
    yield settings.tasks, "it does not learn from --tasks"
    yield settings.cache_quantized, "it has no --cache-quantized"
    yield not settings.use_lora, "it trains adapters only (--use-lora), not every weight (--no-use-lora)"
    yield "experts" in settings.lora_targets, "it does not take --lora-targets experts"
    yield plan.precision == "fp16", "in --precision fp16 it would skip the steps that overflow"
    yield not settings.use_flash_attention, "it picks its own attention kernels, against --no-use-flash-attention"
    yield settings.kernels != "auto", f"it has kernels of its own, against --kernels {settings.kernels}"
    if name == "mlx":
        is_unknown = settings.base_model == registered.hf_id and not registered.supports_mlx
        yield is_unknown, f"mlx-lm has no class for {settings.base_model}"
        yield from _mlx_limits(settings)
    else:
        yield from _unsloth_limits(plan)


def _mlx_limits(settings: Settings) -> Limits:
    is_insisted_on = "optim" in settings.explicit or settings.optim == "adafactor"
    yield is_insisted_on and settings.optim not in MLX_OPTIMIZERS, f"it has no --optim {settings.optim}"
    yield not is_installed("mlx_lm"), "mlx-lm is not installed (pip install -r requirements-mlx.txt)"


def _unsloth_limits(plan: Plan) -> Limits:
    settings, model = plan.settings, plan.architecture
    yield plan.machine.device == "mps", "on a Mac it is another library; use --backend mlx"
    yield settings.quantization == "8bit", "its --quantization 8bit makes a row depend on its neighbours"
    yield settings.objective == "dpo", "its fused loss gives no sequence's own log-probability, as DPO needs"
    yield settings.tile_tokens, "it has no --tile-tokens"
    yield settings.offload_activations not in ("auto", "none"), "it has no --offload-activations"
    yield settings.train_control_tokens, "it has no --train-control-tokens"
    yield "packing" in settings.explicit and settings.packing == "tree", "it has no --packing tree"
    yield model.stored_bytes_per_weight == 1, "the checkpoint is in FP8, which it does not turn into NF4"
    yield model.tower_weights, "it would load the model with its towers, under other names"
    yield not is_installed("unsloth"), "it is not installed (make setup-unsloth, or the extra [unsloth])"
    routed = model.routed_weights
    needed = as_run_by("unsloth", plan).device_bytes + routed * (plan.memory.float_bytes - plan.memory.frozen_bytes)
    usable = f"{needed / GIB:,.1f} GiB, and {plan.device_budget / GIB:,.1f} are usable"
    cause = "it leaves routed experts unquantized, and so needs" if routed else "it needs"
    yield needed > plan.device_budget and not settings.force, f"{cause} {usable}"


def import_unsloth() -> None:
    """It must come before transformers and TRL, which it patches for the whole process."""
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(cache_folder("unsloth")))  # else the working folder
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    # With several cards in sight, transformers' Trainer would spread each batch over them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    try:
        importlib.import_module("unsloth")
    except (ImportError, RuntimeError) as error:
        raise BackendRefusal("unsloth", f"it does not import ({first_line(error)})") from error
