"""Times a random model of Qwen3-4B's shape beside plain transformers with PEFT, and holds its memory to the plan."""

import gc
import json
import math
import random
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PretrainedConfig

from common.dataset.conversation import Batch, TokenSequence
from common.families import hub
from common.modeling.device import Compute
from common.modeling.skeleton import build_skeleton
from common.modeling.twins import twin_config
from common.modeling.weight_files import CPU, WeightFiles
from common.planner.hardware import GIB
from common.planner.plan import Plan
from common.settings.recipes import resolve
from common.settings.registry import base_configs, get_model_config
from common.train.objectives import CrossEntropy

from .contenders import Steps, plan_here
from .meters import Meter, StepResult, matmul_rate, needed_operations, pairs_of
from .stepping import RECIPE, open_backend, random_rows, take_step, with_stock_adapter

_MODEL, _TIMED_STEPS, _AGREEMENT = "qwen3-4b", 3, {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}


class RandomWeights(WeightFiles):
    """Drawn on the device from each tensor's name, so that nothing is fetched or stored."""

    def __init__(self, config: PretrainedConfig, device: torch.device) -> None:
        super().__init__(config.name_or_path, None, paths=[])
        model, self._device = build_skeleton(config, torch.float32), device
        self._shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def read(self, name: str, device: torch.device = CPU) -> Tensor:
        draw = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = 0.02 * torch.randn(self._shapes[name], generator=draw, device=self._device)
        return (values + (values.ndim == 1)).to(device)


def time_real_shape(folder: Path, is_full_size: bool) -> Iterator[dict[str, Any]]:
    length, config = 2048 if is_full_size else 64, _write_config(folder, is_full_size)
    settings = resolve(RECIPE, {"base_model": str(folder), "kernels": "compiled"})
    plan, draw = plan_here(settings, length), random.Random(0)
    compute = Compute(torch.device(plan.machine.device), plan.precision)
    weights = RandomWeights(config, compute.device)
    steps = [random_rows(draw, [length] * settings.global_batch, config.vocab_size) for _ in range(1 + _TIMED_STEPS)]

    tokens, rate = length * settings.global_batch, matmul_rate(compute.device.type, compute.precision)
    yield {"parameters": plan.architecture.total_parameters, "precision": compute.precision, "length": length}

    operations = needed_operations(plan.architecture, tokens, tokens, pairs_of([length] * settings.global_batch))
    memory, ours, fallbacks = {}, list[StepResult](), list[str]()
    checkpointed = plan_here(settings.replace(gradient_checkpointing=True, pack_tokens=plan.layout.pack_tokens), length)
    for name, own_plan, own_steps in (("as planned", plan, steps), ("checkpointed", checkpointed, steps[:2])):
        results, failures = _time_product(own_plan, config, weights, own_steps)
        planned = own_plan.device_bytes - own_plan.parts["libraries"] * is_full_size
        memory[name] = {"planned_gib": planned / GIB, "peak_gib": max(each.peak_bytes for each in results[1:]) / GIB}
        ours, fallbacks = ours or results, fallbacks + failures
        seconds = median(each.seconds for each in ours[1:])
        # On a CPU at this size, the peak is that of the libraries and the compiler.
        holds = all(each["peak_gib"] <= each["planned_gib"] for each in memory.values()) if is_full_size else None
        yield {
            "tokens_per_second": {"ours": tokens / seconds},
            "share_of_matmul_rate": operations / seconds / rate,
            **{"layout": vars(plan.layout), "memory": memory, "plan_holds": holds, "fallbacks": fallbacks},
            "parts": {"kernels": not fallbacks} | ({} if holds is None else {"plan holds": holds}),
        }
        _free()

    setting, stock = _time_peft(plan, config, weights, steps, compute)
    pefts_seconds = median(each.seconds for each in stock[1:])
    pairs = {name: [getattr(each[0], name) for each in (ours, stock)] for name in ("loss", "grad_norm")}
    agree = all(math.isclose(*pair, rel_tol=_AGREEMENT[compute.precision]) for pair in pairs.values())
    yield {
        "tokens_per_second": {"ours": tokens / seconds, "peft": tokens / pefts_seconds},
        "times_as_fast_as_peft": pefts_seconds / seconds,
        **{"peft_setting": setting, "ours_and_pefts": pairs, "they_agree": agree, "parts": {"agrees with PEFT": agree}},
    }


