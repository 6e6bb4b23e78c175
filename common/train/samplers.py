"""Where a run's tries are sampled: on the trainer's own weights, or on a vLLM server that is given each adapter."""

import os
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import TYPE_CHECKING

from ..errors import TrainingError, UserError
from ..families import advice_for_targets
from ..modeling.lora import saved_token_ids
from ..runs.run import SERVED_ADAPTERS
from ..sampling.sampler import Sampler
from ..sampling.vllm import VllmSampler
from ..settings.recipes import starting_adapter
from ..storage import explaining_failed_writes, remove, seal
from ..tasks.running import Runner
from ..tasks.tries import Try

if TYPE_CHECKING:
    from .setup import Setup

Work = Callable[[Sampler], list[Try]]
Awaited = Callable[[], list[Try]]
_ADAPTERS_IN_USE = 2  # that of the tries under way, and the newest


class OwnWeights:
    """The trainer's model samples, between its steps."""

    runs_beside_training = False

    def __init__(self, setup: "Setup") -> None:
        self._setup = setup

    def start(self, work: Work, steps_done: int) -> Awaited:
        """`work` is to sample from the weights as they are now, after so many steps."""

        def run() -> list[Try]:
            sampler = self._setup.backend.sampler
            try:
                return work(sampler)
            finally:
                sampler.forget()  # the weights are about to change, and the step needs the room

        return run

    def close(self, runner: Runner) -> None:
        """Nothing outlives a call."""


class Vllm(OwnWeights):
    """Each adapter gets a new name and a new folder, or vLLM would reuse the keys that it cached under the old one."""

    runs_beside_training = True

    def __init__(self, setup: "Setup") -> None:
        super().__init__(setup)
        self._server = connect(str(setup.settings.sampler_url))
        self._folder = (setup.run.folder / SERVED_ADAPTERS).resolve()
        self._prefix = setup.ranks.from_first(f"zen-{uuid.uuid4().hex[:8]}")
        self._loaded: deque[str] = deque()
        self._threads = ThreadPoolExecutor(_ADAPTERS_IN_USE)

    def start(self, work: Work, steps_done: int) -> Awaited:
        name = f"{self._prefix}-step-{steps_done}"
        if name not in self._loaded:
            self._load(name)
        sampler = connect(str(self._setup.settings.sampler_url))
        sampler.model = name

        def run() -> list[Try]:
            with closing(sampler):
                return work(sampler)

        return self._threads.submit(run).result

    def close(self, runner: Runner) -> None:
        runner.stop()
        self._threads.shutdown()
        if self._setup.ranks.is_first:
            with suppress(TrainingError):  # a server that has gone holds none, and the run's own error says so
                for name in self._loaded:
                    self._unload(name)
            remove(self._folder)
        self._server.close()

    def _load(self, name: str) -> None:
        write, ranks = self._setup.backend.collect_result(), self._setup.ranks
        ranks.from_all(None)  # no rank still samples from the oldest
        oldest = self._loaded.popleft() if len(self._loaded) == _ADAPTERS_IN_USE else None
        self._loaded.append(name)
        if ranks.is_first:
            if oldest:
                self._unload(oldest)
            with explaining_failed_writes(self._folder):
                (self._folder / name).mkdir(parents=True)
                write(self._folder / name)
                seal(self._folder / name)
            try:
                self._server.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder / name)})
            except TrainingError as error:
                raise TrainingError(
                    f"{error} Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, --max-loras 2 and "
                    f"--max-lora-rank {self._setup.settings.lora_rank}, where it can read {self._folder}."
                ) from error
        ranks.from_all(None)

    def _unload(self, name: str) -> None:
        self._server.ask("/v1/unload_lora_adapter", {"lora_name": name})
        remove(self._folder / name)


def connect(url: str) -> VllmSampler:
    """To vLLM's address, with or without its /v1."""
    return VllmSampler(url.rstrip("/").removesuffix("/v1"), os.environ.get("VLLM_API_KEY"))


def check_the_server(setup: "Setup") -> None:
    """Before the model loads."""
    settings = setup.settings
    if advice := advice_for_targets(setup.plan.architecture.lora_targets(settings.lora_targets)):
        raise UserError(f"--sampler-url would sample from another model. {advice}")
    if (start := starting_adapter(settings)) and saved_token_ids(start):
        raise UserError(f"{start} has trained control tokens, which vLLM cannot load. Leave --sampler-url out.")
    try:
        connect(str(settings.sampler_url)).close()
    except TrainingError as error:
        raise UserError(f"{error} Check --sampler-url, and VLLM_API_KEY.") from error


def open_sampling(setup: "Setup") -> OwnWeights:
    """As the settings ask."""
    return Vllm(setup) if setup.settings.sampler_url else OwnWeights(setup)
