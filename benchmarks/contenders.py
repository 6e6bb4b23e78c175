"""The product and TRL's SFTTrainer, each taking the same steps from the same first adapter."""

import contextlib
import io
import tempfile
import time
from typing import Any, NamedTuple

from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

from common import hub
from common.backends.transformers_backend import TransformersBackend
from common.config import Settings
from common.dataset.conversation import TokenSequence
from common.dataset.training_data import TrainingData
from common.hardware import this_machine
from common.modeling.device import DTYPES
from common.modeling.lora import Adapter
from common.planner.plan import Plan, make_plan
from common.planning import find_architecture
from common.ranks import Ranks

Steps = list[list[TokenSequence]]

TRL_DEFAULT = "TRL default (4 x 4, checkpointing)"
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    TRL_DEFAULT: {"per_device_train_batch_size": 4, "gradient_checkpointing": True},
    "TRL 4 x 4": {"per_device_train_batch_size": 4},
    "TRL 4 x 4, padding-free": {"per_device_train_batch_size": 4, "padding_free": True},
    "TRL 1 x 16": {"per_device_train_batch_size": 1},
    "TRL 1 x 16, whole logits": {"per_device_train_batch_size": 1, "loss_type": "nll"},
}


class StepResult(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float


def plan_here(settings: Settings, longest: int) -> Plan:
    return make_plan(find_architecture(settings), settings, this_machine(), longest)


def run_product(settings: Settings, data: TrainingData, steps: Steps) -> list[StepResult]:
    config = hub.load_config(settings.base_model, False)
    backend = TransformersBackend(plan_here(settings, data.longest), config, Ranks())
    backend.load(data, None)
    stepper = backend.make_stepper()
    results = []
    for number, sequences in enumerate(steps, 1):
        started = time.perf_counter()
        metrics = stepper.train(number, sequences, settings.lr)
        results.append(StepResult(time.perf_counter() - started, metrics["loss"], metrics["grad_norm"]))
    return results


class _Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def run_trl(settings: Settings, data: TrainingData, steps: Steps, options: dict[str, Any]) -> list[StepResult]:
    plan = plan_here(settings, data.longest)
    model = AutoModelForCausalLM.from_pretrained(settings.base_model, dtype=DTYPES[plan.model.precision])
    adapted = Adapter(model, settings).peft_model
    for module in model.modules():
        vars(module).pop("forward", None)  # our first adapter, under PEFT's own forward
    rows = [{"input_ids": s.input_ids.tolist(), "labels": s.labels.tolist()} for step in steps for s in step]
    stopwatch = _Stopwatch()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = SFTConfig(
            output_dir=folder,
            gradient_accumulation_steps=settings.global_batch // options["per_device_train_batch_size"],
            max_steps=len(steps),
            train_sampling_strategy="sequential",
            learning_rate=settings.lr,
            lr_scheduler_type="constant",
            weight_decay=settings.weight_decay,
            max_length=None,
            bf16=plan.model.precision == "bf16",
            use_cpu=plan.machine.device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataset_kwargs={"skip_prepare_dataset": True},
            **{"gradient_checkpointing": False, **options},
        )
        trainer = SFTTrainer(
            model=adapted,
            args=arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=data.labeller.tokenizer,
            callbacks=[stopwatch],
        )
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [StepResult(t, log["loss"], log["grad_norm"]) for t, log in zip(stopwatch.seconds, logs, strict=True)]
