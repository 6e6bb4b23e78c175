"""fp32 matrix products through oneDNN. torch gives them to MKL, which leaves AVX-512 unused on AMD's processors."""

import os
from functools import cache

import torch
from torch import Tensor

from ...console import warn
from ..device import Compute, multiply

_LEAST_WORK = 2**22  # multiplications; a smaller product does not repay the call
_KEPT_SHAPES = "64"


def is_faster(compute: Compute) -> bool:
    """By the processor and not by a timing, so that a resumed run rounds as it did before."""
    if compute.device.type != "cpu" or compute.precision != "fp32" or not torch.backends.mkldnn.is_available():
        return False
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def limit_caches() -> None:
    """Each pack has a new length, and oneDNN and torch would each keep code for 1,024 shapes: up to a GiB."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, _KEPT_SHAPES)


def product(first: Tensor, second: Tensor, total: Tensor | None = None) -> Tensor:
    """As `device.multiply`."""
    if first.numel() * second.shape[1] < _LEAST_WORK or first.dtype != torch.float32:
        return multiply(first, second, total)
    if first.T.is_contiguous() and second.numel() < first.numel():  # only the second is read in either order
        result = linear(second.T, first).T
    else:
        result = linear(first, _dense(second.T))
    return result if total is None else total.add_(result)  # oneDNN's own addition is slower


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """`inputs @ weight.T`. oneDNN compiles code for each pair of shapes."""
    try:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    except RuntimeError as error:
        if "could not create a primitive" not in str(error):
            raise
        _warn_of_no_code()
        return inputs @ weight.T


@cache
def _warn_of_no_code() -> None:
    """Once it has lacked the memory for a shape's code, it fails on every new shape, however much is free."""
    warn("oneDNN ran out of memory for its code. Multiplying through torch instead, which is slower here.")


def _dense(matrix: Tensor) -> Tensor:
    """With any other strides, oneDNN takes its reference loop, which is a thousand times slower."""
    return matrix if matrix.T.is_contiguous() else matrix.contiguous()
