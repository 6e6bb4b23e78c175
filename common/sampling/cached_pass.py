"""One forward pass over the cache: a token from each live leaf, and some parts of prompts.

Keys that several leaves share are read once for all of them. The few others are gathered into a padded batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..dataset.packing import Indices
from ..modeling import recurrence
from ..modeling.attention import CpuKernel, PlainKernel
from ..modeling.device import upload
from ..modeling.kernels.cuda_attention import EfficientKernel, FlashKernel
from ..planner.memory import QUERIES_PER_BLOCK
from .prefix_cache import Node

_KEYS_WORTH_A_KERNEL = {"cpu": 256, "cuda": 8192, "mps": 8192}  # fewer cost less to copy than the call does
_LEAVES_A_BUNDLE = 8
_FIRST_SLOTS, _WIDEST_FLASH_HEAD = 1024, 256
_NONE = np.empty(0, dtype=np.int64)


@dataclass
class Span:
    """Tokens of the pass that follow each other: a leaf's newest, or a part of a prompt."""

    tokens: Indices
    slots: Indices
    path: list[Node]  # what comes before them in the tree
    own_slots: Indices  # of a leaf's earlier tokens, which come after the path
    state: list[Tensor] | None  # of the recurrent layers before it: a window and a state for each
    new_state: list[Tensor] = field(default_factory=list)

    @property
    def start(self) -> int:
        return (self.path[-1].stop if self.path else 0) + len(self.own_slots)

    def earlier_slots(self, window: int | None) -> Indices:
        slots = np.concatenate([*(node.slots for node in self.path), self.own_slots])
        return slots if window is None else slots[max(len(slots) - window + 1, 0) :]


class Buffers:
    """Each attention layer's (slots, 2, heads, width). A latent one has its latent alone, for the key and the value."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._by_layer: dict[nn.Module, Tensor] = {}

    @property
    def bytes_a_token(self) -> int:
        return sum(buffer.nbytes // len(buffer) for buffer in self._by_layer.values())

    def written(self, layer: nn.Module, slots: Tensor, highest: int, rows: Tensor) -> Tensor:
        """The layer's buffer, with these rows in it. It grows to twice what is needed."""
        buffer = self._by_layer.get(layer, rows[:0])
        if highest >= len(buffer):
            larger = rows.new_empty(min(max(2 * highest, _FIRST_SLOTS), self._capacity), *rows.shape[1:])
            larger[: len(buffer)] = buffer
            buffer = self._by_layer[layer] = larger
        return buffer.index_copy_(0, slots, rows)


class _Block(NamedTuple):
    """Some of the pass's tokens, and some of the keys that they see. A masked one has their own, and comes first."""

    rows: slice
    keys: slice | Tensor
    mask: Tensor | None = None  # (batch, 1, queries, keys); each row of a batch has its own keys


