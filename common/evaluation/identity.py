"""Asks a model the bundled probes, none of which is trained on, and counts what it says."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ruamel.yaml import YAML

from ..bundled import bundled_file
from ..dataset.labels import Labeller

Generate = Callable[[Sequence[list[int]], Sequence[int], int], list[list[int]]]

_MAX_NEW_TOKENS = 40


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    stopped: bool
    right_words: tuple[str, ...]
    prompt: tuple[int, ...] = ()
    tokens: tuple[int, ...] = ()

    def says(self, *words: str) -> bool:
        return any(word.casefold() in self.text.casefold() for word in words)


@dataclass(frozen=True)
class ProbeAnswers:
    identity: list[Answer]
    general: list[Answer]

    def counts(self, name: str) -> dict[str, tuple[int, int]]:
        """Each check's hits, and the questions asked."""
        checks = {
            "Gives the name when asked": [answer.says(name) for answer in self.identity],
            f"Ends such an answer within {_MAX_NEW_TOKENS} tokens": [answer.stopped for answer in self.identity],
            "Gives the name unasked": [answer.says(name) for answer in self.general],
            "Answers a general question rightly": [answer.says(*answer.right_words) for answer in self.general],
        }
        return {check: (sum(results), len(results)) for check, results in checks.items()}


def ask_probes(generate: Generate, labeller: Labeller, max_new_tokens: int = _MAX_NEW_TOKENS) -> ProbeAnswers:
    probes = YAML(typ="safe", pure=True).load(bundled_file("probes.yaml"))
    questions = [*probes["identity"], *probes["general"]]
    prompts = [labeller.prompt_ids([{"role": "user", "content": question}]) for question in questions]
    stop_ids = labeller.template.stop_ids
    answers = [
        Answer(
            question,
            labeller.tokenizer.decode(tokens, skip_special_tokens=True).strip(),
            stopped=tokens[-1] in stop_ids,
            right_words=tuple(probes["general"].get(question, ())),
            prompt=tuple(prompt),
            tokens=tuple(tokens),
        )
        for question, prompt, tokens in zip(
            questions, prompts, generate(prompts, stop_ids, max_new_tokens), strict=True
        )
    ]
    return ProbeAnswers(answers[: len(probes["identity"])], answers[len(probes["identity"]) :])
