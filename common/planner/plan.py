"""A run's plan: what it needs of a machine, and the layout that each pass takes. search.py finds one."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, zip_longest
from typing import Any

from ..settings.schema import Precision, Settings
from .architecture import Architecture
from .hardware import GIB, Machine
from .memory import PINNED_SLAB_BYTES, Layout, MemoryModel

_USABLE_SHARE = 0.95  # the rest covers the allocator's fragmentation
SHARE_FOR_LARGER_PACKS = 0.9  # of that. They only add speed, so they are not worth a risk.
TILE_TOKENS = {"cpu": (512,), "mps": (2048, 512), "cuda": (16384, 4096, 1024)}
# Attention is then most of the work, so keeping every activation would gain little.
MOST_TOKENS_WITHOUT_TILES = {"cpu": 2**15, "mps": 2**15, "cuda": 2**17}
_MOST_TOKENS = 2**22


@dataclass(frozen=True)
class Plan:
    """A run's layout on a machine, for sequences of up to `longest` tokens. Its sizes are bytes."""

    memory: MemoryModel
    machine: Machine
    layout: Layout
    longest: int
    sequences: int = 0  # in the tree of a pass. Until that is known, one for each conversation of a rank's step.

    @property
    def settings(self) -> Settings:
        return self.memory.settings

    @property
    def architecture(self) -> Architecture:
        return self.memory.architecture

    @property
    def precision(self) -> Precision:
        return self.memory.precision

    @property
    def optim(self) -> str:
        return self.memory.optim

    @property
    def checkpointed_layers(self) -> int:
        return len(self.architecture.layers) - self.layout.spared_layers if self.layout.gradient_checkpointing else 0

    def with_layout(self, **changes: Any) -> "Plan":
        return replace(self, layout=replace(self.layout, **changes))

    @property
    def parts(self) -> dict[str, int]:
        return self.memory.parts(self.layout, self.longest, self._sequences)

    @property
    def _sequences(self) -> int:
        return self.sequences or self.settings.batch_size * self.settings.grad_accum

    @cached_property
    def device_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def device_budget(self) -> float:
        sharing = self.ranks_here if self.machine.device == "cpu" else 1
        return _USABLE_SHARE * self.machine.device_memory / sharing

    def bytes_for_a_cache(self, weight_bytes: int | None = None) -> float:
        """What a sampler finds free on a device between two steps. `weight_bytes` are those that it really holds."""
        parts = self.parts
        weights = parts["weights"] + parts["adapter"] if weight_bytes is None else weight_bytes
        return self.device_budget - weights - parts["optimizer"] - parts["libraries"]

    @property
    def host_bytes(self) -> int:
        if self.machine.device == "cuda":
            return self.memory.host_bytes(self.layout) + self.ranks_here * self.offloaded_bytes("host")
        gathered = self.memory.checkpoint_host_bytes(self.layout) if self.settings.ranks > 1 else 0
        return self.device_bytes * self.ranks_here + gathered

    @property
    def spilled_disk_bytes(self) -> int:
        return self.ranks_here * self.offloaded_bytes("disk")

    def offloaded_bytes(self, place: str) -> int:
        """One rank's activations in host memory or on disk, in the largest pass."""
        if self.layout.offload_activations != place or (place == "host" and self.machine.device != "cuda"):
            return 0
        spilled = self.memory.spilled_bytes(self.layout, max(self.layout.pack_tokens, self.longest), self._sequences)
        return math.ceil(spilled / PINNED_SLAB_BYTES) * PINNED_SLAB_BYTES if place == "host" else spilled

    def for_pass(self, tokens: int, sequences: int = 0) -> "Plan":
        """The fastest layout that has room for a tree of this size, or else the most frugal."""
        if not self.layout.room:
            return self
        plans = self.choices_for(tokens, sequences)
        if not plans[-1]._fits_device(1.0):
            return plans[-1]
        # A faster layout must leave a margin. One that saves an offload need not.
        for plan, following in zip_longest(plans, plans[1:]):
            saves_offload = not following or following.layout.offload_activations != plan.layout.offload_activations
            if plan.has_room(1.0 if saves_offload else SHARE_FOR_LARGER_PACKS):
                break
        if plan._may_spare_layers:
            counts = range(1, len(self.architecture.layers))
            spared = bisect_left(counts, True, key=lambda count: not plan.with_layout(spared_layers=count).has_room())
            return plan.with_layout(spared_layers=spared)
        return plan

    def choices_for(self, tokens: int, sequences: int = 0) -> list["Plan"]:
        """The plans for one pass, from the fastest to the most frugal."""
        settings, device = self.settings, self.machine.device
        plain = replace(self.layout, pack_tokens=tokens, gradient_checkpointing=False, spared_layers=0)
        plain = replace(plain, keeps_attention=False, offload_activations="none")
        needs_tiles = settings.recomputes or tokens > MOST_TOKENS_WITHOUT_TILES[device]
        layouts = [] if plain.tile_tokens and needs_tiles else [plain]
        if plain.tile_tokens:
            places = ["none", "host", "disk"] if device == "cuda" else ["none", "disk"]
            places = places if settings.offload_activations == "auto" else [settings.offload_activations]
            choices = list(product(places, [settings.tile_tokens] if settings.tile_tokens else TILE_TOKENS[device]))
            if self.architecture.routed:  # each tile reads all experts again, which costs more than an offload
                choices.sort(key=lambda choice: (choice[0] == "disk", -choice[1]))
            for place, tile_tokens in choices:
                tiled = replace(plain, gradient_checkpointing=True, offload_activations=place, tile_tokens=tile_tokens)
                layouts += [replace(tiled, keeps_attention=True), tiled]
        return [replace(self, layout=layout, longest=tokens, sequences=sequences) for layout in layouts]

    def most_with_room(self, limit: int) -> int:
        """The tokens of the largest tree, up to `limit`, that some layout has room for."""

        def is_too_large(tokens: int) -> bool:
            return not any(plan.has_room() for plan in reversed(self.choices_for(tokens)))

        if is_too_large(1):
            return 0
        return bisect_left(range(1, limit), True, key=is_too_large) if is_too_large(limit) else limit

    @property
    def _may_spare_layers(self) -> bool:
        layout = self.layout
        is_short = self.longest <= MOST_TOKENS_WITHOUT_TILES[self.machine.device]
        is_our_choice = not (self.settings.recomputes or layout.parallelism.splits_layers)
        return is_our_choice and is_short and layout.keeps_attention and layout.offload_activations == "none"

    @cached_property
    def most_tokens(self) -> int:
        """Of the largest tree that has room. With --pack-tokens, no tree grows to avoid repeating its beginning."""
        return self.most_with_room(_MOST_TOKENS) if self.layout.room and not self.settings.pack_tokens else 0

    def has_room(self, share: float = SHARE_FOR_LARGER_PACKS) -> bool:
        _, host, disk = self.layout.room
        return (
            self._fits_device(share) and self.offloaded_bytes("host") <= host and self.offloaded_bytes("disk") <= disk
        )

    @property
    def needs_activation_offload(self) -> bool:
        return self.layout.offload_activations not in ("none", self.settings.offload_activations)

    def _fits_device(self, share: float) -> bool:
        return self.device_bytes <= share * self.layout.room[0]

    @property
    def ranks_here(self) -> int:
        return self.settings.ranks // self.settings.nnodes

    @property
    def result_bytes(self) -> int:
        """The result, the checkpoints that are kept, and the one being written."""
        return 4 * self.memory.trained + (self.settings.keep_checkpoints + 1) * self.memory.checkpoint_bytes

    @property
    def cached_bytes(self) -> int:
        """What --cache-quantized keeps, or would."""
        return int(self.architecture.quantizable * self.memory.frozen_bytes)

    @property
    def fits(self) -> bool:
        return self.shortfall is None

    @property
    def shortfall(self) -> str | None:
        if self.device_bytes > self.device_budget:
            place = "on each GPU" if self.machine.device == "cuda" else "in each process"
            return (
                f"it needs {self.device_bytes / GIB:,.1f} GiB {place}, and {self.device_budget / GIB:,.1f} are usable"
            )
        if self.machine.device != "mps" and self.host_bytes > self.machine.host_memory:
            needs = "with offload it needs" if self.layout.offload or self.offloaded_bytes("host") else "it needs"
            there = self.machine.host_memory / GIB
            return f"{needs} {self.host_bytes / GIB:,.0f} GiB of host memory, and there are {there:,.0f}"
        if self.spilled_disk_bytes and self.spilled_disk_bytes + self.result_bytes > self.machine.disk:
            needs = f"{(self.spilled_disk_bytes + self.result_bytes) / GIB:,.1f} GiB of disk"
            return f"with its activations it needs {needs}, and {self.machine.disk / GIB:,.1f} are free"
        return None
