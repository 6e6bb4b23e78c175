"""`eval`: asks the base and the tuned model the same things, and judges the tuned one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from torch import Tensor

from ..console import counted, in_batches, say, warn, with_progress
from ..dataset.chat.calls import answer_text
from ..dataset.conversation import Batch, supervised_tokens
from ..dataset.identity import base_name, family_name
from ..errors import Stopped, UserError
from ..inference import Side
from ..inference.held_out import Rows, given_rows, held_out_rows
from ..inference.loading import LoadedModels, LoadOptions
from ..inference.result import Result
from ..runs.report import write_report
from ..runs.run import EVALUATION
from ..settings.schema import flag_for
from ..storage import replace_text
from ..train.objectives import CrossEntropy
from ..train.preferences import ROUNDING, margins
from .answers import Answer, Answers, ask_probes, claims_to_be, mentions
from .benchmarks import Benchmarks
from .checks import CALL_CHECKS, CHECKS, NEEDS, Count, Figure, as_json, judge, verdict
from .drift import drift
from .tool_calls import ToolTurn, by_tool, call_figures, tool_turns

if TYPE_CHECKING:
    from .tasks import TaskTrial

_TOKENS_TO_STOP, _DRIFT_TOKENS, _ROWS_AT_ONCE = 128, 16, 32
_OPENINGS_AT_ONCE = 10
_SPARE_TOKENS = 16  # beyond one and a half times the longest held-out call
_CHECKS_OF_DUE_CALLS = [name for name in CALL_CHECKS if name != "no_call"]
_OUTCOMES = {True: ", which passes", False: ", which FAILS", None: ""}


@dataclass(frozen=True)
class Questions:
    """What `eval` asks, as its flags say."""

    identity: str | None = None
    data: list[str] = field(default_factory=list)
    held_out: bool = True
    base: bool = False  # judge the base itself
    max_samples: int = 200
    max_new_tokens: int = _TOKENS_TO_STOP
    tasks: list[str] = field(default_factory=list)  # of lm-eval
    task_folder: Path | None = None
    task_limit: int | None = None
    checks: list[str] = field(default_factory=list)  # with none, all that apply
    trying: dict[str, Any] = field(default_factory=dict)  # the fields of `TaskSettings` that were given


@dataclass
class _Findings:
    figures: dict[str, Figure] = field(default_factory=dict)
    probes: dict[str, list[Answer]] = field(default_factory=dict)
    calls: list[str] = field(default_factory=list)
    margins: Any = None
    benchmarks: dict[str, float] = field(default_factory=dict)


def evaluate(
    result: Result, loading: LoadOptions, questions: Questions, thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """The checks, the answers and the verdict, as `eval --json` prints them."""
    comparison = _Comparison(result, LoadedModels(result, loading), questions, thresholds)
    found = comparison.found
    try:
        for side in found:
            comparison.ask(side)
        if any(check["name"] == "stops" and not check["passed"] for check in comparison.checks()):
            comparison.let_answers_end()
    except KeyboardInterrupt:
        raise Stopped("Interrupted. What was finished is kept, and the same command goes on from there.") from None
    comparison.answers_of_sides.forget_the_tuned()
    checks, notes, judged, sides = comparison.checks(), comparison.notes, comparison.judged, list(found)
    measured = {check["name"] for check in checks}
    if "stops" in measured:
        notes.append(f"An answer stops if it ends within {comparison.tokens_to_stop:,} tokens.")
    on_tasks = {}
    if comparison.trial:
        on_tasks["tasks"] = comparison.trial.figures()
        notes.append(f"The tries are in {comparison.trial.folder}.")
        (line,), gain = [line for line in checks if line["name"] == "tasks"], on_tasks["tasks"].get("difference")
        line["is_trained_on"] = comparison.trial.is_trained_on
        if line["passed"]:
            line["is_certain"] = bool(gain and gain["interval"][0] > line["threshold"])
    return on_tasks | {
        "passed": all(check["passed"] is not False for check in checks),
        "verdict": verdict(checks),
        "identity": comparison.name,
        "checks": checks,
        "tools": comparison.tools(),
        "benchmarks": {key: {side: found[side].benchmarks[key] for side in sides} for key in found[judged].benchmarks},
        "notes": notes,
        "answers": comparison.answers(),
        "result": result.record.get("checksums"),
        "private": comparison.quotes_private_rows or bool(comparison.trial),
    }


def keep(evaluation: Mapping[str, Any], result: Result) -> None:
    """Writes it into the run's folder, with the report, and says where that is."""
    if result.run is None:
        return
    try:
        replace_text(result.folder / EVALUATION, json.dumps(evaluation, indent=2) + "\n", evaluation["private"])
    except OSError as error:
        warn(f"Cannot keep the verdict in {result.folder} ({error.strerror}).")
    else:
        say(f"Report: {write_report([result.run])}")