class CachedPass:
    """What the model's attention and recurrent layers call, in their order. The leaves' tokens come first."""

    def __init__(self, buffers: Buffers, leaves: list[Span], prompts: list[Span]) -> None:
        """Leaves that share a node must stand next to each other."""
        self._buffers, self._leaves, self._prompts, self._spans = buffers, leaves, prompts, leaves + prompts
        self.input_ids = np.concatenate([span.tokens for span in self._spans])
        self.positions = np.concatenate([span.start + np.arange(len(span.tokens)) for span in self._spans])
        self._slots = np.concatenate([span.slots for span in self._spans])
        self._highest_slot = int(self._slots.max())
        self._prepared: dict[Any, tuple[Tensor, list[_Block]]] = {}  # what one layer works out for all that are alike

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: Any) -> Tensor:
        """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
        scale = query.shape[3] ** -0.5 if scale is None else scale
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        if not hasattr(layer, "expand_kv"):
            return self._attend(layer, query, torch.stack([key, value], dim=1), scale, window)[None]
        # Latent attention. The expansion goes into the queries and the outputs, so that the cache holds only latents.
        with torch.autocast(query.device.type, enabled=False):
            to_keys, to_values = _expansion(layer, key)
            plain, rotated = query.split([to_keys.shape[2], query.shape[2] - to_keys.shape[2]], dim=2)
            absorbed = torch.einsum("thk,lhk->thl", plain.float(), to_keys).to(query.dtype)
            mixed = self._attend(layer, torch.cat([absorbed, rotated], dim=2), key[:, None], scale, window)
            output = torch.einsum("thl,lhv->thv", mixed[..., : len(to_values)].float(), to_values)
        return output.to(query.dtype)[None]

    def convolve(
        self, plain: Callable[..., Tensor], inputs: Tensor, weight: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        """A recurrent layer's convolution, of (1, channels, tokens). Each span goes on from its own window."""
        size, pieces = weight.shape[-1] - 1, []
        for span, own in zip(self._spans, inputs[0].T.split(self._lengths), strict=True):
            window = span.state[len(span.new_state)] if span.state else own.new_zeros(size, own.shape[1])
            pieces.append(torch.cat([window, own]))
            span.new_state.append(pieces[-1][-size:])
        outputs = plain(torch.cat(pieces).T[None], weight, *args, activation=options.get("activation"))[0].T
        return torch.cat([each[size:] for each in outputs.split(list(map(len, pieces)))]).T[None]

    def delta_rule(self, plain: Callable[..., Any], *inputs: Tensor, **options: Any) -> tuple[Tensor, None]:
        """A recurrent layer's rule. Each span goes on from its own state."""
        by_span = (each[0].split(self._lengths) for each in (*inputs, options["g"], options["beta"]))
        segments = list(zip(*by_span, strict=True))
        states = [span.state[len(span.new_state)] if span.state else None for span in self._spans]
        with torch.autocast(inputs[0].device.type, enabled=False):
            results = recurrence.kernel_for(inputs[0]).run(plain, segments, states, options["use_qk_l2norm_in_kernel"])
        for span, (_, state) in zip(self._spans, results, strict=True):
            span.new_state.append(state)
        return torch.cat([output for output, _ in results])[None], None

    @property
    def _lengths(self) -> list[int]:
        return [len(span.tokens) for span in self._spans]

    def _attend(self, layer: nn.Module, query: Tensor, cached: Tensor, scale: float, window: int | None) -> Tensor:
        """`query` and the result are (tokens, heads, width). `cached` holds these tokens' rows of the buffer."""
        query = query.unflatten(1, (cached.shape[2], -1))  # a group's heads become rows, so their keys are read once
        name = window, query.shape[2], query.device, query.dtype
        if name not in self._prepared:
            blocks = [*self._blocks_of_leaves(window, query), *self._blocks_of_prompts(window, query)]
            self._prepared[name] = upload(self._slots, query.device), blocks
        slots, blocks = self._prepared[name]
        buffer = self._buffers.written(layer, slots, self._highest_slot, cached)

        output = query.new_empty(query.shape, dtype=torch.float32)
        log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        with torch.autocast(query.device.type, enabled=False):
            for rows, keys, mask in blocks:
                seen = buffer[keys] if isinstance(keys, slice) else buffer.index_select(0, keys)
                part, part_sums = _attention(query[rows], seen, mask, scale)
                if mask is None:
                    output[rows].lerp_(part.float(), (part_sums - log_sums[rows]).sigmoid_()[..., None])
                    log_sums[rows] = torch.logaddexp(log_sums[rows], part_sums)
                else:
                    output[rows], log_sums[rows] = part, part_sums
        return output.flatten(1, 2).to(query.dtype)

    def _blocks_of_leaves(self, window: int | None, like: Tensor) -> Iterator[_Block]:
        gathered, blocks = [[leaf.slots] for leaf in self._leaves], []
        for rows, slots in self._slots_by_leaves(window).items():
            copies = math.ceil(len(rows) / _LEAVES_A_BUNDLE)
            own_blocks, rest = _unmasked_blocks(slice(rows.start, rows.stop), slots, copies, like.device)
            blocks += own_blocks
            for row in rows:
                gathered[row].append(rest)
        if gathered:
            yield from _bundled_blocks([np.concatenate(each) for each in gathered], like)
        yield from blocks

    def _slots_by_leaves(self, window: int | None) -> dict[range, Indices]:
        """The earlier slots, by the leaves that see them."""
        if window is not None:
            return {range(row, row + 1): leaf.earlier_slots(window) for row, leaf in enumerate(self._leaves)}
        rows_under: dict[Node, range] = {}
        for row, leaf in enumerate(self._leaves):
            for node in leaf.path:
                rows_under[node] = range(rows_under[node].start if node in rows_under else row, row + 1)
        slots = defaultdict(list)
        for node, rows in rows_under.items():
            slots[rows].append(node.slots)
        for row, leaf in enumerate(self._leaves):
            slots[range(row, row + 1)].append(leaf.own_slots)
        return {rows: np.concatenate(each) for rows, each in slots.items()}

    def _blocks_of_prompts(self, window: int | None, like: Tensor) -> Iterator[_Block]:
        start = len(self._leaves)
        for span in self._prompts:
            rows, earlier = slice(start, start + len(span.tokens)), span.earlier_slots(window)
            size = QUERIES_PER_BLOCK[like.device.type]  # a kernel also computes the pairs that its mask hides
            copies = math.ceil(len(span.tokens) / size)
            blocks, rest = _unmasked_blocks(rows, earlier, copies, like.device) if window is None else ([], earlier)
            for first in range(0, len(span.tokens), size):
                keys = np.concatenate([rest, span.slots[: first + size]])
                distances = np.arange(len(rest) + first, len(keys))[:, None] - np.arange(len(keys))
                is_seen = (distances >= 0) & (distances < (window or len(keys)))
                queries = slice(start + first, start + first + len(is_seen))
                yield _Block(queries, upload(keys, like.device), _mask(is_seen[None], like))
            yield from blocks
            start = rows.stop


