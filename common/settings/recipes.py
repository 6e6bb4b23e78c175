"""Builds a run's settings. Precedence: the registry, a script's recipe, the --from run, YAML, flags."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..console import say, warn
from ..errors import UserError, suggest
from .deepspeed_file import read_deepspeed_config
from .paths import bundled_file
from .registry import FAMILY_VARIANTS, get_model_config
from .schema import ModelSettings, Settings, flag_for
from .validation import validate
from .yaml_file import read_yaml

Values = dict[str, Any]

TRAIN_RECIPE = {"quantization": "4bit"}
TASKS_RECIPE = {
    **{"batch_size": 4, "grad_accum": 1, "epochs": 1, "lr": 1e-4, "schedule": "constant", "warmup_ratio": 0.0},
    **{"lora_dropout": 0.0, "save_steps": 20, "eval_steps": None, "logging_steps": 1},
}
_FULL_WEIGHTS_RATE_ON_TASKS = 1e-5
READING_OPTIONS = (
    *("column", "where", "tools", "secrets", "personal_data", "dedup", "skip_bad_rows", "stage"),
    *("val_split", "test_split"),
)


def resolve(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """With no data, the run trains on the bundled identity set, under the recipe's `identity` or the model's name."""
    given = _given(flags)
    if "dataset_path" in given:
        path = given.pop("dataset_path")
        given.setdefault("data", path)
    values = _merge(recipe, given)
    if not values.get("data") and not values.get("tasks"):
        values.setdefault("identity", get_model_config(values["model"]).name)
    elif "identity" not in given:
        values.pop("identity", None)
    values.setdefault("output_dir", Path("output") / values["model"])
    return validate(values)


def resolve_family(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """The family script finds its data by stage, and gives each variant and stage a folder of its own."""
    given = _given(flags)
    dataset_path = given.pop("dataset_path", None)
    lora_by_default = "config" in flags or given.get("quantization", "none") != "none"
    values = _merge({"use_lora": lora_by_default, **recipe}, given)
    variant, stage = values["model"], values.get("stage", "instruct")
    if variant not in FAMILY_VARIANTS:
        origin = "" if "model" in given else ", the model of the --from run,"
        raise UserError(f"{variant!r}{origin} is not a member of the family. {suggest(variant, FAMILY_VARIANTS)}")
    if "data" not in values and "tasks" not in values:
        values["data"] = [str(_stage_file(dataset_path, stage))]
    settings = validate(values)
    folder = variant if stage == "instruct" else f"{variant}-{stage}"
    logging_dir = settings.logging_dir and settings.logging_dir / folder
    return settings.replace(output_dir=settings.output_dir / folder, logging_dir=logging_dir)


def _given(flags: Mapping[str, Any]) -> Values:
    typed = dict(flags)
    given = read_yaml(Path(typed.pop("config")).expanduser()) if "config" in typed else {}
    if typed.pop("use_qlora", False):
        quantization = (given | typed).get("quantization", "none")
        if typed.get("quantization") == "none":
            raise UserError("--use-qlora contradicts --quantization none. Keep one.")
        typed = {"use_lora": True, **typed, "quantization": "4bit" if quantization == "none" else quantization}
    if "epochs" in typed and "max_steps" not in typed:
        given.pop("max_steps", None)  # both set the run's length, and a flag outranks the file
    elif "epochs" in typed:
        warn("--max-steps sets the run's length, so --epochs has no effect.")
    return _with_deepspeed_config(given | typed)


def _with_deepspeed_config(given: Values) -> Values:
    if not isinstance(path := given.get("deepspeed_config"), str | Path):
        return given
    implied = read_deepspeed_config(Path(path).expanduser())[0]
    for name, value in implied.items():
        if str(given.get(name, "auto")) not in ("auto", str(value), str(value).removesuffix(".0")):
            raise UserError(f"{path} makes {flag_for(name)} {value}, and it was given as {given[name]}. Change one.")
    return given | implied


def _merge(recipe: Mapping[str, Any], given: Values) -> Values:
    earlier = given.get("from_run")
    carried = inherited(Path(earlier).expanduser(), given) if earlier and isinstance(earlier, str | Path) else {}
    carried_on = _carried_on(given, earlier if carried else None)
    key = str({**recipe, **carried, **given}.get("model", Settings.model_fields["model"].default))
    model = get_model_config(key)
    registry = {
        "model": key,
        "base_model": model.hf_id,
        "max_seq_length": model.max_seq_length,
        "lora_rank": model.lora_r,
        "batch_size": model.batch_size,
        "grad_accum": model.grad_accum,
        "lr": model.learning_rate,
    }
    if given.get("tasks"):
        recipe = _for_tasks(recipe, {**recipe, **carried, **given}.get("use_lora", True))
    values = {**registry, **recipe, **carried, **carried_on, **given, "explicit": frozenset(given)}
    if carried and model.hf_id != get_model_config(carried["model"]).hf_id:
        raise UserError(f"{earlier} is a run of {carried['model']}, and {key} has another base. Leave --model out.")
    if values["base_model"] != model.hf_id and values.get("tiny"):
        raise UserError("--tiny and --base-model each name the weights. Keep one.")
    if "trust_remote_code" not in given and (values["base_model"] != model.hf_id or key != recipe.get("model")):
        values.pop("trust_remote_code", None)  # a recipe vouches for its own model's code, and for no other
    if given.get("use_lora") is False and "quantization" not in given:
        values["quantization"] = "none"
    return values


def _for_tasks(recipe: Mapping[str, Any], uses_lora: Any) -> Values:
    """A recipe's model and hardware, with the steps that suit rewards in place of those that suit its data."""
    kept = {name: value for name, value in recipe.items() if name not in ("data", "identity", "replay", "stage")}
    return kept | TASKS_RECIPE | ({} if uses_lora else {"lr": _FULL_WEIGHTS_RATE_ON_TASKS})


