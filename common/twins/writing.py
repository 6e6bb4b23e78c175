"""Writes a twin as its real model is stored: the same tensor names, in several shards, with the same FP8 scales."""

import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import pad
from transformers.core_model_loading import revert_weight_conversion

from .. import hub
from ..modeling.skeleton import build_skeleton
from ..registry import get_model_config
from .tokenizers import FAMILIES, family_and_template, make_tokenizer

_SHARDS = 3
_FP8_MAX = 448.0
_TEXT_PROJECTION = re.compile(r"(^|language_model\.)model\.layers\.\d+\..*_proj(_with_mqa)?\.weight$")


def write_twin(model_key: str, fields: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True)
    family, template = family_and_template(get_model_config(model_key).hf_id)
    is_omni = "thinker_config" in fields
    tokenizer = make_tokenizer(family, None if is_omni else template)
    tokenizer.save_pretrained(folder)
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": None}
    config = (
        {**fields, **ids} if "text_config" not in fields else {**fields, "text_config": fields["text_config"] | ids}
    )
    stops = tokenizer.convert_tokens_to_ids(FAMILIES[family].stops.split())
    files = {"config.json": config, "generation_config.json": {"eos_token_id": stops}}
    if is_omni:
        files["chat_template.json"] = {"chat_template": template}
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, indent=2))
    _write_shards(_stored_shapes(folder, fields), fields.get("quantization_config"), folder)


def _stored_shapes(folder: Path, fields: Mapping[str, Any]) -> dict[str, torch.Size]:
    config = hub.load_config(str(folder), trust_remote_code=False)
    model = build_skeleton(config, torch.bfloat16)
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    shapes = {name: tensor.shape for name, tensor in revert_weight_conversion(model, tensors).items()}
    if "thinker_config" in fields:
        spoken = dict.fromkeys(("talker.codec_head.weight", "code2wav.code_embedding.weight"), torch.Size((8, 8)))
        return {f"thinker.{name}": shape for name, shape in shapes.items()} | spoken
    if fields.get("num_nextn_predict_layers"):
        count, hidden = config.num_hidden_layers, config.hidden_size
        last, extra = f"model.layers.{count - 1}.", f"model.layers.{count}."
        shapes |= {name.replace(last, extra): shape for name, shape in shapes.items() if name.startswith(last)}
        shapes[f"{extra}eh_proj.weight"] = torch.Size((hidden, 2 * hidden))
        shapes |= dict.fromkeys((f"{extra}{name}.weight" for name in ("enorm", "hnorm")), torch.Size((hidden,)))
    return shapes


def _write_shards(shapes: Mapping[str, torch.Size], fp8: Mapping[str, Any] | None, folder: Path) -> None:
    """Shards are cut by size alone, so the experts of one layer can lie in two."""
    total = sum(map(math.prod, shapes.values()))
    count = max(_SHARDS, total // 2**27)
    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    number, done = 1, 0
    for position, (name, shape) in enumerate(shapes.items(), 1):
        shard |= dict(_stored_tensors(name, shape, fp8))
        done += math.prod(shape)
        if (done * count >= total * number and number < count) or position == len(shapes):
            file = f"model-{number:05}-of-{count:05}.safetensors"
            save_file(shard, folder / file, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            shard, number = {}, number + 1
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _stored_tensors(name: str, shape: torch.Size, fp8: Mapping[str, Any] | None) -> Iterator[tuple[str, Tensor]]:
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        values /= math.sqrt(math.prod(shape[1:]))
    else:
        values = 0.1 * values + name.endswith("weight")  # norms lie around one, biases around zero
    if not (fp8 and _TEXT_PROJECTION.search(name)):
        yield name, values if name.endswith("e_score_correction_bias") else values.bfloat16()
        return
    rows, columns = fp8["weight_block_size"] or shape
    blocks = (
        pad(values, (0, -shape[1] % columns, 0, -shape[0] % rows)).unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    )
    scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / _FP8_MAX
    codes = (blocks / scales).flatten(2).flatten(0, 1)[: shape[0], : shape[1]]
    yield name, codes.to(torch.float8_e4m3fn).contiguous()
    yield f"{name}_scale_inv", scales[:, 0, :, 0].contiguous() if fp8["weight_block_size"] else scales.reshape(())
    if fp8["activation_scheme"] == "static":
        yield name.removesuffix("weight") + "activation_scale", torch.tensor(1.0)
