"""The embedded sandbox: the machine's own programs, read-only, and a try's files in memory, in namespaces of its own.

The tests get a new sandbox, into which only the agent's files are carried.
"""

import os
import shlex
import shutil
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ...settings.paths import cache_folder
from ..dockerfile import PATH, NeedsImage, Placement, read_dockerfile
from ..task import HarborTask
from .sandbox import Broken, archive_of, last_line
from .shell import OUTPUT_BYTES, OUTPUT_FOLDER, Shell, ShellSandbox, received_listener

# Each is a mount point, not a link, so that no try can put its own programs in the tests' way.
_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_OF_ETC = ("alternatives", "ld.so.cache", "localtime", "os-release", "ssl/certs", "mime.types", "magic", "terminfo")
_USERS, _GROUPS, _HOSTS = "root:x:0:0:root:/root:/bin/bash\n", "root:x:0:\n", "127.0.0.1 localhost\n"
_WRITTEN_TO_ETC = {"passwd": _USERS, "group": _GROUPS, "hosts": _HOSTS}
_NOT_THE_TRYS_OWN = (*_PROGRAMS, "/etc", "/dev", "/proc", OUTPUT_FOLDER)
_NOBODY = "65534"
_SHARED_MEMORY_BYTES, _SECONDS_BETWEEN_LOOKS = 64 * 2**20, 0.25


@cache
def program() -> str | None:
    return shutil.which("bwrap") or shutil.which("bwrap", path=cache_folder("bubblewrap") / "bin")


def placement_of(task: HarborTask) -> Placement:
    """Raises NeedsImage."""
    placement = read_dockerfile(task.folder / "environment")
    placement.workdir = task.workdir or placement.workdir
    for path in (placement.workdir, *(target for _, target in placement.files)):
        if taken := next((each for each in _NOT_THE_TRYS_OWN if Path(path).is_relative_to(each)), None):
            raise NeedsImage(f"it puts files in {taken}")
    return placement


