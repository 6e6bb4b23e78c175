"""LoRA, QLoRA and full fine-tuning on one device, with transformers, PEFT and bitsandbytes."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import PretrainedConfig, PreTrainedModel

from ..config import Settings
from ..console import say, warn
from ..dataset.training_data import TrainingData
from ..errors import TrainingError, UserError
from ..hardware import require_package
from ..modeling.device import choose_compute
from ..modeling.generation import generate
from ..modeling.loading import build_skeleton, load_model
from ..modeling.lora import add_adapter, find_targets, unlearned_tokens
from ..modeling.memory import Layout, choose_layout
from ..modeling.tree_check import why_no_tree
from ..run import Run, step_of
from .reporting import Reporter
from .torch_step import Stepper


class TransformersBackend:
    name = "transformers"

    def __init__(self, settings: Settings, config: PretrainedConfig) -> None:
        skeleton = build_skeleton(config, settings)
        self.parameter_count: int = skeleton.num_parameters()
        self.compute = choose_compute(settings.precision, self.parameter_count)
        self._settings = settings
        self._optim: str = settings.optim or ("adamw_8bit" if self.compute.device.type == "cuda" else "adamw_torch")
        if self._optim.startswith("paged_") and self.compute.device.type != "cuda":
            unpaged = "adamw_8bit" if self._optim.endswith("8bit") else "adamw_torch"
            say(f"{self._optim} pages to the host from a CUDA GPU. There is none, so this run uses {unpaged}.")
            self._optim = unpaged
        if settings.quantization != "none":
            require_package("bitsandbytes", f"--quantization {settings.quantization}")
        if "bit" in self._optim:
            require_package("bitsandbytes", f"--optim {self._optim}")
        if settings.report_to == "tensorboard":
            require_package("tensorboard", "--report-to tensorboard")
        if settings.use_lora:
            find_targets(skeleton, settings.lora_targets)
        if settings.gradient_checkpointing and not skeleton.supports_gradient_checkpointing:
            raise UserError(f"{settings.base_model} has no gradient checkpointing. Leave that option out.")
        self._checkpoint: Path | None = None

    def load(self, data: TrainingData, checkpoint: Path | None) -> None:
        settings, self._checkpoint = self._settings, checkpoint
        if checkpoint and not settings.use_lora:
            settings = settings.model_copy(update={"base_model": str(checkpoint)})
        self.model: PreTrainedModel = load_model(settings, self.compute)
        # PEFT changes the model in place. Its wrapper is only needed for saving.
        self._saved: Any = self.model
        if settings.use_lora and checkpoint:
            self._saved = PeftModel.from_pretrained(self.model, checkpoint, is_trainable=True)
        elif settings.use_lora:
            self._saved = add_adapter(self.model, settings, self._tokens_to_learn(data))

    def generate(self, prompts: Sequence[list[int]], stop_ids: Sequence[int], max_new_tokens: int) -> list[list[int]]:
        return generate(self.model, self.compute, prompts, stop_ids, max_new_tokens)

    def train(self, settings: Settings, data: TrainingData, run: Run) -> None:
        settings = settings.model_copy(update={"optim": self._optim, "precision": self.compute.precision})
        total_steps = data.total_steps(settings)
        layout = self.lay_out(settings, data.longest)
        stepper = Stepper(self.model, self.compute, layout, settings, total_steps)
        done = self._restore(stepper, data)
        self._describe(settings, layout, run, total_steps)
        try:
            with Reporter(settings, run, done, total_steps) as reporter:
                for step in range(done + 1, total_steps + 1):
                    started = time.perf_counter()
                    metrics = stepper.train(step, data.step(step, settings.global_batch))
                    reporter.step(step, **metrics, seconds=time.perf_counter() - started)
                    if step % (settings.eval_steps or settings.save_steps) == 0 or step == total_steps:
                        loss = stepper.evaluate(data.held_out("validation", settings.global_batch))
                        if loss is not None:
                            reporter.evaluation(step, loss)
                    if step % settings.save_steps == 0:
                        write = partial(self._write_checkpoint, stepper, data)
                        run.save_checkpoint(step, write, settings.keep_checkpoints)
            test_loss = stepper.evaluate(data.held_out("test", settings.global_batch))
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                "The device ran out of memory. Try --gradient-checkpointing, a lower --pack-tokens "
                f"(now {layout.pack_tokens}) or --max-seq-length, or --quantization 4bit."
            ) from error
        if test_loss is not None:
            say(f"Test loss {test_loss:.4f}")
            run.update(test_loss=test_loss)

    def save(self, folder: Path) -> None:
        if self._settings.use_lora:
            self._saved.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        else:
            self._saved.save_pretrained(folder)

    def lay_out(self, settings: Settings, longest: int) -> Layout:
        """Chooses how steps are computed, and puts the model into that state."""
        packing = settings.packing
        if packing == "tree" and (reason := why_no_tree(self.model, self.compute, longest)):
            warn(f"Tree packing cannot serve this model exactly: {reason}. Training one sequence at a time instead.")
            packing = "none"
        layout = choose_layout(self.model.train(), self.compute, settings, packing, longest)
        if layout.gradient_checkpointing:
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return layout

    def _tokens_to_learn(self, data: TrainingData) -> list[int]:
        asked = self._settings.train_control_tokens
        if not data.labeller.has_seen_chats or asked is False:
            return []
        control_ids = data.labeller.template.control_ids
        token_ids = control_ids if asked else unlearned_tokens(self.model, control_ids)
        if token_ids:
            tokens = " ".join(data.labeller.tokenizer.convert_ids_to_tokens(token_ids))
            say(f"Training the embeddings of {tokens} too{'' if asked else ': the base model never learned them'}.")
        return token_ids

    def _describe(self, settings: Settings, layout: Layout, run: Run, total_steps: int) -> None:
        trained = sum(parameter.numel() for parameter in self.model.parameters() if parameter.requires_grad)
        packing = f"trees of up to {layout.pack_tokens:,} tokens" if layout.packing == "tree" else "no packing"
        say(
            f"Training {trained:,} weights for {total_steps:,} steps of {settings.global_batch} conversations, with "
            f"{self.name} on {self.compute.device.type} in {self.compute.precision}: {packing}, "
            f"gradient checkpointing {'on' if layout.gradient_checkpointing else 'off'}."
        )
        run.update(
            settings=run.record["settings"] | {"optim": settings.optim, "precision": settings.precision},
            device=self.compute.device.type,
            world_size=1,
            weight_bytes_per_rank=sum(p.numel() * p.element_size() for p in self.model.parameters()),
            layout=asdict(layout),
            total_steps=total_steps,
        )

    def _write_checkpoint(self, stepper: Stepper, data: TrainingData, folder: Path) -> None:
        self.save(folder)
        torch.save(stepper.state_dict(), folder / "optimizer.pt")
        (folder / "data_counts.json").write_text(json.dumps(data.progress))

    def _restore(self, stepper: Stepper, data: TrainingData) -> int:
        if not self._checkpoint:
            return 0
        stepper.load_state_dict(torch.load(self._checkpoint / "optimizer.pt", map_location="cpu", weights_only=True))
        data.restore(json.loads((self._checkpoint / "data_counts.json").read_text()))
        return step_of(self._checkpoint)
