"""Finds the parts of a model that have a faster kernel, checks each kind once, and swaps them in for a step."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...console import warn
from ...families.hub import INT4_GROUP
from ...patching import Patch
from ...planner.memory import MOST_PADDED_TOKENS, Layout, kernels_for
from ...settings.schema import Settings
from .. import attention, quantization, recurrence
from ..device import Compute, Product, multiply
from ..experts import ExpertGroup
from ..log_probs import softmax_with_log_sums
from ..recurrence import FlaDeltaRule
from ..skeleton import decoder_layers
from . import few_rows, flex, onednn
from .checks import Checker, head_sizes, why_no_block_kernel, why_no_fla, why_no_flex
from .cuda_attention import EfficientKernel, FlashKernel
from .fused import Pointwise, Shared, Siblings, gated_mlp, is_frozen_linear

_ROWS = 24
_COMPILED, _PLAIN, _EITHER = (True,), (False,), (True, False)
_READING_ONE_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_OF_A_PLAIN_MLP = {"training", "config", "hidden_size", "intermediate_size", "layer_idx"}


class Kernels:
    """`in_use` names each kernel that passed its check, and says whether it is compiled."""

    def __init__(self, model: PreTrainedModel, settings: Settings, compute: Compute, layout: Layout) -> None:
        self._model, self._settings, self._compute, self._layout = model, settings, compute, layout
        self._level, self._checker = kernels_for(settings, compute.device.type), Checker(compute)
        self._verdicts: dict[object, Pointwise | None] = {}
        self._swaps: list[Patch] = []
        self.in_use: dict[str, bool] = {}
        self._failed: dict[tuple[bool, str], list[str]] = {}  # names, by whether compiled and by the reason
        self.softmax: Callable[..., Any] = softmax_with_log_sums
        self.product: Product = multiply
        self._has_flex = False
        self._few_rows = cache(partial(few_rows.swaps, model))
        if layout.packing == "tree" and compute.device.type == "cuda" and settings.use_flash_attention:
            self._swap_block_attention()
        if layout.packing == "tree" and compute.device.type == "cuda":
            self._swap_delta_rule()
        if self._level == "stock" or layout.packing != "tree":
            return
        was_training = model.training
        model.eval()
        self._try_onednn()
        inside = list(decoder_layers(model).modules())
        for module in model.get_decoder().modules():
            self._swap_norm(module)
        for module in inside:
            self._swap_mlp(module)
            self._swap_attention_projections(module)
        self._swap_rotation(inside)
        if self._level == "compiled":
            self._swap_loss()
            self._swap_experts([module for module in inside if isinstance(module, ExpertGroup)])
            self._swap_int4(inside)
            self._try_flex()
        model.train(was_training)
        for failure in self.failures:
            warn(f"{failure}. Slower, exact code is used instead.")

    @property
    def failures(self) -> list[str]:
        return [
            f"The {'compiled' if compiles else 'fused'} {', '.join(dict.fromkeys(names))} cannot be used ({reason})"
            for (compiles, reason), names in self._failed.items()
        ]

    def patches(self, pack_tokens: int, learns: bool) -> list[Patch]:
        """What puts the kernels in place. It must cover the backward pass, in which checkpointed layers run again."""
        can_differentiate_flex = self._compute.device.type == "cuda"
        if self._has_flex and (can_differentiate_flex or not learns):
            return [*self._swaps, (attention, "attend", partial(flex.attend, min(pack_tokens, MOST_PADDED_TOKENS)))]
        return self._swaps

    def patches_for_sampling(self, tokens: int, is_adapted: bool) -> list[Patch]:
        """For a pass of the sampler with so many tokens. Unless it `is_adapted`, an adapter is known to add nothing."""
        is_on_a_cpu = self._compute.device.type == "cpu" and self._compute.precision == "fp32"
        suits_few_rows = is_on_a_cpu and self._level != "stock" and not self._layout.parallelism.splits_weights
        if suits_few_rows and tokens <= few_rows.MOST_ROWS:
            return self._few_rows(is_adapted) or self._swaps
        return self._swaps

    def _checked(
        self, name: str, kind: object, why_not: Callable[[Pointwise], str | None], forms: Sequence[bool] = _EITHER
    ) -> Pointwise | None:
        """Returns the first of the kernel's forms that passes, if any does. Each kind of layer is checked once."""
        if (name, kind) in self._verdicts:
            return self._verdicts[name, kind]
        self._verdicts[name, kind] = None
        for compiles in forms:
            if compiles and self._level != "compiled":
                continue
            if reason := why_not(Pointwise(compiles)):
                self._failed.setdefault((compiles, reason), []).append(name)
                continue
            self._verdicts[name, kind] = Pointwise(compiles)
            self.in_use[name] = compiles
            break
        return self._verdicts[name, kind]

    def _try_onednn(self) -> None:
        def why_not(_: Pointwise) -> str | None:
            first, second, total = (self._checker.random(*shape) for shape in ((512, 192), (192, 128), (512, 128)))
            cases = [(first, second), (first.T, total), (total, second.T)]
            return self._checker.why_different(
                lambda: [onednn.product(first, second, total.clone()), *(onednn.product(*case) for case in cases)],
                lambda: [first @ second + total, *(multiply(*case) for case in cases)],
                [],
            )

        if self._settings.use_lora and onednn.is_faster(self._compute):
            onednn.limit_caches()
            if self._checked("matrix product", None, why_not, forms=_PLAIN):
                self.product = onednn.product

    def _swap_norm(self, module: Any) -> None:
        name = type(module).__name__
        epsilon = getattr(module, "eps" if name.startswith("Qwen3_5") else "variance_epsilon", None)
        if not name.endswith("RMSNorm") or epsilon is None:
            return
        if getattr(module, "weight", None) is None or set(dict(module.named_parameters())) != {"weight"}:
            return
        shape = tuple(getattr(module.weight, "ds_shape", module.weight.shape))
        if len(shape) != 1 or not _takes_one_input(module):
            return

        def why_not(kernels: Pointwise) -> str | None:
            twin = type(module)(*shape, epsilon)  # the real one's weight may be sharded
            twin.weight = nn.Parameter(self._checker.random(*shape, dtype=module.weight.dtype))
            inputs = self._checker.random(1, _ROWS, *shape, dtype=module.weight.dtype)
            return self._checker.why_different(
                partial(kernels.norm, twin, inputs), partial(twin, inputs), [inputs, twin.weight]
            )

        if kernels := self._checked("norm", (type(module), shape), why_not):
            self._swaps.append((module, "forward", partial(kernels.norm, module)))

    def _swap_mlp(self, module: Any) -> None:
        # A value of its own, such as a limit, could change large activations alone, which the check would not see.
        values = {name for name in vars(module) if not name.startswith("_")}
        is_plain = dict(module.named_children()).keys() == _GATED_MLP and values <= _OF_A_PLAIN_MLP
        if not (is_plain and _takes_one_input(module) and "silu" in type(module.act_fn).__name__.lower()):
            return
        entry, exit = (self._siblings(module, names) for names in (("gate_proj", "up_proj"), ("down_proj",)))
        if entry and exit:
            kind = type(module), _kind(entry), _kind(exit)
            if kernels := self._checked(
                "MLP", kind, lambda k: self._why_not_layers(partial(gated_mlp, entry, exit, k), module, entry, exit)
            ):
                self._swaps.append((module, "forward", partial(gated_mlp, entry, exit, kernels)))
            return

        def why_not(kernels: Pointwise) -> str | None:
            twin = nn.Module()
            gate, up = (self._checker.random(1, _ROWS, module.up_proj.out_features) for _ in range(2))
            vars(twin).update(gate_proj=lambda _: gate, up_proj=lambda _: up, down_proj=torch.neg, act_fn=module.act_fn)
            return self._checker.why_different(
                partial(_gated, twin, kernels, gate), partial(type(module).forward, twin, gate), [gate, up]
            )

        if kernels := self._checked("SwiGLU", (type(module), module.up_proj.out_features), why_not):
            self._swaps.append((module, "forward", partial(_gated, module, kernels)))

    def _swap_attention_projections(self, module: Any) -> None:
        if not (hasattr(module, "o_proj") or hasattr(module, "in_proj_qkv")):
            return

        def why_not(siblings: Siblings, _: Pointwise) -> str | None:
            return self._why_not_layers(siblings, lambda rows: [layer(rows) for layer in siblings.layers], siblings)

        left = dict(module.named_children())
        for names in (*_READING_ONE_INPUT, *((name,) for name in left)):
            siblings = self._siblings(module, names) if left.keys() >= set(names) else None
            if siblings is None or not siblings.factors:
                continue
            if self._checked("adapter", _kind(siblings), partial(why_not, siblings), forms=_PLAIN):
                shared = Shared(siblings)
                self._swaps += [(left.pop(name), "forward", partial(shared.call, n)) for n, name in enumerate(names)]

    def _siblings(self, module: Any, names: Sequence[str]) -> Siblings | None:
        """Sharded weights are gathered by hooks on each layer's own call, so those layers cannot be joined."""
        layers = [getattr(module, name) for name in names]
        if self._layout.parallelism.splits_weights or not all(map(is_frozen_linear, layers)):
            return None
        return Siblings(layers, self._settings.lora_dropout, self.product)

    def _why_not_layers(
        self, fast: Callable[[Tensor], Any], stock: Callable[[Tensor], Any], *parts: Siblings
    ) -> str | None:
        first, factors = parts[0].layers[0], [factor for part in parts for factor in part.factors]
        inputs = self._checker.random(1, _ROWS, first.in_features, device=next(first.parameters()).device)
        values = [factor.data for factor in factors]
        try:
            for factor in factors:  # a new adapter's second factors are zero, which would hide half of the sums
                factor.data = (
                    0.05 * self._checker.random(*factor.shape, dtype=factor.dtype, device=factor.device).detach()
                )
            return self._checker.why_different(partial(fast, inputs), partial(stock, inputs), [inputs, *factors])
        finally:
            for factor, value in zip(factors, values, strict=True):
                factor.data = value

    def _swap_rotation(self, modules: list[Any]) -> None:
        config = self._model.config.get_text_config()
        for kind, width in {type(module): module.head_dim for module in modules if hasattr(module, "head_dim")}.items():
            source = sys.modules[kind.__module__]
            stock = getattr(source, "apply_rotary_pos_emb", None)
            if stock is None or hasattr(config, "kv_lora_rank"):
                continue

            def why_not(kernels: Pointwise, stock: Any = stock, width: int = width) -> str | None:
                heads = head_sizes(config)[:2]
                pair = [self._checker.random(1, _ROWS, count, width) for count in heads]
                angles = self._checker.random(1, _ROWS, width // 2).detach().repeat(1, 1, 2)
                arguments = [*(each.transpose(1, 2) for each in pair), angles.cos(), angles.sin()]
                return self._checker.why_different(
                    partial(kernels.rotate, stock, *arguments), partial(stock, *arguments), pair
                )

            if kernels := self._checked("rotary embedding", kind, why_not):
                self._swaps.append((source, "apply_rotary_pos_emb", partial(kernels.rotate, stock)))

    def _swap_loss(self) -> None:
        def why_not(kernels: Pointwise) -> str | None:
            logits = 3 * self._checker.random(_ROWS, self._model.config.get_text_config().vocab_size).detach()
            return self._checker.why_different(
                lambda: kernels.run(softmax_with_log_sums, logits.clone()),
                lambda: softmax_with_log_sums(logits.clone()),
                [],
            )

        if kernels := self._checked("loss", None, why_not, forms=_COMPILED):
            self.softmax = partial(kernels.run, softmax_with_log_sums)

    def _swap_experts(self, groups: list[ExpertGroup]) -> None:
        def why_not(shape: tuple[int, ...], _: Pointwise) -> str | None:
            matrices, counts = self._checker.random(3, *shape).detach(), [5, 0, _ROWS - 5]
            rows = [self._checker.random(_ROWS, width).detach() for width in shape[::-1]]
            sides = list(zip(rows, (matrices.mT, matrices), strict=True))
            return self._checker.why_different(
                lambda: [ExpertGroup.grouped_product(own, stack, counts) for own, stack in sides],
                lambda: [
                    torch.cat([a @ b for a, b in zip(own.split(counts), stack, strict=True)]) for own, stack in sides
                ],
                [],
            )

        if not self._has_grouped_kernel():
            return
        for group in groups:
            shape = group.codec.shape[1:]
            if self._checked("product of experts", shape, partial(why_not, shape), forms=_COMPILED):
                self._swaps.append((group, "multiply", group.multiply_at_once))

    def _swap_int4(self, modules: list[Any]) -> None:
        def why_not(codec: quantization.Int4, kernels: Pointwise) -> str | None:
            codes = (40 * self._checker.random(_ROWS, codec.shape[-1] // 2).abs()).to(torch.uint8)
            scales = self._checker.random(_ROWS, codec.shape[-1] // INT4_GROUP, dtype=codec.scale_dtype).detach()
            stock = partial(quantization.int4_values, codes, scales)
            return self._checker.why_different(partial(kernels.run, quantization.int4_values, codes, scales), stock, [])

        codecs = {module.codec for module in modules if isinstance(getattr(module, "codec", None), quantization.Int4)}
        verdicts = [self._checked("INT4", each.shape[-1], partial(why_not, each), forms=_COMPILED) for each in codecs]
        if verdicts and all(verdicts):
            self._swaps.append((quantization, "int4_values", partial(Pointwise(True).run, quantization.int4_values)))

    def _has_grouped_kernel(self) -> bool:
        """On other cards, and in other precisions, torch loops over the experts and waits for the card each time."""
        if self._compute.device.type != "cuda":
            return True
        cards = {parameter.device for parameter in self._model.parameters() if parameter.is_cuda}
        generations = {torch.cuda.get_device_capability(card)[0] for card in cards | {self._compute.device}}
        return self._compute.precision == "bf16" and generations <= {9, 10}

    def _swap_block_attention(self) -> None:
        sizes = head_sizes(self._model.config.get_text_config())
        has_flash = self._compute.precision != "fp32" and torch.cuda.get_device_capability(self._compute.device)[0] >= 8
        kernels = {"flash attention": FlashKernel(), "efficient attention": EfficientKernel()}
        if not has_flash:
            del kernels["flash attention"]
        for name, kernel in kernels.items():
            if self._checked(name, None, partial(why_no_block_kernel, self._compute, sizes, kernel), forms=_PLAIN):
                self._swaps.append((attention, "on_cuda", kernel))
                return

    def _swap_delta_rule(self) -> None:
        """Its products are never wider than TF32, so fp32 keeps the plain code."""
        layers = recurrence.recurrent_layers(self._model) if self._compute.precision != "fp32" else []
        if layers and self._checked("delta rule", None, partial(why_no_fla, self._compute, layers[0]), forms=_PLAIN):
            self._swaps.append((recurrence, "on_cuda", FlaDeltaRule()))

    def _try_flex(self) -> None:
        if not self._settings.use_flash_attention:
            return
        config = self._model.config.get_text_config()
        sizes, window = head_sizes(config), getattr(config, "sliding_window", None)

        def why_not(_: Pointwise) -> str | None:
            return why_no_flex(self._compute, sizes, window, min(self._layout.pack_tokens, MOST_PADDED_TOKENS))

        self._has_flex = bool(self._checked("attention", None, why_not, forms=_COMPILED))


def _takes_one_input(module: Any) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _gated(module: Any, kernels: Pointwise, inputs: Tensor) -> Tensor:
    return module.down_proj(kernels.gate(module.gate_proj(inputs), module.up_proj(inputs)))


def _kind(siblings: Siblings) -> object:
    return tuple((type(layer), layer.in_features, layer.out_features) for layer in siblings.layers)
