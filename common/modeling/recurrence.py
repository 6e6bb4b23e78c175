"""Gated DeltaNet over a prefix tree, through the stock layer. Only its convolution and its delta rule are replaced.

No mask can hold a tree here. It is cut into unbranched segments instead, and each goes on from where its parent ended:
from the parent's recurrent state, and from the convolution's last inputs on the way to it.

A segment is its queries, keys and values, (tokens, heads, width), with its decays and rates, (tokens, heads). A state
is (heads, keys' width, values' width) in fp32, or None at a root.
"""

import inspect
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..dataset.packing import Pack, Segment
from .device import upload

Inputs = Sequence[Tensor]
Results = list[tuple[Tensor, Tensor]]  # each segment's outputs and last state

_CHUNK = 64
_CONVOLUTION, _RULE, _RULE_FOR_ONE_TOKEN = (
    "causal_conv1d_fn",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)


class PlainDeltaRule:
    """transformers' own code, which takes a batch of one length. It leaves a state as it is where all is zero."""

    longest_segment = 1024  # its backward pass is quadratic in the number of chunks

    def run(
        self, plain: Callable[..., Any], segments: Sequence[Inputs], states: Sequence[Tensor | None], normalizes: bool
    ) -> Results:
        """Segments of equally many chunks share a call. Padded to the longest, short ones would cost as much."""
        by_chunks, results = defaultdict(list), {}
        for place, segment in enumerate(segments):
            by_chunks[math.ceil(len(segment[0]) / _CHUNK)].append(place)
        for places in by_chunks.values():
            own = [segments[place] for place in places]
            length = max(len(segment[0]) for segment in own)
            outputs, last = plain(
                *(torch.stack([_padded(each, length) for each in same]) for same in zip(*own, strict=True)),
                chunk_size=math.ceil(length / math.ceil(length / _CHUNK)),
                initial_state=_stacked([states[place] for place in places]),
                output_final_state=True,
                use_qk_l2norm_in_kernel=normalizes,
            )
            for place, output, state in zip(places, outputs.unbind(), last.unbind(), strict=True):
                results[place] = output[: len(segments[place][0])], state
        return [results[place] for place in range(len(segments))]


class FlaDeltaRule(PlainDeltaRule):
    """flash-linear-attention's kernel for CUDA, which takes segments of any lengths one after another."""

    longest_segment = sys.maxsize

    def run(
        self, plain: Callable[..., Any], segments: Sequence[Inputs], states: Sequence[Tensor | None], normalizes: bool
    ) -> Results:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        lengths, device = [len(segment[0]) for segment in segments], segments[0][0].device
        bounds = torch.from_numpy(np.cumsum([0, *lengths]))
        # Left to the library, this list would be uploaded by a copy that waits for the card.
        chunks = [(place, n) for place, length in enumerate(lengths) for n in range(math.ceil(length / _CHUNK))]
        outputs, last = chunk_gated_delta_rule(
            *(torch.cat(same)[None] for same in zip(*segments, strict=True)),
            initial_state=_stacked(states),
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalizes,
            cu_seqlens=upload(bounds, device),
            cu_seqlens_cpu=bounds,
            chunk_indices=upload(np.array(chunks), device),
        )
        return list(zip(outputs[0].split(lengths), last.unbind(), strict=True))


def _padded(tensor: Tensor, length: int) -> Tensor:
    return tensor if len(tensor) == length else pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, length - len(tensor)))


def _stacked(states: Sequence[Tensor | None]) -> Tensor | None:
    known = next((state for state in states if state is not None), None)
    if known is None:
        return None
    return torch.stack([torch.zeros_like(known) if state is None else state for state in states])


on_cuda = PlainDeltaRule()  # until flash-linear-attention's kernel has passed its check


