"""A sampler that answers from a script, so that sandboxes can be tried and timed without a model."""

import json
from collections.abc import Sequence
from typing import Any

from common.dataset.chat.labels import Labeller
from common.sampling.sampler import Answer, Sampler
from common.serving.model import ServedModel


class ScriptedSampler(Sampler):
    """In the syntax of chatml-tools, each turn makes the next call, and the last says that it is done."""

    context = 2**20

    def __init__(self, labeller: Labeller, calls: Sequence[dict[str, Any]]) -> None:
        super().__init__()
        self._tokenizer, self._calls = labeller.tokenizer, calls

    def _advance(self, answers: list[Answer]) -> None:
        for answer in answers:
            turn = self._tokenizer.decode(answer.prompt).count("<|im_start|>assistant") - 1
            text = f"<tool_call>{json.dumps(self._calls[turn])}</tool_call>" if turn < len(self._calls) else "Done."
            for token in self._tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False):
                answer.add(token, 0.0)

    def forget(self) -> None:
        """It caches nothing."""


def scripted_model(labeller: Labeller, commands: Sequence[str | dict[str, Any]]) -> ServedModel:
    """A text is a command for the shell agent's tool. Anything else is a whole call."""
    calls = [{"name": "bash", "arguments": {"command": each}} if isinstance(each, str) else each for each in commands]
    return ServedModel("scripted", labeller, ScriptedSampler(labeller, calls))
