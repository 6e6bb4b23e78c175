"""The torch backend: LoRA, QLoRA and full fine-tuning with transformers and PEFT, on the engine that the plan names."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PretrainedConfig, PreTrainedModel

from ..console import warn
from ..dataset.conversation import Batch
from ..dataset.packing import EMPTY_PACK, EMPTY_SEQUENCE, Pack, Piece, pack_sequences, sequences_in, split_among_ranks
from ..dataset.training_data import TrainingData
from ..distributed.engine import make_engine
from ..distributed.ranks import Ranks
from ..errors import UserError
from ..modeling.attention import TreeUnsupported, tree_attention
from ..modeling.kernels.swapping import Kernels
from ..modeling.loading import Loader
from ..modeling.log_probs import (
    answer_logits,
    at_a_temperature,
    reference_log_probs,
    ruled_out_by_config,
    tree_log_probs,
    why_no_tiles,
    why_no_tree,
)
from ..modeling.lora import Adapter, saved_reader
from ..modeling.skeleton import build_skeleton, decoder_layers
from ..modeling.spill import open_spill
from ..modeling.tiles import in_tiles
from ..modeling.weight_files import WeightFiles
from ..modeling.weight_mapping import MappedWeights
from ..patching import Patch, patched
from ..planner.cache import CACHE_SHARE
from ..planner.hardware import keep_freed_memory, return_freed_memory
from ..planner.memory import Layout
from ..planner.plan import Plan
from ..runs.run import Write
from ..sampling.sampler import Sampler
from ..sampling.stock import StockSampler
from ..sampling.tree import TreeSampler
from .adapter import add_adapter
from .backend import Backend, BackendReport, StepResult
from .fallbacks import without_tiles, without_tree
from .objectives import Linearized, Objective, Tokens

Shares = list[Sequence[Piece]]  # each rank's

# fp16 needs scaled gradients. A step that overflows is done again at the next scale, so that none is skipped.
_FP16_LOSS_SCALES = (4096.0, 256.0, 16.0, 1.0)


class TorchBackend(Backend):
    """It goes by the name transformers, or deepspeed under ZeRO."""

    kernels: Kernels

    def __init__(self, plan: Plan, config: PretrainedConfig, ranks: Ranks) -> None:
        super().__init__(plan, config)
        self.engine = make_engine(plan, ranks)
        self._ranks, self._sharding = ranks, plan.layout.parallelism
        on_deepspeed = self._sharding.zero_stage and self._settings.backend != "transformers"
        self.name = "deepspeed" if on_deepspeed else "transformers"
        self._adapter: Adapter | None = None
        self._sides: dict[str, dict[str, Tensor]] = {}  # an adapter's values, and those under which it has no effect
        self._side = "tuned"
        self._is_checked = False

    # A step

    def train_step(self, batch: Batch, objective: Objective, rate: float) -> StepResult:
        for scale in _FP16_LOSS_SCALES if self.engine.compute.precision == "fp16" else (1.0,):
            with at_a_temperature(self.model, objective.temperature):
                tokens, computed = self._with_enough_memory(batch, partial(self._backward, batch, objective, scale))
            grad_norm = self.engine.update(rate, scale)
            if math.isfinite(grad_norm):
                break
        metrics = objective.metrics(tokens, batch) | self.engine.step_metrics()
        return StepResult(float(objective.loss(tokens, batch)), grad_norm, computed, metrics)

    def _backward(self, batch: Batch, objective: Objective, scale: float) -> tuple[Tokens, int]:
        """Adds up the passes' gradients. Returns the batch's log-probabilities, and how many tokens were computed."""
        shares, scored, found = self._shares(batch), None, []
        if objective.joins_sequences and self._must_be_scored_first(batch, shares):
            scored = self.log_probs(batch)
            objective = Linearized(objective, scored, batch)
            shares = self._shares(batch)  # scoring may have run out of memory, and taken smaller packs

        def loss(piece: Piece, model: PreTrainedModel) -> Tensor:
            log_probs = self._log_probs_of(piece, objective.is_plain_sum, model)
            found.append(log_probs.detach())
            if not len(log_probs):  # an empty pass still takes part in the backward pass's gathers
                return log_probs.sum()
            # The engines average gradients over the ranks, and a step needs their sum.
            return scale * self._ranks.count * objective.loss(Tokens(sequences_in(piece), log_probs), batch)

        seed_dropout(self._settings.seed, batch.step, self._ranks)
        self.model.train()
        passes = self._own_passes(shares)
        for number, (piece, tiles) in enumerate(passes, 1):
            with self._computing(tiles):
                self.engine.backward(partial(loss, piece), is_last=number == len(passes))
        return scored or self._gathered(shares, found), sum(map(len, chain(*shares)))

    def log_probs(self, batch: Batch) -> Tokens:
        def attempt() -> Tokens:
            shares, found = self._shares(batch), []
            for piece, tiles in self._own_passes(shares):
                with self._computing(tiles):
                    found.append(self.engine.infer(partial(self._log_probs_of, piece, False)))
            return self._gathered(shares, found)

        self.checked_plan()
        self.model.eval()
        return self._with_enough_memory(batch, attempt)

    def _log_probs_of(self, piece: Piece, will_be_summed: bool, model: PreTrainedModel) -> Tensor:
        if isinstance(piece, Pack):
            return tree_log_probs(model, piece, self.kernels.softmax, self.kernels.product, will_be_summed)
        return reference_log_probs(model, piece)

    def _shares(self, batch: Batch) -> Shares:
        """Every rank works out the same."""
        if self.plan.layout.packing != "tree":
            return list(split_among_ranks(batch.sequences, self._ranks.count, max_tokens=0))
        usual, most = self.plan.layout.pack_tokens, self.plan.most_tokens
        by_rank = split_among_ranks(batch.sequences, self._ranks.count, max(usual, most))
        return [pack_sequences(sequences, usual, most) for sequences in by_rank]

    def _own_passes(self, shares: Shares) -> list[tuple[Piece, Layout | None]]:
        """This rank's pieces, each with the layout of its tiles if it needs any.

        A rank with fewer passes than another adds empty ones, since each pass gathers weights from all ranks.
        """
        empty = EMPTY_PACK if self.plan.layout.packing == "tree" else EMPTY_SEQUENCE
        passes = []
        for side_by_side in zip_longest(*shares, fillvalue=empty):
            own = side_by_side[self._ranks.rank]
            # Where tokens travel, each tile is an exchange, so every rank takes the tiles of the longest piece.
            tiles = self._tiles_for(max(side_by_side, key=len) if self._sharding.owns_experts else own)
            if tiles and isinstance(own, Pack):
                own = own.at_least(tiles.tiles)  # a token for each tile
            passes.append((own, tiles))
        return passes

    def _tiles_for(self, piece: Piece) -> Layout | None:
        largest, sequences = self.plan.layout, len(sequences_in(piece))
        planned_sequences = self._settings.batch_size * self._settings.grad_accum
        if not largest.gradient_checkpointing and len(piece) <= largest.pack_tokens and sequences <= planned_sequences:
            return None
        layout = self.plan.for_pass(len(piece), sequences).layout
        return layout if layout.is_tiled else None

    def _computing(self, tiles: Layout | None) -> ExitStack:
        """The context of one pass, forward and backward."""
        stack = ExitStack()
        if self.plan.layout.packing == "tree":
            stack.enter_context(tree_attention(self.model))
            stack.enter_context(patched(*self._kernel_patches[self.model.training]))
        if not self._settings.use_flash_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if tiles:
            spill = open_spill(tiles.offload_activations, self.plan.machine.device, self._settings.output_dir)
            stack.enter_context(in_tiles(self.model, tiles, spill))
        return stack

    def _must_be_scored_first(self, batch: Batch, shares: Shares) -> bool:
        """If a conversation is split between passes, or if dropout would blur what compares its sequences."""
        has_dropout = any(isinstance(module, torch.nn.Dropout) and module.p for module in self.model.modules())
        if has_dropout or (self._settings.use_lora and self._settings.lora_dropout):
            return True
        pass_of = {each: number for number, piece in enumerate(chain(*shares)) for each in sequences_in(piece)}
        return any(len({pass_of[each] for each in example.sequences}) > 1 for example in batch.examples)

    def _gathered(self, shares: Shares, own: list[Tensor]) -> Tokens:
        by_rank = self._ranks.from_all(torch.cat(own).cpu())
        sequences = [sequence for piece in chain(*shares) for sequence in sequences_in(piece)]
        return Tokens(sequences, torch.cat(by_rank).double())

    # Loading, and settling the layout

    def load(self, data: TrainingData | None, checkpoint: Path | None, files: WeightFiles | None = None) -> None:
        """`files` are weights in place of the base model's own."""
        if checkpoint and not self._settings.use_lora:
            files = WeightFiles(str(checkpoint), None)
        loader = self._begin_loading(files)
        if self._settings.gradient_checkpointing and not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self._settings.base_model} has no gradient checkpointing. Leave that option out.")
        if self._settings.use_lora:
            self._adapter = add_adapter(self.model, self._settings, data, checkpoint, self._ranks)
        loader.load_layers(self._adapter.first_value if self._adapter else None, shows_progress=True)
        self._bytes_read = loader.files.bytes_read
        if loader.cache:
            loader.cache.report(sum(self._ranks.from_all(loader.cache.outcomes), Counter()))
        self.engine.start(self.model)

    def load_to_ask(self, adapter: Path | None, files: WeightFiles | None) -> None:
        """Loads a result, or its base, as training would. With an adapter it is both, and `switch_to` chooses."""
        loader = self._begin_loading(files)
        added = add_adapter(self.model, self._settings, None, adapter, self._ranks) if adapter else None
        loader.load_layers(added.first_value if added else None)
        self.engine.start(self.model.eval())
        if added:
            tuned = {name: parameter.data for name, parameter in self.engine.trained.items()}
            self._sides = {"tuned": tuned, "base": added.without_effect(tuned)}

    def _begin_loading(self, files: WeightFiles | None) -> Loader:
        loader = Loader(self._settings, self._config, self.engine.compute.dtype, self.engine, files)
        loader.load_ends()
        self.model = loader.model
        return loader

    def prepare_training(self, checkpoint: Path | None) -> BackendReport:
        engine, optim = self.engine, self.checked_plan().optim
        if checkpoint:
            engine.restore(torch.load(checkpoint / "optimizer.pt", map_location="cpu", weights_only=True, mmap=True))
        trained = sum(engine.shape_of(parameter).numel() for parameter in engine.trained.values())
        return BackendReport(optim, trained, engine.weight_bytes(), self.kernels.failures, self._bytes_read)

    def checked_plan(self) -> Plan:
        """The first call tries the tree, the tiles and the kernels on the model, and gives up what is not exact."""
        if self._is_checked:
            return self.plan
        plan, compute = self.plan, self.engine.compute
        if plan.layout.packing == "tree" and (reason := self._trial(partial(why_no_tree, longest=plan.longest))):
            plan = without_tree(plan, reason)
        if plan.layout.tile_tokens and (reason := self._trial(why_no_tiles)):
            plan = without_tiles(plan, reason)
        self.kernels, self._is_checked = Kernels(self.model, self._settings, compute, plan.layout), True
        self._take(plan)
        if compute.device.type == "cpu" and not plan.layout.gradient_checkpointing:
            keep_freed_memory()
        return plan

    def _trial(self, why_not: Callable[..., str | None]) -> str | None:
        """The reason of any rank on which it fails."""
        own = self.engine.infer(partial(why_not, compute=self.engine.compute))
        return next(filter(None, self._ranks.from_all(own)), None)

    def _adopt(self, plan: Plan) -> None:
        self._take(plan)
        free_after_a_failed_pass(self.model)

    def _take(self, plan: Plan) -> None:
        self.plan, layout = plan, plan.layout
        self._kernel_patches = {learns: self.kernels.patches(layout.pack_tokens, learns) for learns in (False, True)}
        if not layout.checkpoints_whole_packs:
            return
        layers = decoder_layers(self.model)
        if not self.model.is_gradient_checkpointing:
            # Stopped early, a layer would skip the hooks that release its gathered weights.
            options = {"use_reentrant": False, "early_stop": not self._sharding.is_in_step}
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
            if self.engine.compute.device.type == "cpu":  # or the holes that layers leave would outgrow what was saved
                for layer in layers:
                    layer.register_forward_pre_hook(lambda *_: return_freed_memory())
        for number, layer in enumerate(reversed(layers)):
            vars(layer)["gradient_checkpointing"] = number >= layout.spared_layers

    # Asking

    def switch_to(self, side: str) -> None:
        if not self._sides or side == self._side:
            return
        for name, value in self._sides[side].items():
            self.engine.trained[name].data = value
        self._side = side
        if "sampler" in vars(self):
            self.sampler.forget()

    def _open_sampler(self, context: int) -> Sampler:
        engine, ranks = self.engine, self._ranks
        cards = self._settings.gpus if self._sharding.splits_layers else 1
        free_bytes = min(ranks.from_all(cards * (self.plan.bytes_for_a_cache(engine.weight_bytes()))))
        if self.checked_plan().layout.packing == "tree":
            try:
                if reason := ruled_out_by_config(self.model, context):
                    raise TreeUnsupported(reason)
                return TreeSampler(engine, context, CACHE_SHARE * free_bytes, self._patches_for_sampling)
            except TreeUnsupported as reason:
                warn(f"Answers cannot share a cache on this model, since {reason}. Each prompt is computed anew.")
        return StockSampler(engine.infer, context, ranks.from_first if self._sharding.is_in_step else list)

    def _patches_for_sampling(self, tokens: int) -> list[Patch]:
        return self.kernels.patches_for_sampling(tokens, is_adapted=self._side == "tuned")

    def logits(self, answered: Sequence[tuple[list[int], list[int]]]) -> list[Tensor]:
        """For each prompt and its answer, those of the answer's tokens; in fp32 on the CPU."""
        return self.engine.infer(lambda model: answer_logits(model, answered))

    # Saving

    def collect_result(self) -> Write:
        engine, weights = self.engine, {}
        for name, parameter in (engine.trained if self._adapter else engine.parameters).items():
            whole = engine.whole(parameter)
            if self._ranks.is_first:
                weights[name] = whole.cpu()
        if self._adapter:
            return partial(self._adapter.save, weights)
        stored = self.model.state_dict().keys()
        weights |= {name: buffer.cpu() for name, buffer in self.model.named_buffers() if name in stored}
        return partial(self.model.save_pretrained, state_dict=weights)

    def collect_optimizer(self) -> Write:
        states = self.engine.optimizer_states()
        return lambda folder: torch.save(states, folder / "optimizer.pt")

    def load_weights(self, checkpoint: Path) -> None:
        read = self._reader(checkpoint) if self._ranks.is_first else None  # no other machine need have the folder
        for name, parameter in self.engine.trained.items():
            value = read(name, self.engine.shape_of(parameter)) if read else None
            self.engine.assign(parameter, self._ranks.from_first(value))

    def _reader(self, checkpoint: Path) -> Callable[[str, torch.Size], Tensor]:
        if self._adapter:
            return saved_reader(checkpoint)
        skeleton = build_skeleton(self._config, torch.float32, self._settings.trust_remote_code)
        stored = MappedWeights(WeightFiles(str(checkpoint), None), skeleton)
        return lambda name, _: stored.tensor(name, torch.device("cpu"))


def seed_dropout(seed: int, step: int, ranks: Ranks) -> None:
    """Masks depend on the seed, the step and the rank alone, so a checkpoint needs no random state."""
    torch.manual_seed((seed * 1_000_003 + step) * ranks.count + ranks.rank)


def free_after_a_failed_pass(model: PreTrainedModel) -> None:
    """Its gradients, and what the allocators kept."""
    model.zero_grad()
    torch.cuda.empty_cache()
    return_freed_memory()
