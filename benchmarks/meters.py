"""A step's time and peak memory, and the rate at which this machine multiplies matrices."""

import re
import resource
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from common.modeling.device import Compute, multiply
from common.modeling.kernels import onednn
from common.planner.architecture import Architecture
from common.settings.schema import Precision


class StepResult(NamedTuple):
    seconds: float
    loss: float
    grad_norm: float
    peak_bytes: int  # allocated on a GPU; else resident, with the libraries


class Meter:
    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"

    def start(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        with suppress(OSError):  # where the peak cannot be reset, it is that of the whole process
            Path("/proc/self/clear_refs").write_text("5")
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self._started
        self.peak_bytes = torch.cuda.max_memory_allocated() if self._on_gpu else _peak_resident()

    def result(self, loss: float, grad_norm: float) -> StepResult:
        return StepResult(self.seconds, loss, grad_norm, self.peak_bytes)


def _peak_resident() -> int:
    if sys.platform == "linux" and (found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matmul_rate(device: str, precision: Precision) -> float:
    """Operations a second, at best and through the faster library, on square matrices that are already in memory."""
    compute = Compute(torch.device(device), precision)
    product = onednn.product if onednn.is_faster(compute) else multiply
    size, meter, times = 8192 if device == "cuda" else 1536, Meter(device), []
    first, second = torch.randn(2, size, size, dtype=compute.dtype, device=device)
    for _ in range(12):
        meter.start()
        product(first, second)
        meter.stop()
        times.append(meter.seconds)
    return 2 * size**3 / min(times)


def needed_operations(model: Architecture, tokens: float, labels: float, pairs: float) -> float:
    """Of a LoRA step, forwards and backwards: what no implementation can avoid.

    `pairs` are those of a query and a key that it sees. Attention has two products forwards, and four backwards.
    """
    multiplied = model.active_parameters - model.tower_weights - model.outer_weights
    attention = 12 * pairs * sum(layer.query_width for layer in model.layers)
    return 4 * (multiplied * tokens + model.hidden * model.vocabulary * labels) + attention


def pairs_of(lengths: Iterable[int]) -> int:
    """Of sequences that share nothing."""
    return sum(length * (length + 1) // 2 for length in lengths)
