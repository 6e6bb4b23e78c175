"""This process among a run's ranks, and what they tell each other. Alone, it imports no torch."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import UserError
from ..settings.schema import CLOUD_BACKENDS, Settings

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

RENDEZVOUS_VARIABLE = "ZEN_TRAINER_RENDEZVOUS"
TIMEOUT = timedelta(hours=2)  # one machine's download can take much longer than another's
_BYTES_IN_TRANSIT = 2**26


@dataclass(frozen=True)
class Ranks:
    """Every rank must call each method that communicates, in the same order. By default there is one rank."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1
    were_launched: bool = False

    @classmethod
    def from_environment(cls) -> "Ranks":
        """As our launcher, torchrun and the deepspeed launcher set it."""
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            if os.environ.get("WORLD_SIZE", "1") != "1":
                raise UserError("WORLD_SIZE is set and RANK is not. Unset it, or start the ranks with torchrun.")
            return cls()
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        local_count = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or count)
        return cls(rank, count, int(os.environ.get("LOCAL_RANK", rank % local_count)), local_count, True)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def applied_to(self, settings: Settings) -> Settings:
        """The settings, with the numbers of GPUs and machines that a launcher started."""
        if not self.were_launched:
            return settings
        if settings.backend in ("mlx", "unsloth", *CLOUD_BACKENDS):
            raise UserError(
                f"--backend {settings.backend} does not run as ranks. Start it with python, not a launcher."
            )
        if settings.named_sharding and not settings.named_sharding.has_ranks:
            if self.count == 1:
                return settings
            raise UserError(
                f"--sharding {settings.sharding} is one process for all GPUs. Start it with python, not a launcher."
            )
        if self.count % self.local_count:
            raise UserError(f"{self.count} ranks do not divide among machines of {self.local_count}. Make them equal.")
        machines = self.count // self.local_count
        for name, started in (("gpus", (self.local_count, self.count)), ("nnodes", (machines,))):
            if name in settings.explicit and getattr(settings, name) not in started:
                raise UserError(
                    f"--{name} is {getattr(settings, name)}, and the launcher started {started[0]}. Leave it out."
                )
        return settings.replace(gpus=self.local_count, nnodes=machines)

    def join(self, on_gpus: bool) -> None:
        import torch
        import torch.distributed as dist

        if dist.is_initialized():
            return
        os.environ["LOCAL_RANK"] = str(self.local_rank)
        meeting = os.environ.get(RENDEZVOUS_VARIABLE, "env://")
        if sys.platform == "linux" and (
            self.count == self.local_count or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")
        ):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's name need not resolve
        device = torch.device("cuda", self.local_rank) if on_gpus else None
        if device:
            torch.cuda.set_device(device)
        backend = "nccl" if on_gpus else "gloo"
        dist.init_process_group(backend, meeting, TIMEOUT, self.count, self.rank, device_id=device)

    def own_group(self, groups: Iterable[range]) -> "torch.distributed.ProcessGroup":
        """Makes these process groups, with the run's timeout for NCCL's ten minutes. Returns this rank's."""
        import torch.distributed as dist

        return dist.new_subgroups_by_enumeration([list(group) for group in groups], TIMEOUT)[0]

    def leave(self) -> None:
        import torch.distributed as dist

        dist.barrier()
        dist.destroy_process_group()

    def from_all(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        import torch.distributed as dist

        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T | None) -> T:
        values: list[Any] = [value]
        if self.count > 1:
            import torch.distributed as dist

            dist.broadcast_object_list(values)
        return values[0]

    def to_first(self, value: T, device: "torch.device") -> list[T]:
        """On the first rank, every rank's value with its tensors in host memory. On the others, nothing.

        NCCL moves only what is on a card, so the tensors cross `device` a piece at a time.
        """
        import torch
        from torch.utils._pytree import tree_leaves, tree_map_only

        if self.count == 1:
            return [tree_map_only(torch.Tensor, torch.Tensor.cpu, value)]
        shapes = self.from_all(tree_map_only(torch.Tensor, partial(torch.empty_like, device="meta"), value))
        own = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))
        # One for all pieces: a finished broadcast may hold on to its tensor for a moment.
        in_transit = torch.empty(_BYTES_IN_TRANSIT, dtype=torch.uint8, device=device)

        def transfer(sender: int, shape: torch.Tensor) -> torch.Tensor | None:
            sent = next(own).detach().flatten() if sender == self.rank else None
            received = torch.empty(shape.shape, dtype=shape.dtype) if self.is_first else None
            length = _BYTES_IN_TRANSIT // shape.element_size()
            for start in range(0, shape.numel(), length):
                part = slice(start, min(start + length, shape.numel()))
                piece = in_transit.view(shape.dtype)[: part.stop - start]
                if sent is not None:
                    piece.copy_(sent[part])
                torch.distributed.broadcast(piece, sender)
                if received is not None:
                    received.view(-1)[part].copy_(piece)
            return received

        values = [tree_map_only(torch.Tensor, partial(transfer, rank), shapes[rank]) for rank in range(self.count)]
        return values if self.is_first else []

    def decide(self, question: Callable[[], T]) -> T:
        """The first rank's answer, or its refusal, on every rank."""
        if self.count == 1:
            return question()
        try:
            answer: Any = question() if self.is_first else None
        except UserError as refusal:
            answer = refusal
        answer = self.from_first(answer)
        if isinstance(answer, UserError):
            raise answer
        return answer
