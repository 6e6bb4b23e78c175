"""Checks the CUDA path on this GPU, without a network: its exactness, the plan's memory, and its speed beside PEFT.

Without a GPU the same code runs on the CPU, with the timed model at a twin's size.
"""

import argparse
import gc
import json
import os
import random
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.backends.torch_step import Stepper
from common.dataset.conversation import TokenSequence
from common.hardware import this_machine
from common.recipes import resolve
from common.twins import twin_folder
from common.twins.configs import VOCABULARY

from .arguments import writable_file
from .contenders import plan_here
from .real_shape import time_real_shape
from .stepping import RECIPE, open_stepper, random_rows

# Dense with norms on its heads; latent attention with experts; and an FP8 checkpoint.
_TWINS = {"qwen3-4b": "none", "glm47-flash": "4bit", "devstral-123b": "8bit"}
_PACK_TOKENS, _EXACT = 1024, 1e-4


def check_twin(key: str, precision: str | None) -> dict[str, Any]:
    """In half precision, the fast path may be twice as far from the fp32 reference as stock code is."""
    draw, flags = (
        random.Random(0),
        {"base_model": str(twin_folder(key)), "quantization": _TWINS[key], "precision": precision},
    )
    rows = random_rows(draw, [400, 350, 520], VOCABULARY, shared=300) + random_rows(draw, [40, 333, 190], VOCABULARY)

    def stepper(**changes: Any) -> Stepper:
        return open_stepper(plan_here(resolve(RECIPE, flags | changes), 520))

    reference = _outcome(stepper(packing="none", precision="fp32"), rows)
    fast = stepper(kernels="compiled", pack_tokens=_PACK_TOKENS)
    errors = _errors(_outcome(fast, rows), reference)
    allowed = dict.fromkeys(errors, _EXACT)
    if fast.plan.model.precision != "fp32":
        stock = _errors(_outcome(stepper(packing="none"), rows), reference)
        allowed = {name: max(2 * error, 5e-3) for name, error in stock.items()}

    graphs = torch._dynamo.utils.counters["stats"]
    fast.train(2, random_rows(draw, [77, 201], VOCABULARY), 0.0)
    before = graphs["unique_graphs"]
    waits = _count_waits(partial(fast.train, 3, random_rows(draw, [130, 259, 61], VOCABULARY), 0.0))
    recompiled = graphs["unique_graphs"] - before
    # A step's end reads its loss and its gradient's norm, and each layer of experts reads how its tokens are routed.
    allowed_waits = 2 + sum(bool(layer.experts) for layer in fast.plan.model.architecture.layers)
    kernels = {name: "compiled" if compiles else "fused" for name, compiles in fast.kernels.in_use.items()}
    is_exact = all(errors[name] <= allowed[name] for name in errors)
    return {
        "passed": is_exact and not fast.kernels.failures and not recompiled and (waits or 0) <= allowed_waits,
        **{"precision": fast.plan.model.precision, "relative_errors": errors, "allowed": allowed},
        **{"kernels": kernels, "fallbacks": fast.kernels.failures},
        **{"graphs_compiled_for_new_lengths": recompiled, "waits_for_the_gpu": waits, "allowed_waits": allowed_waits},
    }


def _outcome(stepper: Stepper, rows: list[TokenSequence]) -> dict[str, Tensor]:
    trained, draw, gradients = stepper.engine.trained, torch.Generator().manual_seed(0), []
    for name, parameter in trained.items():
        if "lora_B" in name:  # at zero, half of the gradients would be zero on every path
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=draw))

    def keep_gradients(*_: Any) -> None:
        gradients.append(torch.cat([parameter.grad.flatten().cpu() for parameter in trained.values()]))

    with stepper.engine.optimizer.register_step_pre_hook(keep_gradients):
        metrics = stepper.train(1, rows, 0.0)
    figures = {"loss": metrics["loss"], "grad_norm": metrics["grad_norm"], "eval_loss": stepper.summed_loss(rows)}
    return {"gradients": gradients[0], **{name: torch.tensor(value) for name, value in figures.items()}}


def _errors(found: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    return {name: float((found[name] - wanted).norm() / wanted.norm()) for name, wanted in reference.items()}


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--json", type=writable_file, default="gpu-check.json", help="where the findings go")
    parser.add_argument("--twin", action="append", choices=list(_TWINS), help="leave out the other twins; repeatable")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], help="for the twins (the hardware's best)")
    arguments = parser.parse_args()
    machine, started = this_machine(), time.monotonic()
    os.environ.setdefault("DS_ACCELERATOR", machine.device)
    if machine.device != "cuda":
        print("There is no NVIDIA GPU, so this checks the same code on the CPU. It says nothing of CUDA.")
    findings: dict[str, Any] = {
        "device": machine.device,
        "name": machine.name,
        "torch": torch.__version__,
        "checks": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        checks = {key: partial(check_twin, key, arguments.precision) for key in arguments.twin or _TWINS}
        checks["speed and memory"] = partial(time_real_shape, Path(folder), machine.device == "cuda")
        for name, check in checks.items():
            try:
                found = check()
            except Exception:  # noqa: BLE001 - a GPU may be at hand only once, so the other checks still run
                found = {"passed": False, "error": traceback.format_exc()}
            print(f"{name}: {json.dumps(found, indent=2)}", flush=True)
            findings["checks"][name] = found
            findings["passed"] = all(each["passed"] for each in findings["checks"].values())
            findings["seconds"] = round(time.monotonic() - started)
            arguments.json.write_text(json.dumps(findings, indent=2) + "\n")
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()
    for name, found in findings["checks"].items():
        print(f"{name}: {'passed' if found['passed'] else 'FAILED'}")
    print(f"{'Passed' if findings['passed'] else 'FAILED'} in {findings['seconds']} s. See {arguments.json}")
    sys.exit(not findings["passed"])


if __name__ == "__main__":
    main()
