"""The checks of `make gpu-check`. Each yields its findings as it makes them, and runs in a process of its own."""

import json
import math
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from common.dataset.conversation import Batch, TokenSequence
from common.modeling.device import Compute, open_device, upload
from common.modeling.kernels.checks import head_sizes, why_no_block_kernel, why_no_flex
from common.modeling.kernels.cuda_attention import EfficientKernel, FlashKernel
from common.modeling.twins import VOCABULARY, twin_folder
from common.planner.hardware import this_machine
from common.sampling.tree import TreeSampler
from common.settings.recipes import resolve
from common.settings.registry import base_configs
from common.train.objectives import CrossEntropy
from common.train.torch_backend import TorchBackend

from .checkpoint_peak import check_checkpoint_peak
from .contenders import plan_here
from .gpu_check import ATTENTION, CHECKPOINT, DEVICE, DISAGREEING, EXPERTS, LONG_STEP, SPEED, TWINS, UNSLOTH
from .real_shape import time_long_step, time_real_shape
from .sampling_checks import (
    allowed_error,
    busy_answers,
    log_prob_errors,
    plain_log_probs,
    step_on_rewards,
    with_a_learned_adapter,
)
from .stepping import RECIPE, open_backend, random_rows, take_step
from .whole_runs import EXACT, Findings, check_disagreeing_ranks, check_experts, check_unsloth, relative_errors

_PACK_TOKENS = 1024


def check_device() -> Findings:
    machine = this_machine()
    yield {"device": machine.device, "name": machine.name, "torch": torch.__version__}
    open_device(machine.device)


def check_twin(key: str, precision: str | None) -> Findings:
    """In half precision, the fast path may be twice as far from the fp32 reference as stock code is."""
    draw = random.Random(0)
    flags = {"base_model": str(twin_folder(key)), "quantization": TWINS[key], "precision": precision}
    rows = random_rows(draw, [400, 350, 520], VOCABULARY, shared=300) + random_rows(draw, [40, 333, 190], VOCABULARY)

    def backend(**changes: Any) -> TorchBackend:
        opened = open_backend(plan_here(resolve(RECIPE, flags | changes), 520))
        hold_routing_fixed(opened.engine.model)
        return opened

    in_fp32 = backend(packing="none", precision="fp32")
    reference = _outcome(in_fp32, rows)
    fast = backend(kernels="compiled", pack_tokens=_PACK_TOKENS)
    kernels = {name: "compiled" if compiles else "fused" for name, compiles in fast.kernels.in_use.items()}
    yield {"kernels": kernels, "fallbacks": fast.kernels.failures, "parts": {"kernels": not fast.kernels.failures}}

    errors = relative_errors(_outcome(fast, rows), reference)
    allowed = dict.fromkeys(errors, EXACT)
    if fast.plan.precision != "fp32":
        stock = relative_errors(_outcome(backend(packing="none"), rows), reference)
        allowed = {name: max(2 * error, 5e-3) for name, error in stock.items()}
    parts = {name: errors[name] <= allowed[name] for name in errors}
    yield {"precision": fast.plan.precision, "relative_errors": errors, "allowed": allowed, "parts": parts}

    graphs = torch._dynamo.utils.counters["stats"]
    take_step(fast, 2, random_rows(draw, [77, 201], VOCABULARY), 0.0)
    before = graphs["unique_graphs"]
    waits = _count_waits(partial(take_step, fast, 3, random_rows(draw, [130, 259, 61], VOCABULARY), 0.0))
    recompiled = graphs["unique_graphs"] - before
    yield {"graphs_compiled_for_new_lengths": recompiled, "parts": {"compiles once": not recompiled}}
    # A step's end reads its loss and its gradient's norm, and each layer of experts reads how its tokens are routed.
    allowed_waits = 2 + sum(bool(layer.experts) for layer in fast.plan.architecture.layers)
    parts = {} if waits is None else {"waits": waits <= allowed_waits}
    yield {"waits_for_the_gpu": waits, "allowed_waits": allowed_waits, "parts": parts}

    answers = busy_answers(with_a_learned_adapter(fast).sampler, scale=8)
    error = max(log_prob_errors(with_a_learned_adapter(in_fp32), answers))
    most = allowed_error(plain_log_probs(fast, answers), plain_log_probs(in_fp32, answers))
    parts = {"sampler": isinstance(fast.sampler, TreeSampler) and error <= most}
    yield {"sampler_log_prob_error": error, "allowed_sampler_error": most, "parts": parts}

    step = step_on_rewards(fast, answers)
    gap = step.more_metrics["logprob_gap"]
    yield {"logprob_gap": gap, "parts": {"step on rewards": gap <= most and 0 < step.grad_norm < math.inf}}


