"""Many tries at once. Each has a thread, and the caller's own thread steps the sampler for all of them."""

import resource
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..console import progress
from ..dataset.conversation import BadRow
from ..errors import UserError
from ..serving.api import PromptTooLong
from ..serving.model import ServedModel
from ..settings.schema import TaskSettings
from .agents import Policy, command_agent, shell_agent
from .rewards import NoReward, RewardFunction
from .sandboxes import Sandboxes
from .sandboxes.sandbox import Broken, Sandbox
from .task import HarborTask, PromptTask, Task
from .tries import Row, Try

_SECONDS_A_LOOK, _SECONDS_TO_WAIT_FOR_WORK = 0.002, 0.02
_FILES_A_TRY = 16


class Job(NamedTuple):
    """A try that is to be made."""

    task: Task
    number: int
    is_greedy: bool
    seed: list[int]


def jobs_for(tasks: Sequence[Task], tries: int, seed: list[int], with_greedy: bool = False) -> list[Job]:
    """So many sampled tries at each task, and perhaps a greedy one. A try's seed goes by its task's name."""
    jobs = []
    for task in tasks:
        own = [*seed, zlib.crc32(task.name.encode())]
        jobs += [Job(task, number, False, [*own, number]) for number in range(tries)]
        jobs += [Job(task, 0, True, own)] * with_greedy
    return jobs


class Runner:
    """Making one refuses what cannot run here, before any model is loaded."""

    def __init__(self, tasks: Sequence[Any], settings: TaskSettings) -> None:
        self.settings, self._is_stopped = settings, False
        self.needs_tools = isinstance(tasks[0], HarborTask)
        if self.needs_tools:
            if settings.reward:
                raise UserError("Harbor's tasks have their own tests, so leave --reward out.")
            self.sandboxes = Sandboxes(tasks, settings)
            _allow_open_files(_FILES_A_TRY * settings.tries_at_once)
            return
        if not settings.reward:
            raise UserError("Rows of prompts need a reward: --reward FILE.py:FUNCTION.")
        for name in sorted(settings.explicit & {"agent", "agent_folder", "sandbox", "test_network", "max_turns"}):
            raise UserError(f"--{name.replace('_', '-')} has no effect on rows of prompts, which get one answer each.")
        self._reward = RewardFunction(settings.reward, tasks)

    def run(self, model: ServedModel, jobs: Sequence[Job], take: Callable[[Try], None] = lambda _: None) -> list[Try]:
        """The tries, in the order of their jobs. `take` gets each as it ends, in this thread."""
        tries = [Try(job.task.name, job.number, job.is_greedy, job.task.problem_digest) for job in jobs]
        waiting, working = deque(zip(jobs, tries, strict=True)), dict[Future[None], _Working]()
        unrewarded: dict[Task, list[Try]] = {}
        left = Counter(job.task for job in jobs)
        with ThreadPoolExecutor(self.settings.tries_at_once) as threads, _stopping(working):
            seconds_a_step = 0.0
            while (waiting or working) and not self._is_stopped:
                while waiting and len(working) < self.settings.tries_at_once:
                    job, attempt = waiting.popleft()
                    work = _Working(job.task, Policy(model, attempt, self.settings, job.seed))
                    working[threads.submit(self._make, work)] = work
                _wait_for_quick_commands(working, seconds_a_step)
                started = time.monotonic()
                model.sampler.step(_SECONDS_TO_WAIT_FOR_WORK)
                seconds_a_step = time.monotonic() - started
                for future in [future for future in working if future.done()]:
                    future.result()
                    work = working.pop(future)
                    if isinstance(work.task, HarborTask):
                        take(work.policy.attempt)
                        continue
                    unrewarded.setdefault(work.task, []).append(work.policy.attempt)
                    if len(unrewarded[work.task]) == left[work.task]:
                        for attempt in self._rewarded(work.task, unrewarded.pop(work.task)):
                            take(attempt)
        return tries

    def run_with_progress(
        self, model: ServedModel, jobs: Sequence[Job], take: Callable[[Try], None] = lambda _: None
    ) -> list[Try]:
        """As `run`. The time left takes the tries that are under way for half done."""
        done = 0
        with progress(len(jobs), "tries") as update:

            def count(attempt: Try) -> None:
                nonlocal done
                take(attempt)
                done += 1
                under_way = min(self.settings.tries_at_once, len(jobs) - done)
                update(done, (done + under_way / 2) / len(jobs))

            return self.run(model, jobs, count)

    def reward_again(self, task: PromptTask, rows: list[Row]) -> None:
        """Updates the kept rows of a task's tries. A reward function's result may go by any file or service."""
        answered = sorted((row for row in rows if row["calls"]), key=lambda row: (row["greedy"], row["try"]))
        if answered:
            texts, ids = [row["answer_text"] for row in answered], [row["calls"][0]["ids"] for row in answered]
            for row, outcome in zip(answered, self._reward.rewards(task, texts, ids), strict=True):
                row["reward"], row["broken"] = _reward_or_reason(outcome)

    def stop(self) -> None:
        """For good, from another thread. What `run` then returns is incomplete."""
        self._is_stopped = True

    def _make(self, work: "_Working") -> None:
        policy, attempt = work.policy, work.policy.attempt
        try:
            if isinstance(work.task, PromptTask):
                reply = policy.ask({**work.task.conversation, "messages": list(work.task.conversation["messages"])})
                attempt.ending, attempt.answer_text = "cut off" if reply.was_cut_off else "finished", reply.whole_text
                return
            with self.sandboxes.new(work.task) as work.sandbox:
                if policy.is_stopped:
                    return
                work.sandbox.start()
                if self.settings.agent == "shell":
                    shell_agent(policy, work.sandbox)
                else:
                    command_agent(self.settings.agent, policy, work.sandbox)
                attempt.reward, attempt.test_output = work.sandbox.reward()
        except (Broken, BadRow, PromptTooLong) as error:
            attempt.broken = str(error)

    def _rewarded(self, task: PromptTask, tries: list[Try]) -> list[Try]:
        tries.sort(key=lambda attempt: (attempt.is_greedy, attempt.number))
        if answered := [attempt for attempt in tries if not attempt.broken]:
            texts, ids = [each.answer_text for each in answered], [each.calls[0].tokens for each in answered]
            for attempt, outcome in zip(answered, self._reward.rewards(task, texts, ids), strict=True):
                attempt.reward, attempt.broken = _reward_or_reason(outcome)
        return tries