class _Comparison:
    """Making one loads no model, and refuses whatever cannot be measured."""

    def __init__(
        self, result: Result, models: LoadedModels, questions: Questions, thresholds: Mapping[str, float]
    ) -> None:
        self._result, self._models, self._questions, self._labeller = result, models, questions, result.labeller
        self._thresholds, self.notes = thresholds, list[str]()
        self.judged: Side = "base" if questions.base else "tuned"
        sides: list[Side] = ["base", "tuned"] if result.base_model and not questions.base else [self.judged]
        self.found = {side: _Findings() for side in sides}
        self._announced: set[tuple[Side, str]] = set()
        if questions.tasks and models.backend == "mlx":
            raise UserError("lm-eval runs in torch. Add --backend transformers, and --quantization none on a Mac.")
        self._benchmarks = questions.tasks and Benchmarks(questions.tasks, questions.task_folder, questions.task_limit)
        self.answers_of_sides, self.tokens_to_stop = Answers(result, models), questions.max_new_tokens
        self._asked = questions.checks or (["tasks"] if "tasks" in questions.trying and not questions.data else CHECKS)
        self.trial = self._find_tasks()
        self._rows = self._find_rows() if self.wants("loss", "preference", "reward", *CALL_CHECKS) else None
        self.quotes_private_rows = bool(self._rows and self._rows.is_private)
        conversations = self._rows.conversations if self._rows and self.wants(*CALL_CHECKS) else []
        self._turns, left_out = tool_turns(self._labeller, conversations, questions.max_samples)
        self.notes += [f"Left out {counted(n, 'turn')} with tools: {why}." for why, n in left_out.items()]
        wanted = {True: self.wants(*_CHECKS_OF_DUE_CALLS), False: self.wants("no_call")}
        self._calling_turns = [turn for turn in self._turns if turn.wanted]
        self._turns = [turn for turn in self._turns if wanted[bool(turn.wanted)]]
        chosen = (pair.removeprefix("model=") for pair in result.settings.where if pair.startswith("model="))
        self.name = questions.identity or result.settings.identity or next(chosen, None)
        # A `model` column may only record who wrote the rows, and then the model never says that name.
        is_asked_for = {"identity", "base_claims", "intrusion"} & {*questions.checks, *thresholds}
        self._name_is_a_guess = not (questions.identity or result.settings.identity or questions.base or is_asked_for)
        if not result.is_chat_model:
            self.name = None
            self.notes.append("The model has no chat template, so it was asked no questions.")
        elif self.name is None and self.wants("identity", "base_claims", "intrusion"):
            self.notes.append("No name is known, so none was asked for. --identity NAME checks one.")
        if not result.base_model:
            self.notes.append(
                "This is a plain model, so it is judged alone. --base-model names a base to compare with."
            )
        if result.kind == "adapter" and result.record["settings"].get("from_run"):
            self.notes.append("This run went on from another. The base here has neither run's adapter.")
        self._refuse_what_cannot_be_measured()

    def _refuse_what_cannot_be_measured(self) -> None:
        has_both = len(self.found) == 2
        has_pairs = bool(self._rows and any(example.rejected for example in self._rows.examples))
        is_possible = {
            "tasks": self.trial,
            "loss": self._rows and not has_pairs,
            "preference": has_pairs,
            "reward": has_pairs and has_both,
            **dict.fromkeys(("identity", "base_claims", "intrusion"), self.name),
            **dict.fromkeys(("stops", "general"), self._result.is_chat_model),
            "drift": self._result.is_chat_model and has_both,
        }
        possible = {name for name in CHECKS if is_possible.get(name)}
        possible |= call_figures(self._turns, [""] * len(self._turns)).keys()  # which there are goes by the turns alone
        measured, notes = set(filter(self.wants, possible)), " ".join(self.notes)
        for flag, names in (
            ("--checks", set(self._questions.checks) - {"calls"}),
            ("--threshold", set(self._thresholds)),
        ):
            for name in sorted(names - measured):
                why = f"It needs {NEEDS[name]}." if self.wants(name) else "--checks leaves it out."
                raise UserError(f"{flag} names {name}, which cannot be measured. {why} {notes}".strip())
        judgeable = measured if has_both else measured - {"loss", "general", "preference"}
        if not judgeable and not self._questions.tasks:
            raise UserError(f"There is nothing to judge. {notes} Give --data, with --base-model.")

    def wants(self, *names: str) -> bool:
        """Whether any of these checks is asked for."""
        return any(name in self._asked or (name in CALL_CHECKS and "calls" in self._asked) for name in names)

    def ask(self, side: Side) -> None:
        """Says each figure as soon as it is known."""
        found = self.found[side]
        for measure in (self._score_rows, self._ask_for_its_name, self._ask_general_questions, self._ask_for_calls):
            measure(side, found)
            self._announce(side)
        if self.trial:
            self.trial.measure(side, self._models, self.answers_of_sides.fingerprint(side))
            for measured, reward in self.trial.mean_rewards().items():
                self.found[measured].figures["tasks"] = reward
            self._announce(side)
        if self._benchmarks:
            say(f"Running lm-eval on the {side} model.")
            scores = partial(self._benchmarks.scores, tokenizer=self._labeller.tokenizer)
            found.benchmarks = self._models[side].engine.infer(scores)  # type: ignore[union-attr]

    def checks(self) -> list[dict[str, Any]]:
        """A line for each that is wanted, and has been measured."""
        run = self._result.settings
        if self.name != run.identity:
            run = run.replace(identity=None)  # it was never taught the name that is judged
        lines = judge({side: each.figures for side, each in self.found.items()}, self.judged, self._thresholds, run)
        for line in lines:
            if line["name"] == "tasks" and self.trial and (advice := self.trial.why_undecided()):
                line |= {"passed": False, "advice": advice}
        return [line for line in lines if self.wants(line["name"])]

    def _announce(self, side: Side) -> None:
        verdicts = {line["name"]: line["passed"] for line in self.checks()} if side == self.judged else {}
        for name, figure in self.found[side].figures.items():
            if self.wants(name) and (side, name) not in self._announced:
                self._announced.add((side, name))
                is_provisional = name == "stops" and self.tokens_to_stop < _TOKENS_TO_STOP
                passed = None if is_provisional else verdicts.get(name)
                say(f"  {CHECKS[name].title}, {side}: {as_json(figure)['text']}{_OUTCOMES[passed]}")

    def let_answers_end(self) -> None:
        """An answer that a low --max-new-tokens cut has not shown that it is endless."""
        if self.tokens_to_stop >= _TOKENS_TO_STOP:
            return
        for side, each in reversed(list(self.found.items())):
            answers = [answer for asked in each.probes.values() for answer in asked]
            cut = [answer.prompt + answer.tokens for answer in answers if not answer.stopped]
            more_tokens = _TOKENS_TO_STOP - self.tokens_to_stop
            ends = self.answers_of_sides.of(side, "questions whose answers were cut", cut, more_tokens) if cut else []
            endless = sum(end[-1] not in self._result.stop_ids for end in ends)
            each.figures["stops"] = Count(len(answers) - endless, len(answers))
        self.tokens_to_stop = _TOKENS_TO_STOP

    def tools(self) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for side, each in self.found.items():
            for name, counts in by_tool(self._turns, each.calls).items():
                table.setdefault(name, {})[side] = {kind: as_json(count) for kind, count in counts.items()}
        return table

    def answers(self) -> list[dict[str, Any]]:
        """A row for each question, with what was expected and whether each side was right."""
        rows: dict[tuple[str, int], dict[str, Any]] = {}
        for side, each in self.found.items():
            marked = {kind: [self._marked(kind, answer) for answer in asked] for kind, asked in each.probes.items()}
            marked["tools"] = []
            for turn, text in zip(self._turns, each.calls, strict=True):
                wanted = answer_text(self._labeller, turn.answer) if turn.wanted else "no call"
                marked["tools"].append((turn.question, wanted, text, turn.is_right(text)))
            for kind, answers in marked.items():
                for number, (question, expected, text, is_right) in enumerate(answers):
                    row = rows.setdefault((kind, number), {"kind": kind, "question": question, "expected": expected})
                    row |= {side: text, f"{side}_is_right": is_right}
        return list(rows.values())

    def _marked(self, kind: str, answer: Answer) -> tuple[str, str | None, str, bool | None]:
        if kind == "general":
            return answer.question, " or ".join(answer.right_words), answer.text, answer.is_right
        return answer.question, self.name, answer.text, mentions(answer.text, self.name) if self.name else None

    def _score_rows(self, side: Side, found: _Findings) -> None:
        if not self._rows:
            return
        examples, sequences = self._rows.examples, self._rows.sequences
        pairs = [example for example in examples if example.rejected]
        digest = xxhash.xxh3_128()
        for sequence in sequences:
            digest.update(sequence.input_ids.tobytes() + sequence.trained.tobytes())

        def pairs_margins() -> list[float]:
            model = self._models[side]
            batches = in_batches(pairs, _ROWS_AT_ONCE, f"Scoring held-out pairs with the {side} model")
            return np.concatenate([margins(batch, model) for batch in batches]).tolist()

        def loss() -> float:
            model = self._models[side]
            batches = in_batches(examples, _ROWS_AT_ONCE, f"Scoring held-out rows with the {side} model")
            total = sum(batch.trained_tokens * model.loss(batch, CrossEntropy()) for batch in map(Batch, batches))
            return total / supervised_tokens(sequences)

        if pairs and self.wants("preference", "reward"):
            found.margins = np.array(self.answers_of_sides.scores(side, f"pairs {digest.hexdigest()}", pairs_margins))
            found.figures["preference"] = Count.among((found.margins > 0).tolist())
            if side == "tuned" and "base" in self.found:
                found.figures["reward"] = Count.among((found.margins - self.found["base"].margins > ROUNDING).tolist())
        elif not pairs and self.wants("loss"):
            found.figures["loss"] = self.answers_of_sides.scores(side, digest.hexdigest(), loss)

    def _ask_for_its_name(self, side: Side, found: _Findings) -> None:
        if not (self.name and self.wants("identity", "base_claims")):
            return
        name, asked = self.name, self._probes("identity", side, self._questions.max_new_tokens)
        found.probes["identity"] = asked
        if side == "tuned" and self._name_is_a_guess and not any(mentions(answer.text, name) for answer in asked):
            self.notes.append(f"The model never calls itself {name}, so no name is judged. --identity checks one.")
            self.name = None
            return
        record = self._result.record
        family = family_name(base_name(record["request"]["base_model"] if record else self._result.settings.base_model))
        found.figures["identity"] = Count.among(mentions(answer.text, name) for answer in asked)
        found.figures["base_claims"] = Count.among(claims_to_be(answer.text, family, name) for answer in asked)

    def _ask_general_questions(self, side: Side, found: _Findings) -> None:
        if not self._result.is_chat_model:
            return
        if self.wants("stops", "general") or (self.name and self.wants("intrusion")):
            general = found.probes["general"] = self._probes("general", side, self._questions.max_new_tokens)
            found.figures["stops"] = Count.among(each.stopped for asked in found.probes.values() for each in asked)
            found.figures["general"] = Count.among(answer.is_right for answer in general)
            if self.name:
                found.figures["intrusion"] = Count.among(mentions(answer.text, self.name) for answer in general)
        if not (self.wants("drift") and len(self.found) == 2):
            return
        if side == "base":
            tokens = min(_DRIFT_TOKENS, self._questions.max_new_tokens)
            general = found.probes.get("general") or self._probes("general", side, tokens)
            self._openings = [(answer.prompt, answer.tokens[:tokens]) for answer in general]
            self._base_logits = self._logits_of_the_openings(side)
        else:
            found.figures["drift"] = drift(self._base_logits, self._logits_of_the_openings(side))

    def _logits_of_the_openings(self, side: Side) -> list[Tensor]:
        batches = with_progress(self._openings, _OPENINGS_AT_ONCE)
        return [logits for batch in batches for logits in self._models[side].logits(batch)]

    def _probes(self, kind: str, side: Side, max_new_tokens: int) -> list[Answer]:
        generate = partial(self.answers_of_sides.of, side, f"{kind} questions")
        return ask_probes(kind, generate, self._labeller, max_new_tokens)

    def _ask_for_calls(self, side: Side, found: _Findings) -> None:
        """A turn without a call is read only as far as a call would have begun."""
        lead = max((self._tokens_before_the_call(turn) for turn in self._calling_turns), default=0)
        limits = {True: max((len(turn.answer) for turn in self._calling_turns), default=0), False: lead}
        texts: dict[int, str] = {}
        for calls, what in ((True, "turns that need a call"), (False, "turns that need none")):
            if own := {n: turn.prompt for n, turn in enumerate(self._turns) if bool(turn.wanted) == calls}:
                limit = limits[calls] * 3 // 2 + _SPARE_TOKENS
                answers = self.answers_of_sides.of(side, what, list(own.values()), limit)
                texts |= {n: answer_text(self._labeller, answer) for n, answer in zip(own, answers, strict=True)}
                found.figures |= call_figures([self._turns[n] for n in own], [texts[n] for n in own])
                self._announce(side)
        found.calls = [texts[number] for number in range(len(self._turns))]

    def _tokens_before_the_call(self, turn: ToolTurn) -> int:
        before = answer_text(self._labeller, turn.answer).partition(turn.syntax.opening)[0]
        return len(self._labeller.tokenizer.encode(before))

    def _find_tasks(self) -> "TaskTrial | None":
        given, questions = self._questions.trying, self._questions
        has_its_own = self._result.settings.tasks and questions.held_out and self._result.knows_its_paths
        if "tasks" in given and not self.wants("tasks"):
            raise UserError("--tasks has no effect, since --checks leaves tasks out.")
        if "tasks" in given or (has_its_own and self.wants("tasks")):
            from .tasks import open_trial

            return open_trial(self._result, given, questions.max_samples, self.notes)
        for name in given.keys() - {"max_new_tokens"}:
            raise UserError(f"{flag_for(name)} has no effect without --tasks PATH.")
        return None

    def _find_rows(self) -> Rows | None:
        result, questions = self._result, self._questions
        if result.settings.tasks and not questions.data:
            return None
        can_find_its_own = result.record and (result.knows_its_paths or not result.settings.data)
        if questions.data:
            rows = given_rows(result, questions.data, questions.max_samples)
        elif not (questions.held_out and can_find_its_own):
            self.notes.append("No held-out rows were read, so no loss and no tool call is judged. --data names some.")
            return None
        else:
            try:
                rows = held_out_rows(result, questions.max_samples)
            except UserError as error:
                raise UserError(
                    f"Cannot find the run's held-out rows. {error} Name other rows with --data, or pass --no-held-out."
                ) from error
        if not rows.sequences:
            self.notes.append("The run held out no rows, so there is no loss to judge. --data names some.")
            return None
        used = min(rows.available, questions.max_samples)
        self.notes.append(f"Held out: {used:,} of the {counted(rows.available, 'conversation')} in {rows.origin}.")
        return rows
