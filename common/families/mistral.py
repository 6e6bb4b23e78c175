"""Mistral and Devstral. The small Devstral has a vision tower."""

import json
from collections.abc import Iterator

from . import Family, Markers
from .calls import Call, as_call, bare_json
from .layers import Config, Shapes, gated_mlp, grouped_attention


def _layer(config: Config, number: int) -> Shapes:
    if config["model_type"] == "ministral3" and "head_dim" not in config:
        raise KeyError("head_dim")  # its default is not the usual quotient
    return grouped_attention(config) | gated_mlp(config)


def _calls(text: str) -> Iterator[Call]:
    for block in text.split("[TOOL_CALLS]")[1:]:
        name, has_marker, arguments = block.partition("[ARGS]")
        if has_marker:
            yield as_call({"name": name.partition("[CALL_ID]")[0], "arguments": json.loads(arguments)})
        else:
            yield from bare_json(block)


FAMILY = Family(
    model_types=("mistral", "ministral3", "mistral3"),
    layer_shapes=_layer,
    layers_inside_towers="model.language_model.layers",
    call_syntaxes=(_calls,),
    twin_markers=Markers(
        "mistral",
        special="</s> <s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
        "[TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT]",
        plain="",
        stops="</s>",
    ),
)