def _reward_or_reason(outcome: float | NoReward) -> tuple[float | None, str | None]:
    return (None, str(outcome)) if isinstance(outcome, NoReward) else (outcome, None)


class _Working:
    """A try that has a thread."""

    def __init__(self, task: Task, policy: Policy) -> None:
        self.task, self.policy = task, policy
        self.sandbox: Sandbox | None = None
        self._idle_since: float | None = None

    def seconds_without_the_model(self) -> float | None:
        """None while it waits for an answer."""
        answer = self.policy.answer
        if answer and not answer.stop_reason:
            self._idle_since = None
            return None
        self._idle_since = self._idle_since or time.monotonic()
        return time.monotonic() - self._idle_since


def _wait_for_quick_commands(working: dict[Future[None], _Working], seconds: float) -> None:
    """Gives each try that long to come back from its sandbox, once.

    Tries that stay in step share more of each pass, and a pass on a CPU is far slower beside other work.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        times = [work.seconds_without_the_model() for future, work in working.items() if not future.done()]
        if not any(idle is not None and idle < seconds for idle in times):
            return
        time.sleep(_SECONDS_A_LOOK)


@contextmanager
def _stopping(working: dict[Future[None], _Working]) -> Iterator[None]:
    """Whatever ends the block ends the tries that are under way."""
    try:
        yield
    finally:
        for work in working.values():
            work.policy.stop()
            if work.sandbox:
                work.sandbox.kill()


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count + 1024:
        wanted = count + 1024 if hard == resource.RLIM_INFINITY else min(count + 1024, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
