"""Chooses the device and the precision."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ..config import Precision
from ..errors import UserError
from ..hardware import free_host_memory

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Compute:
    device: torch.device
    precision: Precision

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def free_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if self.device.type == "mps":
            return min(free_host_memory(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
        return free_host_memory()


def choose_compute(asked: Precision | None, parameter_count: int) -> Compute:
    if torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if asked == "bf16" and not has_bf16:
            raise UserError("This GPU has no bf16 arithmetic. Use --precision fp16, or leave the choice open.")
        return Compute(torch.device("cuda", 0), asked or ("bf16" if has_bf16 else "fp16"))
    if torch.backends.mps.is_available():
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return Compute(torch.device("mps"), asked or ("bf16" if has_bf16 else "fp32"))
    if asked == "fp16":
        raise UserError("fp16 needs a GPU, and this machine has none. Use --precision bf16 or fp32.")
    # fp32 is exact, and bf16 is over ten times slower on a CPU that lacks its instructions.
    has_bf16 = any(present for name, present in torch.cpu.get_capabilities().items() if "bf16" in name)
    is_large = parameter_count > 10**9
    return Compute(torch.device("cpu"), asked or ("bf16" if has_bf16 and is_large else "fp32"))
