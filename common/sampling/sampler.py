"""What every sampler offers: answers to prompts, as token ids with their log-probabilities and a stop reason."""

import queue
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from ..console import progress, say
from ..errors import UserError

StopReason = Literal["stop", "length", "cancelled", "failed"]
UNSTATED_CONTEXT = 2**17  # for a model whose config names none
_COLDEST = 1e-4  # a lower temperature would overflow the logits
_WORK_OF_A_PROMPT_TOKEN = 0.1  # beside that of a sampled one; much of a prompt is shared


@dataclass(frozen=True)
class Sampling:
    """How one answer is drawn. By default each token is the likeliest."""

    stop_ids: Sequence[int]
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _COLDEST


class Answer:
    """One request, which fills as the sampler works. Its tokens end in their stop token, if one was drawn.

    A log-probability is the model's own at the temperature, before any penalty or cut; for a greedy answer, at 1.
    `listener` is called after each change, in whatever thread made it.
    """

    def __init__(self, prompt: list[int], sampling: Sampling, listener: Callable[["Answer"], None] | None = None):
        self.prompt, self.sampling, self.listener = prompt, sampling, listener
        self.tokens: list[int] = []
        self.log_probs: list[float] = []
        self.cached_tokens = 0  # of the prompt, which were not computed again
        self.stop_reason: StopReason | None = None
        self.error: Exception | None = None

    @cached_property
    def seed(self) -> int:
        return secrets.randbits(31) if self.sampling.seed is None else self.sampling.seed

    @cached_property
    def random(self) -> np.random.Generator:
        """Its own, so that no other answer in the batch changes its draws."""
        return np.random.default_rng(self.seed)

    def add(self, token: int, log_prob: float) -> None:
        if self.stop_reason:
            return
        self.log_probs.append(log_prob)
        self.tokens.append(token)
        if token in self.sampling.stop_ids:
            self.end("stop")
        elif len(self.tokens) >= self.sampling.max_new_tokens:
            self.end("length")
        elif self.listener:
            self.listener(self)

    def end(self, reason: StopReason, error: Exception | None = None) -> None:
        if self.stop_reason:
            return
        self.error, self.stop_reason = error, reason
        if self.listener:
            self.listener(self)

    def cancel(self) -> None:
        """From any thread. The sampler frees its place at the next step."""
        self.end("cancelled")


class Sampler(ABC):
    """Any thread may `submit`. One thread, the model's, calls `step` until the answers have ended."""

    context: int  # the most tokens of a prompt and its answer

    def __init__(self) -> None:
        self._submitted: queue.SimpleQueue[Answer] = queue.SimpleQueue()
        self._open: list[Answer] = []  # oldest first

    def submit(self, answer: Answer) -> None:
        if not 0 < len(answer.prompt) < self.context:
            raise UserError(f"A prompt has {len(answer.prompt):,} tokens, and here the model takes {self.context:,}.")
        self._submitted.put(answer)

    def step(self, seconds_to_wait: float = 0.0) -> None:
        """Advances the open answers. If there is none, it waits so long for one. An error fails them all."""
        self._open = [answer for answer in self._open if not answer.stop_reason]
        try:
            if not self._open:
                self._open.append(self._submitted.get(timeout=seconds_to_wait))
            while True:
                self._open.append(self._submitted.get_nowait())
        except queue.Empty:
            pass
        try:
            self._advance([answer for answer in self._open if not answer.stop_reason])
        except BaseException as error:
            for answer in self._open:
                if isinstance(error, Exception):
                    answer.end("failed", error)
                answer.cancel()
            self.forget()
            raise

    def complete(self, answers: Sequence[Answer], task: str | None = None) -> None:
        """Submits them, and steps until all have ended. With a `task` to announce, it shows their progress."""
        with ExitStack() as stack:
            if task and answers:
                say(f"{task} ({len(answers):,}).")
                _report_to(stack.enter_context(progress(len(answers))), answers)
            for answer in answers:
                self.submit(answer)
            while not all(answer.stop_reason for answer in answers):
                self.step()
        for answer in answers:
            if answer.error:
                raise answer.error

    def sample(self, prompts: Sequence[list[int]], sampling: Sampling, task: str | None = None) -> list[Answer]:
        answers = [Answer(prompt, sampling) for prompt in prompts]
        self.complete(answers, task)
        return answers

    @abstractmethod
    def _advance(self, answers: list[Answer]) -> None:
        """Does some work on these, which are all that are open, oldest first."""

    @abstractmethod
    def forget(self) -> None:
        """Frees all that it has cached. Call it, with no answer open, when the weights change."""


def _report_to(update: Callable[[int, float], None], answers: Sequence[Answer]) -> None:
    """The time left assumes that each open answer runs to its limit."""

    def work_left(answer: Answer) -> float:
        prompt = 0 if answer.tokens else _WORK_OF_A_PROMPT_TOKEN * len(answer.prompt)
        return 0 if answer.stop_reason else prompt + answer.sampling.max_new_tokens - len(answer.tokens)

    left = {answer: work_left(answer) for answer in answers}
    work_done = 0.0

    def listener(answer: Answer) -> None:
        nonlocal work_done
        work_done += 1 + (_WORK_OF_A_PROMPT_TOKEN * len(answer.prompt) if len(answer.tokens) == 1 else 0)
        left[answer] = work_left(answer)
        if answer.stop_reason:
            del left[answer]
        update(len(answers) - len(left), work_done / (work_done + sum(left.values())))

    for answer in answers:
        answer.listener = listener
