"""GLM-4.7, and GLM-4.7-Flash with its latent attention."""

from collections.abc import Iterator

from . import Family, Markers
from .calls import Call, untyped_calls
from .layers import QKV, Config, Shapes, deepseek_mlp, grouped_attention, latent_attention, sigmoid_routing


def _layer(config: Config, number: int) -> Shapes:
    if config["model_type"] == "glm4_moe_lite":
        return latent_attention(config) | deepseek_mlp(config, number)
    attention = grouped_attention(config, QKV if config.get("attention_bias") else (), bool(config.get("use_qk_norm")))
    return attention | deepseek_mlp(config, number)


def _keys_and_values(text: str) -> Iterator[Call]:
    argument = r"<arg_key>(.*?)(?:</arg_key>\s*)?<arg_value>(.*?)(?:</arg_value>|(?=<arg_key>)|\Z)"
    return untyped_calls(text, r"([\w.-]+)", argument)


FAMILY = Family(
    model_types=("glm4_moe", "glm4_moe_lite"),
    layer_shapes=_layer,
    call_syntaxes=(_keys_and_values,),
    twin_markers=Markers(
        "glm",
        special="<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        plain="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> "
        "<arg_key> <arg_value> /nothink",
        stops="<|endoftext|> <|user|> <|observation|>",
    ),
    gguf_config=sigmoid_routing,
    has_prediction_layer=True,
)