def _carried_on(given: Values, from_run: Any) -> Values:
    """With --new-since, the run's data and how it was read; with --from as well, that run's replay."""
    new_since = given.get("new_since")
    if not new_since or not isinstance(new_since, str | Path):
        return {}
    record = finished_record(Path(new_since).expanduser(), "--new-since")
    settings = record["settings"]
    values: Values = {"data": [located(record, name) for name in settings["data"]]}
    if _resolved(given.get("data", values["data"])) == _resolved(values["data"]):
        values |= {name: settings.get(name) for name in READING_OPTIONS}
        values["tools"] = values["tools"] and located(record, values["tools"])
    if from_run and given.get("replay") not in (0, "0"):
        record = finished_record(Path(from_run).expanduser())
        prompts = record["settings"].get("replay_prompts")
        values |= {"replay": record["settings"].get("replay"), "replay_prompts": prompts and located(record, prompts)}
    defaults = Settings.model_fields
    return {name: value for name, value in values.items() if value is not None and value != defaults[name].default}


def _resolved(data: Any) -> list[Path]:
    return [Path(str(each)).expanduser().resolve() for each in (data if isinstance(data, list | tuple) else [data])]


def located(record: Mapping[str, Any], name: str) -> str:
    """A path as a run's command meant it, wherever this one is typed."""
    there = Path(record.get("working_folder", "."), Path(name).expanduser())
    is_pattern = any(character in name for character in "*?[")
    return str(there) if there.exists() or (is_pattern and there.is_absolute()) else name


def _stage_file(dataset_path: str | None, stage: str) -> Path:
    name = f"{stage}_training.jsonl"
    path = Path(dataset_path or "data") / name
    if dataset_path is None and not path.exists() and bundled_file(name).exists():
        say(f"There is no {path}, so this run trains on the bundled example. Name your own with --data.")
        return bundled_file(name)
    return path


def finished_record(folder: Path, flag: str = "--from") -> dict[str, Any]:
    """The run.json of the run that a flag names."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        status = record["status"]
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"{folder} is not a run's folder. Give {flag} the folder that has the run's run.json."
        ) from error
    if status != "finished":
        raise UserError(f"{flag} needs a finished run, and {folder} is {status}. Repeat its command first.")
    return record


def inherited(folder: Path, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that come with the run. Those that describe its weights cannot be given otherwise."""
    record = finished_record(folder)
    request, settings = record["request"], record["settings"]
    fixed = {name: request[name] for name in ("base_model", "tiny")}
    if request["use_lora"]:
        fixed |= {name: settings[name] for name in ("use_lora", "lora_rank", "lora_alpha", "lora_targets")}
    for name, value in fixed.items():
        if name in given and _spelling(given[name]) != _spelling(value):
            raise UserError(
                f"{folder} was trained with {flag_for(name)} {value}, so a run that starts from it cannot have "
                f"{given[name]}. Leave that option out."
            )
    template = {"chat_template": folder / "chat_template.jinja"} if settings["chat_template"] else {}
    # On weights that are rounded otherwise, it would start from another model than the one that was measured.
    # A run of format 1 may have stored runs that went on from it without its rounding, and those must resume.
    keeps_rounding = given.get("tasks") or (request["use_lora"] and record.get("format_version", 1) > 1)
    rounding = {"quantization": request["quantization"]} if keeps_rounding else {}
    return {"model": request["model"], **fixed, **template, **rounding}


def starting_adapter(settings: ModelSettings) -> Path | None:
    """The folder of the --from run, if that holds an adapter."""
    folder = settings.from_run
    return folder if folder and finished_record(folder)["request"]["use_lora"] else None


def starting_weights(settings: ModelSettings) -> str | None:
    """The latest full model among the runs that led to this one, if there is any."""
    if settings.from_run is None:
        return None
    if starting_adapter(settings):
        return finished_record(settings.from_run).get("base_weights")
    return str(settings.from_run.resolve())


def _spelling(value: Any) -> list[str]:
    return sorted(map(str, value)) if isinstance(value, list) else [str(value)]
