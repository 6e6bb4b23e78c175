"""A sandbox whose first process is a shell that reads our commands, so that a command costs no new sandbox.

The host only writes to that shell and reads from it. It opens no file of a try, so no link can lead it anywhere.
"""

import os
import re
import select
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..task import HarborTask
from .sandbox import SECONDS_FOR_A_CHORE, SHOWN_BYTES, Broken, Output, Sandbox, archive_of, last_line, shortened

OUTPUT_FOLDER, OUTPUT_BYTES = "/.output", 32 * 2**20
_SECONDS_TO_ANSWER, _SECONDS_TO_START = 15, 120
# Output goes to a file, since a process in the background would keep a pipe open.
# Starting programs is most of what a try costs, so a chore, which is a command of our own, runs in this shell.
_FUNCTIONS = f"""
run() {{
    local out={OUTPUT_FOLDER}/$((++count)) head= tail= status
    (limit; cd "$1" 2> /dev/null; exec timeout -k 1 "$2" "${{@:4}}" bash -c "$3") < /dev/null &> $out
    status=$?
    local LC_ALL=C
    if [ -f $out ]; then
        IFS= read -rN {SHOWN_BYTES + 1} head < $out
        if [ ${{#head}} -gt {SHOWN_BYTES} ]; then tail=$(tail -c {SHOWN_BYTES // 2} $out | tr -d '\\0'); fi
        : > $out
    fi
    printf '%s\\0%s\\0%s\\0' $status "$head" "$tail"
}}
chore() {{
    local said LC_ALL=C
    said=$(eval "$1" 2>&1)
    printf '%s\\0%s\\0\\0' $? "${{said:0:{SHOWN_BYTES}}}"
}}
"""
# The host cannot bind on the sandbox's loopback, so this does, and hands the socket over.
_HAND_OVER_A_LISTENER = """
import socket, sys
if sys.argv[1].isdigit():
    host = socket.socket(fileno=int(sys.argv[1]))
else:
    host = socket.socket(socket.AF_UNIX)
    host.connect(sys.argv[1])
listener = socket.create_server(("127.0.0.1", 0))
socket.send_fds(host, [b"."], [listener.fileno()])
"""


class Shell:
    """The process, and what it answers. `limits` are `ulimit`'s flags for each command."""

    def __init__(
        self, command: Sequence[str], limits: str, inherited: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - until `close`
        # In a session of its own, Ctrl-C does not reach it, and so breaks no try that may yet be finished.
        self.process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            bufsize=0,
            pass_fds=inherited,
            env=variables,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self._input, self.output = self.process.stdin.fileno(), self.process.stdout.fileno()
        os.set_blocking(self._input, False)
        self.send(f"{_FUNCTIONS}\nlimit() {{ ulimit {limits}; }}\n".encode())

    def send(self, content: bytes) -> None:
        rest, deadline = memoryview(content), time.monotonic() + _SECONDS_TO_START
        try:
            while rest:
                self._wait(self._input, select.POLLOUT, deadline)
                rest = rest[os.write(self._input, rest) :]
        except BrokenPipeError as error:
            raise self._has_ended() from error

    def ask(self, line: str, seconds: float, content: bytes = b"") -> Output:
        self.send(line.encode(errors="replace") + b"\n" + content)
        received, deadline = b"", time.monotonic() + seconds + _SECONDS_TO_ANSWER
        while received.count(b"\0") < 3 and len(received) < 4 * SHOWN_BYTES:
            self._wait(self.output, select.POLLIN, deadline)
            if not (more := os.read(self.output, 2**16)):
                raise self._has_ended()
            received += more
        if not (answer := re.fullmatch(rb"(\d{1,3})\0([^\0]*)\0([^\0]*)\0", received)):
            raise Broken("the sandbox's shell was tampered with")
        head, tail = answer[2], answer[3].decode(errors="replace")
        text = (
            shortened(head[: SHOWN_BYTES // 2].decode(errors="replace"), tail)
            if tail
            else head.decode(errors="replace")
        )
        return Output(int(answer[1]), text)

    def chore(self, command: str, content: bytes = b"") -> Output:
        return self.ask(shlex.join(["chore", command]), SECONDS_FOR_A_CHORE, content)

    def put(self, archive: bytes) -> None:
        # What tar left unread would be taken for commands.
        unpack = "tar -xiC / --no-same-owner --no-overwrite-dir || { cat > /dev/null; exit 1; }"
        placed = self.chore(f"head -c {len(archive)} | {{ {unpack}; }}", archive)
        if placed.status:
            raise Broken(f"the task's files cannot be placed ({last_line(placed.text)})")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for file in (self.process.stdin, self.process.stdout, self._errors):
            assert file
            file.close()

    def _wait(self, descriptor: int, event: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(descriptor, event)
        if not poll.poll(1000 * max(deadline - time.monotonic(), 0)):
            raise Broken("the sandbox does not answer")

    def _has_ended(self) -> Broken:
        self._errors.seek(0)
        return Broken(f"the sandbox ended ({last_line(self._errors.read(4096).decode(errors='replace'))})")


class ShellSandbox(Sandbox):
    """A subclass starts `shell`, and sets `workdir` and `variables`."""

    def __init__(self, task: HarborTask) -> None:
        super().__init__(task)
        self.workdir, self.variables = "/", dict[str, str]()
        self._shells: list[Shell] = []
        self._is_killed = False

    @property
    def shell(self) -> Shell:
        return self._shells[-1]

    def open_shell(
        self, command: Sequence[str], limits: str, inherited: Sequence[int], variables: Mapping[str, str]
    ) -> Shell:
        try:
            self._shells.append(Shell(command, limits, inherited, variables))
        except OSError as error:
            raise Broken(f"the sandbox cannot start ({error.strerror})") from error
        if self._is_killed:
            raise Broken("it was stopped")
        return self.shell

    def run(self, command: str, seconds: float, variables: Mapping[str, str] | None = None) -> Output:
        pairs = [f"{name}={value}" for name, value in {**self.variables, **(variables or {})}.items()]
        words = ["run", self.workdir, f"{max(seconds, 0.01):.2f}", command, *(["env", "--", *pairs] if pairs else [])]
        if any("\0" in word for word in words):
            return Output(2, "A command cannot hold a NUL.")
        return self.shell.ask(shlex.join(words), seconds)

    def chore(self, command: str) -> Output:
        return self.shell.chore(f"exec < /dev/null; {command}")

    def put(self, folder: Path, target: str) -> None:
        self.shell.put(archive_of([(folder, target)]))

    def hand_over_a_listener(self, address: str) -> None:
        """Through the socket with that descriptor or path."""
        command = shlex.join(["python3", "-I", "-c", _HAND_OVER_A_LISTENER, address])
        if (ended := self.run(command, SECONDS_FOR_A_CHORE)).status:  # with the task's PATH
            raise Broken(f"an --agent's command needs python3 in its sandbox ({last_line(ended.text)})")

    def kill(self) -> None:
        self._is_killed = True
        for shell in self._shells:
            with suppress(ProcessLookupError):
                shell.process.kill()

    def close(self) -> None:
        for shell in self._shells:
            shell.close()


def received_listener(connection: socket.socket) -> socket.socket:
    _, (descriptor,), _, _ = socket.recv_fds(connection, 1, 1)
    return socket.socket(fileno=descriptor)
