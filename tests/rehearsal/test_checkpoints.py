"""What a checkpoint puts on a card. Two real ranks have a fake card each, and gloo moves what NCCL would."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.checkpoint_peak import PIECE_BYTES, save_and_load
from benchmarks.stepping import open_backend, take_step
from common.distributed import ranks as ranks_module
from common.distributed.ranks import RENDEZVOUS_VARIABLE, Ranks
from common.planner.hardware import typical_machine

from .card_tensors import rehearsing
from .test_steps import ROWS, plan_for


def gather_objects(ranks, value, device):
    gathered = [None] * ranks.count if ranks.is_first else None
    dist.gather_object(torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, value), gathered)
    return gathered or []


def gloo_at_its_slowest():
    """As on a busy machine, a finished all-gather still holds its tensors when the next collective runs."""
    all_gather, finished = dist.all_gather, []

    def keeping_its_work(*args, **kwargs):
        finished.append(all_gather(*args, **kwargs, async_op=True))
        finished[-1].wait()

    return mock.patch.object(dist.distributed_c10d, "all_gather", keeping_its_work)


def measure(rank, folder, to_first):
    """The bytes of the whole state, and the most that saving and loading add to this rank's card."""
    os.environ[RENDEZVOUS_VARIABLE] = (folder / "store").as_uri()
    ranks_module._BYTES_IN_TRANSIT, Ranks.to_first, ranks = PIECE_BYTES, to_first, Ranks(rank, 2, 0, 2, True)
    ranks_module.TIMEOUT = timedelta(minutes=2)  # a rank that fails must not leave the other waiting
    ranks.join(on_gpus=False)
    flags = {"gpus": 2, "sharding": "experts", "lora_targets": ["experts"], "kernels": "stock"}
    plan = plan_for("kimi-k2-1t", typical_machine("h100", 2), **flags)
    as_nccl = mock.patch.object(dist.distributed_c10d, "_get_object_coll_device", lambda _=None: "cuda")
    with rehearsing(90) as card, as_nccl, gloo_at_its_slowest():
        backend = open_backend(plan, ranks=ranks)
        take_step(backend, 1, ROWS, 1e-4)
        card.peak = before = card.held
        assert save_and_load(backend.engine, folder / "optimizer.pt")
        return (folder / "optimizer.pt").stat().st_size, card.peak - before


@pytest.mark.parametrize("to_first", [Ranks.to_first, gather_objects], ids=["ours", "gather_object"])
def test_no_card_needs_the_whole_optimizer_state(to_first, tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        (whole, on_first), (_, on_second) = pool.map(measure, range(2), [tmp_path] * 2, [to_first] * 2)
    assert whole > 100 * PIECE_BYTES
    if to_first is gather_objects:
        assert on_first > whole
    else:
        assert max(on_first, on_second) <= PIECE_BYTES
