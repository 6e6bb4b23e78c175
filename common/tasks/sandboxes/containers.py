"""Docker and Podman, for tasks that need their image. The tests get a new container, from the agent's files."""

import os
import shlex
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...console import say
from ...errors import UserError
from ...planner.hardware import cores
from ..task import HarborTask
from .sandbox import SECONDS_FOR_A_CHORE, Broken, Output, last_line
from .shell import OUTPUT_BYTES, OUTPUT_FOLDER, ShellSandbox, received_listener

LABEL = "zen-trainer"
_CHANNEL = "/.channel"
_KEPT_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID", "NET_BIND_SERVICE")
# When our end of its input closes, however this process ends, the container ends too.
_FIRST_PROCESS = "exec bash --norc < <(exec 2> /dev/null; cat; kill -9 -1)"
_SPARE_PROCESSES = 8
_SECONDS_BETWEEN_LOOKS, _SHARE_OF_TIME_FOR_LOOKS = 2, 0.05  # a look at the disk walks all written files
_building = threading.Lock()


def why_not_running(engine: str) -> str | None:
    try:
        ended = subprocess.run([engine, "info"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "it is not installed" if isinstance(error, FileNotFoundError) else "it does not answer"
    return f"it does not run ({last_line(ended.stderr)})" if ended.returncode else None


def image_of(engine: str, task: HarborTask) -> str:
    """Pulled or built the first time, with the machine's network. Tasks with one environment share it."""
    with _building:
        name = task.image or f"localhost/zen-trainer-task:{task.environment_digest}"
        if subprocess.run([engine, "image", "inspect", "--", name], capture_output=True).returncode:
            say(f"{'Pulling' if task.image else 'Building'} the image of {task.name}.")
            how = (
                ["pull", "--", name]
                if task.image
                else ["build", "--force-rm", "-t", name, str(task.folder.resolve() / "environment")]
            )
            ended = subprocess.run([engine, *how], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            if ended.returncode:
                said = ended.stdout.decode(errors="replace").strip()[-800:]
                raise UserError(f"{engine} cannot get the image of {task.name}:\n{said}")
        return name


class Container(ShellSandbox):
    """`agent_folders` are shown, read-only, to the agent alone. Only the tests can have a network."""

    def __init__(
        self, task: HarborTask, engine: str, image: str, agent_folders: Sequence[Path], tests_have_network: bool
    ) -> None:
        super().__init__(task)
        self._engine, self._image, self._agent_folders = engine, image, agent_folders
        self._tests_network = [] if tests_have_network else ["--network", "none"]
        self._name = f"zen-trainer-{uuid.uuid4().hex}"
        self._scratch = tempfile.TemporaryDirectory(prefix="zen-trainer-")
        self._made: list[list[str]] = []  # the commands that remove each
        self._running = self._name  # the agent's container, and then the tests'
        self._is_closed, self._wrote_too_much = threading.Event(), False

    def start(self) -> None:
        shown = [word for folder in self._agent_folders for word in ("-v", f"{folder}:{folder}:ro")]
        self._open(self._name, self._image, ["--network", "none", "-v", f"{self._scratch.name}:{_CHANNEL}:ro", *shown])
        own_folder = self.shell.ask(r"""mkdir -p /logs/agent; printf '0\0%s\0\0' "$PWD" """, SECONDS_FOR_A_CHORE).text
        threading.Thread(target=self._watch_the_disk, daemon=True).start()
        self.workdir, self.variables = self.task.workdir or own_folder, self.task.variables["environment"]
        self.must_run(shlex.join(["mkdir", "-p", "--", self.workdir]), "The task's folder cannot be made")
        environment = self.task.folder / "environment"
        if environment.is_dir() and not (environment / "Dockerfile").exists():  # as Harbor does
            self.put(environment, self.workdir)

    def run(self, command: str, seconds: float, variables: Mapping[str, str] | None = None) -> Output:
        try:
            return super().run(command, seconds, variables)
        finally:
            self._raise_if_it_wrote_too_much()

    def listener(self) -> socket.socket:
        with socket.create_server(f"{self._scratch.name}/socket", family=socket.AF_UNIX) as channel:
            self.hand_over_a_listener(f"{_CHANNEL}/socket")
            with channel.accept()[0] as connection:
                return received_listener(connection)

    def end_the_agent(self) -> None:
        self._look_at_the_disk()
        self._raise_if_it_wrote_too_much()
        image = f"localhost/{self._name}"
        self._made.append(["rmi", "-f", image])
        self._engine_does("commit", "--change", f"LABEL {LABEL}=try", self._name, image)
        self._remove_the_container(self._name)
        self._running = f"{self._name}-tests"
        self._open(self._running, image, self._tests_network)

    def close(self) -> None:
        self._is_closed.set()
        super().close()
        for words in reversed(self._made):
            subprocess.run([self._engine, *words], capture_output=True, start_new_session=True)
        self._scratch.cleanup()

    def _open(self, name: str, image: str, flags: list[str]) -> None:
        limits = self.task.limits
        command = [self._engine, "run", "--rm", "-i", "--name", name, "--label", f"{LABEL}=try", "--user", "0", *flags]
        command += ["--memory", f"{limits.memory_mb}m", "--memory-swap", f"{limits.memory_mb}m"]
        command += ["--pids-limit", str(limits.processes + _SPARE_PROCESSES), "--log-driver", "none"]
        command += ["--cpus", f"{min(limits.cpus, cores()):g}"] if limits.cpus else []
        command += ["--cap-drop", "ALL", *(f"--cap-add={each}" for each in _KEPT_CAPABILITIES)]
        command += ["--security-opt", "no-new-privileges", "--tmpfs", f"{OUTPUT_FOLDER}:size={OUTPUT_BYTES}"]
        # Podman would pass on the user's proxy variables, and wait 10 s for a shell that ignores SIGTERM.
        command += ["--http-proxy=false", "--stop-timeout", "0"] if self._engine == "podman" else []
        self._made.append(["rm", "-f", name])
        command += ["--entrypoint", "bash", "--", image, "-c", _FIRST_PROCESS]
        self.open_shell(command, f"-f {limits.disk_mb * 1024} -c 0", [], os.environ)

    def _watch_the_disk(self) -> None:
        """An engine can give a container a quota only on a few file systems, and `ulimit` limits each file alone."""
        seconds = 0.0
        while not self._is_closed.wait(max(_SECONDS_BETWEEN_LOOKS, seconds / _SHARE_OF_TIME_FOR_LOOKS)):
            started = time.monotonic()
            self._look_at_the_disk()
            seconds = time.monotonic() - started

    def _look_at_the_disk(self) -> None:
        """It allows twice the limit, so that one file which ran into its own limit does not cost a try its reward."""
        command = [self._engine, "container", "inspect", "--size", "--format", "{{.SizeRw}}", self._running]
        ended = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        is_there = ended.returncode == 0
        if is_there and int(ended.stdout) > 2 * self.task.limits.disk_mb * 2**20:
            self._wrote_too_much = True
            self.kill()

    def _raise_if_it_wrote_too_much(self) -> None:
        if self._wrote_too_much:
            raise Broken(f"it wrote more than twice the {self.task.limits.disk_mb:,} MB of its disk")

    def _remove_the_container(self, name: str) -> None:
        self._engine_does("rm", "-f", name)
        self._made.remove(["rm", "-f", name])

    def _engine_does(self, *words: str) -> None:
        ended = subprocess.run([self._engine, *words], capture_output=True, text=True, start_new_session=True)
        if ended.returncode:
            raise Broken(f"{self._engine} {words[0]} failed ({last_line(ended.stderr)})")
