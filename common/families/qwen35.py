"""Qwen3.5 and 3.6, dense or with experts. Three layers in four are Gated DeltaNet. Only the text model is trained."""

from collections.abc import Iterator

from . import Family
from .calls import Call, untyped_calls
from .layers import Config, Shapes, gated_mlp, grouped_attention, routed_experts
from .qwen import QWEN_MARKERS


def _layer(config: Config, number: int) -> Shapes:
    kinds = config.get("layer_types")
    attends = kinds[number] == "full_attention" if kinds else (number + 1) % config["full_attention_interval"] == 0
    mixer = _gated_attention(config) if attends else _gated_delta_net(config)
    if "num_experts" not in config:
        return mixer | gated_mlp(config)
    shared = gated_mlp(config, "mlp.shared_expert", config["shared_expert_intermediate_size"])
    shared["mlp.shared_expert_gate.weight"] = (1, config["hidden_size"])
    return mixer | routed_experts(config, config["num_experts"]) | shared


def _gated_attention(config: Config) -> Shapes:
    """q_proj also gives a gate for each output."""
    queries = (2 * config["num_attention_heads"] * config["head_dim"], config["hidden_size"])
    return grouped_attention(config, has_head_norms=True) | {"self_attn.q_proj.weight": queries}


def _gated_delta_net(config: Config) -> Shapes:
    hidden, heads, head = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
    shapes: Shapes = {
        "conv1d.weight": (convolved, 1, config["linear_conv_kernel_dim"]),
        "dt_bias": (heads,),
        "A_log": (heads,),
        "norm.weight": (head,),
        "out_proj.weight": (hidden, heads * head),
        "in_proj_qkv.weight": (convolved, hidden),
        "in_proj_z.weight": (heads * head, hidden),
        "in_proj_b.weight": (heads, hidden),
        "in_proj_a.weight": (heads, hidden),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def _tower_weights(config: Config) -> int:
    if "vision_config" not in config:
        return 0
    tower = config["vision_config"]
    width, inner = tower["hidden_size"], tower["intermediate_size"]
    patch = tower["in_channels"] * tower["temporal_patch_size"] * tower["patch_size"] ** 2
    block = 4 * width + 4 * width * (width + 1) + inner * (width + 1) + width * (inner + 1)
    merged = width * tower["spatial_merge_size"] ** 2
    merger = 2 * width + (merged + tower["out_hidden_size"]) * (merged + 1)
    return width * (patch + 1 + tower["num_position_embeddings"]) + tower["depth"] * block + merger


def _nested_tags(text: str) -> Iterator[Call]:
    """Also Qwen3-Coder's."""
    return untyped_calls(text, r"<function=([\w.-]+)>", r"<parameter=(.*?)>\n?(.*?)\n?</parameter>")


FAMILY = Family(
    model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    layer_shapes=_layer,
    tower_weights=_tower_weights,
    trained_part="text",
    served_as=("model.", "model.language_model."),
    call_syntaxes=(_nested_tags,),
    twin_markers=QWEN_MARKERS._replace(name="qwen35"),
    twin_extras=("mtp.fc.weight",),
    # Its norms add one to their weights. With that bias, a recurrent state lasts for tens of tokens.
    twin_centres={r"(layernorm|[qk]_norm|model\.norm)\.weight$": 0.0, r"dt_bias$": -3.0},
    has_prediction_layer=True,
)
