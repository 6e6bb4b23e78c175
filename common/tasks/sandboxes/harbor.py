"""One of Harbor's remote environments, through Harbor itself, which holds the task's limits and its network rule."""

import asyncio
import shlex
import socket
import tempfile
import uuid
from collections.abc import Coroutine, Mapping
from pathlib import Path
from typing import Any

from ...errors import UserError, first_line, suggest
from ..task import HarborTask
from .sandbox import SHOWN_BYTES, Broken, Output, Sandbox, shortened

_SECONDS_TO_ANSWER = 60
_LIST_PROCESSES = (
    "cd /proc; for id in [0-9]*; do read -r s < $id/stat && set -- ${s##*) } && echo $id:${20}; done; true"
)


def environment_type(name: str) -> Any:
    """Refuses a name that Harbor lacks, and missing credentials."""
    try:
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.environment_type import EnvironmentType
    except ImportError as error:
        raise UserError(
            "--sandbox harbor:NAME needs Harbor: install the extra [harbor], on Python 3.12 or newer."
        ) from error
    known = [each.value for each in EnvironmentType]
    if name not in known:
        raise UserError(f"Harbor has no environment {name!r}. {suggest(name, known)}")
    try:
        EnvironmentFactory.run_preflight(type=EnvironmentType(name))
    except (SystemExit, ImportError, RuntimeError, ValueError) as error:
        raise UserError(f"Harbor cannot use {name}: {first_line(error)}") from error
    return EnvironmentType(name)


class HarborSandbox(Sandbox):
    """It cannot reach this machine, so only the `shell` agent works in it."""

    def __init__(self, task: HarborTask, kind: Any) -> None:
        super().__init__(task)
        self._kind, self._loop = kind, asyncio.new_event_loop()
        self._scratch = tempfile.TemporaryDirectory(prefix="zen-trainer-")
        self._environment: Any = None
        self._waiting: asyncio.Task[Any] | None = None
        self._is_killed = False

    def start(self) -> None:
        self._call(self._start())
        self._first_processes = set(self.run(_LIST_PROCESSES, _SECONDS_TO_ANSWER).text.split())

    async def _start(self) -> None:
        from harbor.environments.factory import EnvironmentFactory
        from harbor.models.task.config import NetworkMode, NetworkPolicy, TaskConfig
        from harbor.models.trial.paths import TrialPaths

        folder, paths = self.task.folder.resolve(), TrialPaths(trial_dir=Path(self._scratch.name))
        config = TaskConfig.model_validate_toml((folder / "task.toml").read_text(encoding="utf-8-sig")).environment
        config.env = self.task.variables["environment"]  # Harbor would fill them from the user's
        paths.mkdir()
        self._environment = EnvironmentFactory.create_environment(
            type=self._kind,
            environment_dir=folder / "environment",
            environment_name=folder.name,
            session_id=f"zen-{uuid.uuid4().hex[:16]}",
            trial_paths=paths,
            task_env_config=config,
            network_policy=NetworkPolicy(network_mode=NetworkMode.NO_NETWORK),
        )
        await self._environment.start(force_build=False)

    def run(self, command: str, seconds: float, variables: Mapping[str, str] | None = None) -> Output:
        limited = shlex.join(["timeout", "-k", "1", f"{max(seconds, 0.01):.2f}", "bash", "-c", command])
        half = SHOWN_BYTES // 2
        gap = shlex.quote(shortened("", ""))
        both_ends = f"head -c {half} $out; printf %s {gap}; tail -c {half} $out"
        shown = f"if [ $(wc -c < $out) -gt {SHOWN_BYTES} ]; then {both_ends}; else cat $out; fi"
        script = f"out=$(mktemp); {limited} < /dev/null > $out 2>&1; status=$?; {shown}; rm -f $out; exit $status"
        options = {"env": dict(variables or {}), "timeout_sec": int(seconds) + _SECONDS_TO_ANSWER}
        ended = self._call(self._environment.exec(script, cwd=self.task.workdir, **options))
        return Output(ended.return_code, ended.stdout or "")

    def put(self, folder: Path, target: str) -> None:
        self._call(self._environment.upload_dir(folder, target))

    def listener(self) -> socket.socket:
        raise Broken("a remote sandbox cannot reach the model")

    def end_the_agent(self) -> None:
        """Every process that began after the sandbox's own."""
        begun = set(self.run(_LIST_PROCESSES, _SECONDS_TO_ANSWER).text.split()) - self._first_processes
        ids = [each.partition(":")[0] for each in begun]
        self.run(shlex.join(["kill", "-9", *filter(str.isdigit, ids)]), _SECONDS_TO_ANSWER)

    def kill(self) -> None:
        self._is_killed = True
        if self._waiting and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._waiting.cancel)

    def close(self) -> None:
        self._waiting = None
        try:
            if self._environment:
                self._loop.run_until_complete(self._environment.stop(delete=True))
        finally:
            self._loop.close()
            self._scratch.cleanup()

    def _call(self, work: Coroutine[Any, Any, Any]) -> Any:
        self._waiting = self._loop.create_task(work)
        if self._is_killed:
            self._waiting.cancel()
        try:
            return self._loop.run_until_complete(self._waiting)
        except (Exception, asyncio.CancelledError) as error:  # each provider has errors of its own
            raise Broken(f"Harbor's {self._kind.value} failed ({first_line(error)})") from error
