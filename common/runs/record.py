"""What run.json holds, and what keeps a command from being the run that it records."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

from ..settings.schema import Settings, settings_that_decide


class RunRecord(TypedDict, total=False):
    """run.json. A key appears once the run has come that far. docs/runs.md describes each."""

    format_version: int
    status: str
    request: dict[str, Any]  # the command, as `describe_command` gives it
    began_by_overwriting: bool
    working_folder: str
    run_folder: str  # only in a delta's record
    backend: str
    settings: dict[str, Any]
    base_weights: str | None  # an earlier run's full model, if that is the base
    data: dict[str, Any]
    versions: dict[str, str]
    device: str
    world_size: int
    weight_bytes_per_rank: int
    checkpoint_bytes_read_per_rank: int | None  # the largest. None where another library reads the checkpoint.
    layout: dict[str, Any]
    kernel_fallbacks: list[str]
    total_steps: int
    best_step: int
    best_eval_loss: float
    test_loss: float
    test_scores: dict[str, float]  # on tasks
    trackers: dict[str, str]  # the id of this run in each
    job: dict[str, str]
    result_files: list[str]
    other_files: list[str]
    checksums: dict[str, str]


_LENGTH = ("epochs", "max_steps", "length_was_given")
_WITH_CHECKPOINTS_OF_THEIR_OWN = {"mlx", "unsloth", "autotrain", "hf-jobs"}


def recorded_settings(record: RunRecord) -> Settings:
    """As the run resolved them."""
    stored = {name: value for name, value in record["settings"].items() if name in Settings.model_fields}
    return Settings.model_validate(stored)


def quotes_private_data(record: RunRecord) -> bool:
    """Whether other users could not read the run's data. What quotes that data is then its owner's alone."""
    return record.get("data", {}).get("private", True)


def request_of(record: RunRecord) -> dict[str, Any]:
    """Its command, with the defaults of the settings that came after it."""
    optional = {name: field for name, field in Settings.model_fields.items() if not field.is_required()}
    return {name: field.default for name, field in optional.items()} | record["request"]


def differences(record: RunRecord, command: Mapping[str, Any]) -> list[str]:
    """Each in words. With none, the command may go on with the recorded run."""
    stored = request_of(record)
    changed = [name for name in stored if name in command and stored[name] != command[name]]
    found = []
    if record["status"] != "finished":
        free = settings_that_decide("layout", "detail").union(_LENGTH if _is_no_shorter(record, command) else ())
        changed = [name for name in changed if name not in free]
        found += _other_backend(record["backend"], command)
    return [_in_words(name, stored[name], command[name]) for name in changed] + found


def _in_words(name: str, was: Any, now: Any) -> str:
    if name in (
        "data",
        "chat_template",
        "from_run",
        "new_since",
        "tools",
        "replay_prompts",
        "tasks",
        "reward",
    ):  # hashes
        return f"its {name} was another"
    if name == "length_follows_data":
        return f"--max-seq-length was {'left out' if was else 'given'}"
    remedy = ": change --batch-size or --grad-accum to keep it" if name == "global_batch" else ""
    return f"{name} was {was!r}, is now {now!r}{remedy}"


def _is_no_shorter(record: RunRecord, command: Mapping[str, Any]) -> bool:
    steps_per_epoch = math.ceil(record["data"]["train"] / command["global_batch"])
    return (command["max_steps"] or command["epochs"] * steps_per_epoch) >= record["total_steps"]


def _other_backend(used: str, command: Mapping[str, Any]) -> list[str]:
    asked = command["backend"]
    if used == "hf-jobs":
        return [] if asked == used else ["its checkpoints are on the hub, where only --backend hf-jobs finds them"]
    if asked not in ("auto", used) and _WITH_CHECKPOINTS_OF_THEIR_OWN & {used, asked}:
        return [f"its checkpoints are those of {used}, which {asked} cannot go on from"]
    is_spread = command["gpus"] * command["nnodes"] > 1 or command["sharding"] != "auto" or command["offload"]
    if is_spread and used in _WITH_CHECKPOINTS_OF_THEIR_OWN:
        return [f"its checkpoints are those of {used}, which trains on one device"]
    return []
