"""`eval`: the flags of an evaluation."""

import json
from pathlib import Path

from ..errors import ChecksFailed
from ..settings.schema import TASK_SETTINGS
from .flags import open_result, options_from, positive, result_parser, working_on_a_result

_OF_TRIES = [name for name in (*TASK_SETTINGS, "seed") if name not in ("tasks", "max_new_tokens", "sampler_url")]


def main(argv: list[str], description: str) -> None:
    from ..evaluation.checks import CHECKS, read_checks, read_thresholds, show

    parser = result_parser("eval", description, loads=True)
    add = parser.add_argument
    add("--identity", metavar="NAME", help="the name to check (the run's)")
    add("--data", action="append", help="held-out rows, in place of the run's own; repeatable")
    add("--no-held-out", dest="held_out", action="store_false", help="ask only the bundled questions")
    add("--max-samples", metavar="N", type=positive(int), help="held-out conversations, tool calls and tasks (200)")
    add(
        "--max-new-tokens",
        metavar="N",
        type=positive(int),
        help="of an answer to a bundled question (128), or in a try (1,024)",
    )
    add("--checks", metavar="A,B", help="only these checks; 'calls' stands for all that concern tools")
    add("--threshold", metavar="CHECK=X", action="append", help=f"repeatable; the checks are {', '.join(CHECKS)}")
    add("--base", action="store_true", help="judge the run's untuned base instead")
    add("--tasks", metavar="PATH|A,B", help="try a folder of Harbor tasks or a file of prompts; or run lm-eval's tasks")
    parser.add_settings(_OF_TRIES, takes_config=False)
    add("--task-folder", metavar="DIR", type=Path, help="your own tasks for lm-eval")
    add("--task-limit", metavar="N", type=positive(int), help="examples of each task (all)")
    add("--json", action="store_true", help="print the figures and answers as JSON")
    flags = parser.typed(argv)
    thresholds = read_thresholds(flags.get("threshold", ()))
    if "checks" in flags:
        flags["checks"] = read_checks(flags["checks"])
    flags["trying"] = {name: flags[name] for name in (*_OF_TRIES, "max_new_tokens") if name in flags}
    if "tasks" in flags and "task_folder" not in flags and _names_a_path(flags["tasks"]):
        flags["trying"]["tasks"] = flags.pop("tasks")
    elif "tasks" in flags:
        flags["tasks"] = flags["tasks"].split(",")
    if "tasks" not in flags and flags.keys() & {"task_folder", "task_limit"}:
        parser.error("--task-folder and --task-limit have no effect without tasks of lm-eval")
    if "data" in flags and "held_out" in flags:
        parser.error("choose one of --data and --no-held-out")
    if not flags.get("identity", "given").strip():
        parser.error("--identity is empty")
    with working_on_a_result(flags):
        result = open_result(flags)
        from ..evaluation.comparison import Questions, evaluate, keep
        from ..inference.loading import LoadOptions

        evaluation = evaluate(result, options_from(LoadOptions, flags), options_from(Questions, flags), thresholds)
        show(evaluation)
        if not flags.get("base"):
            keep(evaluation, result)
    if flags.get("json"):
        print(json.dumps(evaluation, indent=2))
    if not evaluation["passed"]:
        raise ChecksFailed


def _names_a_path(text: str) -> bool:
    """lm-eval's names have no slash and no file's ending. A folder of such a name counts only if it holds tasks."""
    from ..dataset.read.files import container_of
    from ..tasks.task import task_folders

    path = Path(text).expanduser()
    return "/" in text or bool(container_of(path)) or any(task_folders(path))
