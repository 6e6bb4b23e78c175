"""Real ranks, forked from one process that has imported the libraries, so that a case takes seconds."""

import multiprocessing
import os
import tempfile
from pathlib import Path

import torch

from common.cli import main
from common.ranks import RENDEZVOUS_VARIABLE

_PRELOADED = ["tests.forked_ranks", "common.trainer", "common.backends.transformers_backend", "bitsandbytes"]
_SECONDS_BEFORE_A_HANG = 180


def run_ranks(*arguments, count=2, before=None):
    """The exit statuses of `zen-trainer train`. `before` is called in each rank first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_PRELOADED, "deepspeed", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"WORLD_SIZE": str(count), RENDEZVOUS_VARIABLE: Path(folder, "store").as_uri()}
        command = ["train", *map(str, arguments)]
        processes = [
            context.Process(target=_rank, args=(shared | {"RANK": str(rank)}, Path.cwd(), command, before))
            for rank in range(count)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(_SECONDS_BEFORE_A_HANG)
            process.kill()
    return [process.exitcode for process in processes]


def _rank(environment, folder, command, before):
    os.environ.update(environment)
    os.chdir(folder)
    torch.set_num_threads(1)
    if before:
        before()
    os._exit(main(command))
