"""The flags of `vllm serve` for a result: its cards and its longest conversation.

Left alone, it takes one card, and refuses to start unless the model's whole context fits beside the weights.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from ..console import counted, say, warn
from ..errors import DoesNotFit, UserError, first_line
from ..export.merged import has_trained_experts
from ..inference.result import Result
from ..planner.architecture import Architecture
from ..planner.hardware import GIB, this_machine
from ..train.fit import find_architecture
from .arguments import Flags, flags_in

_CARDS, _LENGTH = "--tensor-parallel-size", "--max-model-len"
_OTHER_SPLITS = ("--pipeline-parallel-size", "--data-parallel-size")
_SHORT_NAMES = {"-tp": _CARDS, "-pp": _OTHER_SPLITS[0], "-dp": _OTHER_SPLITS[1], "-q": "--quantization"}
# With any of these, the memory is no longer what VllmMemory counts.
_CHANGING_MEMORY = (
    *_OTHER_SPLITS,
    *("--quantization", "--dtype", "--cpu-offload-gb", "--gpu-memory-utilization", "--kv-cache-dtype"),
    *("--kv-cache-memory-bytes", "--speculative-config", "--hf-overrides", "--nnodes", "--language-model-only"),
)
# The three are assumed, on the safe side: vLLM measures its own needs only as it starts.
_USED_SHARE = 0.9  # of a card's free memory
_WORKSPACE = 2 * GIB  # on each card, for activations, logits and CUDA graphs
_TOWER_WORKSPACE = 2 * GIB  # it tries the towers on their largest input
_BYTES = 2  # of a weight or a cached number; vLLM narrows an fp32 export too
_STATE_BYTES = 4
_LENGTH_STEP = 1024
_MOST_AT_ONCE = 256  # vLLM's default on small cards


def given_flags(words: Sequence[str]) -> dict[str, str]:
    """With those in vLLM's --config file, which a flag of ours would outrank."""
    given = flags_in(words, _SHORT_NAMES)
    if "--config" not in given:
        return given
    try:
        fields = YAML(typ="safe", pure=True).load(Path(given["--config"]))
    except (OSError, YAMLError, UnicodeError) as error:
        raise UserError(f"Cannot read vLLM's --config {given['--config']} ({first_line(error)}).") from error
    if not isinstance(fields, dict):
        raise UserError(f"vLLM's --config {given['--config']} must map its flags' names to their values.")
    return flags_in([f"--{name}={value}" for name, value in fields.items()], _SHORT_NAMES) | given


def size_flags(result: Result, given: Mapping[str, str]) -> Flags:
    """Refuses a model that these cards cannot hold, unless the user's flags may make it fit."""
    free = [this_machine(count + 1).device_memory for count in range(this_machine().gpus)]
    if not free or math.inf in free:
        return _left_to_vllm("nvidia-smi shows the memory of no card", given)
    if result.context is None:
        return _left_to_vllm("the model's config names no context", given)
    architecture = find_architecture(result.settings)
    keeps_int4 = architecture.has_int4_experts and not has_trained_experts(result)
    model = VllmMemory(architecture, result.config("tuned").get_text_config(), keeps_int4)
    if _CARDS in given:
        if not given[_CARDS].isdecimal() or int(given[_CARDS]) < 1:
            raise UserError(f"{_CARDS} takes a number of cards, not {given[_CARDS]!r}.")
        if (cards := int(given[_CARDS])) > len(free):
            return _left_to_vllm(f"{_CARDS} names more cards than this machine has", given)
        length = model.longest(cards, free[cards - 1], result.context)
    else:
        cards, length = model.best(free, result.context)

    flags: Flags = {} if any(name in given for name in _OTHER_SPLITS) else {_CARDS: str(cards)}
    if at_once := model.most_at_once(cards, free[cards - 1]):
        flags["--max-num-seqs"] = str(at_once)
    if changing := next((name for name in given if name.partition(".")[0] in _CHANGING_MEMORY), None):
        return flags | _left_to_vllm(f"{changing} changes what fits", given)
    if _LENGTH in given:
        return flags
    if not length:
        raise DoesNotFit(
            f"In vLLM the weights take {model.weight_bytes / GIB:,.1f} GiB, which leaves no room for a conversation on "
            f"{counted(cards, 'card')} with {free[cards - 1] / GIB:,.1f} GiB free. Use more cards, or "
            f"'-- --quantization fp8', or --engine transformers. '-- {_LENGTH} auto' tries it anyway."
        )
    say(f"vLLM gets {counted(cards, 'card')}, for conversations of up to {length:,} of {result.context:,} tokens.")
    if length < min(result.settings.max_seq_length, result.context):
        warn(f"That is less than the run's --max-seq-length of {result.settings.max_seq_length:,}.")
    return flags | {_LENGTH: str(length)}


