"""Runs this package, with the same settings, on Hugging Face Jobs. A private repository carries files both ways."""

import io
import json
import math
import re
import secrets
import tarfile
import tempfile
from collections.abc import Iterable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from ..console import say, warn
from ..dataset.read.corpus import Corpus
from ..dataset.read.kept import keep_rows
from ..dataset.read.prompts import read_prompts
from ..dataset.training_data import Batches, TrainingData
from ..errors import BackendRefusal, UserError
from ..runs.run import Run
from ..settings.paths import PACKAGE, SHIPPED_FILES, bundled_file, template_file
from ..settings.recipes import finished_record, starting_adapter, starting_weights
from ..settings.schema import CLOUD_SETTINGS, DataSettings, Settings
from ..storage import unpack
from ..train.command import as_recorded
from ..train.data import PreparedData
from ..train.fit import find_architecture
from ..train.replay import ANSWERS
from .flavors import best_offer, confirm
from .following import State, finish
from .hub_client import HubClient
from .in_job import REPO_VARIABLE, RESULT, RUN_FOLDER, STARTED, TIMEOUT_VARIABLE

_IMAGE = "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-devel"  # DeepSpeed looks for nvcc, which the runtime image lacks
_INPUT, _ROWS = "input.tar", "data"
# It holds no text of the user's. The variables come with the job, and the token as a secret.
_SCRIPT = f"""set -e
mkdir -p zen-job && cd zen-job && touch {STARTED}
python -m pip install --quiet "$ZEN_TRAINER_HUB_CLIENT"
python -c 'import os, huggingface_hub as hub
hub.hf_hub_download(os.environ["{REPO_VARIABLE}"], "{_INPUT}", local_dir=".")'
tar -xf {_INPUT} && rm {_INPUT}
python -m pip install --quiet -r requirements.txt
PYTHONPATH="$PWD/code" exec python -m zen_trainer.cli --in-job
"""
_SAVED = re.compile(rf"{RUN_FOLDER}/checkpoint-(\d+)/")
_STATES = {"COMPLETED": "done", "ERROR": "failed", "CANCELED": "cancelled", "DELETED": "cancelled"}
_LOCAL_SETTINGS = ("output_dir", "deepspeed_config", "from_run", "backend", *DataSettings.__annotations__)
_APPLIED_BY_READING = (
    *("column", "where", "max_samples", "data_weight", "tools", "secrets", "personal_data", "dedup", "skip_bad_rows"),
    "test_split",
)
# What the job knows only of the rows that it was given.
_COUNTED_HERE = ("fingerprint", "rows", "conversations", "dropped", "private")
_OF_A_MODEL = (
    "*.json",
    "*.safetensors",
    "pytorch_model*.bin",
    "*.model",
    "*.tiktoken",
    "*.jinja",
    "merges.txt",
    "*.py",
)


