"""One self-contained HTML page on a run, or on several overlaid. It has no script, and fetches nothing."""

import math
import stat
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from ..dataset.identity import base_name
from ..errors import UserError, first_line, printable
from ..families import advice_for_adapter
from ..settings.paths import bundled_file
from ..storage import replace_text
from .record import quotes_private_data
from .run import EVALUATION, REPORT, Run
from .shown_tries import base_beside_tuned, early_beside_late

_MARK = '<meta name="generator" content="Zen Trainer">'
_COLOURS = 8
_OF_TRIES = ("reward", "success", "entropy", "length")
_SETTINGS = (
    *("base_model", "data", "identity", "stage", "use_lora", "lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
    *("quantization", "precision", "epochs", "max_steps", "batch_size", "grad_accum", "lr", "schedule", "optim"),
    *("max_seq_length", "seed", "objective", "replay", "tasks", "reward"),
)
_COUNTS = {
    "rows": "Rows",
    "bundled": "Bundled conversations",
    "train": "Trained",
    "validation": "Held out for validation",
    "test": "Held out for the test",
    "tokens": "Tokens",
    "supervised_tokens": "Supervised tokens",
}


def write_report(runs: Sequence[Run], path: Path | None = None) -> Path:
    """One HTML page on a run, or on several overlaid. Returns its path."""
    path = path or (runs[0].folder / REPORT if len(runs) == 1 else Path("comparison.html"))
    names = [run.folder.resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else [str(run.folder) for run in runs]
    try:
        described = [
            _describe(run, name, number % _COLOURS) for number, (run, name) in enumerate(zip(runs, names, strict=True))
        ]
        page = _template().render(
            runs=described, charts=_charts(described), tables=_tables(described), checks=_checks(described)
        )
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, jinja2.UndefinedError) as error:
        folders = " or ".join(str(run.folder) for run in runs)
        raise UserError(f"The metrics or the record of {folders} are damaged ({first_line(error)}).") from error
    try:
        if path.exists() and _MARK.encode() not in path.read_bytes()[:1000]:
            raise UserError(f"{path} is not a report, so it stays. Choose another --output.")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_text(path, printable(page), private=any(map(_quotes_private_data, runs)))
    except OSError as error:
        raise UserError(f"Cannot write {path} ({error.strerror}). Choose another --output.") from error
    return path


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(bundled_file("report.html.jinja").read_text(encoding="utf-8"))


def _quotes_private_data(run: Run) -> bool:
    """The answers of `eval` may be to other rows than the run's."""
    evaluation = run.folder / EVALUATION
    return quotes_private_data(run.record) or (evaluation.exists() and not evaluation.stat().st_mode & stat.S_IROTH)


def _describe(run: Run, name: str, colour: int) -> dict[str, Any]:
    record, metrics, evaluation = run.record, run.metrics(), run.evaluation()
    steps = [line for line in metrics if "loss" in line]
    validations = [line for line in metrics if "eval_loss" in line]
    timed = [line for line in steps if line.get("seconds") and line.get("tokens")]
    seconds, tokens, computed = (
        sum(line.get(key, 0) for line in timed) for key in ("seconds", "tokens", "computed_tokens")
    )
    last_tenth = steps[-math.ceil(len(steps) / 10) - 1 :]
    summary = {
        "Status": run.status,
        "Steps": f"{len(steps):,} of {record['total_steps']:,}" if "total_steps" in record else f"{len(steps):,}",
        **{f"Training {name}, over the last tenth": f"{mean:.4f}" for name, mean in mean_figures(last_tenth).items()},
        "Tokens a second": timed and f"{tokens / seconds:,.0f}",
        "Tokens saved by sharing": timed and f"{1 - computed / tokens:.0%}",
        "Time in steps": timed and str(timedelta(seconds=round(seconds))),
        "Serving": advice_for_adapter(run.folder),
        "Trained with": " on ".join(record[key] for key in ("backend", "device") if key in record),
    }
    last_validation = record.get("best_eval_loss", validations[-1]["eval_loss"] if validations else None)
    held_out = {"Validation loss": last_validation, "Test loss": record.get("test_loss")}
    data, settings = record.get("data", {}), record.get("settings", {})
    counts = {title: data.get(key) for key, title in _COUNTS.items()}
    counts |= {f"Dropped: {why}": count for why, count in data.get("dropped", {}).items()} | data.get("notes", {})
    shown = {key: settings.get(key) for key in _SETTINGS if settings.get("use_lora") or not key.startswith("lora_")}
    return {
        **{"name": name, "colour": colour, "steps": steps, "validations": validations, "timed": timed},
        "base": base_name(settings.get("base_model", "")),
        "evaluation": evaluation,
        "on_tasks": [line for line in metrics if "eval_reward" in line],
        "tries": base_beside_tuned(run.folder, evaluation["tasks"]) if evaluation and "tasks" in evaluation else {},
        "early_and_late": early_beside_late(run.folder),
        "held_out": {title: f"{loss:.4f}" for title, loss in held_out.items() if loss is not None},
        "held_out_rows": (
            data.get("fingerprint"),
            data.get("validation"),
            settings.get("seed"),
            settings.get("objective", "sft"),
        ),
        "Run": {title: text for title, text in summary.items() if text},
        "Data": {title: f"{count:,}" for title, count in counts.items() if count},
        "Settings": {
            key: ", ".join(v) if isinstance(v, list) else str(v) for key, v in shown.items() if v not in (None, [])
        },
    }


def mean_figures(steps: list[dict[str, Any]]) -> dict[str, float]:
    """By the steps' tokens, so that a step of one row counts for little. DPO's loss and replay's stay apart.

    On tasks the loss says nothing, so it is the means of what the tries show.
    """
    if any("reward" in line for line in steps):
        measured = {name: [line[name] for line in steps if line[name] is not None] for name in _OF_TRIES}
        return {name: fmean(values) for name, values in measured.items() if values}
    means = {}
    for name, loss_of in (("loss", _main_loss), ("replay loss", lambda line: line.get("replay_loss"))):
        if lines := [line for line in steps if loss_of(line) is not None]:
            means[name] = fmean(map(loss_of, lines), [line.get("supervised_tokens") or 1 for line in lines])
    return means


def _main_loss(line: dict[str, Any]) -> Any:
    """The one that validation measures too. A DPO step that drew no pair has none, nor has a step on tasks."""
    if "reward" in line:
        return None
    return line.get("dpo_loss") if "replay_loss" in line else line["loss"]


def _checks(runs: list[dict[str, Any]]) -> dict[str, list[dict[str, Any] | None]]:
    """For each check's title, each run's line."""
    lines = [{line["title"]: line for line in (run["evaluation"] or {}).get("checks", ())} for run in runs]
    return {title: [own.get(title) for own in lines] for each in lines for title in each}


def _charts(runs: list[dict[str, Any]]) -> dict[str, Any]:
    def series(source: str, value: Any, is_dotted: bool = False) -> list[Series]:
        points = ([(line["step"], value(line)) for line in run[source]] for run in runs)
        finite = ([(float(x), float(y)) for x, y in each if y is not None and math.isfinite(y)] for each in points)
        return [Series(run["colour"], each, is_dotted) for run, each in zip(runs, finite, strict=True) if each]

    losses = series("steps", _main_loss) + series("validations", lambda line: line["eval_loss"], True)

    def of_tries(name: str) -> list[Series]:
        held_out = series("on_tasks", lambda line: line.get(f"eval_{name}"), True)
        return series("steps", lambda line: line.get(name)) + held_out

    all_series = {
        "Reward (dots: validation)": of_tries("reward"),
        "Success (dots: validation)": of_tries("success"),
        "Entropy, nats a token": of_tries("entropy"),
        "Sampled tokens in a try": of_tries("length"),
        "Loss (dots: validation)": losses,
        "Loss on replayed rows": series("steps", lambda line: line.get("replay_loss")),
        "Tokens a second": series("timed", lambda line: line["tokens"] / line["seconds"]),
        "Gradient norm": series("steps", lambda line: line.get("grad_norm")),
        "Learning rate": series("steps", lambda line: line.get("learning_rate")),
    }
    return {title: chart(each) for title, each in all_series.items() if each}


def _tables(runs: list[dict[str, Any]]) -> dict[str, dict[str, list[str]]]:
    return {
        table: {key: [run[table].get(key, "") for run in runs] for each in runs for key in each[table]}
        for table in ("held_out", "Run", "Data", "Settings")
    }


_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 508, 10, 190
_MOST_POINTS = 400


class Series(NamedTuple):
    """One line of a chart."""

    colour: int
    points: list[tuple[float, float]]
    is_dotted: bool


def chart(series: Sequence[Series]) -> dict[str, Any]:
    """Both axes have a zero."""
    thinned = [each._replace(points=_thinned(each.points)) for each in series]
    last_step = max(max(x for each in series for x, _ in each.points), 1)
    values = [y for each in thinned for _, y in each.points]
    y_ticks = _ticks(max(values), 0, min(*values, 0))

    def place(x: float, y: float) -> tuple[float, float]:
        across = _LEFT + (_RIGHT - _LEFT) * x / last_step
        down = _BOTTOM - (_BOTTOM - _TOP) * (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(across, 1), round(down, 1)

    return {
        "box": {"left": _LEFT, "right": _RIGHT, "bottom": _BOTTOM},
        "x_ticks": [(place(x, 0)[0], f"{x:,.0f}") for x in _ticks(last_step, 1) if x <= last_step],
        "y_ticks": [(place(0, y)[1], f"{y:,.0f}" if y >= 1000 else f"{y:.3g}") for y in y_ticks],
        "series": [each._replace(points=[place(*point) for point in each.points]) for each in thinned],
    }


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A long run's steps are averaged, so that the page stays small."""
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(highest: float, smallest_gap: float, lowest: float = 0) -> list[float]:
    rough = max(max(highest, 0) - lowest or 1, 5 * smallest_gap) / 5
    power = 10 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [number * gap for number in range(math.floor(lowest / gap), max(math.ceil(highest / gap), 1) + 1)]