def time_long_step(folder: Path, is_full_size: bool) -> Iterator[dict[str, Any]]:
    """One conversation, of which a tenth is trained. Its loss must be that of a pass which learns nothing."""
    config, length = _write_config(folder, is_full_size), 131_072 if is_full_size else 2048
    flags = {"base_model": str(folder), "output_dir": folder, **({} if is_full_size else {"tile_tokens": 512})}
    plan = plan_here(resolve(RECIPE, flags), length)
    backend = open_backend(plan, config, RandomWeights(config, torch.device(plan.machine.device)))
    rows, meter = (
        random_rows(random.Random(0), [length], config.vocab_size, length * 9 // 10),
        Meter(plan.machine.device),
    )
    expected = backend.loss(Batch.of(rows), CrossEntropy())
    meter.start()
    metrics = take_step(backend, 1, rows, plan.settings.lr)
    meter.stop()
    result, planned = meter.result(metrics.loss, metrics.grad_norm), plan.device_bytes - plan.parts["libraries"]
    parts = {"kernels": not backend.kernels.failures, "a finite gradient": math.isfinite(result.grad_norm)}
    parts["the same loss"] = math.isclose(result.loss, expected, rel_tol=_AGREEMENT[plan.precision])
    if is_full_size:
        parts["plan holds"] = result.peak_bytes <= planned and backend.plan.layout == plan.layout
    yield {
        **{"length": length, "tokens_per_second": length / result.seconds, "layout": vars(plan.layout)},
        **{"planned_gib": planned / GIB, "peak_gib": result.peak_bytes / GIB, "parts": parts},
    }


def _write_config(folder: Path, is_full_size: bool) -> PretrainedConfig:
    fields = base_configs()[get_model_config(_MODEL).hf_id] if is_full_size else twin_config(_MODEL)
    (folder / "config.json").write_text(json.dumps(fields))
    return hub.load_config(str(folder), False)


def _time_product(
    plan: Plan, config: PretrainedConfig, weights: WeightFiles, steps: Steps
) -> tuple[list[StepResult], list[str]]:
    backend = open_backend(plan, config, weights)

    def step(rows: list[TokenSequence]) -> tuple[float, float]:
        metrics = take_step(backend, 1, rows, plan.settings.lr)
        return metrics.loss, metrics.grad_norm

    results = _timed(step, steps, plan.machine.device)
    return results, backend.kernels.failures + ["It ran out of memory as planned"] * (
        backend.plan.layout != plan.layout
    )


def _time_peft(
    plan: Plan, config: PretrainedConfig, weights: WeightFiles, steps: Steps, compute: Compute
) -> tuple[str, list[StepResult]]:
    """In the largest batches that fit."""
    with compute.device:
        stock = AutoModelForCausalLM.from_config(config, dtype=compute.dtype)
    for name, parameter in stock.named_parameters():
        parameter.data.copy_(weights.read(name, compute.device))
    model = with_stock_adapter(stock, plan.settings).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, plan.settings.lr, weight_decay=plan.settings.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(compute.device.type, 1024.0, enabled=compute.precision == "fp16")

    def step(batch: int, rows: list[TokenSequence]) -> tuple[float, float]:
        optimizer.zero_grad()
        total = torch.zeros((), device=compute.device)
        for ids in torch.stack([torch.as_tensor(row.input_ids) for row in rows]).long().to(compute.device).split(batch):
            with compute.autocast():
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss * len(ids) / len(rows)
            scaler.scale(loss).backward()
            total += loss.detach()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(trained, plan.settings.max_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        return float(total), float(norm)

    for batch in (4, 2, 1):
        try:
            return f"batches of {batch}", _timed(partial(step, batch), steps, plan.machine.device)
        except torch.OutOfMemoryError:
            print(f"PEFT does not fit in batches of {batch}.")
        _free()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return "batches of 1, with checkpointing", _timed(partial(step, 1), steps, plan.machine.device)


def _timed(step: Callable[[list[TokenSequence]], tuple[float, float]], steps: Steps, device: str) -> list[StepResult]:
    meter, results = Meter(device), []
    for rows in steps:
        meter.start()
        figures = step(rows)
        meter.stop()
        results.append(meter.result(*figures))
    return results


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