class Carried:
    """What a layer's tiles hand on to later ones. When tiles run again, last first, its gradients travel back."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Tensor] = {}
        self._grads: dict[Hashable, Tensor] = {}
        # Of the tile that is running again.
        self.taken: dict[Hashable, Tensor] = {}
        self.left: list[tuple[Tensor, Tensor]] = []  # each with its gradient

    def take(self, name: Hashable) -> Tensor:
        if not torch.is_grad_enabled():
            return self.values[name]
        return self.taken.setdefault(name, self.values[name].detach().requires_grad_())

    def leave(self, name: Hashable, value: Tensor) -> None:
        if name not in self.values:
            self.values[name] = value.clone()  # a view would keep the whole tile
        elif value.requires_grad:
            self.left.append((value, self._grads.pop(name)))

    def end_tile(self, grads: Sequence[Tensor]) -> None:
        """Takes the gradients of what it has `taken`."""
        for name, grad in zip(self.taken, grads, strict=True):
            self._grads[name] = self._grads[name] + grad if name in self._grads else grad
        self.taken, self.left = {}, []


class _Route(NamedTuple):
    """The way through one tile."""

    segments: list[Segment]
    waves: list[list[int]]  # places in `segments`, of those that are ready together
    earlier: list[int]  # nodes of earlier tiles that segments go on from
    later: list[int]  # its nodes that later tiles go on from


class _Windows(NamedTuple):
    """Rows of the convolution's inputs: a row of zeros, the windows of the `earlier` nodes, and the tile's own."""

    inputs: Tensor  # each segment's, after the window before it
    outputs: Tensor  # the places of the tile's own among those
    later: Tensor  # (nodes, window)


def recurrent_layers(model: nn.Module) -> list[Any]:
    """Those that compute as Qwen3.5's do."""
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("GatedDeltaNet")
        and all(hasattr(_source(module), name) for name in (_CONVOLUTION, _RULE, _RULE_FOR_ONE_TOKEN))
    ]


def plain_rule(layer: nn.Module) -> Callable[..., Any]:
    """transformers' own code for it."""
    return inspect.unwrap(getattr(_source(layer), _RULE))


def let_recurrence_take_trees(model: nn.Module) -> None:
    """Any other call is computed as before, but off CUDA never by an installed GPU kernel, which would fail there."""
    for source in {_source(layer) for layer in recurrent_layers(model)}:
        for name, on_a_tree in ((_CONVOLUTION, _convolve), (_RULE, _delta_rule), (_RULE_FOR_ONE_TOKEN, None)):
            if not hasattr(getattr(source, name), "takes_trees"):
                setattr(source, name, _taking_trees(getattr(source, name), on_a_tree))


def _source(layer: nn.Module) -> ModuleType:
    return sys.modules[type(layer).__module__]


def _taking_trees(stock: Callable[..., Any], on_a_tree: Any) -> Callable[..., Any]:
    plain = inspect.unwrap(stock)

    @wraps(stock)
    def call(first: Tensor, *args: Any, tree: Any = None, tile: Any = None, cached: Any = None, **options: Any) -> Any:
        if cached is not None:  # a pass of the sampler
            return (cached.convolve if on_a_tree is _convolve else cached.delta_rule)(plain, first, *args, **options)
        if tree is None:
            return (stock if first.is_cuda else plain)(first, *args, **options)
        span, carried = (tile.tile, tile.carried) if tile else (slice(0, len(tree.pack)), Carried())
        return on_a_tree(plain, tree.to(first.device), span, carried, first, *args, **options)

    vars(call)["takes_trees"] = True
    return call


