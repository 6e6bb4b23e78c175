"""What runs on the rented machine: it trains, sends each checkpoint to the job's repository, and stops in time."""

import os
import shutil
import signal
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Event

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from ..console import say, warn
from ..dataset.read.kept import KEPT_ROWS
from ..errors import first_line
from ..runs.following import in_a_thread
from ..runs.run import REPORT, TRAINED_TASKS, Run
from ..settings.schema import Settings
from .hub_client import HubClient

REPO_VARIABLE, TIMEOUT_VARIABLE = "ZEN_TRAINER_REPO", "ZEN_TRAINER_TIMEOUT_SECONDS"
STARTED = "started"  # a file that the job's script makes first of all
RUN_FOLDER, RESULT = "run", "result.tar"  # here, and in the repository

_KEPT_BY_THE_USER = (REPORT, KEPT_ROWS, TRAINED_TASKS, "bad_rows.jsonl")
_NEEDED_TO_RESUME = ("run.json", "metrics.jsonl", "replay.json", "reference.json", "tensorboard/**/*tfevents*")
_SECONDS_BETWEEN_LOOKS, _SECONDS_AFTER_A_FAILURE = 0.5, 60
_MOST_SECONDS_TO_SAVE = 900


def serve_as_job(train: Callable[[Settings], Run]) -> None:
    """Trains in the folder of the unpacked archive, from the repository's checkpoint if it has one."""
    client, repo = HubClient(), os.environ[REPO_VARIABLE]
    backup = Backup(client, repo)
    backup.restore()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a container's first process would ignore it
    try:
        with in_a_thread(backup.keep_sending), in_a_thread(partial(_stop_in_time, backup)):
            run = train(Settings.model_validate_json(Path("settings.json").read_text()))
    except BaseException:
        backup.send()
        raise
    left_out = {*run.checkpoints(), *(run.folder / name for name in _KEPT_BY_THE_USER)}
    with tarfile.open(RESULT, "w") as archive:
        for path in sorted(set(run.folder.glob("[!.]*")) - left_out):
            archive.add(path, path.name)
    client.upload(repo, Path(RESULT))


class Backup:
    """Keeps in the repository the checkpoints that the run's folder has, and the small files that they need."""

    def __init__(self, client: HubClient, repo: str) -> None:
        self._client, self._repo, self._run = client, repo, Run(Path(RUN_FOLDER), writes=False)
        self._sent: set[Path] = set()
        self.slowest_upload = 0.0  # seconds

    def restore(self) -> None:
        download = partial(self._client.api.hf_hub_download, self._repo, local_dir=".")
        for name in self._client.files_in(self._repo):
            if name.startswith(f"{RUN_FOLDER}/"):
                self._client.call(f"send {name}", partial(download, name))
        self._sent = set(self._run.checkpoints())

    def keep_sending(self, has_ended: Event) -> None:
        """The run is worth more than one backup, so it goes on after any failure."""
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            try:
                self.send()
            except Exception as error:  # noqa: BLE001
                warn(f"A checkpoint did not reach {self._repo}, and is tried again. {first_line(error)}")
                has_ended.wait(_SECONDS_AFTER_A_FAILURE)

    def send(self) -> None:
        """In one commit, so the repository always holds a run that can go on."""
        checkpoints, started = self._run.checkpoints(), time.monotonic()
        new = [checkpoint for checkpoint in checkpoints if checkpoint not in self._sent]
        if not new:
            return
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            snapshot = self._snapshot(new, Path(scratch))
            self._client.call(f"take {new[-1].name}", partial(self._commit, snapshot, self._sent - set(checkpoints)))
        self._sent = set(checkpoints)
        self.slowest_upload = max(self.slowest_upload, time.monotonic() - started)
        say(f"{new[-1].name} is in {self._repo}.")
        # Files that only the history holds would still count against the account's storage.
        self._client.call("drop older checkpoints", partial(self._client.api.super_squash_history, self._repo))

    def _snapshot(self, checkpoints: list[Path], snapshot: Path) -> Path:
        """Meanwhile the run prunes checkpoints, which links outlive, and appends to its metrics."""
        for checkpoint in checkpoints:
            shutil.copytree(checkpoint, snapshot / checkpoint, copy_function=os.link)
        for path in (path for pattern in _NEEDED_TO_RESUME for path in self._run.folder.glob(pattern)):
            (snapshot / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, snapshot / path)
        return snapshot

    def _commit(self, snapshot: Path, pruned: set[Path]) -> None:
        there = self._client.api.list_repo_files(self._repo)  # a commit whose answer was lost has removed them
        removals = [CommitOperationDelete(name) for name in there if pruned.intersection(Path(name).parents)]
        files = (path for path in snapshot.rglob("*") if path.is_file())
        additions = [CommitOperationAdd(path.relative_to(snapshot).as_posix(), path) for path in files]
        self._client.api.create_commit(self._repo, [*removals, *additions], commit_message="Save a checkpoint")


def _stop_in_time(backup: Backup, has_ended: Event) -> None:
    """Asks the run to stop while there is time to finish a step, save, and send that after an upload under way."""
    timeout = float(os.environ[TIMEOUT_VARIABLE])
    while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
        reserve = min(timeout / 4, _MOST_SECONDS_TO_SAVE) + 2 * backup.slowest_upload
        if time.time() - Path(STARTED).stat().st_mtime >= timeout - reserve:
            say("The job's time is nearly over, so the run saves and stops.")
            os.kill(os.getpid(), signal.SIGTERM)
            return
