"""`check-tasks`: finds the tasks whose solution fails, or that pass when nothing is done."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..console import counted, progress, say
from ..errors import ChecksFailed, UserError
from ..settings.validation import validate_tasks
from ..tasks.sandboxes import Sandboxes
from ..tasks.sandboxes.sandbox import Broken, Sandbox, last_line
from ..tasks.task import HarborTask, read_tasks
from ..tasks.tries import is_solved
from .flags import Parser, working_on_a_result

_AT_ONCE = 4  # solutions compute, where most tries wait for the model


def main(argv: list[str], description: str) -> None:
    parser = Parser("zen-trainer check-tasks", description, usage="%(prog)s PATH [options]")
    parser.add_argument("tasks", metavar="PATH", type=Path, help="a folder of Harbor tasks")
    parser.add_settings(["sandbox", "test_network", "tries_at_once"], takes_config=False)
    settings = validate_tasks({"tries_at_once": _AT_ONCE} | parser.typed(argv))
    assert settings.tasks
    tasks = [task for split in read_tasks(settings.tasks).values() for task in split]
    if not isinstance(tasks[0], HarborTask):
        raise UserError(f"{settings.tasks} holds rows, which have no solution to check. Name a folder of Harbor tasks.")
    checker, faulty = _Checker(Sandboxes(tasks, settings)), 0
    threads = ThreadPoolExecutor(settings.tries_at_once)
    with working_on_a_result({}), threads, progress(len(tasks)) as update:
        try:
            for done, (task, fault) in enumerate(zip(tasks, threads.map(checker.fault_of, tasks), strict=True), 1):
                update(done)
                if fault:
                    faulty += 1
                    say(f"{task.name}: {fault}")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            checker.stop()
    if unsolved := sum(not _has_a_solution(task) for task in tasks):
        say(f"{counted(unsolved, 'task')} without a solution/solve.sh could be checked only for doing nothing.")
    say(f"{len(tasks) - faulty:,} of {counted(len(tasks), 'task')} passed.")
    if faulty:
        raise ChecksFailed


class _Checker:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes, self._is_stopped = sandboxes, False
        self._open: set[Sandbox] = set()

    def fault_of(self, task: HarborTask) -> str | None:
        doing = "its solution"
        try:
            if _has_a_solution(task):
                reward, said = self._tested(task, solves=True)
                if not is_solved(reward):
                    return f"its solution fails, with a reward of {reward:g} ({last_line(said)})"
            doing = "nothing done, which should get a reward of 0"
            return "doing nothing passes" if is_solved(self._tested(task, solves=False)[0]) else None
        except Broken as error:
            return f"it broke with {doing}: {error}"

    def stop(self) -> None:
        self._is_stopped = True
        for sandbox in list(self._open):
            sandbox.kill()

    def _tested(self, task: HarborTask, solves: bool) -> tuple[float, str]:
        """The reward, and the output of the solution if that ended in an error, or else of the tests."""
        with self._sandboxes.new(task) as sandbox:
            self._open.add(sandbox)
            try:
                if self._is_stopped:
                    raise Broken("it was stopped")
                sandbox.start()
                solved = sandbox.solve() if solves else None
                reward, tested = sandbox.reward()
            finally:
                self._open.remove(sandbox)
        return reward, solved.text if solved and solved.status else tested


def _has_a_solution(task: HarborTask) -> bool:
    return (task.folder / "solution/solve.sh").is_file()
