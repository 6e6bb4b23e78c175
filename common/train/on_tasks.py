"""A run with --tasks: what stands in for its data in the set-up. task_batches.py makes the tries."""

import math
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from ..console import counted, say, warn
from ..dataset.chat.labels import WITH_REASONING, Labeller
from ..dataset.read.corpus import Corpus
from ..dataset.training_data import TrainingData
from ..errors import UserError
from ..families import hub
from ..planner.timing import Workload
from ..runs.trained_tasks import TrainedTasks
from ..settings.recipes import finished_record, starting_weights
from ..settings.schema import USUAL_CONTEXT_OF_A_TRY, Settings
from ..storage import hash_file
from ..tasks.agents import BASH
from ..tasks.models import with_a_place_for_tools
from ..tasks.rewards import split_reference
from ..tasks.sandboxes import agent_folders
from ..tasks.splits import split_tasks
from ..tasks.task import HarborTask, Task, digest_of
from .data import PreparedData, with_real_base

_SHORTEST_CONTEXT = 1024
_FEW_STEPS = 10
_SAMPLED_TO_PLAN, _ASSUMED_TURNS, _ASSUMED_ANSWER_TOKENS = 50, 5, 100


def describe_tasks(settings: Settings) -> dict[str, Any]:
    """For `describe_command`: the tasks, the agent's folders and the reward by their content."""
    tasks = list(chain(*split_tasks(settings).values()))
    described = {"tasks": digest_of(tasks, agent_folders(tasks, settings))}
    if settings.reward:
        path, name = split_reference(settings.reward)
        described["reward"] = f"{hash_file(path)}:{name}"
    return described


class PreparedTasks(PreparedData):
    """Its `data` is empty. It has the tasks, and the template under which they are tried."""

    def __init__(self, asked: Settings, corpus: Corpus, fitting: int | None) -> None:
        settings = with_real_base(asked).replace(objective="grpo")
        self.base_weights, self.identity, self.replay = starting_weights(asked), None, None
        self.config = hub.load_config(settings.base_model, settings.trust_remote_code)
        context = getattr(self.config.get_text_config(), "max_position_embeddings", None) or USUAL_CONTEXT_OF_A_TRY
        if "max_seq_length" not in settings.explicit:
            usual = min(USUAL_CONTEXT_OF_A_TRY, context, max(fitting or context, _SHORTEST_CONTEXT))
            settings = settings.replace(max_seq_length=usual)
        elif settings.max_seq_length > context:
            raise UserError(f"The base model reads at most {context:,} tokens. Pass --max-seq-length {context}.")
        self.tasks = split_tasks(settings)
        self._fingerprint = digest_of(list(chain(*self.tasks.values())))
        labeller = own = Labeller.for_run(settings, self.config)
        if isinstance(self.tasks["train"][0], HarborTask) and (labeller := with_a_place_for_tools(own)) is not own:
            if "chat_template" in settings.explicit:
                raise UserError("That --chat-template has no place for tools, which an agent needs.")
            settings = settings.replace(chat_template=Path(own.bundled_template))
        _ = labeller.template  # tries need one, and it is saved with the result
        self.settings, self.data = settings, TrainingData(corpus, labeller, settings)
        earlier = finished_record(settings.from_run)["data"] if settings.from_run else {"notes": {}}
        self.thinks = WITH_REASONING in earlier["notes"]
        # --from a run on these tasks goes on in their order, or short runs would each try the same few.
        self.earlier_steps: int = earlier["steps_on_tasks"] if earlier.get("fingerprint") == self._fingerprint else 0
        say(f"Tasks: {', '.join(f'{len(own):,} {split}' for split, own in self.tasks.items() if own)}.")
        if not self.tasks["validation"] and settings.val_split != 0:
            say("No task is held out, so the run has no validation. --val-split sets the share.")

    @property
    def longest(self) -> int:
        return self.settings.max_seq_length

    @property
    def steps_an_epoch(self) -> int:
        return math.ceil(len(self.tasks["train"]) / self.settings.global_batch)

    @property
    def total_steps(self) -> int:
        return self.settings.max_steps or self.settings.epochs * self.steps_an_epoch

    @property
    def trained_tasks(self) -> TrainedTasks:
        digests = {split: frozenset(task.problem_digest for task in own) for split, own in self.tasks.items()}
        return TrainedTasks(digests["train"], digests["validation"] | digests["test"])

    def summary(self) -> dict[str, Any]:
        counts = {split: len(tasks) for split, tasks in self.tasks.items()}
        own = {"fingerprint": self._fingerprint, "private": True, "notes": {WITH_REASONING: 0} if self.thinks else {}}
        return self.data.summary() | counts | own | {"steps_on_tasks": self.earlier_steps + self.total_steps}

    def workload(self) -> Workload:
        """The prompts are measured. How long the answers are, and how many, is assumed."""
        settings, tasks = self.settings, self.tasks["train"][:_SAMPLED_TO_PLAN]
        prompt = fmean(map(self._first_prompts_tokens, tasks))
        turns = min(_ASSUMED_TURNS, settings.max_turns) if isinstance(tasks[0], HarborTask) else 1
        sampled = turns * min(_ASSUMED_ANSWER_TOKENS, settings.max_new_tokens)
        each = min(prompt + sampled + (turns - 1) * _ASSUMED_ANSWER_TOKENS, settings.max_seq_length)
        shared = min(prompt / each, 1) * (1 - 1 / settings.tries)
        tried = self.total_steps * min(settings.global_batch, len(self.tasks["train"]))
        return Workload(tried, settings.tries * each, shared, (prompt + each) / 2, sampled_tokens=sampled)

    def warn_of_a_short_run(self) -> None:
        if self.total_steps < _FEW_STEPS and not self.settings.max_steps:
            warn(f"This run has only {counted(self.total_steps, 'step')}. --max-steps tries the tasks again and again.")

    def _first_prompts_tokens(self, task: Task) -> int:
        if isinstance(task, HarborTask):
            return len(self.data.labeller.prompt_ids([{"role": "user", "content": task.instruction}], [BASH]))
        return len(self.data.labeller.prompt_ids(task.conversation["messages"]))
