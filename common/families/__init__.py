"""Model families. Each has one file here, which lists all that is special about it in a `Family` named FAMILY.

layers.py and calls.py have the parts that families share, and hub.py loads any model's config and tokenizer.
"""

import importlib
import json
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .calls import Syntax
from .layers import Config, Shapes

_ABSORBED = "kv_b_proj"


class Markers(NamedTuple):
    """Of a twin's tokenizer, apart by spaces. Its template is data/twin_templates/NAME.jinja."""

    name: str
    special: str  # the first is EOS
    plain: str  # added tokens that are not flagged as special
    stops: str


@dataclass(frozen=True)
class Family:
    """The defaults suit any model that transformers loads as a causal language model."""

    model_types: tuple[str, ...] = ()  # as in config.json, and in its parts
    # For the planner, which else builds the model on the meta device to learn its shapes.
    layer_shapes: Callable[[Config, int], Shapes] | None = None  # of the layer with that number
    layers_inside_towers: str = "model.layers"  # their path, where the model has towers
    tower_weights: Callable[[Config], int] | None = None  # of a whole config, where they lie outside the trained part
    # For loading.
    loads_as: Mapping[str, str] = field(default_factory=dict)  # another model_type, in place of the stored one
    model_class: str | None = None  # in transformers, where no auto class finds it
    trained_part: str | None = None  # it is loaded alone, from the config of that name
    # How its modules' paths begin, and how they do in the whole model, for which adapters are saved.
    served_as: tuple[str, str] = ("", "")
    unused_tensors: tuple[str, ...] = ()  # patterns of stored names
    # For chats.
    switches_thinking: bool = True  # whether its servers pass enable_thinking=False
    call_syntaxes: tuple[Syntax, ...] = ()  # how `eval` reads the tool calls in its answers
    twin_markers: Markers | None = None  # needed once the registry has a model of the family
    twin_extras: tuple[str, ...] = ()  # stored tensors that no class here loads
    twin_centres: Mapping[str, float] = field(default_factory=dict)  # of its vectors, by a pattern of their names
    twin_names: Mapping[str, str] = field(default_factory=dict)  # beginnings that transformers would store wrongly
    # For llama.cpp's converter.
    gguf_config: Callable[[Any], dict[str, Any]] | None = None  # from the loaded config, fields that it must be told
    has_prediction_layer: bool = False  # for speculative decoding; it is left out

    def trained_config(self, fields: Config) -> Config:
        return fields.get(f"{self.trained_part}_config", fields)


@cache
def all_families() -> list[Family]:
    """The FAMILY of each file here."""
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [module.FAMILY for module in modules if hasattr(module, "FAMILY")]


def family_of(model_type: str) -> Family:
    """By config.json's model_type. An unknown one gets the defaults."""
    return next((family for family in all_families() if model_type in family.model_types), Family())


def without_part(name: str) -> str:
    """An adapter's key or target, in a form that is the same for a trained part and for the whole model."""
    for trained, served in (family.served_as for family in all_families()):
        name = name.removeprefix(served).replace(f"base_model.model.{served}", f"base_model.model.{trained}", 1)
    return name


def advice_for_targets(paths: Iterable[str]) -> str | None:
    """vLLM folds latent attention's kv_b_proj into other matrices as it loads, before any adapter is added."""
    names = sorted({path.rpartition(".")[2] for path in paths})
    if _ABSORBED not in names:
        return None
    return (
        f"vLLM ignores an adapter on {_ABSORBED}. For vLLM, export the run with --format merged, or train "
        f"with --lora-targets for the other layers only ({', '.join(name for name in names if name != _ABSORBED)})."
    )


def advice_for_adapter(folder: Path) -> str | None:
    """As `advice_for_targets`, for the adapter in a run's folder."""
    config = folder / "adapter_config.json"
    if not config.exists():
        return None
    return advice_for_targets(json.loads(config.read_bytes()).get("target_modules") or ())
