"""Chooses each task's sandbox. With none, the command stops: nothing here runs a command on the bare machine."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

from ...console import counted, say
from ...errors import UserError
from ...settings.schema import TaskSettings
from ..dockerfile import NeedsImage
from ..task import HarborTask, Task, refuse_tasks
from . import bubblewrap, containers, harbor
from .sandbox import Broken, Sandbox

_ENGINES = ("docker", "podman")
_GET_BUBBLEWRAP = "Install bubblewrap 0.8 or newer, as with 'apt install bubblewrap' or 'make setup-sandbox'"


class Sandboxes:
    """Making one refuses the tasks that none here can run, builds the images, and tries bubblewrap once."""

    def __init__(self, tasks: Sequence[HarborTask], settings: TaskSettings) -> None:
        self._settings = settings
        self._folders = agent_folders(tasks, settings)
        kinds, need_images, incomplete = {}, [], []
        for task in tasks:
            try:
                kinds[task] = self._kind_for(task)
            except NeedsImage as error:
                need_images.append(f"{task.name}: {error}")
            except (OSError, UnicodeError) as error:
                incomplete.append(f"{task.name}: {error}")
        refuse_tasks(incomplete, "cannot be placed", "Change them, or leave them out.")
        if need_images:
            refuse_tasks(need_images, "need their image", f"{self._how_to_get_an_engine()}, or leave them out.")
        self._makers = {task: self._maker(kind, task) for task, kind in kinds.items()}
        if first := next((task for task, kind in kinds.items() if kind == "bubblewrap"), None):
            self._try_bubblewrap(first)
        for kind, count in Counter(kinds.values()).items():
            own_programs = ", on this machine's own programs, read-only, in place of their image" * (
                kind == "bubblewrap"
            )
            say(f"Sandbox: {kind} for {counted(count, 'task')}{own_programs}.")

    @contextmanager
    def new(self, task: HarborTask) -> Iterator[Sandbox]:
        """Not yet started."""
        with closing(self._makers[task]()) as sandbox:
            yield sandbox

    def _how_to_get_an_engine(self) -> str:
        if self._settings.sandbox != "auto":
            return "Use --sandbox docker or podman"
        return f"Start Docker or Podman ({'; '.join(f'{name}: {why}' for name, why in self._why_no_engine.items())})"

    def _kind_for(self, task: HarborTask) -> str:
        asked = self._settings.sandbox
        if asked in _ENGINES and (why := self._why_no_engine[asked]):
            raise UserError(f"--sandbox {asked} cannot be used: {why}.")
        if asked not in ("auto", "bubblewrap"):
            return asked
        has_bubblewrap = sys.platform == "linux" and bubblewrap.program()
        try:
            if has_bubblewrap and not self._settings.test_network:
                bubblewrap.placement_of(task)
                return "bubblewrap"
        except NeedsImage:
            if asked == "bubblewrap" or not self._running_engine:
                raise
        if asked == "bubblewrap" or not self._running_engine:
            remedy = (
                "--test-network needs Docker or Podman" if has_bubblewrap else f"{_GET_BUBBLEWRAP}, or start Docker"
            )
            raise UserError(f"There is no sandbox, and a model's commands never run without one. {remedy}.")
        return self._running_engine

    def _maker(self, kind: str, task: HarborTask) -> Callable[[], Sandbox]:
        if kind == "bubblewrap":
            return partial(bubblewrap.Bubblewrap, task, self._folders)
        if kind in _ENGINES:
            if self._settings.agent != "shell" and sys.platform != "linux":  # no socket passes into the engine's VM
                raise UserError(f"In {kind}, an --agent's command reaches its model only on Linux. Use --agent shell.")
            image = containers.image_of(kind, task)
            return partial(containers.Container, task, kind, image, self._folders, self._settings.test_network)
        return partial(harbor.HarborSandbox, task, self._harbors_kind)

    @cached_property
    def _harbors_kind(self) -> object:
        return harbor.environment_type(self._settings.sandbox.removeprefix("harbor:"))

    @cached_property
    def _why_no_engine(self) -> dict[str, str | None]:
        asked = self._settings.sandbox
        return {engine: containers.why_not_running(engine) for engine in _ENGINES if asked in ("auto", engine)}

    @property
    def _running_engine(self) -> str | None:
        return next((engine for engine, why in self._why_no_engine.items() if why is None), None)

    def _try_bubblewrap(self, task: HarborTask) -> None:
        try:
            with self.new(task) as sandbox:
                sandbox.start()
        except Broken as error:
            raise UserError(
                f"bubblewrap does not work here: {error}. It needs version 0.8 or newer, and user namespaces. For root "
                "it runs as nobody, who must be able to read it and each --agent-folder. Or use --sandbox docker."
            ) from error


def agent_folders(tasks: Sequence[Task], settings: TaskSettings) -> list[Path]:
    """Refuses one that would show the agent too much."""
    folders = [Path(folder).expanduser().resolve() for folder in settings.agent_folder]
    of_tasks = [task.folder.resolve() for task in tasks if isinstance(task, HarborTask)] if folders else []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}. Check --agent-folder.")
        holds_a_task = any(each.is_relative_to(folder) for each in of_tasks)
        if holds_a_task or Path.home().resolve().is_relative_to(folder):
            what = "the tests and the solutions" if holds_a_task else "your home"
            raise UserError(f"--agent-folder {folder} would show the agent {what}. Name its own folder alone.")
    return folders
