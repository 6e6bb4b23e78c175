"""A model's shapes, as far as memory and time depend on them: from its family's file, or from the meta device."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from ..errors import UserError
from ..families import family_of
from ..families.hub import INT4_GROUP, has_int4_experts, quantization_configs
from ..families.layers import Config, Shapes

EXPERTS_PER_GROUP, WEIGHTS_PER_GROUP = 16, 2**27
INT4_BYTES = 0.5 + 2 / INT4_GROUP

_MLP = re.compile(r"mlp|feed_forward|ffn|moe|expert|\bfc\d")
_ROUTING = re.compile(r"\.(gate|router|shared_expert_gate)$|\.router\.|\.experts\.")


class Projection(NamedTuple):
    """A linear layer's widths."""

    inputs: int
    outputs: int

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


class Experts(NamedTuple):
    """A layer's routed experts, of which each token takes `chosen`."""

    path: str
    total: int
    chosen: int
    gate_up: Projection
    down: Projection

    @property
    def size(self) -> int:
        return self.total * (self.gate_up.size + self.down.size)


@dataclass(frozen=True)
class Layer:
    """One decoder layer. Its widths are for each token."""

    projections: dict[str, Projection]  # by module path, without routers
    other_weights: int  # norms, biases, routers, and whatever else is never quantized
    normed_width: int  # of all that passes through a norm
    attended_width: int  # of the queries, keys and values
    experts: Experts | None = None
    query_width: int = 0
    recurrent_width: int = 0  # of the values, in a layer that has a state in place of attention
    state_size: int = 0  # the numbers in that state

    @cached_property
    def dense_weights(self) -> int:
        return sum(projection.size for projection in self.projections.values())

    @cached_property
    def cached_width(self) -> int:
        """The numbers that a sampler keeps for each token. Latent attention keeps its latent alone."""
        latent = (each.outputs for path, each in self.projections.items() if path.endswith("kv_a_proj_with_mqa"))
        return 0 if self.recurrent_width else next(latent, self.attended_width - self.query_width)

    @cached_property
    def quantizable(self) -> int:
        return self.dense_weights + (self.experts.size if self.experts else 0)

    @cached_property
    def expert_groups(self) -> list[int]:
        """The weights in each."""
        shapes, total = ((self.experts.gate_up, self.experts.down), self.experts.total) if self.experts else ((), 0)
        return [
            min(group_size(shape), total - start) * shape.size
            for shape in shapes
            for start in range(0, total, group_size(shape))
        ]