def start(settings: Settings, corpus: Corpus, run: Run, command: dict[str, Any]) -> None:
    """Chooses the hardware, asks, uploads the code and the data, and submits the job.

    If the run's last job left a checkpoint, the new one gets the same repository, and goes on from there.
    """
    if settings.nnodes > 1:
        raise BackendRefusal("hf-jobs", "a job is one machine, against --nnodes")
    if "logging_dir" in settings.explicit:
        raise BackendRefusal("hf-jobs", "TensorBoard's events come back in the run's folder, not in --logging-dir")
    if set(settings.report_to) - {"tensorboard", "none"}:
        raise BackendRefusal("hf-jobs", "a job has no key for your tracker, so --report-to takes only tensorboard")
    client, architecture = HubClient(), find_architecture(settings)
    user = client.user
    prepared = PreparedData(settings, corpus, architecture)  # bad data is refused here, and not on rented time
    hardware = client.call("list its hardware", client.api.list_jobs_hardware)
    there = settings.replace(backend="auto")
    offer = best_offer(hardware, architecture, there, prepared.longest, prepared.workload())
    timeout = settings.job_timeout or math.ceil(2 * offer.hours[1] + 1)
    if timeout < offer.hours[1]:
        warn(f"The run may take {offer.hours[1]:.2g} h. If --job-timeout stops it first, repeat the command to go on.")
    goes_on = bool(run.checkpoint_in_the_cloud) and not run.is_replaced_by(command, settings.overwrite)
    if goes_on:
        say(f"The job goes on from {run.checkpoint_in_the_cloud}, so less is left than the plan says.")
    if not confirm(offer, settings, f"It is stopped after {timeout:g} h, at ${timeout * offer.hourly_rate:,.2f}."):
        return

    repo = run.record["job"]["repo"] if goes_on else f"{user}/zen-job-{secrets.token_hex(6)}"
    with tempfile.TemporaryDirectory(prefix="zen-job-") as scratch:
        write_job_archive(offer.plan.settings, Path(scratch, _INPUT), prepared.data)
        if not goes_on:
            client.call("create a repository", partial(client.api.create_repo, repo, private=True, exist_ok=True))
        elif not _last_checkpoint(client, repo):
            raise UserError(f"{run.checkpoint_in_the_cloud} is gone from the hub. --overwrite trains the run anew.")
        say(f"Uploading the code and the data to the private repository {repo}.")
        client.upload(repo, Path(scratch, _INPUT))
    variables = {
        REPO_VARIABLE: repo,
        TIMEOUT_VARIABLE: str(math.ceil(timeout * 3600)),
        "ZEN_TRAINER_HUB_CLIENT": next(line for line in requirements() if re.match("huggingface.hub", line)),
        "HF_ENDPOINT": client.api.endpoint,
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "PYTHONUNBUFFERED": "1",
    }
    submit = partial(
        client.api.run_job,
        image=settings.job_image or _IMAGE,
        command=["bash", "-c", _SCRIPT],
        env=variables,
        secrets={"HF_TOKEN": client.token},
        flavor=offer.flavor,
        timeout=math.ceil(timeout * 3600),
        name=f"zen-trainer-{settings.model}",
        namespace=user,
    )
    job = client.call("start the job", submit, may_repeat=False)
    say(f"Submitted {job.url}")
    if not goes_on:
        run.start(command, None, settings.overwrite)
    run.update(
        status="submitted",
        request=command,
        total_steps=Batches(prepared.data, prepared.settings).total_steps,
        backend="hf-jobs",
        settings=as_recorded(prepared.settings),
        base_weights=starting_weights(settings),
        data=prepared.data.summary(),
        job={"id": job.id, "namespace": user, "url": job.url, "repo": repo, "flavor": offer.flavor},
    )
    if not goes_on:
        prepared.keep_rows(run)
        prepared.list_bad_rows(run)


class HubJob:
    """A job on Hugging Face Jobs, as a `Job`."""

    def __init__(self, client: HubClient, record: dict[str, str]) -> None:
        self.client, self._repo = client, record["repo"]
        self._which: dict[str, Any] = {"job_id": record["id"], "namespace": record["namespace"]}

    def state(self) -> State:
        status = self.client.call("report on the job", partial(self.client.api.inspect_job, **self._which)).status
        name = _STATES.get(status.stage, "running")
        if name in ("failed", "cancelled") and RESULT in self.client.files_in(self._repo):  # ended just too late
            name = "done"
        return State(name, status.message or str(status.stage))

    def last_checkpoint(self) -> str | None:
        return _last_checkpoint(self.client, self._repo)

    def log(self, to_its_end: bool) -> Iterable[str]:
        return self.client.api.fetch_job_logs(follow=to_its_end, **self._which)

    def cancel(self) -> None:
        self.client.call("cancel the job", partial(self.client.api.cancel_job, **self._which))

    def fetch_result(self, run: Run, log: list[str]) -> None:
        here: Any = run.record
        there: Any = {}

        def write(folder: Path) -> None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                download = partial(self.client.api.hf_hub_download, self._repo, RESULT, local_dir=scratch)
                unpack(Path(self.client.call("send the result", download)), folder)
            there.update(json.loads((folder / "run.json").read_bytes()))
            (folder / "run.json").unlink()
            there["settings"] |= {name: here["settings"][name] for name in ("base_model", *_LOCAL_SETTINGS)}
            (folder / "training_config.json").write_text(json.dumps(there["settings"], indent=2) + "\n")
            kept = {name: here[name] for name in ("format_version", "request", "backend", "base_weights", "status")}
            there.pop("working_folder")
            if "data" in here:  # a job of format 1 read the files itself
                there["data"] |= {name: here["data"][name] for name in _COUNTED_HERE}
            run.update(**there | kept | {"job": here["job"] | {"backend": there["backend"]}})

        finish(run, write)

    def clean_up(self) -> None:
        self.client.call(f"delete {self._repo}", partial(self.client.api.delete_repo, self._repo, missing_ok=True))


