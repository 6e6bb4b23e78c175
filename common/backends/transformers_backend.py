"""LoRA, QLoRA and full fine-tuning with transformers, PEFT and bitsandbytes, on whichever engine the plan names."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from ..config import Settings
from ..console import counted, say, warn
from ..dataset.training_data import TrainingData
from ..engines import make_engine
from ..errors import TrainingError, UserError
from ..hardware import return_freed_memory
from ..modeling.generation import generate
from ..modeling.loading import Loader
from ..modeling.lora import Adapter, saved_token_ids, unlearned_tokens
from ..modeling.skeleton import decoder_layers
from ..modeling.tree_check import why_no_tree
from ..planner.plan import Plan, make_plan
from ..planner.zero_config import zero_config
from ..ranks import Ranks
from ..run import Run, step_of
from .reporting import Reporter
from .schedule import learning_rate
from .torch_step import Stepper

Write = Callable[[Path], None]


class TransformersBackend:
    def __init__(self, plan: Plan, config: PretrainedConfig, ranks: Ranks) -> None:
        self._settings, self._config, self._ranks = plan.settings, config, ranks
        on_deepspeed = plan.layout.sharding.startswith("zero") and plan.settings.backend != "transformers"
        self.name = "deepspeed" if on_deepspeed else "transformers"
        self.engine = make_engine(plan, ranks)
        self._adapter: Adapter | None = None
        self._checkpoint: Path | None = None

    def load(self, data: TrainingData, checkpoint: Path | None) -> None:
        settings, self._checkpoint = self._settings, checkpoint
        if checkpoint and not settings.use_lora:
            settings = settings.model_copy(update={"base_model": str(checkpoint)})
        loader = Loader(settings, self._config, self.engine.compute.dtype, self.engine)
        self.model = loader.model
        if settings.gradient_checkpointing and not self.model.supports_gradient_checkpointing:
            raise UserError(f"{settings.base_model} has no gradient checkpointing. Leave that option out.")
        loader.load_ends()
        if settings.use_lora:
            token_ids = saved_token_ids(checkpoint) if checkpoint else self._tokens_to_learn(data)
            self._adapter = Adapter(self.model, settings, token_ids, checkpoint)
        loader.load_layers(self._adapter.first_value if self._adapter else None)
        self.engine.start(self.model)

    def generate(self, prompts: Sequence[list[int]], stop_ids: Sequence[int], max_new_tokens: int) -> list[list[int]]:
        in_step = self.engine.plan.layout.shards_weights
        job = partial(generate, prompts=prompts, stop_ids=stop_ids, max_new_tokens=max_new_tokens, in_step=in_step)
        return self._ranks.from_all(self.engine.infer(job))[0]

    def train(self, settings: Settings, data: TrainingData, run: Run) -> None:
        total_steps = data.total_steps(settings)
        stepper = self.make_stepper()
        done = self._restore(data)
        self._describe(settings, run, total_steps)
        try:
            with Reporter(settings, run, done, total_steps) as reporter:
                for step in range(done + 1, total_steps + 1):
                    started = time.perf_counter()
                    sequences = data.step(step, settings.global_batch)
                    metrics = stepper.train(step, sequences, learning_rate(settings, step, total_steps))
                    reporter.step(step, **metrics, seconds=time.perf_counter() - started)
                    if step % (settings.eval_steps or settings.save_steps) == 0 or step == total_steps:
                        loss = stepper.evaluate(data.held_out("validation", settings.global_batch))
                        if loss is not None:
                            reporter.evaluation(step, loss)
                    if step % settings.save_steps == 0:
                        run.save_checkpoint(step, self._collect_checkpoint(data), settings.keep_checkpoints)
            test_loss = stepper.evaluate(data.held_out("test", settings.global_batch))
        except torch.OutOfMemoryError as error:
            raise TrainingError(
                "The device ran out of memory. Try --gradient-checkpointing, a lower --pack-tokens "
                f"(now {self.engine.plan.layout.pack_tokens}) or --max-seq-length, or --quantization 4bit."
            ) from error
        if test_loss is not None:
            say(f"Test loss {test_loss:.4f}")
            run.update(test_loss=test_loss)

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

    def make_stepper(self) -> Stepper:
        """Settles how steps are computed, and puts the model into that state."""
        engine, plan = self.engine, self.engine.plan
        if plan.layout.packing == "tree":
            reasons = self._ranks.from_all(
                engine.infer(partial(why_no_tree, compute=engine.compute, longest=plan.longest))
            )
            if reason := next(filter(None, reasons), None):
                warn(
                    f"Tree packing cannot serve this model exactly: {reason}. Training one sequence at a time instead."
                )
                kept = {"packing": "none", "sharding": plan.layout.sharding, "offload": plan.layout.offload}
                unpacked = make_plan(
                    plan.model.architecture, plan.settings.model_copy(update=kept), plan.machine, plan.longest
                )
                engine.plan = replace(plan, layout=unpacked.layout)
        if engine.plan.layout.gradient_checkpointing:
            # Stopped early, a layer would skip the hooks that release its gathered weights.
            options = {"use_reentrant": False, "early_stop": not plan.layout.shards_weights}
            self.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)
            if engine.compute.device.type == "cpu":  # or the holes that layers leave would outgrow what was saved
                for layer in decoder_layers(self.model):
                    layer.register_forward_pre_hook(lambda *_: return_freed_memory())
        return Stepper(engine)

    def _tokens_to_learn(self, data: TrainingData) -> list[int]:
        asked = self._settings.train_control_tokens
        if not data.labeller.has_seen_chats or asked is False:
            return []
        control_ids = data.labeller.template.control_ids
        token_ids = control_ids if asked else self._ranks.decide(partial(unlearned_tokens, self.model, control_ids))
        if token_ids:
            tokens = " ".join(data.labeller.tokenizer.convert_ids_to_tokens(token_ids))
            say(f"Training the embeddings of {tokens} too{'' if asked else ': the base model never learned them'}.")
        return token_ids

    def _describe(self, settings: Settings, run: Run, total_steps: int) -> None:
        plan, compute = self.engine.plan, self.engine.compute
        trained = sum(getattr(p, "ds_numel", None) or p.numel() for p in self.engine.trained.values())
        say(
            f"Training {trained:,} weights for {counted(total_steps, 'step')} of {settings.global_batch} "
            f"conversations, with {self.name} on {compute.device.type}, in {counted(self._ranks.count, 'rank')}."
        )
        run.update(
            settings=run.record["settings"] | {"optim": plan.model.optim, "precision": compute.precision},
            device=compute.device.type,
            world_size=self._ranks.count,
            weight_bytes_per_rank=max(self._ranks.from_all(self.engine.weight_bytes())),
            layout=asdict(plan.layout),
            total_steps=total_steps,
        )
        if plan.layout.sharding.startswith("zero"):
            own = run.folder / "ds_config.json"
            if not own.exists() or own.name in run.record.get("other_files", ()):  # it may be the user's own
                run.update(other_files=[own.name])
                run.write_json(own.name, zero_config(plan))

    def _collect_checkpoint(self, data: TrainingData) -> Write:
        write_result, states = self.collect_result(), self.engine.optimizer_states()

        def write(folder: Path) -> None:
            write_result(folder)
            torch.save(states, folder / "optimizer.pt")
            (folder / "data_counts.json").write_text(json.dumps(data.progress))

        return write

    def _restore(self, data: TrainingData) -> int:
        if not self._checkpoint:
            return 0
        states: Any = torch.load(self._checkpoint / "optimizer.pt", map_location="cpu", weights_only=True)
        self.engine.restore(states)
        data.restore(json.loads((self._checkpoint / "data_counts.json").read_text()))
        return step_of(self._checkpoint)
