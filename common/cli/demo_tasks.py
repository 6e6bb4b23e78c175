"""Teaches a small real model shell tasks: a few demonstrations show it the form, and rewards do the rest."""

import shlex
from pathlib import Path
from typing import Any

from ..console import say
from ..dataset.conversation import Conversation, Message
from ..dataset.read.calls import numbered_call_id
from ..dataset.read.writing import write_conversations
from ..errors import ChecksFailed
from ..evaluation.checks import show
from ..inference.loading import LoadOptions
from ..inference.result import Result
from ..settings.recipes import resolve
from ..settings.schema import Settings
from ..storage import explaining_failed_writes
from ..tasks.agents import BASH, SECONDS_A_COMMAND, as_a_result
from ..tasks.sandboxes import Sandboxes
from ..tasks.shell_tasks import write_shell_tasks
from ..tasks.task import HarborTask, read_tasks
from .demo import SMALL_RUN
from .flags import training_flags
from .train import train

RECIPE = SMALL_RUN | {"chat_template": "chatml-tools", "output_dir": "output/demo-tasks"}
ON_TASKS = {"max_turns": 3, "max_new_tokens": 40}
_ON_DEMONSTRATIONS = {"max_steps": 8, "batch_size": 2, "lr": 1e-3, "val_split": 0.0, "schedule": "constant"}
_TASKS, _HELD_OUT, _DEMONSTRATED = 112, 52, 8
_OF_BOTH_RUNS = ("base_model", "model", "tiny", "seed", "overwrite", "chat_template", "report_to", "precision")


def main(argv: list[str], description: str) -> None:
    flags = training_flags("zen-trainer demo-tasks", description, argv)
    settings = resolve(RECIPE, {"tasks": "generated", **ON_TASKS, **flags})
    name = settings.output_dir.resolve()
    demonstrated = settings.tasks
    if "tasks" not in flags:
        generated, demonstrated = Path(f"{name}-data-{settings.seed}"), Path(f"{name}-demonstrated")
        with explaining_failed_writes(name.parent):
            write_shell_tasks(generated, settings.seed, _TASKS, _HELD_OUT)
            write_shell_tasks(demonstrated, settings.seed, _DEMONSTRATED, 0, wording="reworded")
        settings = settings.replace(tasks=generated)
        say(f"The generated tasks are in {generated}")
    assert demonstrated
    if not (settings.from_run or settings.dry_run):
        settings = settings.replace(from_run=_learn_the_form(demonstrated, settings, flags))
        say("\nNow it learns from the rewards of its own tries.")
    given = {"tasks": settings.tasks, **ON_TASKS, **flags} | (
        {"from_run": settings.from_run} if settings.from_run else {}
    )
    if not train(resolve(RECIPE, given)).writes or settings.dry_run:
        return
    from ..evaluation.comparison import Questions, evaluate, keep

    say("\nJudging it beside its base, on the held-out tasks and on general questions.")
    result = Result(settings.output_dir, trust_remote_code=settings.trust_remote_code)
    questions = Questions(
        checks=["tasks", "general"], max_new_tokens=40, trying={"tries": 1, "seed": settings.seed + 1}
    )
    evaluation = evaluate(result, LoadOptions(), questions, {})
    show(evaluation)
    keep(evaluation, result)
    if not evaluation["passed"]:
        raise ChecksFailed
    say(f"To serve it: zen-trainer serve {shlex.quote(str(settings.output_dir))}")


def _learn_the_form(demonstrated: Path, settings: Settings, flags: dict[str, Any]) -> Path:
    """The base hardly ever writes a call, so its tries would all fail alike. Returns the run on demonstrations."""
    name, tasks = settings.output_dir.resolve(), read_tasks(demonstrated)["train"][:_DEMONSTRATED]
    sandboxes, rows = Sandboxes(tasks, settings), Path(f"{name}-demonstrations.jsonl")
    write_conversations(rows, (_demonstration(task, sandboxes) for task in tasks), private=False)
    say(f"First it trains on {len(tasks)} demonstrations, which are in {rows}")
    given = {key: flags[key] for key in _OF_BOTH_RUNS if key in flags}
    given |= {"data": [str(rows)], "output_dir": Path(f"{name}-start")}
    return train(resolve(RECIPE | _ON_DEMONSTRATIONS, given)).folder


def _demonstration(task: HarborTask, sandboxes: Sandboxes) -> Conversation:
    """Each line of the task's solution as a call, with its real result."""
    messages: list[Message] = [{"role": "user", "content": task.instruction}]
    lines = (task.folder / "solution/solve.sh").read_text().splitlines()
    with sandboxes.new(task) as sandbox:
        sandbox.start()
        for number, command in enumerate(line for line in lines if line.strip() and not line.startswith("#")):
            call_id, result = numbered_call_id(number), as_a_result(sandbox.run(command, SECONDS_A_COMMAND))
            calls: Any = [{"id": call_id, "name": "bash", "arguments": {"command": command}}]
            messages.append({"role": "assistant", "content": "", "tool_calls": calls})
            messages.append({"role": "tool", "content": result, "tool_call_id": call_id})
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}], "tools": [BASH]}
