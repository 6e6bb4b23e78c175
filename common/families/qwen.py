"""Qwen2 and Qwen3, dense or with experts."""

import json
from collections.abc import Iterator

from . import Family, Markers
from .calls import Call, as_call, blocks_between
from .layers import QKV, Config, Shapes, gated_mlp, grouped_attention, routed_experts


def qwen_layer(config: Config, number: int) -> Shapes:
    """Also that of Omni's thinker."""
    if config["model_type"] == "qwen2":
        return grouped_attention(config, QKV) | gated_mlp(config)
    if config["model_type"] == "qwen3" and "head_dim" not in config:
        raise KeyError("head_dim")  # its default is not the usual quotient
    attention = grouped_attention(config, (*QKV, "o_proj") if config.get("attention_bias") else (), has_head_norms=True)
    is_skipped = number in (config.get("mlp_only_layers") or ()) or (number + 1) % config.get("decoder_sparse_step", 1)
    if config["model_type"] == "qwen3" or is_skipped:
        return attention | gated_mlp(config)
    return attention | routed_experts(config, config.get("num_experts") or config["num_local_experts"])


def _tagged_json(text: str) -> Iterator[Call]:
    return (as_call(json.loads(block)) for block in blocks_between(text, "<tool_call>", "</tool_call>"))


QWEN_MARKERS = Markers(
    "qwen",
    special="<|im_end|> <|im_start|> <|endoftext|>",
    plain="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>",
    stops="<|im_end|> <|endoftext|>",
)
FAMILY = Family(
    ("qwen2", "qwen3", "qwen3_moe"),
    qwen_layer,
    call_syntaxes=(_tagged_json,),
    twin_markers=QWEN_MARKERS,
)
