"""What a run's record says of the command that made it, and where in the run's folder that command starts."""

import json
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ..console import say, warn
from ..dataset.chat.labels import read_template
from ..dataset.read.calls import read_tools_file
from ..dataset.read.corpus import Corpus
from ..dataset.read.prompts import read_prompts
from ..errors import UserError
from ..runs.run import DELTA, Run
from ..settings.deepspeed_file import read_deepspeed_config
from ..settings.recipes import starting_weights
from ..settings.schema import CLOUD_SETTINGS, Settings, settings_that_decide
from ..storage import damage
from .identity import with_smaller_batch

_LIBRARIES = (
    *("zen-trainer", "torch", "transformers", "tokenizers", "peft", "bitsandbytes", "accelerate", "deepspeed"),
    *("mlx", "mlx-lm", "trl", "unsloth"),
)


def describe_command(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """What makes two commands the same run. Files count by their content, not by their path."""
    left_out = {*settings_that_decide("nothing"), *CLOUD_SETTINGS, "document_tokens"}
    command = settings.model_dump(mode="json", exclude=left_out)
    command |= {"data": corpus.fingerprint, "global_batch": with_smaller_batch(settings).global_batch}
    if corpus.most_tokens > settings.max_seq_length:
        command["length_follows_data"] = "max_seq_length" not in settings.explicit
    if settings.chat_template:
        command["chat_template"] = _digest(read_template(settings.chat_template))
    if settings.tools:
        command["tools"] = _digest(json.dumps(read_tools_file(settings.tools)))
    if settings.replay_prompts:
        command["replay_prompts"] = _digest(json.dumps(read_prompts(settings.replay_prompts)))
    if settings.from_run:
        command["from_run"] = _digest(json.dumps(Run(settings.from_run).record["request"]))
    if settings.new_since:
        command["new_since"] = _digest(json.dumps(Run(settings.new_since).record["request"]))
    if settings.deepspeed_config:
        command["deepspeed_config"] = read_deepspeed_config(settings.deepspeed_config)[1]
    if settings.tasks:
        from .on_tasks import describe_tasks

        command |= describe_tasks(settings)
    elif not settings.data:
        # The identity recipe changes only what was left open.
        command["lr_was_given"] = "lr" in settings.explicit
        command["length_was_given"] = bool(settings.explicit & {"epochs", "max_steps"})
    return command


class Start(NamedTuple):
    """Where a command finds its run. By default, at the first step."""

    checkpoint: Path | None = None
    is_finished: bool = False


def where_to_start(settings: Settings, run: Run, command: dict[str, Any]) -> Start:
    """Refuses a folder in which the command would destroy something."""
    run.check_available(command, settings.overwrite)
    needed = {"base model": starting_weights(settings) or settings.base_model, "--from run": settings.from_run}
    needed["--new-since run"] = settings.new_since
    for name, path in needed.items():
        if path and Path(path).resolve() in (run.folder.resolve(), *(each.resolve() for each in run.checkpoints())):
            raise UserError(
                f"The {name} lies in {run.folder}, which this run would replace. Choose another --output-dir."
            )
    if run.is_replaced_by(command, settings.overwrite):
        return Start()
    if run.is_finished:
        weights = (run.folder / name for name in run.record["result_files"] if name.endswith(".safetensors"))
        if lost := next((path for path in weights if not path.exists()), None):
            checkpoint = run.last_good_checkpoint()
            if checkpoint is None:
                raise UserError(f"The run has finished, but {lost} is gone. --overwrite trains it again.")
            warn(f"The run has finished, but {lost} is gone. Making it again from {checkpoint}.")
            return Start(checkpoint)
        if problem := damage(run.folder, run.record["checksums"]):
            warn(f"The result has changed since it was saved ({problem}).")
        lacks_delta = settings.use_bitdelta and not (run.folder / DELTA).exists()
        change = "Only its delta is added" if lacks_delta else "Nothing was changed"
        say(f"{run.folder} already holds this run, finished. {change}; --overwrite trains it again.")
        if settings.data:
            say(f"To train what is new in its data, in another folder: --from {run.folder} --new-since {run.folder}")
        return Start(is_finished=True)
    return Start(run.last_good_checkpoint())


def as_recorded(settings: Settings) -> dict[str, Any]:
    """The settings, as run.json holds them."""
    return settings.model_dump(mode="json") | {"lora_alpha": settings.alpha}


def library_versions() -> dict[str, str]:
    """Of those that can change a result."""
    return {name: each.version for name in _LIBRARIES for each in islice(metadata.distributions(name=name), 1)}


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())
