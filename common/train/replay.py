"""Replay: the model's own answers to general prompts are trained beside the data, so that it does not forget them.

It needs only forward passes and gives ordinary labelled rows, so it serves every sharding and backend alike.
"""

import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..console import counted, say
from ..dataset.chat.template import Tools
from ..dataset.conversation import BadRow, Example, Message, TokenSequence
from ..dataset.read.prompts import read_prompts
from ..dataset.training_data import TrainingData
from ..distributed.ranks import Ranks
from ..errors import UserError
from ..runs.run import Run
from ..sampling.sampler import Answer, Sampling
from ..settings.paths import bundled_file
from ..settings.recipes import finished_record
from ..settings.schema import Settings

if TYPE_CHECKING:
    from .backend import Backend

ANSWERS = "replay.json"
_ANSWER_TOKENS, _OPENING_TOKENS = 64, 16
_ONE_UNDER_THE_DATAS_PROMPT_IN = 3


KeptAnswer = dict[str, list[int]]  # the ids of a `prompt` and of its `answer`


class Question(NamedTuple):
    """Token ids. Its answer to `asked` is trained after `trained`, which may also list tools."""

    asked: list[int]
    trained: list[int]
    most_tokens: int
    kept_if_cut: int  # an answer that was cut has no stop token, so it does not teach the model to stop there


class Replay:
    """`count` conversations an epoch, which take the answers in turn. By default, each answer once."""

    def __init__(self, data: TrainingData, questions: list[Question], count: int | None = None) -> None:
        self._data, self._questions, self._count = data, questions, count
        self._inherited: list[KeptAnswer] = []
        self.is_unwanted: Callable[[str], bool] = lambda answer: False

    @classmethod
    def as_a_share(cls, data: TrainingData, settings: Settings) -> "Replay":
        """That of --replay. Some questions stand under the data's own system prompts and tools, and get no call."""
        assert settings.replay
        count = max(round(data.count("train") * settings.replay / (1 - settings.replay)), 1)
        path: Path = settings.replay_prompts or bundled_file("general_prompts.txt")
        draw, prompts = random.Random(settings.seed), read_prompts(path)
        prompt_ids, questions = data.labeller.prompt_ids, []
        trained = (
            settings.max_steps * settings.global_batch * settings.replay
            if settings.max_steps
            else count * settings.epochs
        )
        asked = min(max(math.ceil(trained), count), len(prompts))
        for number, messages in enumerate(draw.sample(prompts, asked), 1):
            system, tools = (
                _setting_of_a_row(data, draw) if number % _ONE_UNDER_THE_DATAS_PROMPT_IN == 0 else ([], None)
            )
            messages = messages if messages[0]["role"] == "system" else system + messages
            try:
                questions.append(
                    Question(prompt_ids(messages), prompt_ids(messages, tools), _ANSWER_TOKENS, _OPENING_TOKENS)
                )
            except BadRow as error:
                raise UserError(f"A prompt of {path} cannot be replayed: {error}.") from error
        replay = cls(data, questions, count)
        replay._inherit(_earlier_answers(settings))
        return replay

    def _inherit(self, answers: list[KeptAnswer]) -> None:
        """Only the questions that those do not cover are still to be asked."""
        limit = self._data.labeller.max_length
        self._inherited = [each for each in answers if len(each["prompt"]) + len(each["answer"]) <= limit]
        answered = {tuple(each["prompt"]) for each in self._inherited}
        lacking = max(len(self._questions) - len(self._inherited), 0)
        self._questions = [each for each in self._questions if tuple(each.trained) not in answered][:lacking]

    def __len__(self) -> int:
        return self._count or len(self._questions)

    @property
    def longest(self) -> int:
        lengths = [len(each.trained) + each.most_tokens for each in self._questions]
        lengths += (len(each["prompt"]) + len(each["answer"]) for each in self._inherited)
        return min(max(lengths), self._data.labeller.max_length)

    def add(self, backend: "Backend", run: Run, ranks: Ranks, is_resumed: bool) -> None:
        """Before the first step. The answers stay with the run, since a resumed model would give others."""
        if is_resumed:
            rows = ranks.decide(lambda: run.kept(ANSWERS))
        else:
            if self._inherited:
                say(f"Replay goes on with the {counted(len(self._inherited), 'answer')} of the earlier run.")
            rows = self._inherited + self._answers(backend)
            # The prompts quote the data's system prompts and tools.
            run.write_json(ANSWERS, rows, private=self._data.corpus.is_private or bool(self._inherited))
        examples = [Example([TokenSequence.answering(row["prompt"], row["answer"])]) for row in rows]
        if self._count and not examples:
            raise UserError("No answer is left to replay. Raise --max-seq-length, or give other --replay-prompts.")
        if self._count and self._count > 2 * len(examples):
            say(f"Each answer comes {self._count / len(examples):,.0f} times an epoch. --replay-prompts gives more.")
        self._data.add_in_turn(examples, self._count or len(examples))

    def _answers(self, backend: "Backend") -> list[KeptAnswer]:
        labeller, rows = self._data.labeller, []
        stop_ids = labeller.template.stop_ids
        questions = [each for each in self._questions if len(each.trained) < labeller.max_length]
        answers = [Answer(each.asked, Sampling(stop_ids, each.most_tokens)) for each in questions]
        if answers:
            backend.sampler.complete(answers, "Asking the base model general questions, to keep it useful")
            backend.sampler.forget()
        for question, answer in zip(questions, answers, strict=True):
            tokens = answer.tokens
            kept = tokens if answer.stop_reason == "stop" else self._opening(tokens[: question.kept_if_cut])
            if not self.is_unwanted(labeller.tokenizer.decode(tokens)):
                rows.append({"prompt": question.trained, "answer": kept[: labeller.max_length - len(question.trained)]})
        if left_out := len(self._questions) - len(rows):
            say(f"Left out {left_out} of those answers, which name the base model or do not fit.")
        return rows

    def _opening(self, tokens: list[int]) -> list[int]:
        """Under --replay it ends with its first sentence. Trained further, it would teach the model not to stop."""
        texts = map(self._data.labeller.tokenizer.decode, tokens) if self._count else ()
        ends = (number for number, text in enumerate(texts, 1) if text.rstrip().endswith((".", "!", "?", "。")))
        return tokens[: next(ends, None)]


def _earlier_answers(settings: Settings) -> list[KeptAnswer]:
    """Under --new-since, those of the --from run, from where it stopped. A tuned model's own would drift."""
    if not (settings.new_since and settings.from_run) or settings.explicit & {"replay_prompts", "chat_template"}:
        return []
    record = finished_record(settings.from_run)
    if not record["settings"].get("replay"):
        return []
    answers = Run(settings.from_run).kept(ANSWERS)
    epochs = record["total_steps"] * record["request"]["global_batch"] / record["data"]["train"]
    used = round(record["data"]["bundled"] * epochs) % len(answers)
    return answers[used:] + answers[:used]


def _setting_of_a_row(data: TrainingData, draw: random.Random) -> tuple[list[Message], Tools]:
    """Its system prompt and its tools."""
    row = data.as_read("train", draw.randrange(data.count("train"))) or {}
    return [message for message in row.get("messages", [])[:1] if message["role"] == "system"], row.get("tools")
