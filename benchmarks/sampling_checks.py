"""A busy sampler beside plain forward passes, for the tests, the rehearsal and `make gpu-check`."""

import random
from typing import Any

import torch
from torch import Tensor

from common.dataset.conversation import Batch
from common.sampling.sampler import Answer, Sampler, Sampling
from common.sampling.tree import TreeSampler
from common.tasks.tries import ModelCall, Try
from common.train.backend import StepResult
from common.train.rewards import example_of, grpo_for
from common.train.torch_backend import TorchBackend

_VOCABULARY = 500


def with_a_learned_adapter(backend: TorchBackend) -> TorchBackend:
    """A new one has no effect, and would hide a path that ignores it."""
    draw = torch.Generator().manual_seed(0)
    for name, parameter in backend.engine.trained.items():
        if "lora_B" in name:
            parameter.data.copy_(0.02 * torch.randn(parameter.shape, generator=draw))
    return backend


def busy_answers(sampler: Sampler, scale: int = 1) -> list[Answer]:
    """Prompts that share beginnings and go on from answers join a running batch, in a cache too small for them."""
    dice, answers = random.Random(0), list[Answer]()

    def ask(*parts: list[int] | int) -> Answer:
        pieces = (dice.choices(range(_VOCABULARY), k=part * scale) if isinstance(part, int) else part for part in parts)
        temperature = (0.0, 1.0, 0.7)[len(answers) % 3]
        answers.append(Answer(sum(pieces, []), Sampling([], 6, temperature, seed=len(answers))))
        sampler.submit(answers[-1])
        return answers[-1]

    def step_until_ended(*awaited: Answer) -> None:
        while not all(answer.stop_reason for answer in awaited):
            sampler.step()

    if isinstance(sampler, TreeSampler):
        sampler.resize(130 * scale)
    first = ask(70)
    ask(first.prompt)
    answers[-1].sampling = first.sampling  # the two stay one leaf
    sampler.step()
    parts: tuple[list[int] | int, ...]
    for parts in ((first.prompt,), (first.prompt[: 40 * scale], 25), ([7],), (24,)):
        ask(*parts)
        sampler.step()
    step_until_ended(first)
    for parts in ((first.prompt, first.tokens, 9), (90,), (first.prompt[: 55 * scale], 3)):
        ask(*parts)
        sampler.step()
    step_until_ended(*answers)
    return answers


def plain_log_probs(backend: Any, answers: list[Answer]) -> Tensor:
    """Of each sampled token, from one plain pass over its prompt and answer."""
    found = []
    for answer in answers:
        logits = backend.logits([(answer.prompt, answer.tokens)])[0] / (answer.sampling.temperature or 1)
        found.append(logits.log_softmax(dim=1)[range(len(logits)), answer.tokens])
    return torch.cat(found)


def log_prob_errors(backend: Any, answers: list[Answer]) -> list[float]:
    sampled = torch.tensor([log_prob for answer in answers for log_prob in answer.log_probs])
    return (plain_log_probs(backend, answers) - sampled).abs().tolist()


def allowed_error(plain: Tensor, in_fp32: Tensor) -> float:
    """In half precision, the sampler may be twice as far from the fp32 reference as a plain pass is."""
    return max(2 * float((plain - in_fp32).abs().max()), 1e-4)


def step_on_rewards(backend: TorchBackend, answers: list[Answer]) -> StepResult:
    """On those that were drawn at a temperature of 1, as one task's tries. It raises if the sampler has drifted."""
    calls = [ModelCall(each.prompt, each.tokens, each.log_probs) for each in answers if each.sampling.temperature == 1]
    tries = [Try("task", number, calls=[call], reward=float(number % 2)) for number, call in enumerate(calls)]
    backend.sampler.forget()
    objective = grpo_for(backend.plan.settings, backend.plan.precision)
    return backend.train_step(Batch([example_of(tries)], 1), objective, 0.0)
