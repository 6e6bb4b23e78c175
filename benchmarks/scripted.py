"""A sampler that answers from a script, so that sandboxes can be tried and timed without a model."""

import json
from collections.abc import Sequence

from common.dataset.chat.labels import Labeller
from common.sampling.sampler import Answer, Sampler
from common.serving.model import ServedModel


class ScriptedSampler(Sampler):
    """In the syntax of chatml-tools, each turn calls bash with the next command, and the last says that it is done."""

    context = 2**20

    def __init__(self, labeller: Labeller, commands: Sequence[str]) -> None:
        super().__init__()
        self._tokenizer, self._commands = labeller.tokenizer, commands

    def _advance(self, answers: list[Answer]) -> None:
        for answer in answers:
            turn = self._tokenizer.decode(answer.prompt).count("<|im_start|>assistant") - 1
            calls = [json.dumps({"name": "bash", "arguments": {"command": each}}) for each in self._commands[turn:][:1]]
            text = f"<tool_call>{calls[0]}</tool_call>" if calls else "Done."
            for token in self._tokenizer.encode(f"{text}<|im_end|>", add_special_tokens=False):
                answer.add(token, 0.0)

    def forget(self) -> None:
        """It caches nothing."""


def scripted_model(labeller: Labeller, commands: Sequence[str]) -> ServedModel:
    return ServedModel("scripted", labeller, ScriptedSampler(labeller, commands))
