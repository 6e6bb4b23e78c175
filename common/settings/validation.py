"""Refuses a wrong value, a setting without effect, and settings that contradict each other."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from ..errors import UserError, suggest
from .schema import CLOUD_BACKENDS, SETTING_NAMES, TASK_SETTINGS, Settings, TaskSettings, flag_for


def validate(values: Mapping[str, Any]) -> Settings:
    """The settings of a run."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        raise UserError(" ".join(_explain(problem) for problem in error.errors())) from error
    _refuse_without_effect(settings)
    _refuse_impossible_sharding(settings)
    if settings.tasks:
        _refuse_impossible_tries(settings)
        _refuse_what_rewards_cannot_train(settings)
    return settings


def validate_tasks(values: Mapping[str, Any]) -> TaskSettings:
    """For a command that makes tries, and trains nothing."""
    try:
        settings = TaskSettings.model_validate({**values, "explicit": frozenset(values)})
    except ValidationError as error:
        raise UserError(" ".join(_explain(problem) for problem in error.errors())) from error
    _refuse_impossible_tries(settings)
    return settings


def _explain(problem: Mapping[str, Any]) -> str:
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"Unknown setting {name!r}. {suggest(name, SETTING_NAMES)}"
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if problem["type"] in ("int_parsing", "int_from_float"):
        cause = "it should be a whole number" + (" (for part of an epoch, use --max-steps)" if name == "epochs" else "")
    if problem["type"] == "string_pattern_mismatch":
        cause = f"it should be {Settings.model_fields[name].description}"
    return f"{flag_for(name)} cannot be {problem['input']!r}: {cause}."


def _refuse_without_effect(settings: Settings) -> None:
    if settings.quantization != "none" and not settings.use_lora:
        raise UserError("Quantized weights cannot be trained. Add --use-lora, or pass --quantization none.")
    if (settings.val_split or 0) + settings.test_split >= 1:
        raise UserError("--val-split and --test-split leave nothing to train on. Lower them.")
    if settings.stage == "base" and settings.identity:
        raise UserError("The identity set is conversations, and --stage base trains bare text. Give it --data alone.")
    if settings.stage == "base" and (settings.replay or settings.objective == "dpo"):
        raise UserError("--stage base trains bare text, and --replay and DPO need conversations. Keep one.")
    if settings.objective == "grpo" and not settings.tasks:
        raise UserError("--objective grpo learns from the rewards of tasks. Name some with --tasks.")
    if "none" in settings.report_to and len(set(settings.report_to)) > 1:
        raise UserError("--report-to none contradicts the other --report-to. Keep one.")
    if settings.data_weight and (len(settings.data_weight) != len(settings.data) or not any(settings.data_weight)):
        raise UserError(f"Give one --data-weight for each of the {len(settings.data)} --data, and not all of them 0.")
    lora = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "train_control_tokens")
    tiling = ("tile_tokens", *(["offload_activations"] if settings.offload_activations in ("host", "disk") else []))
    inert = [
        (not settings.use_lora, lora, "when every weight is trained. Add --use-lora"),
        (settings.packing == "none", ("pack_tokens", *tiling), "with --packing none. Use --packing tree"),
        (settings.gradient_checkpointing is False, tiling, "with --no-gradient-checkpointing. Allow that"),
        (
            settings.packing == "none" and settings.kernels in ("fused", "compiled"),
            ("kernels",),
            "with --packing none. Use --packing tree",
        ),
        (
            "tensorboard" not in settings.report_to,
            ("logging_dir",),
            f"with --report-to {settings.report_to[0]}. Use --report-to tensorboard",
        ),
        (settings.quantization == "none", ("cache_quantized",), "without --quantization. Use 4bit or 8bit"),
        (not settings.tasks, TASK_SETTINGS[1:], "without --tasks. Name some"),
        (not settings.replay, ("replay_prompts",), "without --replay. Give that a share, such as 0.3"),
        (settings.objective == "sft" or not settings.data, ("dpo_beta",), "without DPO. Train on preference pairs"),
        (settings.val_split == 0, ("eval_steps", "keep_best"), "with --val-split 0. Hold out some rows"),
        (not settings.use_bitdelta, ("bitdelta_ratio",), "without --use-bitdelta. Add that"),
        (settings.identity is None, ("maker",), "without --identity. Name the model"),
        (settings.nnodes == 1 and settings.node_rank > 0, ("node_rank",), "on one machine. Add --nnodes"),
        (settings.backend not in CLOUD_BACKENDS, ("flavor", "yes", "detach"), "on this machine. Use --backend hf-jobs"),
        (settings.backend != "hf-jobs", ("job_timeout", "job_image"), "here. Use --backend hf-jobs"),
        (
            not settings.data,
            ("column", "where", "skip_bad_rows", "secrets", "personal_data", "dedup", "tools", "new_since"),
            "without --data. Name your data",
        ),
    ]
    for applies, names, reason in inert:
        for name in names:
            is_switched_off = name in ("keep_best", "cache_quantized") and not getattr(settings, name)
            if applies and name in settings.explicit and not is_switched_off:
                raise UserError(f"{flag_for(name)} has no effect {reason}, or leave it out.")