def _left_to_vllm(reason: str, given: Mapping[str, str]) -> Flags:
    if _LENGTH not in given:
        say(f"vLLM chooses the longest conversation itself, since {reason}.")
    return {_LENGTH: "auto"}


@dataclass(frozen=True)
class VllmMemory:
    """What decides a model's memory in vLLM."""

    architecture: Architecture
    config: Any  # of the text model
    keeps_int4: bool

    @property
    def weight_bytes(self) -> int:
        """Of the merged export, in which FP8 has become floating point."""
        return self.architecture.stored_bytes if self.keeps_int4 else _BYTES * self.architecture.total_parameters

    def card_counts(self, most: int) -> list[int]:
        """Those over which vLLM can split the heads. Only a power of two also divides the padded vocabulary."""
        heads = [self.config.num_attention_heads, getattr(self.config, "linear_num_key_heads", 0)]
        return [
            count
            for count in (2**power for power in range(most.bit_length()))
            if not any(each % count for each in heads) and not (self._key_heads % count and count % self._key_heads)
        ]

    def longest(self, cards: int, free_bytes: float, context: int) -> int:
        """The tokens of one conversation, up to `context`, where each card has `free_bytes`."""
        room = self._cache_bytes(cards, free_bytes) - self._state_bytes / cards
        attending = sum(not layer.recurrent_width for layer in self.architecture.layers)
        tokens = max(int(room / (_BYTES * self._cached_width(cards) * attending)), 0)
        return context if tokens >= context else tokens // _LENGTH_STEP * _LENGTH_STEP

    def best(self, free_bytes: Sequence[float], context: int) -> tuple[int, int]:
        """The fewest cards that give the longest conversation, and its length.

        `free_bytes[n]` is the least that is free on any of the first n + 1 cards.
        """
        lengths = {n: self.longest(n, free_bytes[n - 1], context) for n in self.card_counts(len(free_bytes))}
        cards = max(lengths, key=lambda n: (lengths[n], -n if lengths[n] else n))
        return cards, lengths[cards]

    def most_at_once(self, cards: int, free_bytes: float) -> int | None:
        """The conversations whose recurrent states fit, if the model has any. vLLM refuses to be allowed more."""
        room = self._cache_bytes(cards, free_bytes)
        if not self._state_bytes or room <= 0:
            return None
        return max(min(int(room * cards / self._state_bytes), _MOST_AT_ONCE), 1)

    def _cache_bytes(self, cards: int, free_bytes: float) -> float:
        """Of one card. Each is taken to hold the whole towers."""
        towers = _BYTES * self.architecture.tower_weights
        held = (self.weight_bytes - towers) / cards + (towers + _TOWER_WORKSPACE if towers else 0)
        return _USED_SHARE * free_bytes - _WORKSPACE - held

    @property
    def _state_bytes(self) -> int:
        """Of one conversation."""
        return _STATE_BYTES * sum(layer.state_size for layer in self.architecture.layers)

    @property
    def _key_heads(self) -> int:
        if getattr(self.config, "kv_lora_rank", None):
            return 1  # every card keeps the whole latent
        return getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads

    def _cached_width(self, cards: int) -> int:
        """The numbers that one card keeps for a token in a layer. Cards beyond the key heads hold copies."""
        config = self.config
        if getattr(config, "kv_lora_rank", None):
            return config.kv_lora_rank + config.qk_rope_head_dim
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return 2 * head * max(self._key_heads // cards, 1)
