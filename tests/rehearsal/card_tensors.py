"""Fake CUDA tensors. They say "cuda" to torch and to the product, and keep their values in host memory.

So the product takes its CUDA branches under CUDA's autocast, a tensor left on the host raises as it would on a card,
and the results can still be compared with the reference. torch's own `FakeTensor` has no values to route experts by.
"""

import traceback
import weakref
from collections import Counter
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from common.modeling import spill
from common.modeling.kernels import flex, fused

from ..helpers import ROOT
from .absent_card import CUDA, absent_card
from .attention_on_the_host import on_the_host
from .delta_rule_on_the_host import fla_by_its_definition

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.copy_)
_TAKING_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READ_BY_THE_HOST = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten.allclose)
_ONLY_ALLOCATING = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
_WITH_ONE_GROUPED_KERNEL = (90, 100)


class CardTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        return torch.Tensor._make_subclass(cls, values, False, dispatch_device=True, device_for_backend_keys=CUDA)

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        assert operation is torch.ops.prim.device.default, f"{operation} was called after the rehearsal"
        return CUDA

    def tolist(self):
        return self.cpu().tolist()


class Card(TorchDispatchMode):
    """`waits` counts where the host would wait for the device, by the product's line. `launches` counts kernels.

    `held` is the bytes of the card's living tensors, and `peak` the most that it has been.
    """

    def __init__(self, architecture):
        super().__init__()
        self._architecture, self.waits, self.launches = architecture, Counter(), 0
        self.held, self.peak, self.pinned_blocks, self._storages = 0, 0, [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.prim.device.default:
            return CUDA
        kwargs, kind = dict(kwargs or {}), operation.overloadpacket
        if kwargs.pop("pin_memory", None):
            self.pinned_blocks.append(operation(*args, **kwargs))
            return self.pinned_blocks[-1]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_card = any(isinstance(tensor, CardTensor) for tensor in tensors)
        ends_on_card = kwargs["device"].type == "cuda" if kwargs.get("device") else on_card
        if not (on_card or ends_on_card):
            return operation(*args, **kwargs)
        if kind is aten.resize_:  # a change of shape does not show through shared memory
            with _disable_current_modes(), torch._C._DisableTorchDispatch():
                args[0].data = self._allocated(_values(args[0]).clone().resize_(args[1]))
            return args[0]

        on_host = [tensor for tensor in tensors if not isinstance(tensor, CardTensor)]
        if kind in _COPIES:
            is_upload = ends_on_card and tensors[-1] is next(iter(on_host), None)
            is_async = kwargs.get("non_blocking") or args[2:] == (True,)
            if (on_host or not ends_on_card) and not (is_upload and is_async and hasattr(tensors[-1], "is_locked")):
                self._wait()
        elif kind in _TAKING_HOST_INDICES and isinstance(args[0], CardTensor):
            indices = [index for index in args[1] if index is not None]
            if any(index.dtype == torch.bool or not isinstance(index, CardTensor) for index in indices):
                self._wait()
        elif on_card and any(tensor.ndim for tensor in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
        elif kind in _READ_BY_THE_HOST or (kind is aten._grouped_mm and not self._has_grouped_kernel(args[0])):
            self._wait()
        is_transfer = kind in _COPIES and bool(on_host)
        self.launches += not (operation.is_view or kind in _ONLY_ALLOCATING or is_transfer)
        if operation.namespace == "c10d":
            return _collective(operation, args, kwargs)
        return self._on_the_host(operation, args, kwargs, ends_on_card)

    def _on_the_host(self, operation, args, kwargs, ends_on_card):
        given = {}

        def unwrapped(tensor):
            values = _values(tensor) if isinstance(tensor, CardTensor) else tensor
            given[id(values)] = tensor
            return values

        def wrapped(values):
            if operation._schema.is_mutable and id(values) in given:
                return given[id(values)]
            return self._allocated(values) if ends_on_card else values

        args, kwargs = tree_map_only(torch.Tensor, unwrapped, (args, kwargs))
        if kwargs.get("device") and ends_on_card:
            kwargs["device"] = torch.device("cpu")
        return tree_map_only(torch.Tensor, wrapped, on_the_host(operation, args, kwargs))

    def _allocated(self, values):
        storage = values.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._freed, storage._cdata, storage.nbytes())
        return CardTensor(values)

    def _freed(self, storage, size):
        self._storages.remove(storage)
        self.held -= size

    def _has_grouped_kernel(self, rows):
        """Elsewhere torch reads the offsets on the host, and loops."""
        return self._architecture in _WITH_ONE_GROUPED_KERNEL and rows.dtype == torch.bfloat16

    def _wait(self):
        frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(ROOT / "common"))]
        self.waits[f"{Path(frames[-1].filename).name}: {frames[-1].line}" if frames else "outside the product"] += 1


@contextmanager
def rehearsing(architecture):
    """Compiled kernels run uncompiled here. `ahead_of_time` is what compiles."""
    with ExitStack() as stack:
        for patch in (
            absent_card(architecture),
            mock.patch.object(torch.Tensor, "pin_memory", _pinned),
            mock.patch.object(fused, "compiled", lambda function: function),
            mock.patch.object(flex, "_compiled", lambda: _attend_by_blocks),
            fla_by_its_definition(),
            mock.patch.object(spill, "ThreadPoolExecutor", _SameThread),
            mock.patch.object(torch.Tensor, "record_stream", lambda *_: None),
            mock.patch.multiple(torch.cuda, current_stream=mock.Mock(), Stream=mock.Mock(), stream=mock.MagicMock()),
            mock.patch.multiple(torch.cuda, get_rng_state=lambda *_: torch.get_rng_state(), set_rng_state=mock.Mock()),
            torch.autograd.set_multithreading_enabled(False),
        ):
            stack.enter_context(patch)
        torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor() would allocate on the card by itself
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        yield stack.enter_context(Card(architecture))


class _SameThread(Executor):
    """A dispatch mode holds in one thread only."""

    def __init__(self, _):
        pass

    def submit(self, function):
        future = Future()
        future.set_result(function())
        return future


def _collective(operation, args, kwargs):
    """Runs it on copies. gloo's threads keep their tensors until they are next scheduled, which `held` would count."""
    originals = {}

    def copied(tensor):
        copy = _values(tensor).clone()
        originals[copy] = tensor
        return copy

    result = operation(*tree_map_only(torch.Tensor, copied, args), **kwargs)
    torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for copy, tensor in originals.items():
        _values(tensor).copy_(copy)
    return tree_map_only(torch.Tensor, originals.get, result)


def _values(tensor):
    with _disable_current_modes():
        view = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(*view)


def _pinned(tensor):
    copy = tensor.clone()
    copy.is_locked = True
    return copy


def _attend_by_blocks(query, key, value, block_mask, scale, enable_gqa, kernel_options=None):
    tokens = torch.arange(query.shape[2], device=CUDA)
    blocks = tokens // flex.BLOCK

    def pairs(counts, indices):
        listed = torch.arange(indices.shape[-1], device=CUDA) < counts[0, 0, :, None]
        return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)[blocks][:, blocks]

    partial = pairs(block_mask.kv_num_blocks, block_mask.kv_indices)
    whole = pairs(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    visible = whole | partial & block_mask.mask_mod(0, 0, tokens[:, None], tokens)
    return scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=enable_gqa)
