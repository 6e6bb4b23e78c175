"""Unsloth's model and kernels under TRL's SFTTrainer. Import this only after `import_unsloth`."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import SFTConfig, SFTTrainer
from unsloth import FastLanguageModel

from ..console import warn
from ..dataset.conversation import Batch, TokenSequence, supervised_tokens
from ..dataset.training_data import TrainingData
from ..distributed.ranks import Ranks
from ..errors import BackendRefusal, first_line
from ..modeling.device import DTYPES
from ..modeling.lora import saved_reader
from ..modeling.optimizer import make_optimizer
from ..modeling.skeleton import correct_latent_norms, route_without_autocast
from ..planner.plan import Plan
from ..runs.run import Write
from ..sampling.sampler import Sampler
from ..sampling.stock import StockSampler
from ..settings.paths import cache_folder
from .adapter import AdapterOutline
from .backend import Backend, BackendReport, StepResult
from .objectives import Objective, Tokens
from .torch_backend import free_after_a_failed_pass, seed_dropout

_refusal = partial(BackendRefusal, "unsloth")
_ONLY_SUMS = "its fused loss gives no token's own log-probability, which this objective needs"


def loading_arguments(plan: Plan) -> dict[str, Any]:
    """For FastLanguageModel.from_pretrained."""
    settings = plan.settings
    return {
        "model_name": settings.base_model,
        "use_exact_model_name": True,  # or it would load its own copy of the model from the hub
        "max_seq_length": plan.longest,
        "dtype": DTYPES[plan.precision],
        "load_in_4bit": settings.quantization == "4bit",
        "trust_remote_code": settings.trust_remote_code,
        "use_gradient_checkpointing": _checkpointing(plan),
    }


def adapter_arguments(plan: Plan) -> dict[str, Any]:
    """For FastLanguageModel.get_peft_model."""
    settings = plan.settings
    return {
        "r": settings.lora_rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": settings.lora_dropout,
        "target_modules": plan.architecture.lora_target_names(settings.lora_targets),
        "use_gradient_checkpointing": _checkpointing(plan),
    }


def trainer_arguments(plan: Plan) -> dict[str, Any]:
    """Unsloth patches its kernels into TRL's trainer, so that takes each pass. Its loop is never run."""
    return {
        "output_dir": str(cache_folder("unsloth") / "trainer"),
        "padding_free": True,
        "max_length": None,
        "remove_unused_columns": False,
        "gradient_accumulation_steps": 1,
        "gradient_checkpointing": bool(_checkpointing(plan)),
        "bf16": plan.precision == "bf16",
        "use_cpu": plan.machine.device == "cpu",
        "loss_type": "nll",  # TRL's default would replace Unsloth's fused loss
        "router_aux_loss_coef": 0.0,
        "report_to": "none",
    }


def _checkpointing(plan: Plan) -> str | bool:
    return plan.layout.gradient_checkpointing and "unsloth"