def hold_routing_fixed(model: Any) -> None:
    """Makes a token's id choose its experts. Else rounding sends a few tokens elsewhere, which hides small errors."""
    routers = [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]
    if not routers:
        return
    bias = routers[0].e_score_correction_bias
    draws = torch.rand(VOCABULARY, bias.shape[-1], generator=torch.Generator().manual_seed(0))
    preferences = upload(2.0 * draws.argsort(), bias.device)  # scores lie between 0 and 1

    def route(_: Any, inputs: tuple[Tensor]) -> None:
        for router in routers:
            router.e_score_correction_bias = preferences[inputs[0].flatten()]

    model.get_input_embeddings().register_forward_pre_hook(route)


def registry_head_sizes() -> dict[tuple[int, int, int, int], str]:
    """Each that occurs, with a model that has it."""
    found = {}
    for hub_id, fields in base_configs().items():
        trained = fields.get("thinker_config", fields)
        found[head_sizes(SimpleNamespace(**trained.get("text_config", trained)))] = hub_id
    return found


def check_attention(precision: str | None) -> Findings:
    """The twins' heads are small. Only real ones show whether the kernels fit the card's shared memory."""
    plan = plan_here(resolve(RECIPE, {"tiny": True, "precision": precision}), 520)
    compute = Compute(open_device(plan.machine.device), plan.precision)
    widths = {sizes[2:]: (sizes, hub_id) for sizes, hub_id in registry_head_sizes().items()}
    for sizes, hub_id in widths.values():
        reason = why_no_flex(compute, sizes, None, _PACK_TOKENS)
        if compute.device.type == "cuda":
            kernel = FlashKernel() if compute.precision == "bf16" else EfficientKernel()
            reason = reason or why_no_block_kernel(compute, sizes, kernel, None)
        yield {hub_id: reason or "equal", "parts": {hub_id: reason is None}}


def _outcome(backend: TorchBackend, rows: list[TokenSequence]) -> dict[str, Tensor]:
    trained, draw, gradients = backend.engine.trained, torch.Generator().manual_seed(0), []
    for name, parameter in trained.items():
        if "lora_B" in name:  # at zero, half of the gradients would be zero on every path
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=draw))

    def keep_gradients(*_: Any) -> None:
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in trained.values()]))

    with backend.engine.optimizer.register_step_pre_hook(keep_gradients):
        metrics = take_step(backend, 1, rows, 0.0)
    figures = {
        "loss": metrics.loss,
        "grad_norm": metrics.grad_norm,
        "eval_loss": backend.loss(Batch.of(rows), CrossEntropy()),
    }
    return {"gradients": gradients[0], **{name: torch.tensor(value) for name, value in figures.items()}}


def _count_waits(step: Callable[[], Any]) -> int | None:
    if not torch.cuda.is_available():
        step()
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def main(name: str, path: str, precision: str | None = None) -> None:
    device = this_machine().device
    os.environ.setdefault("DS_ACCELERATOR", device)
    with tempfile.TemporaryDirectory() as folder, Path(path).open("w") as file:
        checks = {DEVICE: check_device(), ATTENTION: check_attention(precision)}
        checks[SPEED] = time_real_shape(Path(folder), is_full_size=device == "cuda")
        checks[LONG_STEP] = time_long_step(Path(folder), is_full_size=device == "cuda")
        checks[EXPERTS] = check_experts(Path(folder))
        checks[DISAGREEING] = check_disagreeing_ranks(Path(folder))
        checks[CHECKPOINT] = check_checkpoint_peak(Path(folder))
        checks[UNSLOTH] = check_unsloth(Path(folder))
        for findings in checks.get(name) or check_twin(name, precision):
            print(json.dumps(findings), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
