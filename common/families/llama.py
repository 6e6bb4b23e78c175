"""Llama, and the many models that have its architecture."""

from . import Family
from .calls import bare_json
from .layers import QKV, Config, Shapes, gated_mlp, grouped_attention


def _layer(config: Config, number: int) -> Shapes:
    return grouped_attention(config, (*QKV, "o_proj") if config.get("attention_bias") else ()) | gated_mlp(config)


FAMILY = Family(model_types=("llama",), layer_shapes=_layer, call_syntaxes=(bare_json,))