class UnslothBackend(Backend):
    """For one NVIDIA GPU. Its fused loss gives only a sum, so it serves only the cross-entropy."""

    name = "unsloth"

    def load(self, data: TrainingData | None, checkpoint: Path | None) -> None:
        plan = self.plan
        outline = AdapterOutline(plan.settings, self._config, data, checkpoint)
        self._peft = outline.adapter
        if self._peft.token_ids:
            raise _refusal("it cannot train the embeddings of control tokens (see --no-train-control-tokens)")
        try:
            model, self._tokenizer = FastLanguageModel.from_pretrained(**loading_arguments(plan))
            self.model = FastLanguageModel.get_peft_model(model, **adapter_arguments(plan))
        except (ValueError, RuntimeError, OSError) as error:
            raise _refusal(f"it fails to load the model ({first_line(error)})") from error
        correct_latent_norms(model)
        route_without_autocast(model)
        is_quantized = any(type(parameter).__name__ == "Params4bit" for parameter in self.model.parameters())
        if is_quantized != (plan.settings.quantization == "4bit"):
            raise _refusal(f"it did not load the model with --quantization {plan.settings.quantization}")
        self._trained = {
            name.removeprefix("base_model.model."): parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad
        }
        if different := sorted(self._trained.keys() ^ outline.first_values.keys()):
            raise _refusal(f"it adapts other layers than --lora-targets names, such as {different[0]}")
        for name, parameter in self._trained.items():
            parameter.data = outline.first_values[name].to(parameter.device)

    def _open_sampler(self, context: int) -> Sampler:
        return StockSampler(lambda job: job(self.model), context)

    def prepare_training(self, checkpoint: Path | None) -> BackendReport:
        plan = self.plan
        self._optimizer = make_optimizer(((p, True) for p in self._trained.values()), plan.optim, plan.settings)
        if checkpoint:
            self._optimizer.load_state_dict(torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True))
        in_fp32 = [parameter.data for parameter in self._trained.values()]
        # A stand-in for the data. Told to skip its preparation, Unsloth would turn padding-free batches off.
        rows = Dataset.from_list([{"input_ids": [0, 0], "labels": [0, 0]}])
        config = SFTConfig(**trainer_arguments(plan))
        self._trainer = _PassTrainer(self.model, config, train_dataset=rows, processing_class=self._tokenizer)
        for parameter, value in zip(self._trained.values(), in_fp32, strict=True):
            parameter.data = value  # on a quantized model, TRL has rounded the adapter to bf16
        FastLanguageModel.for_training(self.model)
        self._packs = plan.layout.packing != "none" and self._trainer.data_collator.padding_free
        if plan.layout.packing != "none" and not self._packs:
            warn("Unsloth has no padding-free batches for this model. Training one sequence at a time instead.")
        trained = sum(parameter.numel() for parameter in self._trained.values())
        return BackendReport(plan.optim, trained, sum(p.nbytes for p in self.model.parameters()))

    def train_step(self, batch: Batch, objective: Objective, rate: float) -> StepResult:
        def backward() -> Tensor:
            seed_dropout(self._settings.seed, batch.step, Ranks())
            return torch.stack([self._trainer.training_step(self.model, each) for each in self._passes(batch)]).sum()

        if not objective.is_plain_sum:
            raise _refusal(_ONLY_SUMS)
        loss = float(self._with_enough_memory(batch, backward))
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self._trained.values(), self._settings.max_grad_norm))
        if math.isfinite(grad_norm):
            for group in self._optimizer.param_groups:
                group["lr"] = rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        return StepResult(loss, grad_norm, sum(map(len, batch.sequences)))

    def log_probs(self, batch: Batch) -> Tokens:
        raise _refusal(_ONLY_SUMS)

    @torch.no_grad()
    def loss(self, batch: Batch, objective: Objective) -> float:
        self.model.eval()
        passes = map(self._trainer._prepare_inputs, self._passes(batch))
        return sum(float(self._trainer.compute_loss(self.model, inputs)) for inputs in passes)

    def _passes(self, batch: Batch) -> Iterator[dict[str, Any]]:
        """The trainer's inputs, each with its share of the batch's trained tokens."""
        groups: list[list[TokenSequence]] = []
        for sequence in batch.sequences:
            if not groups or not self._packs or sum(map(len, [*groups[-1], sequence])) > self.plan.layout.pack_tokens:
                groups.append([])
            groups[-1].append(sequence)
        for group in groups:
            rows = [{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in group]
            yield {**self._trainer.data_collator(rows), "share": supervised_tokens(group) / batch.trained_tokens}

    def _adopt(self, plan: Plan) -> None:
        self.plan = plan
        free_after_a_failed_pass(self.model)

    def collect_result(self) -> Write:
        return partial(self._peft.save, {name: value.detach().float().cpu() for name, value in self._trained.items()})

    def collect_optimizer(self) -> Write:
        return lambda folder: torch.save(self._optimizer.state_dict(), folder / "optimizer.pt")

    def load_weights(self, checkpoint: Path) -> None:
        read = saved_reader(checkpoint)
        for name, parameter in self._trained.items():
            parameter.data.copy_(read(name, parameter.shape))


class _PassTrainer(SFTTrainer):
    current_gradient_accumulation_steps = 1  # which its loop would set

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        """Every model gives a pass's mean. Not every one takes a count to divide by instead."""
        with self.accelerator.autocast():
            return inputs.pop("share") * super().compute_loss(model, inputs)