def _convolve(
    plain: Callable[..., Tensor], tree: Any, tile: slice, carried: Carried, inputs: Tensor, *args: Any, **options: Any
) -> Tensor:
    """Of (1, channels, tokens). The first of `args` is the weight, (channels, window + 1)."""
    route, own = _route(tree, tile, inputs), inputs[0].T
    lay_out = partial(_windows, route, tile, args[0].shape[-1] - 1, inputs.device)
    windows = _prepared(tree, ("windows", tile.start, tile.stop), lay_out)
    rows = torch.cat([own.new_zeros(1, own.shape[1]), *(carried.take(("window", node)) for node in route.earlier), own])
    if route.later:
        last_inputs = rows.index_select(0, windows.later.flatten()).unflatten(0, windows.later.shape)
        for node, window in zip(route.later, last_inputs.unbind(), strict=True):
            carried.leave(("window", node), window)
    outputs = plain(rows.index_select(0, windows.inputs).T[None], *args, activation=options.get("activation"))
    return outputs[0].T.index_select(0, windows.outputs).T[None]


def _delta_rule(
    plain: Callable[..., Any], tree: Any, tile: slice, carried: Carried, *inputs: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Of queries, keys and values, each (1, tokens, heads, width), with the decays `g` and the rates `beta`."""
    route, kernel = _route(tree, tile, inputs[0]), kernel_for(inputs[0])
    lengths = [segment.stop - segment.start for segment in route.segments]
    pieces = list(zip(*(each[0].split(lengths) for each in (*inputs, options["g"], options["beta"])), strict=True))
    states = {node: carried.take(("state", node)) for node in route.earlier}
    outputs: dict[int, Tensor] = {}
    with torch.autocast(inputs[0].device.type, enabled=False):
        for wave in route.waves:
            starts = [states.get(route.segments[place].parent) for place in wave]
            results = kernel.run(plain, [pieces[place] for place in wave], starts, options["use_qk_l2norm_in_kernel"])
            for place, (output, state) in zip(wave, results, strict=True):
                outputs[place], states[route.segments[place].stop - 1] = output, state
    for node in route.later:
        carried.leave(("state", node), states[node])
    return torch.cat([outputs[place] for place in range(len(pieces))])[None], None


def kernel_for(like: Tensor) -> PlainDeltaRule:
    """The best that has passed its check, on that tensor's device."""
    return on_cuda if like.is_cuda else PlainDeltaRule()


def _prepared(tree: Any, name: Hashable, make: Callable[[], Any]) -> Any:
    if name not in tree.prepared:
        tree.prepared[name] = make()
    return tree.prepared[name]


def _route(tree: Any, tile: slice, like: Tensor) -> _Route:
    return _prepared(tree, ("route", tile.start, tile.stop), partial(_find_route, tree.pack, tile, kernel_for(like)))


def _find_route(pack: Pack, tile: slice, kernel: PlainDeltaRule) -> _Route:
    segments, waves = pack.segments(tile, kernel.longest_segment), defaultdict[int, list[int]](list)
    ready_at: dict[int, int] = {}  # the wave of the segments that go on from a node
    for place, segment in enumerate(segments):
        wave = ready_at.get(segment.parent, 0)
        waves[wave].append(place)
        ready_at[segment.stop - 1] = wave + 1
    earlier = sorted({segment.parent for segment in segments if 0 <= segment.parent < tile.start})
    later = [node for node in ready_at if pack.last_children[node] >= tile.stop]
    return _Route(segments, list(waves.values()), earlier, later)


def _windows(route: _Route, tile: slice, size: int, device: torch.device) -> _Windows:
    ending_at = {node: 1 + size * place + np.arange(size) for place, node in enumerate(route.earlier)}
    ending_at[-1] = np.zeros(size, dtype=np.int64)
    offset, inputs, is_own = 1 + size * len(route.earlier) - tile.start, [], []
    for start, stop, parent in route.segments:
        inputs.append(np.concatenate([ending_at[parent], offset + np.arange(start, stop)]))
        is_own.append(np.arange(len(inputs[-1])) >= size)
        ending_at[stop - 1] = inputs[-1][stop - start :]
    later = np.array([ending_at[node] for node in route.later], dtype=np.int64)
    rows = np.concatenate(inputs), np.flatnonzero(np.concatenate(is_own)), later
    return _Windows(*(upload(each, device) for each in rows))
