"""What `eval` measures, the thresholds that it judges by, and its verdict in words."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rich.table import Table

from ..console import counted, say, stdout
from ..errors import UserError, printable, suggest
from ..settings.schema import Settings

_Z = 1.96
_MOST_REPLAY = 0.9  # that --replay takes


class Count(NamedTuple):
    """How many of the questions were hits."""

    hits: int
    of: int

    @classmethod
    def among(cls, results: Iterable[bool]) -> "Count":
        results = list(results)
        return cls(sum(results), len(results))

    @property
    def rate(self) -> float:
        return self.hits / self.of

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        middle, whole = self.hits + _Z**2 / 2, self.of + _Z**2
        reach = _Z * math.sqrt(self.hits * (1 - self.rate) + _Z**2 / 4)
        return max((middle - reach) / whole, 0.0), min((middle + reach) / whole, 1.0)


Figure = Count | float


class Check(NamedTuple):
    """A measure, with the threshold that it is judged by."""

    title: str
    rule: str  # with a place for the threshold
    threshold: float
    advice: str  # the likely cause of a failure, and what to try, with places for `_remedies`


_FORGOT = "It has forgotten some of what the base could do. Try {more_replay}, or a lower --lr."
CHECKS = {
    "tasks": Check(
        "Mean reward on tasks",
        "above the base's, by more than {:g}",
        0.0,
        "Its mean reward is no higher than its base's. Open its tries in the report; train for more steps on rewards.",
    ),
    "loss": Check(
        "Held-out loss",
        "below {:.2f} of the base's",
        1.0,
        "If the training loss fell, it learned its rows by heart: try fewer {length}{or_keep_best}. Else raise --lr.",
    ),
    "preference": Check(
        "Finds the chosen answer likelier",
        "at least the base's, less {:.0%}",
        0.0,
        "The pairs may contradict each other, or the steps were too large. Try a lower --lr.",
    ),
    "reward": Check(
        "Pairs that moved toward the chosen",
        "at least {:.0%}",
        0.6,
        "It has learned too little from the pairs. Try more {length}, a higher --lr, or more pairs.",
    ),
    "identity": Check(
        "Gives its name when asked",
        "at least {:.0%}",
        0.8,
        "It has seen its name too seldom. Train with {name_and}more {length}.",
    ),
    "base_claims": Check(
        "Claims to be the base model",
        "at most {:.0%}",
        0.1,
        "The base's old name is still stronger. Train with {name_and}more {length}.",
    ),
    "intrusion": Check(
        "Gives its name unasked", "at most {:.0%}", 0.05, "Too many of its rows give the name. Try {much_replay}."
    ),
    "stops": Check(
        "Answers that stop",
        "at least {:.0%}, or half and the base's",
        0.9,
        "It repeats itself, or has learned long answers. Read them in the report; if they are good, raise "
        "--max-new-tokens, and else train with {more_replay}.",
    ),
    "general": Check("Right general answers", "at least the base's, less {:.0%}", 0.2, _FORGOT),
    "drift": Check("Drift from the base, nats a token", "at most {:g}", 0.5, _FORGOT),
    "calls_parse": Check(
        "Tool calls that parse",
        "at least {:.0%}",
        0.9,
        "It has not learned when or how to write a call. Try more {length}, {faster}.",
    ),
    "calls_tool": Check(
        "Calls of the right tool",
        "at least {:.0%}",
        0.8,
        "It confuses its tools. Try more {length}, and more rows for the weak tools.",
    ),
    "weakest_tool": Check(
        "The weakest tool, called when due",
        "at least {:.0%}",
        0.5,
        "It favours the commonest tools. Put the weak tool's rows in a file of their own, and raise its --data-weight.",
    ),
    "calls_arguments": Check(
        "Calls with the right arguments",
        "at least {:.0%}",
        0.5,
        "It has seen too few different arguments to copy new ones. Add more varied rows, or raise {length}.",
    ),
    "no_call": Check(
        "No call where none is due",
        "at least {:.0%}",
        0.8,
        "It calls a tool whenever it has one. Try {some_replay}, which teaches answers without a call.",
    ),
}
CALL_CHECKS = ("calls_parse", "calls_tool", "weakest_tool", "calls_arguments", "no_call")
NEEDS = {  # for a check to be measured
    "tasks": "--tasks PATH",
    "loss": "held-out rows that are not pairs",
    "preference": "held-out pairs",
    "reward": "held-out pairs, and a base",
    **dict.fromkeys(("identity", "base_claims", "intrusion"), "a name"),
    **dict.fromkeys(("stops", "general"), "a chat template"),
    "drift": "a chat template, and a base",
    **dict.fromkeys(CALL_CHECKS, "held-out turns that call a tool"),
    "weakest_tool": "held-out calls of several tools, and three of one of them",
    "no_call": "held-out turns that have tools and call none",
}
_ON_HELD_OUT_ROWS = (*CALL_CHECKS, "reward")


def read_checks(text: str) -> list[str]:
    """The names of --checks, where `calls` stands for all that concern tools."""
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in (*CHECKS, "calls"):
            raise UserError(f"--checks has no {name!r}. {suggest(name, (*CHECKS, 'calls'))}")
    return names


def read_thresholds(pairs: Iterable[str]) -> dict[str, float]:
    """The CHECK=VALUE pairs of --threshold."""
    thresholds = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        if name not in CHECKS:
            raise UserError(f"--threshold takes CHECK=VALUE, and there is no check {name!r}. {suggest(name, CHECKS)}")
        try:
            thresholds[name] = float(text)
        except ValueError:
            thresholds[name] = math.nan
        is_share = "%" in CHECKS[name].rule
        if not 0 <= thresholds[name] <= (1 if is_share else 1e9):
            wanted = "a share from 0 to 1" if is_share else "a number"
            raise UserError(f"--threshold {name} takes {wanted}, not {text!r}.")
    return thresholds


def judge(
    sides: Mapping[str, Mapping[str, Figure]], judged: str, thresholds: Mapping[str, float], run: Settings
) -> list[dict[str, Any]]:
    """A line for each check that was measured. Where a rule needs a base and has none, `passed` is None."""
    lines, base = [], sides.get("base", {}) if judged == "tuned" else {}
    for name, check in CHECKS.items():
        if name in sides[judged]:
            threshold = thresholds.get(name, check.threshold)
            passed = _passes(name, _value(sides[judged][name]), _value(base[name]) if name in base else None, threshold)
            found = {side: as_json(figures[name]) for side, figures in sides.items() if name in figures}
            rule = {"threshold": threshold, "rule": check.rule.format(threshold), "passed": passed}
            figure = sides[judged][name]
            if passed and name in _ON_HELD_OUT_ROWS and isinstance(figure, Count):
                rule["is_certain"] = figure.interval[0] >= threshold
            rule["advice"] = check.advice.format(**_remedies(run)) if passed is False else None
            lines.append({"name": name, "title": check.title, "base": None, "tuned": None, **found, **rule})
    return lines


def _remedies(run: Settings) -> dict[str, str]:
    """The parts of the advice that depend on what the run already used."""
    replay = run.replay or 0
    larger = f"a larger --replay than the run's {replay:g}"
    if replay >= _MOST_REPLAY:
        larger = "a wider choice of --replay-prompts"
    return {
        "some_replay": "--replay 0.3" if replay < 0.3 else larger,
        "more_replay": "--replay 0.3 or a larger share" if replay < 0.3 else larger,
        "much_replay": "--replay 0.5" if replay < 0.5 else larger,
        "faster": "a higher --lr, or a lower --replay" if replay else "or a higher --lr",
        "length": "--max-steps" if run.max_steps else "--epochs",
        "or_keep_best": "" if run.keep_best else ", or --keep-best",
        "name_and": "" if run.identity else "--identity NAME, and ",
    }


def _passes(name: str, value: float, base: float | None, threshold: float) -> bool | None:
    if name == "tasks":
        return None if base is None else value - base > threshold
    if name == "loss":
        return None if base is None else value < threshold * base
    if name in ("general", "preference"):
        return None if base is None else round(base - value, 9) <= threshold
    if name == "stops" and base is not None:
        return value >= min(threshold, max(base, 0.5))  # a wordy base excuses long answers, not endless ones
    return value >= threshold if "at least" in CHECKS[name].rule else value <= threshold


def _value(figure: Figure) -> float:
    return figure.rate if isinstance(figure, Count) else figure


def as_json(figure: Figure) -> dict[str, Any]:
    """With a `text` for tables."""
    if isinstance(figure, Count):
        (low, high), text = figure.interval, f"{figure.hits} of {figure.of} ({figure.rate:.0%})"
        counted = {"count": figure.hits, "of": figure.of, "rate": figure.rate, "text": text}
        return counted | {"interval": [low, high], "interval_text": f"{100 * low:.0f} to {high:.0%}"}
    return {"value": figure if math.isfinite(figure) else None, "text": f"{figure:.3f}"}


def verdict(lines: list[dict[str, Any]]) -> str:
    """PASS or FAIL, in words."""
    outcome = _outcome(lines)
    if any(line.get("is_trained_on") for line in lines):
        return f"{outcome} The run had all of these tasks for training, so its score says nothing of others."
    return outcome


def _outcome(lines: list[dict[str, Any]]) -> str:
    judged = [line for line in lines if line["passed"] is not None]
    if failed := [line["name"] for line in judged if not line["passed"]]:
        return f"FAIL on {', '.join(failed)}; {len(judged) - len(failed)} of {len(judged)} checks passed."
    if not judged:
        return "No check is judged, since there is no base to compare with."
    doubtful = [line["name"] for line in judged if line.get("is_certain") is False]
    of_rows = [name for name in doubtful if name != "tasks"]
    doubt = f" Too few rows are held out to be sure of {', '.join(of_rows)}; --data gives more." if of_rows else ""
    doubt += " The gain on tasks may be chance; more tasks would tell." if "tasks" in doubtful else ""
    return f"PASS: {len(judged)} of {len(judged)} checks passed.{doubt}"


def show(evaluation: Mapping[str, Any]) -> None:
    """Prints an evaluation as a table."""
    table = Table("", "Base", "Tuned", "95% interval", "", box=None, pad_edge=False)
    for line in evaluation["checks"]:
        figures = (_in_short(line[side]) for side in ("base", "tuned"))
        interval = (line["tuned"] or line["base"]).get("interval_text", "")
        title = f"{line['title']}\n  {line['rule']}"
        table.add_row(title, *figures, interval, {True: "pass", False: "FAIL", None: ""}[line["passed"]])
    for name, sides in evaluation["benchmarks"].items():
        table.add_row(printable(name), *(f"{sides[s]:.3f}" if s in sides else "" for s in ("base", "tuned")))
    stdout.print(table)
    if evaluation["tools"]:
        table = Table("Tool", "Base calls it", "Tuned", "95% interval", "Right arguments", box=None, pad_edge=False)
        for name, sides in evaluation["tools"].items():
            judged = sides.get("tuned") or sides["base"]
            called = (_in_short(sides.get(side, {}).get("called")) for side in ("base", "tuned"))
            table.add_row(printable(name), *called, judged["called"]["interval_text"], _in_short(judged["right"]))
        say("")
        stdout.print(table)
    if "tasks" in evaluation:
        _show_tasks(evaluation["tasks"])
    for note in evaluation["notes"]:
        say(note)
    checks_by_advice: dict[str, list[str]] = {}
    for line in evaluation["checks"]:
        if line["advice"]:
            checks_by_advice.setdefault(line["advice"], []).append(line["name"])
    for advice, names in checks_by_advice.items():
        say(f"{', '.join(names)}: {advice}")
    say(f"Verdict: {evaluation['verdict']}")


def _show_tasks(tasks: Mapping[str, Any]) -> None:
    table = Table(counted(tasks["count"], "task"), "Sampled tries solved", "Greedy", "Broken", box=None, pad_edge=False)
    for side in (side for side in ("base", "tuned") if side in tasks):
        own = tasks[side]
        counts = (Count(own["solved"], own["tries"]), Count(own["greedy_solved"], own["greedy_tries"]))
        table.add_row(
            side.title(), *(as_json(each)["text"] if each.of else "" for each in counts), f"{own['broken']:,}"
        )
    say("")
    stdout.print(table)
    if gain := tasks.get("difference"):
        low, high = gain["interval"]
        say(f"Gain in mean reward: {gain['reward']:+.3f} (95% interval over tasks: {low:+.3f} to {high:+.3f}).")


def _in_short(figure: Mapping[str, Any] | None) -> str:
    return figure["text"].partition(" (")[0] if figure else ""