@dataclass(frozen=True)
class Architecture:
    """A whole model. Its sizes count weights, not bytes."""

    hidden: int
    vocabulary: int
    layers: list[Layer] = field(repr=False)
    outer_weights: int  # the embedding, the last norm and the head
    tower_weights: int = 0
    stored_bytes_per_weight: int = 2  # of the projections, in the checkpoint
    has_int4_experts: bool = False

    @cached_property
    def quantizable(self) -> int:
        return sum(layer.quantizable for layer in self.layers)

    @cached_property
    def routed(self) -> list[Experts]:
        """Of the layers that have routed experts."""
        return [layer.experts for layer in self.layers if layer.experts]

    @cached_property
    def routed_weights(self) -> int:
        return sum(experts.size for experts in self.routed)

    @cached_property
    def text_parameters(self) -> int:
        return self.outer_weights + self.quantizable + sum(layer.other_weights for layer in self.layers)

    @cached_property
    def total_parameters(self) -> int:
        return self.text_parameters + self.tower_weights

    @cached_property
    def active_parameters(self) -> int:
        """All but the experts to which a token is not routed."""
        idle = (e.size - e.size * e.chosen // e.total for e in self.routed)
        return self.total_parameters - sum(idle)

    @cached_property
    def stored_bytes(self) -> int:
        if self.has_int4_experts:
            return int(self.routed_weights * INT4_BYTES) + 2 * (self.total_parameters - self.routed_weights)
        others = self.total_parameters - self.quantizable
        return self.quantizable * self.stored_bytes_per_weight + others * max(self.stored_bytes_per_weight, 2)

    @cached_property
    def largest_matrix(self) -> int:
        """The most weights that are dequantized at once: a projection's, or those of a group of experts."""
        dense = (projection.size for layer in self.layers for projection in layer.projections.values())
        return max(self.largest_group, max(dense, default=0))

    @cached_property
    def largest_group(self) -> int:
        return max((size for layer in self.layers for size in layer.expert_groups), default=0)

    @cached_property
    def largest_layer(self) -> int:
        return max((layer.quantizable for layer in self.layers), default=0)

    def lora_targets(self, wanted: Sequence[str]) -> list[str]:
        paths = [path for layer in self.layers for path in layer.projections]
        return select_targets(wanted, paths, [experts.path for experts in self.routed])

    def lora_target_names(self, wanted: Sequence[str]) -> list[str]:
        """Without their paths, for a library that takes only those."""
        return sorted({path.rpartition(".")[2] for path in self.lora_targets(wanted)})


@cache
def is_mlp(path: str) -> bool:
    """Whether a projection belongs to the MLP, and not to attention."""
    return bool(_MLP.search(path))


def group_size(projection: Projection) -> int:
    """How many experts are stored, gathered and dequantized together.

    It is a power of two. In groups of nine, Kimi's shards would just pass one, and take twice their size when pinned.
    """
    most = max(min(EXPERTS_PER_GROUP, WEIGHTS_PER_GROUP // projection.size), 1)
    return 1 << (most.bit_length() - 1)


def select_targets(wanted: Sequence[str], paths: Sequence[str], expert_paths: Sequence[str]) -> list[str]:
    """Full module paths. Short names would also match towers and fused experts, which PEFT then adapts."""
    groups = {
        "attention": [path for path in paths if not is_mlp(path)],
        "mlp": [path for path in paths if is_mlp(path)],
        "experts": list(expert_paths),
        "all-linear": list(paths),
    }
    found: set[str] = set()
    for target in wanted:
        matches = groups[target] if target in groups else [path for path in paths if f".{path}".endswith(f".{target}")]
        is_absent_half = target in ("attention", "mlp") and {"attention", "mlp"} <= set(wanted) and paths
        if not matches and not is_absent_half:
            names = [group for group in ("attention", "mlp", "experts") if groups[group]]
            names += dict.fromkeys(path.rpartition(".")[2] for path in paths)
            remedy = "Repeat --lora-targets for each." if "," in target else f"Choose from: {', '.join(names)}."
            raise UserError(f"The LoRA target {target!r} matches no layer. {remedy}")
        found.update(matches)
    return [path for path in (*paths, *expert_paths) if path in found]


def architecture_of(config: Config) -> Architecture | None:
    """From config.json alone. None for another family, for uncounted towers, or where a size is left to a default."""
    family = family_of(config["model_type"])
    try:
        whole = family.trained_config(config)
        text, path, towers = whole, "model.layers", family.tower_weights(config) if family.tower_weights else 0
        if "text_config" in whole:
            text, path, towers = whole["text_config"], family.layers_inside_towers, config["tower_weights"]
        layer_shapes = family_of(text["model_type"]).layer_shapes
        if layer_shapes is None:
            return None
        hidden, vocabulary = text["hidden_size"], text["vocab_size"]
        norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layers = [
            layer_of(f"{path}.{number}", layer_shapes(text, number) | norms, hidden, text.get("num_experts_per_tok"))
            for number in range(text["num_hidden_layers"])
        ]
        outer = hidden + hidden * vocabulary * (1 if whole["tie_word_embeddings"] else 2)
    except (KeyError, TypeError, ZeroDivisionError):
        return None
    return Architecture(
        hidden, vocabulary, layers, outer, towers, stored_bytes_per_weight(config), has_int4_experts(config)
    )


def stored_bytes_per_weight(config: Config) -> int:
    """Of the projections, in the checkpoint."""
    if any(quantization_configs(config)) and not has_int4_experts(config):
        return 1
    return 4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2


def is_routing(path: str) -> bool:
    """Whether a module is a router, or a routed expert."""
    return bool(_ROUTING.search(path))


def layer_of(path: str, shapes: Shapes, hidden: int, chosen_experts: int | None) -> Layer:
    """Weights are counted exactly. Activations of an attention with unusual names are taken to be Llama's."""
    projections, experts = {}, None
    for name, shape in shapes.items():
        module, _, leaf = f"{path}.{name}".rpartition(".")
        if leaf == "weight" and len(shape) == 2 and not is_routing(module):
            projections[module] = Projection(shape[1], shape[0])
        elif leaf == "gate_up_proj" and shapes.get(name.replace("gate_up", "down")) == (
            shape[0],
            hidden,
            shape[1] // 2,
        ):
            experts = Experts(
                module, shape[0], chosen_experts or 1, Projection(hidden, shape[1]), Projection(shape[1] // 2, hidden)
            )

    outputs = Counter({module.rpartition(".")[2]: matrix.outputs for module, matrix in projections.items()})
    queries, normed = outputs["q_proj"] + outputs["q_b_proj"], 2 * hidden + outputs["q_a_proj"]
    other = sum(map(math.prod, shapes.values())) - Layer(projections, 0, 0, 0, experts).quantizable
    if outputs["in_proj_qkv"]:
        values, heads = outputs["in_proj_z"], outputs["in_proj_a"]
        state = values * values // max(heads, 1)  # the registry's keys are as wide as its values
        return Layer(projections, other, normed, 0, experts, recurrent_width=values, state_size=state)
    if outputs["kv_b_proj"]:  # the values are a view, which keeps all of its output alive
        attended = 2 * queries + outputs["kv_b_proj"]
        normed += next(matrix.inputs for module, matrix in projections.items() if module.endswith("kv_b_proj"))
    else:
        if shapes.get("self_attn.o_proj.weight") == (hidden, queries / 2):  # the other half gates the output
            queries, normed = queries // 2, normed + queries
        attended = queries + outputs["k_proj"] + outputs["v_proj"] or 3 * hidden
        normed += queries + outputs["k_proj"] if "self_attn.q_norm.weight" in shapes else 0
    return Layer(projections, other, normed, attended, experts, queries or hidden)
