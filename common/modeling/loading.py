"""Loads a base model's weights, quantized if asked, and refuses a checkpoint that does not fill the model."""

import logging
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PretrainedConfig, PreTrainedModel

from .. import hub
from ..config import Settings
from ..console import warn
from ..errors import UserError, first_line
from .device import Compute

# On some CPUs bitsandbytes warns, on import, that an inference kernel is missing. Training never uses that kernel.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def build_skeleton(config: PretrainedConfig, settings: Settings) -> PreTrainedModel:
    """The model without weights, to count and to check before any download."""
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{settings.base_model} is stored quantized, which this version cannot train. "
            "Give --base-model a bf16 checkpoint; --quantization then quantizes it."
        )
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            with hub.explained(settings.base_model, "model class"):
                raise
        raise UserError(
            f"This version cannot train {settings.base_model} (model type {config.model_type!r}): {first_line(error)} "
            "Give --base-model a causal language model."
        ) from error


def load_model(settings: Settings, compute: Compute) -> PreTrainedModel:
    try:
        with hub.explained(settings.base_model, "weights"):
            model, report = AutoModelForCausalLM.from_pretrained(
                settings.base_model,
                # Trained weights stay in fp32, where small updates are not rounded away.
                dtype=compute.dtype if settings.use_lora else torch.float32,
                device_map={"": compute.device},
                quantization_config=_quantization(settings.quantization, compute.dtype),
                trust_remote_code=settings.trust_remote_code,
                ignore_mismatched_sizes=True,  # they are refused below, by name
                output_loading_info=True,
            )
    except SafetensorError as error:
        raise UserError(f"The weights of {settings.base_model} are damaged ({error}). Fetch them again.") from error
    if unfilled := sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]):
        raise UserError(
            f"{settings.base_model} lacks {len(unfilled)} of the weights that its config describes, such as "
            f"{unfilled[0]}, and they would be random. Check that the checkpoint is whole."
        )
    if unused := sorted(report["unexpected_keys"]):
        warn(f"The model does not use {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
    if settings.quantization != "none":
        _settle_quantized_layers(model)
    return model


def _quantization(kind: str, dtype: torch.dtype) -> Any:
    if kind == "4bit":
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    if kind == "8bit":
        # With an outlier threshold, a row's result would depend on its neighbours in the pack.
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return None


def _settle_quantized_layers(model: PreTrainedModel) -> None:
    for module in model.modules():
        # On AVX512-BF16 CPUs, evaluation would repack 4-bit weights into a form that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    # This one repeats for every matrix product.
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(
        lambda record: "will be cast" not in str(record.msg)
    )
    if fused := sum(p.numel() for p in model.parameters() if p.ndim == 3):
        warn(f"bitsandbytes does not quantize fused experts, so {fused:,} weights stay in floating point.")