def _last_checkpoint(client: HubClient, repo: str) -> str | None:
    steps = [int(match[1]) for name in client.files_in(repo) if (match := _SAVED.match(name))]
    return f"checkpoint-{max(steps)}" if steps else None


def write_job_archive(settings: Settings, path: Path, rows: TrainingData) -> None:
    """All that a job needs: this package, its requirements, the settings, and the files that they name."""
    with tarfile.open(path, "w", dereference=True) as archive:
        for source in sorted(PACKAGE.rglob("*.py")):
            archive.add(source, f"code/zen_trainer/{source.relative_to(PACKAGE)}")
        data = bundled_file("")
        for pattern in SHIPPED_FILES:
            for source in data.glob(pattern):
                archive.add(source, f"code/zen_trainer/data/{source.relative_to(data)}")
        _add_text(archive, "requirements.txt", "\n".join(requirements()))
        changes: dict[str, Any] = {name: Settings.model_fields[name].default for name in CLOUD_SETTINGS}
        changes |= {"backend": "auto", "output_dir": Path(RUN_FOLDER), "logging_dir": None, "overwrite": False}
        changes |= _add_weights(archive, settings)
        if settings.data:
            settings = _add_rows(archive, settings, rows, path.parent)
        for name in ("chat_template", "deepspeed_config"):
            if file := getattr(settings, name):
                changes[name] = Path(name)
                archive.add(template_file(file) if name == "chat_template" else file, name)
        if settings.replay_prompts:
            changes["replay_prompts"] = Path("replay_prompts.jsonl")
            prompts = (json.dumps({"messages": each}) + "\n" for each in read_prompts(settings.replay_prompts))
            _add_text(archive, "replay_prompts.jsonl", "".join(prompts))
        _add_text(archive, "settings.json", settings.replace(**changes).for_another_process())


def requirements() -> list[str]:
    """Those of the cuda extra."""
    files = [PACKAGE.parent / f"requirements-{name}.txt" for name in ("base", "cuda", "fla")]
    if all(file.exists() for file in files):
        lines = (line.partition("#")[0].strip() for file in files for line in file.read_text().splitlines())
        return [line for line in lines if line and not line.startswith("-r ")]
    listed = metadata.requires("zen-trainer") or []
    return [line.partition(";")[0] for line in listed if "extra ==" not in line or 'extra == "cuda"' in line]


def _add_rows(archive: tarfile.TarFile, settings: Settings, data: TrainingData, scratch: Path) -> Settings:
    """Only what is trained leaves this machine, cleaned and split. Returns the settings that read it as it is."""
    keep_rows(data.corpus, data.items, scratch / _ROWS, for_others=True)
    archive.add(scratch / _ROWS, _ROWS)
    applied = {name: Settings.model_fields[name].default for name in _APPLIED_BY_READING}
    return settings.replace(**applied, data=[_ROWS], explicit=settings.explicit.difference(applied, ["val_split"]))


def _add_weights(archive: tarfile.TarFile, settings: Settings) -> dict[str, Any]:
    changes: dict[str, Any] = {"from_run": None, "new_since": None}
    if adapter := starting_adapter(settings):
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            archive.add(adapter / name, f"from/{name}")
        _add_text(archive, "from/run.json", json.dumps(finished_record(adapter) | {"base_weights": None}))
        changes["from_run"] = Path("from")
        if settings.new_since and (adapter / ANSWERS).exists():  # the rows are selected already, but replay goes on
            archive.add(adapter / ANSWERS, f"from/{ANSWERS}")
            changes["new_since"] = Path("from")
    base = Path(starting_weights(settings) or settings.base_model)
    if base.is_dir():
        changes |= {"base_model": f"base/{base.resolve().name}", "tiny": False}
        for file in sorted({file for pattern in _OF_A_MODEL for file in base.glob(pattern)}):
            archive.add(file, f"{changes['base_model']}/{file.name}")
    return changes


def _add_text(archive: tarfile.TarFile, name: str, text: str) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(text.encode())
    archive.addfile(entry, io.BytesIO(text.encode()))
