"""Kimi K2, which has DeepSeek-V3's architecture. From K2.5 on, it stands behind a vision tower."""

import json
import re
from collections.abc import Iterator

from . import Family, Markers
from .calls import Call, as_call, blocks_between
from .layers import deepseek_mlp, latent_attention, sigmoid_routing


def _calls(text: str) -> Iterator[Call]:
    for block in blocks_between(text, "<|tool_call_begin|>", "<|tool_call_end|>"):
        call_id, _, arguments = block.partition("<|tool_call_argument_begin|>")
        yield as_call({"name": re.sub(r"^functions\.|:\d+$", "", call_id.strip()), "arguments": json.loads(arguments)})


FAMILY = Family(
    model_types=("kimi_k2", "kimi_k25", "deepseek_v3"),
    layer_shapes=lambda config, number: latent_attention(config) | deepseek_mlp(config, number),
    layers_inside_towers="model.language_model.layers",
    # Under its own type, transformers would leave the experts random. Its own code no longer imports.
    loads_as={"kimi_k2": "deepseek_v3", "kimi_k25": "kimi_k25"},
    call_syntaxes=(_calls,),
    twin_markers=Markers(
        "kimi",
        special="[EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        plain="<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|> <think> </think>",
        stops="<|im_end|>",
    ),
    twin_names={
        "language_model.model.blocks.": "language_model.model.layers.",
        "model.mm_projector.": "mm_projector.",
        "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
    },
    gguf_config=sigmoid_routing,
)
