"""What every sandbox offers, and how a task's tests and its solution run in one."""

import io
import json
import math
import socket
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..task import HarborTask

SHOWN_BYTES = 8000  # of a command's output: half from each end
TIMED_OUT = 124
SECONDS_FOR_A_CHORE = 120
# Whatever the agent left where the tests and the reward go, and its links into those places.
_CLEAR_FOR_THE_TESTS = r"""
if [ -L /logs ] || [ ! -d /logs ]; then rm -f /logs; fi
for path in /tests /logs/verifier; do if [ -e $path ] || [ -L $path ]; then rm -rf $path || exit; fi; done
find / -xdev -type l \( -lname '*tests*' -o -lname '*logs*' -o -lname '*verifier*' \) -exec bash -c '
    for link; do
        case $(realpath -m -- "$link")/ in /tests/* | /logs/verifier/*) rm -f -- "$link" || exit; esac
    done' - {} + &&
exec mkdir -p /logs/verifier
"""
_RUN_A_SCRIPT = 'read -rn2 start < {0}; [ "$start" = "#!" ] || exec bash {0}; [ -x {0} ] || chmod +x {0}; exec {0}'
_WITHOUT_THE_AGENTS_PACKAGES = "export PYTHONNOUSERSITE=${PYTHONNOUSERSITE-1}"  # Python would run those in ~/.local
_READ_THE_REWARD = 'for f in /logs/verifier/reward.{json,txt}; do [ -f $f ] && echo "$(< $f)" && exit; done; exit 1'


class Broken(Exception):
    """A sandbox or a test failed. The try then has no reward, which is not a zero."""


class Output(NamedTuple):
    """Of a command, with what it wrote to both streams."""

    status: int
    text: str


class Sandbox(ABC):
    """One try's. Its files last from one command to the next, and each command has a new shell in the task's folder."""

    def __init__(self, task: HarborTask) -> None:
        self.task = task

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def run(self, command: str, seconds: float, variables: Mapping[str, str] | None = None) -> Output:
        """A command that is stopped for its time has the status TIMED_OUT."""

    @abstractmethod
    def put(self, folder: Path, target: str) -> None:
        """Copies one of the task's folders in."""

    @abstractmethod
    def listener(self) -> socket.socket:
        """A socket that listens on the sandbox's own loopback, for its model's server."""

    @abstractmethod
    def end_the_agent(self) -> None:
        """Ends all of its processes, and keeps its files."""

    @abstractmethod
    def kill(self) -> None:
        """From any thread. Whatever waits for the sandbox then raises Broken."""

    @abstractmethod
    def close(self) -> None:
        """Leaves nothing behind."""

    def solve(self) -> Output:
        """Runs the task's own solution."""
        self.put(self.task.folder / "solution", "/solution")
        script = _RUN_A_SCRIPT.format("/solution/solve.sh")
        return self.run(script, self.task.limits.agent_seconds, self.task.variables["solution"])

    def reward(self) -> tuple[float, str]:
        """Ends the agent, and runs the tests. Returns their output too."""
        self.end_the_agent()
        self.must_run(f"cd /; {_CLEAR_FOR_THE_TESTS}", "The tests' folders cannot be made")
        self.put(self.task.folder / "tests", "/tests")
        seconds = self.task.limits.test_seconds
        script = f"{_WITHOUT_THE_AGENTS_PACKAGES}; {_RUN_A_SCRIPT.format('/tests/test.sh')}"
        tested = self.run(script, seconds, self.task.variables["verifier"])
        if tested.status == TIMED_OUT:
            raise Broken(f"the tests took more than {seconds:g} s")
        written = self.chore(_READ_THE_REWARD)
        if written.status:
            raise Broken(f"the tests wrote no /logs/verifier/reward.txt ({last_line(tested.text)})")
        return _parsed_reward(written.text), tested.text

    def chore(self, command: str) -> Output:
        """A short command of our own, which needs neither the task's folder nor its variables."""
        return self.run(command, SECONDS_FOR_A_CHORE)

    def must_run(self, command: str, failure: str) -> None:
        output = self.chore(command)
        if output.status:
            raise Broken(f"{failure.lower()} ({last_line(output.text)})")


def _parsed_reward(text: str) -> float:
    """reward.json may name several. Then it is the one called `reward`."""
    try:
        value = json.loads(text) if text.lstrip().startswith("{") else text
        if isinstance(value, dict):
            (value,) = [value["reward"]] if "reward" in value else value.values()
        if math.isfinite(reward := float(value)):
            return reward
    except (ValueError, TypeError, RecursionError):
        pass
    raise Broken(f"the tests' reward is not one number: {text.strip()!r:.60}")


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["it printed nothing"])[-1][:200]


def shortened(head: str, tail: str) -> str:
    return f"{head}\n[... the middle is left out ...]\n{tail}"


def archive_of(files: Iterable[tuple[Path, str]]) -> bytes:
    """A tar file, to unpack at the root. A link inside a folder stays a link."""

    def as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"  # Python 3.11.2 has no `replace`
        return member

    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for source, target in files:
            archive.add(source.resolve(), target.lstrip("/") or ".", filter=as_roots)
    return content.getvalue()