def _bundled_blocks(keys: list[Indices], like: Tensor) -> Iterator[_Block]:
    """From each leaf's slots. If neighbours see many of the same, as a draft's tokens do, a bundle has one copy."""
    slots = np.concatenate(keys)
    size = _LEAVES_A_BUNDLE if len(slots) >= 2 * len(np.unique(slots)) else 1
    in_full_bundles = len(keys) // size * size
    for rows in (range(in_full_bundles), range(in_full_bundles, len(keys))):
        if not rows:
            continue
        bundles = [keys[first : first + size] for first in rows[::size]]
        unions = [np.unique(np.concatenate(bundle)) for bundle in bundles]
        # The padding is a written slot, since another may hold NaN, which no mask hides.
        padded = np.full((len(unions), max(map(len, unions))), slots[0])
        is_seen = np.zeros((len(unions), len(bundles[0]), padded.shape[1]), dtype=np.bool_)
        for number, (bundle, union) in enumerate(zip(bundles, unions, strict=True)):
            padded[number, : len(union)] = union
            for row, own in enumerate(bundle):
                is_seen[number, row, union.searchsorted(own)] = True
        yield _Block(slice(rows.start, rows.stop), upload(padded.flatten(), like.device), _mask(is_seen, like))


def _unmasked_blocks(rows: slice, slots: Indices, copies: int, device: torch.device) -> tuple[list[_Block], Indices]:
    """Blocks for the keys that all these rows see, and those that are too few for one. Long runs are read in place.

    Masked blocks would gather so many `copies` of the keys that are left.
    """
    least = _KEYS_WORTH_A_KERNEL[device.type]
    blocks = []
    if len(slots) >= least:
        slots = np.sort(slots)
        bounds = np.flatnonzero(np.diff(slots, prepend=-2, append=-2) != 1)
        lengths = np.diff(bounds)
        for first, length in zip(slots[bounds[:-1]][lengths >= least], lengths[lengths >= least], strict=True):
            blocks.append(_Block(rows, slice(int(first), int(first + length))))
        slots = slots[np.repeat(lengths < least, lengths)]
    if len(slots) * copies >= least:
        return [*blocks, _Block(rows, upload(slots, device))], _NONE
    return blocks, slots


def _mask(is_seen: Any, like: Tensor) -> Tensor:
    """From (batch, queries, keys), with each query's row once for every head of a group."""
    mask = torch.where(upload(is_seen, like.device), like.new_zeros(()), -torch.inf)
    return mask[:, None, :, None].expand(-1, -1, -1, like.shape[2], -1).flatten(2, 3)


def _attention(query: Tensor, seen: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Of (tokens, key heads, group, width) on rows of a buffer. The output has that shape; log-sums lack width."""
    batch, group = 1 if mask is None else len(mask), query.shape[2]
    rows = query.unflatten(0, (batch, -1)).transpose(1, 2).flatten(2, 3)
    seen = seen.unflatten(0, (batch, -1)).permute(2, 0, 3, 1, 4)
    results = _kernel(rows, mask).forward(rows, seen[0], seen[-1], mask, scale)
    output, log_sums = (each.unflatten(2, (-1, group)).transpose(1, 2).flatten(0, 1) for each in results)
    return output, log_sums


def _kernel(rows: Tensor, mask: Tensor | None) -> PlainKernel:
    if not torch.backends.cuda.flash_sdp_enabled():
        return PlainKernel()
    if not rows.is_cuda:
        return CpuKernel() if rows.is_cpu else PlainKernel()
    # FlashAttention also divides a long run of keys among the card's cores, which one leaf alone would leave idle.
    suits_flash = mask is None and rows.dtype != torch.float32 and rows.shape[3] <= _WIDEST_FLASH_HEAD
    return FlashKernel() if suits_flash and torch.cuda.get_device_capability(rows.device)[0] >= 8 else EfficientKernel()


def keep_latents(latent: Tensor, rotated_key: Tensor) -> tuple[Tensor, Tensor]:
    """In place of a latent attention's `expand_kv`."""
    return torch.cat([latent, rotated_key.to(latent.dtype)], dim=-1), latent.to(rotated_key.dtype)


def _expansion(layer: Any, like: Tensor) -> list[Tensor]:
    """From a latent to each head's key and to its value: (latent, heads, width) each, in fp32.

    Calling the projection serves every quantization and sharding. An adapter is added in fp32, since 16 bits would
    round it away.
    """
    projection = layer.kv_b_proj
    identity = torch.eye(layer.kv_lora_rank, dtype=like.dtype, device=like.device)
    with torch.autocast(like.device.type, like.dtype, enabled=like.dtype != torch.float32):
        matrix = getattr(projection, "base_layer", projection)(identity).float()
    if hasattr(projection, "lora_A"):
        narrow = projection.lora_A["default"](identity.float()) * projection.scaling["default"]
        matrix = matrix + projection.lora_B["default"](narrow)
    return matrix.unflatten(1, (layer.num_heads, -1)).split([layer.qk_nope_head_dim, layer.v_head_dim], dim=2)
