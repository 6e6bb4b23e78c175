"""What sandboxes cost beside a real model's sampling, and whether many tries leave anything behind."""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from unittest import mock

import psutil

from common.cli.flags import positive
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.sampling.drafts import Drafts
from common.sampling.tree import TreeSampler
from common.serving.model import ServedModel
from common.settings.validation import validate_tasks
from common.tasks.models import with_a_place_for_tools
from common.tasks.running import Runner, jobs_for
from common.tasks.sandboxes.sandbox import Output
from common.tasks.shell_tasks import write_shell_tasks
from common.tasks.task import HarborTask, read_tasks
from common.tasks.tries import Try

from .scripted import scripted_model

_AT_ONCE = 32


def what_there_is() -> dict[str, set[str]]:
    """On the whole machine, so what other programs start or write meanwhile counts too."""
    processes = [each.info for each in psutil.process_iter(["pid", "name", "cmdline"])]
    suspects = [each for each in processes if each["name"] in ("bwrap", "bash", "sleep")]
    return {
        "processes": {f"{each['pid']} {each['cmdline']}" for each in suspects},
        "mounts": set(Path("/proc/self/mounts").read_text().splitlines()),
        "files": {str(path) for folder in (tempfile.gettempdir(), "/dev/shm") for path in Path(folder).iterdir()},
        "open files": {path.name for path in Path("/proc/self/fd").iterdir()},
    }


class Replayed:
    """In place of a try's sandbox: it gives at once what the real one answered."""

    def __init__(self, task: HarborTask, attempt: Try) -> None:
        self.task, self._attempt = task, attempt
        self._results = (each["content"] for each in attempt.conversations[-1]["messages"] if each["role"] == "tool")

    def run(self, *_: object) -> Output:
        return Output(0, next(self._results, ""))  # no call reads a try's last result

    def reward(self) -> tuple[float | None, str]:
        return self._attempt.reward, ""

    def start(self) -> None: ...

    def kill(self) -> None: ...


def time_tries(runner: Runner, model: ServedModel, tasks: list[HarborTask]) -> tuple[float, list[Try]]:
    """With nothing cached or learned from an earlier round."""
    assert isinstance(model.sampler, TreeSampler)
    model.sampler.forget()
    model.sampler.drafts, started = Drafts(), time.perf_counter()
    tries = runner.run(model, jobs_for(tasks, 1, [0]))
    return time.perf_counter() - started, tries


def time_with_and_without(runner: Runner, model: ServedModel, tasks: list[HarborTask]) -> tuple[float, float]:
    """The same tries in their sandboxes, and with the sandboxes' answers replayed."""
    seconds, tries = time_tries(runner, model, tasks)
    by_name = {attempt.task: attempt for attempt in tries}
    with mock.patch.object(runner.sandboxes, "new", lambda task: nullcontext(Replayed(task, by_name[task.name]))):
        without, replayed = time_tries(runner, model, tasks)
    sampled = [[[call.tokens for call in attempt.calls] for attempt in each] for each in (tries, replayed)]
    if sampled[0] != sampled[1]:
        raise SystemExit("The replayed tries sampled other tokens, so their time cannot be compared.")
    return seconds, without


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-tries", description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", default=Path("output/demo-tasks"), help="of make demo-tasks")
    parser.add_argument("--tries", type=positive(int), default=1000, help="scripted ones, for what is left behind")
    parser.add_argument("--rounds", type=positive(int), default=7, help="with and without sandboxes, in turn")
    flags = parser.parse_args()
    result = Result(flags.run)
    labeller = with_a_place_for_tools(result.labeller)
    with tempfile.TemporaryDirectory() as scratch:
        write_shell_tasks(Path(scratch, "tasks"), 0, _AT_ONCE, 0)
        tasks = read_tasks(Path(scratch, "tasks"))["train"]
        limits = {"tries_at_once": _AT_ONCE, "max_turns": 3, "max_new_tokens": 40}
        runner = Runner(tasks, validate_tasks({"tasks": scratch, **limits}))
        model = ServedModel("model", labeller, LoadedModels(result, LoadOptions())["tuned"].sampler)

        time_tries(runner, model, tasks)  # the heap grows in the first
        rounds = [time_with_and_without(runner, model, tasks) for _ in range(flags.rounds)]
        whole, without = map(median, zip(*rounds, strict=True))
        shares = [1 - replayed / real for real, replayed in rounds]
        print(f"{_AT_ONCE} tries at once take {whole:.1f} s, and {without:.1f} s without their sandboxes.")
        print(f"  The sandboxes cost {median(shares):.1%} of the time ({min(shares):.1%} to {max(shares):.1%}).")

        before, jobs = what_there_is(), jobs_for(tasks, flags.tries // len(tasks) + 1, [0])[: flags.tries]
        untidy = scripted_model(labeller, ["setsid sleep 1000 & mktemp; mktemp -p /dev/shm"])
        broken = sum(bool(attempt.broken) for attempt in runner.run(untidy, jobs))
        time.sleep(1)
        left = {kind: found - before[kind] for kind, found in what_there_is().items()}
    counts = ", ".join(f"{len(found)} {kind}" for kind, found in left.items())
    print(f"{len(jobs):,} tries, of which {broken} broke, left {counts}")
    for kind, found in left.items():
        for each in sorted(found):
            print(f"  Among the {kind}: {each}")
    raise SystemExit(int(bool(broken or any(left.values()))))


if __name__ == "__main__":
    main()
