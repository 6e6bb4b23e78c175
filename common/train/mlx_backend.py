"""LoRA and QLoRA on mlx-lm's models. Its own loop neither weights steps by tokens, nor clips, nor can be resumed."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from mlx import nn, optimizers
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from transformers import PretrainedConfig

from ..console import say, warn
from ..dataset.conversation import Batch, TokenSequence
from ..dataset.packing import Pack, Piece, pack_sequences, sequences_in
from ..dataset.training_data import TrainingData
from ..errors import BackendRefusal, UserError
from ..families import hub
from ..modeling.lora import saved_reader
from ..modeling.mlx.adapter import Draws, MlxAdapter, Values
from ..modeling.mlx.loading import check_architecture, compile_only_on_metal, load_base
from ..modeling.mlx.log_probs import (
    answer_logits,
    checkpoint_layers,
    open_tree,
    reference_log_probs,
    tree_log_probs,
    why_no_tree,
)
from ..modeling.mlx.tiles import TiledPass
from ..modeling.spill import open_spill
from ..modeling.weight_files import WeightFiles
from ..planner.cache import CACHE_SHARE
from ..planner.plan import Plan
from ..runs.run import Write
from ..sampling.mlx import MlxSampler
from ..sampling.sampler import Sampler
from ..settings.schema import Settings
from .adapter import AdapterOutline
from .backend import Backend, BackendReport, StepResult
from .fallbacks import without_tiles, without_tree
from .objectives import Linearized, Objective, Tokens
from .selection import MLX_OPTIMIZERS

_ABSORBED = "kv_b_proj"  # mlx-lm splits it by head, into layers that take no adapter
_DENSE_ATTENTION_TOKENS = 1024  # mlx-lm's latent attention scores every pair of a pack's tokens
_OPTIMIZER_FILE = "optimizer.safetensors"


class MlxBackend(Backend):
    """For Apple Silicon."""

    name = "mlx"

    def __init__(self, plan: Plan, config: PretrainedConfig) -> None:
        super().__init__(plan, config)
        self._scores_every_pair = bool(getattr(config.get_text_config(), "kv_lora_rank", None))
        self._draws = Draws()
        self._sides: dict[str, Values] = {}  # an adapter's values, and those under which it has no effect
        self._side = "tuned"
        self._is_checked = False
        compile_only_on_metal()

    def load(self, data: TrainingData | None, checkpoint: Path | None) -> None:
        settings = self._with_adaptable_targets()  # it may refuse, before any download
        self._load_base()
        self._add_adapter(settings, data, checkpoint)

    def load_to_ask(self, adapter: Path | None) -> None:
        """Loads a result, or its base, as training would. With an adapter it is both, and `switch_to` chooses."""
        if self.plan.precision == "fp16" or (adapter and "experts" in self._settings.lora_targets):
            raise UserError("MLX runs neither fp16 nor an adapter on experts here. Use --backend transformers.")
        if self.plan.architecture.has_int4_experts:
            raise BackendRefusal("mlx", "it does not hold experts in INT4 as they ship")
        self._load_base()
        if adapter:
            tuned = self._add_adapter(self._settings, None, adapter)
            self._sides = {"tuned": _as_arrays(tuned), "base": _as_arrays(self._peft.without_effect(tuned))}

    def _load_base(self) -> None:
        settings, block = self._settings, getattr(self._config, "fp8_block", None)
        check_architecture(hub.read_config(settings.base_model))
        folder = WeightFiles(settings.base_model, block).paths[0].parent
        self.model = load_base(folder, block, self.plan.precision, settings.quantization)
        self.model.eval()

    def _add_adapter(self, settings: Settings, data: TrainingData | None, start: Path | None) -> dict[str, Any]:
        """Returns its values."""
        outline = AdapterOutline(settings, self._config, data, start)
        self._peft = outline.adapter
        self._adapter = MlxAdapter(self.model, settings, _as_arrays(outline.first_values), self._peft.token_ids)
        self._draws = self._adapter.draws
        self.model.eval()
        return outline.first_values

    def switch_to(self, side: str) -> None:
        if not self._sides or side == self._side:
            return
        self._adapter.assign(self._sides[side])
        self._side = side
        if "sampler" in vars(self):
            self.sampler.forget()

    def _open_sampler(self, context: int) -> Sampler:
        return MlxSampler(self.model, context, CACHE_SHARE * (self.plan.device_budget - self.plan.memory.weight_bytes))

    def logits(self, answered: Sequence[tuple[list[int], list[int]]]) -> list[torch.Tensor]:
        return [torch.from_numpy(answer_logits(self.model, prompt, answer)) for prompt, answer in answered]

    def prepare_training(self, checkpoint: Path | None) -> BackendReport:
        plan = self._checked_plan()
        if plan.layout.checkpoints_whole_packs:
            self.plan = plan.with_layout(spared_layers=0)
            checkpoint_layers(self.model)
        optim = plan.optim if plan.optim in MLX_OPTIMIZERS else "adamw_torch"
        if optim != plan.optim:
            say(f"MLX has no {plan.optim}, so this run's AdamW keeps its state in fp32.")
        kind = optimizers.SGD if optim == "sgd" else partial(optimizers.AdamW, bias_correction=True)
        self._optimizer = kind(plan.settings.lr, weight_decay=plan.settings.weight_decay)
        if checkpoint:
            self._optimizer.state = tree_unflatten(mx.load(str(checkpoint / _OPTIMIZER_FILE)))
        trained = sum(value.size for value in self._adapter.values().values())
        return BackendReport(optim, trained, sum(value.nbytes for _, value in tree_flatten(self.model.parameters())))

    def train_step(self, batch: Batch, objective: Objective, rate: float) -> StepResult:
        # A plain sum has the same gradient everywhere, so it needs no scores.
        anywhere = Tokens(batch.sequences, torch.zeros(batch.trained_tokens))
        scored = anywhere if objective.is_plain_sum else self.log_probs(batch)
        attempt = partial(self._gradients, batch, Linearized(objective, scored, batch))
        self.model.train()
        total, summed, computed = self._with_enough_memory(batch, attempt)
        self.model.eval()
        clipped, norm = optimizers.clip_grad_norm(summed, self._settings.max_grad_norm)
        if math.isfinite(float(norm)):
            self._optimizer.learning_rate = rate
            self._optimizer.update(self.model, clipped)
            mx.eval(self.model.trainable_parameters(), self._optimizer.state)
        mx.clear_cache()  # packs differ in size, so few of the freed buffers would be used again
        if objective.is_plain_sum:
            return StepResult(total, float(norm), computed)
        return StepResult(float(objective.loss(scored, batch)), float(norm), computed, objective.metrics(scored, batch))

    def log_probs(self, batch: Batch) -> Tokens:
        def attempt() -> Tokens:
            sequences, found = list[TokenSequence](), []
            for piece in self._pieces(batch):
                tiled = self._in_tiles(piece)
                found.append(np.array(tiled.log_probs() if tiled else self._on(piece, lambda log_probs: log_probs())))
                sequences += sequences_in(piece)
            return Tokens(sequences, torch.from_numpy(np.concatenate(found)).double())

        self._checked_plan()
        return self._with_enough_memory(batch, attempt)

    def _adopt(self, plan: Plan) -> None:
        if plan.layout.checkpoints_whole_packs and not self.plan.layout.checkpoints_whole_packs:
            checkpoint_layers(self.model)
        self.plan = plan
        mx.clear_cache()

    def collect_result(self) -> Write:
        def write(folder: Path) -> None:
            self._peft.save({name: torch.from_numpy(value) for name, value in self._adapter.values().items()}, folder)
            self._adapter.add_for_mlx_lm(folder)

        return write

    def collect_optimizer(self) -> Write:
        state = dict(tree_flatten(self._optimizer.state))
        return lambda folder: mx.save_safetensors(str(folder / _OPTIMIZER_FILE), state)

    def load_weights(self, checkpoint: Path) -> None:
        read, values = saved_reader(checkpoint), self._adapter.values()
        self._adapter.assign({name: read(name, torch.Size(value.shape)).numpy() for name, value in values.items()})

    def _gradients(self, batch: Batch, linear: Linearized) -> tuple[float, Any, int]:
        """The linear loss, its gradients, and the tokens that were computed."""
        pieces = self._pieces(batch)
        total, summed = 0.0, None
        for number, piece in enumerate(pieces):
            self._draws.seed = hash((self._settings.seed, batch.step, number))
            share, gradients = self._loss_and_gradients(piece, mx.array(linear.slopes(sequences_in(piece)).numpy()))
            summed = gradients if summed is None else tree_map(mx.add, summed, gradients)
            mx.eval(share, summed)
            total += float(share)
        return total, summed, sum(map(len, pieces))

    def _pieces(self, batch: Batch) -> Sequence[Piece]:
        if self.plan.layout.packing != "tree":
            return batch.sequences
        return pack_sequences(batch.sequences, self.plan.layout.pack_tokens, self.plan.most_tokens)

    def _loss_and_gradients(self, piece: Piece, slopes: mx.array) -> tuple[mx.array, Any]:
        def differentiated(log_probs: Callable[[], mx.array]) -> tuple[mx.array, Any]:
            return nn.value_and_grad(self.model, lambda: (slopes * log_probs()).sum())()

        tiled = self._in_tiles(piece)
        if tiled is None:
            return self._on(piece, differentiated)
        offload = self.plan.for_pass(len(piece)).layout.offload_activations
        with closing(open_spill(offload, "cpu", self._settings.output_dir)) as spill:
            return tiled.loss_and_gradients(slopes, spill)

    def _in_tiles(self, piece: Piece) -> TiledPass | None:
        layout = self.plan.for_pass(len(piece)).layout
        is_too_dense = self._scores_every_pair and layout.tile_tokens and len(piece) > _DENSE_ATTENTION_TOKENS
        if isinstance(piece, Pack) and (layout.is_tiled or is_too_dense):
            size = min(layout.tile_tokens, _DENSE_ATTENTION_TOKENS) if is_too_dense else layout.tile_tokens
            return TiledPass(self.model, piece, size, self._draws)
        return None

    def _on(self, piece: Piece, use: Callable[[Callable[[], mx.array]], Any]) -> Any:
        """Gives `use` the function for the piece's log-probabilities, with the model in the state that it needs."""
        if not isinstance(piece, Pack):
            return use(partial(reference_log_probs, self.model, piece))
        with open_tree(self.model, piece) as caches:
            return use(partial(tree_log_probs, self.model, piece, caches))

    def _with_adaptable_targets(self) -> Settings:
        settings = self._settings
        targets = self.plan.architecture.lora_targets(settings.lora_targets)
        if not any(path.endswith(_ABSORBED) for path in targets):
            return settings
        if any(target.endswith(_ABSORBED) for target in settings.lora_targets):
            raise BackendRefusal("mlx", f"mlx-lm splits {_ABSORBED} by head, so --lora-targets cannot name it")
        warn(f"mlx-lm splits {_ABSORBED} by head, so it gets no adapter. The other layers of attention do.")
        return settings.replace(lora_targets=[p for p in targets if not p.endswith(_ABSORBED)])

    def _checked_plan(self) -> Plan:
        if self.plan.layout.packing == "tree" and not self._is_checked:
            self.plan, self._is_checked = self._fitted_to_mlx(self.plan), True
        return self.plan

    def _fitted_to_mlx(self, plan: Plan) -> Plan:
        text = self._config.get_text_config()
        if reason := why_no_tree(self.model, text.vocab_size, plan.precision):
            return without_tree(plan, reason)
        rotary = getattr(text, "rope_parameters", None) or {}
        if rotary.get("llama_4_scaling_beta") and plan.layout.tile_tokens:
            plan = without_tiles(plan, "mlx-lm scales its queries by their place in a pass")
        tokens = plan.layout.pack_tokens
        if self._scores_every_pair and not plan.settings.pack_tokens:
            tokens = min(tokens, max(plan.longest, _DENSE_ATTENTION_TOKENS))
        if rotary.get("llama_4_scaling_beta"):
            # Beyond this, mlx-lm scales queries by their place in the pack. A longer sequence has a pack to itself.
            tokens = min(tokens, rotary["original_max_position_embeddings"])
        return plan.with_layout(pack_tokens=tokens)


def _as_arrays(values: dict[str, torch.Tensor]) -> Values:
    return {name: value.numpy() for name, value in values.items()}
