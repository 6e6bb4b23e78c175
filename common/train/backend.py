"""What a backend offers the loop. It sees token ids, never text. selection.py chooses one."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from transformers import PretrainedConfig

from ..dataset.conversation import Batch
from ..dataset.training_data import TrainingData
from ..planner.plan import Plan
from ..runs.run import Write
from ..sampling.sampler import UNSTATED_CONTEXT, Sampler
from .fallbacks import is_out_of_memory, leaner_plan, memory_advice
from .objectives import Objective, Tokens

T = TypeVar("T")


class StepResult(NamedTuple):
    """What a step measured. If the loss or the norm is not finite, no weight has changed."""

    loss: float = 0.0
    grad_norm: float = 0.0  # before clipping
    computed_tokens: int = 0
    more_metrics: Mapping[str, float] = {}


class BackendReport(NamedTuple):
    """What a backend settled on, for the run's record."""

    optim: str
    trained_weights: int
    weight_bytes: int  # on this rank
    kernel_fallbacks: Sequence[str] = ()
    bytes_read: int | None = None  # of the checkpoint, by this rank


class Backend(ABC):
    """With several ranks, each has one, and all call the same methods in the same order."""

    name: str
    model: Any

    def __init__(self, plan: Plan, config: PretrainedConfig) -> None:
        self.plan = plan  # with the layout that is in use
        self._settings, self._config = plan.settings, config

    @abstractmethod
    def load(self, data: TrainingData | None, checkpoint: Path | None) -> None:
        """Loads the base model, with the weights of a checkpoint or of the run that this one starts from."""

    @cached_property
    def sampler(self) -> Sampler:
        """On the model's own weights, as they are at each of its steps."""
        context = getattr(self._config.get_text_config(), "max_position_embeddings", None) or UNSTATED_CONTEXT
        return self._open_sampler(min(context, self.plan.longest) if self._settings.tasks else context)

    @abstractmethod
    def _open_sampler(self, context: int) -> Sampler: ...

    @abstractmethod
    def prepare_training(self, checkpoint: Path | None) -> BackendReport:
        """Settles how steps are computed, and restores the checkpoint's optimizer."""

    @abstractmethod
    def train_step(self, batch: Batch, objective: Objective, rate: float) -> StepResult:
        """Forward, backward, clipping and the optimizer's step."""

    @abstractmethod
    def log_probs(self, batch: Batch) -> Tokens:
        """Of all of the batch's trained tokens, in fp64 on the host, without training."""

    def loss(self, batch: Batch, objective: Objective) -> float:
        return float(objective.loss(self.log_probs(batch), batch))

    @abstractmethod
    def collect_result(self) -> Write:
        """Gathers the weights. The first rank can then write them, as a PEFT adapter or a full model."""

    @abstractmethod
    def collect_optimizer(self) -> Write: ...

    @abstractmethod
    def load_weights(self, checkpoint: Path) -> None:
        """Takes the checkpoint's weights, for good: no step follows."""

    @abstractmethod
    def _adopt(self, plan: Plan) -> None:
        """Takes the plan's layout, and frees what the failed pass left, its gradients too."""

    def _with_enough_memory(self, batch: Batch, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` in ever leaner layouts, for as long as it runs out of memory."""
        while True:
            try:
                return attempt()
            except (RuntimeError, MemoryError) as error:
                leaner = leaner_plan(self.plan, batch.sequences) if is_out_of_memory(error) else None
                if leaner is None:
                    raise
            gc.collect()  # only out here has the error let go of the pass's tensors
            self._adopt(leaner)

    @contextmanager
    def explaining_lack_of_memory(self) -> Iterator[None]:
        """For when no leaner layout is left."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                raise memory_advice(self.plan) from error
            raise
