"""What sandboxes cost beside a real model's sampling, and whether many tries leave anything behind."""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from common.cli.flags import positive
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.serving.model import ServedModel
from common.settings.validation import validate_tasks
from common.tasks.models import with_a_place_for_tools
from common.tasks.running import Runner, jobs_for
from common.tasks.shell_tasks import write_shell_tasks
from common.tasks.task import HarborTask, read_tasks
from common.tasks.tries import Try

from .scripted import scripted_model

_AT_ONCE = 32


def what_there_is() -> dict[str, set[str]]:
    others = (each for each in psutil.process_iter(["name"]) if each.info["name"] in ("bwrap", "bash", "sleep"))
    return {
        "processes": {str(each.pid) for each in others},
        "mounts": set(Path("/proc/self/mounts").read_text().splitlines()),
        "files": {str(path) for folder in (tempfile.gettempdir(), "/dev/shm") for path in Path(folder).iterdir()},
        "open files": {path.name for path in Path("/proc/self/fd").iterdir()},
    }


def seconds_of_sandboxes(runner: Runner, tasks: list[HarborTask], tries: list[Try]) -> float:
    """The same tries' commands and tests, one after another, with no model."""
    by_name, started = {task.name: task for task in tasks}, time.perf_counter()
    for attempt in tries:
        calls = (call for message in attempt.conversations[-1]["messages"] for call in message.get("tool_calls", ()))
        with runner.sandboxes.new(by_name[attempt.task]) as sandbox:
            sandbox.start()
            for call in calls:
                sandbox.run(str(call["arguments"].get("command")), 10)
            sandbox.reward()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-tries", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", default=Path("output/demo-tasks"), help="of make demo-tasks")
    parser.add_argument("--tries", type=positive(int), default=1000, help="scripted ones, for what is left behind")
    flags = parser.parse_args()
    result = Result(flags.run)
    labeller = with_a_place_for_tools(result.labeller)
    with tempfile.TemporaryDirectory() as scratch:
        write_shell_tasks(Path(scratch, "tasks"), 0, _AT_ONCE, 0)
        tasks = read_tasks(Path(scratch, "tasks"))["train"]
        limits = {"tries_at_once": _AT_ONCE, "max_turns": 3, "max_new_tokens": 40}
        runner = Runner(tasks, validate_tasks({"tasks": scratch, **limits}))
        model = ServedModel("model", labeller, LoadedModels(result, LoadOptions())["tuned"].sampler)

        started = time.perf_counter()
        tries = runner.run(model, jobs_for(tasks, 1, [0]))
        whole, sandboxes = time.perf_counter() - started, seconds_of_sandboxes(runner, tasks, tries)
        print(f"{_AT_ONCE} tries at once take {whole:.1f} s. Their sandboxes alone, in turn, take {sandboxes:.1f} s.")
        print(f"  That is {sandboxes / whole:.1%} of the time.")

        before, jobs = what_there_is(), jobs_for(tasks, flags.tries // len(tasks) + 1, [0])[: flags.tries]
        untidy = scripted_model(labeller, ["setsid sleep 1000 & mktemp; mktemp -p /dev/shm"])
        broken = sum(bool(attempt.broken) for attempt in runner.run(untidy, jobs))
        time.sleep(1)
        left = {kind: len(found - before[kind]) for kind, found in what_there_is().items()}
    print(f"{len(jobs):,} tries, of which {broken} broke, left " + ", ".join(f"{n} {kind}" for kind, n in left.items()))
    raise SystemExit(int(bool(broken or any(left.values()))))


if __name__ == "__main__":
    main()