def _refuse_impossible_sharding(settings: Settings) -> None:
    sharding = settings.named_sharding
    if settings.backend == "deepspeed" and sharding and not sharding.zero_stage:
        raise UserError(
            f"--backend deepspeed has no --sharding {sharding.name}. Use zero2 or zero3, or leave the backend open."
        )
    if settings.offload and sharding and not sharding.can_offload:
        raise UserError(f"--offload belongs to ZeRO-3, not to --sharding {sharding.name}. Use --sharding zero3.")
    if sharding and sharding.owns_experts and not settings.use_lora:
        raise UserError(f"Under --sharding {sharding.name} the experts are frozen. Add --use-lora, or use zero3.")
    cuts_matrices = sharding and (sharding.splits_optimizer or sharding.owns_experts)
    if settings.optim == "adafactor" and (cuts_matrices or settings.backend == "deepspeed" or settings.offload):
        raise UserError(
            "Adafactor needs whole matrices, and this sharding cuts them up. Use --sharding ddp, or another --optim."
        )
    if settings.nnodes > 1 and sharding and not sharding.has_ranks:
        raise UserError(f"--sharding {sharding.name} runs on one machine. Use zero3 or fsdp.")
    if settings.nnodes > 1 and settings.node_rank >= settings.nnodes:
        raise UserError(f"--node-rank counts from 0, so it must be below --nnodes {settings.nnodes}.")


def _refuse_impossible_tries(settings: TaskSettings) -> None:
    if settings.agent_folder and settings.agent == "shell":
        raise UserError("--agent-folder has no effect on the shell agent. Give --agent a command, or leave it out.")
    if settings.sandbox.startswith("harbor:") and (settings.agent != "shell" or settings.test_network):
        raise UserError(f"--sandbox {settings.sandbox} has no network, so it takes no --test-network or other --agent.")
    if settings.sampler_url and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", settings.sampler_url):
        raise UserError("--sampler-url takes an address such as http://host:8000. Its key goes into VLLM_API_KEY.")


def _refuse_what_rewards_cannot_train(settings: Settings) -> None:
    others = [name for name in ("data", "identity", "replay", "stage", "max_samples") if getattr(settings, name)]
    if others or settings.objective not in ("auto", "grpo"):
        other = flag_for(others[0]) if others else f"--objective {settings.objective}"
        raise UserError(
            f"--tasks trains on the model's own tries, so it takes no {other}. Train that first; then --from."
        )
    if settings.tries < 2:
        raise UserError("A task's tries are compared with each other, so --tries must be 2 or more.")
    if settings.use_lora and settings.lora_dropout:
        raise UserError("With dropout, the trained model would not be the sampled one. Leave --lora-dropout out.")
    if settings.backend in CLOUD_BACKENDS:
        raise UserError(f"--backend {settings.backend} cannot run --tasks. Start the command on the rented machine.")
    sharding = settings.named_sharding
    if not settings.sampler_url and (settings.offload or (sharding and sharding.is_in_step)):
        what = "--offload" if settings.offload else f"--sharding {settings.sharding}"
        raise UserError(
            f"With {what}, no rank has a whole model for --tasks. Use ddp, zero2 or layers, or --sampler-url."
        )
    if settings.sampler_url and (not settings.use_lora or settings.train_control_tokens):
        raise UserError("--sampler-url is given a plain LoRA adapter: no full weights, and no control tokens.")