class Bubblewrap(ShellSandbox):
    """`agent_folders` are shown, read-only, to the agent alone."""

    def __init__(self, task: HarborTask, agent_folders: Sequence[Path] = ()) -> None:
        super().__init__(task)
        self._agent_folders = agent_folders
        self._channel: socket.socket | None = None

    def start(self) -> None:
        placement = placement_of(self.task)
        self.workdir = placement.workdir
        self.variables = placement.variables | self.task.variables["environment"]
        if self.variables["PATH"] == PATH:  # the shell has it, and a command without variables starts sooner
            del self.variables["PATH"]
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._their_channel = theirs.fileno()
            folders = ["--dir", "/root", "--perms", "1777", "--dir", "/tmp", "--dir", "/logs/agent"]
            shown = [word for folder in map(str, self._agent_folders) for word in ("--ro-bind", folder, folder)]
            self._open([*folders, "--dir", self.workdir, *shown], [theirs.fileno()], self.task.limits.disk_mb)
        self.shell.put(archive_of(placement.files))

    def listener(self) -> socket.socket:
        assert self._channel
        self.hand_over_a_listener(str(self._their_channel))
        return received_listener(self._channel)

    def end_the_agent(self) -> None:
        agents = self.shell
        left_out = [f"--exclude=.{path}" for path in (*_NOT_THE_TRYS_OWN, *self._agent_folders)]
        pack = "tar -cSC / --format=posix --one-file-system --anchored --no-wildcards"
        # With twice the room, so that an agent cannot escape its reward by filling the disk.
        tests = self._open([], [agents.output], 2 * self.task.limits.disk_mb)
        agents.send(f"kill -9 -1; exec {pack} {shlex.join(left_out)} .\n".encode())
        carried = tests.chore(f"exec tar -xpC / --no-same-owner <&{agents.output}")
        tests.send(f"exec {agents.output}<&-\n".encode())
        _end(agents)
        if carried.status:
            raise Broken(f"the agent's files cannot be carried to the tests ({last_line(carried.text)})")

    def close(self) -> None:
        for shell in self._shells:
            _MEMORY.forget(shell.process.pid)
            _end(shell)
        super().close()
        if self._channel:
            self._channel.close()

    def _open(self, mounts: list[str], inherited: list[int], disk_mb: int) -> Shell:
        limits, written = self.task.limits, {name: _pipe_with(text) for name, text in _WRITTEN_TO_ETC.items()}
        command = [*_as_an_ordinary_user(), str(program()), "--unshare-all", "--unshare-user", "--disable-userns"]
        command += ["--die-with-parent", "--new-session", "--as-pid-1", "--uid", "0", "--gid", "0"]
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--hostname", "sandbox"]
        command += ["--clearenv", "--setenv", "PATH", PATH, "--setenv", "HOME", "/root", "--setenv", "LANG", "C.UTF-8"]
        command += ["--size", str(disk_mb * 2**20), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"]
        command += ["--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        command += ["--size", str(OUTPUT_BYTES), "--tmpfs", OUTPUT_FOLDER, "--tmpfs", "/etc"]
        for name, descriptor in written.items():
            command += ["--file", str(descriptor), f"/etc/{name}"]
        for path in (*_PROGRAMS, *(f"/etc/{name}" for name in _OF_ETC)):
            command += ["--ro-bind-try", path, path]
        command += [*mounts, "--remount-ro", "/etc", "--chdir", "/", "bash", "--norc"]
        each_command = f"-u {limits.processes} -f {limits.disk_mb * 1024} -c 0"
        try:
            shell = self.open_shell(command, each_command, [*inherited, *written.values()], variables={})
        finally:
            for descriptor in written.values():
                os.close(descriptor)
        _MEMORY.watch(shell.process.pid, limits.memory_mb * 2**20)
        return shell


def _end(shell: Shell) -> None:
    """From the inside, so that bubblewrap reaps its shell. In a container there may be no init that would."""
    if shell.process.poll() is not None:
        return
    if not (first_processes := _children(shell.process.pid)):
        shell.process.kill()
    for process_id in first_processes:
        with suppress(ProcessLookupError):
            os.kill(process_id, signal.SIGKILL)
    shell.process.wait()


def _as_an_ordinary_user() -> list[str]:
    """Root's processes have no limit on their number, and may change the kernel's settings through /proc."""
    if os.geteuid():
        return []
    return [shutil.which("setpriv") or "setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups"]


def _pipe_with(text: str) -> int:
    reading, writing = os.pipe()
    os.write(writing, text.encode())
    os.close(writing)
    return reading


class _MemoryWatch:
    """Kills the largest processes of a sandbox that is over its limit, as the kernel would in a control group.

    An ordinary user can rarely make one of those, and `ulimit` counts each process alone, and what it only reserves.
    """

    def __init__(self) -> None:
        self._limits: dict[int, int] = {}  # bytes, by bubblewrap's process
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def watch(self, process_id: int, limit: int) -> None:
        with self._lock:
            self._limits[process_id] = limit
            if self._thread is None:
                self._thread = threading.Thread(target=self._keep_looking, daemon=True)
                self._thread.start()

    def forget(self, process_id: int) -> None:
        with self._lock:
            self._limits.pop(process_id, None)

    def _keep_looking(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                limits = dict(self._limits)
                if not limits:
                    self._thread = None
                    return
            for process_id, limit in limits.items():
                self._enforce(process_id, limit)

    def _enforce(self, bubblewrap: int, limit: int) -> None:
        sizes = {}
        waiting = [child for shell in _children(bubblewrap) for child in _children(shell)]
        while waiting:
            process_id = waiting.pop()
            waiting += _children(process_id)
            with suppress(psutil.Error):
                process = psutil.Process(process_id)
                sizes[process] = process.memory_info().rss
        while sum(sizes.values()) > limit:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            with suppress(psutil.Error):
                largest.kill()


def _children(process_id: int) -> list[int]:
    """psutil would read every process of the machine for this."""
    children: list[int] = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{process_id}/task").iterdir():
            children += map(int, (thread / "children").read_text().split())
    return children


_MEMORY = _MemoryWatch()
