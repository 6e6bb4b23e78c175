"""What the run does with a few conversations, and the tests that its export does the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..console import say
from ..dataset.conversation import BadRow
from ..errors import TrainingError
from ..evaluation.drift import drift
from ..inference.loading import LoadedModels, LoadOptions, TooBigToLoad
from ..inference.result import Result
from ..sampling.sampler import Sampling
from ..settings.schema import Precision
from .options import Findings, Options

if TYPE_CHECKING:
    from ..inference.loading import Model

EXACT_LOGITS, ROUNDED_DRIFT, QUANTIZED_DRIFT = 1e-3, 0.02, 0.5
_WORRYING_DRIFT = 0.05
_ANSWER_TOKENS = 16

_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "get_time", "description": "Read a clock", "parameters": _CITY}}
_CONVERSATIONS: tuple[tuple[list[tuple[str, str]], Any], ...] = (
    ([("user", "Who are you?")], None),
    ([("user", "Write a Python function that doubles a number.")], None),
    ([("system", "Answer briefly."), ("user", "Hi!"), ("assistant", "Hello."), ("user", "Où est Zürich? 你好")], None),
    ([("user", "What time is it in Lima?")], [_TOOL]),
)


class Mismatch(TrainingError):
    """An export that does not do what the run does."""

    def __init__(self, what: str) -> None:
        super().__init__(f"The export does not match the run: {what}. Nothing was written.")


@dataclass
class Sample:
    """A conversation, with the run's prompt tokens, its answer, and that answer's (tokens, vocabulary) logits."""

    messages: list[Any]
    tools: Any
    prompt: list[int]
    template_options: dict[str, bool] = field(default_factory=dict)
    answer: list[int] = field(default_factory=list)  # the run's own, and its logits
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


class Reference:
    """Without `precision`, the run could not be loaded, and only prompts can be compared."""

    def __init__(self, result: Result, options: Options, findings: Findings) -> None:
        self._result, self._findings = result, findings
        self.samples = _samples(result)
        self.precision: Precision | None = None
        self._why_not = "--verify files was given"
        if options.verify == "runtime":
            self._ask_the_run(bool(options.as_trained))

    def logits_of(self, model: "Model") -> list[Tensor]:
        return [model.logits([(sample.prompt, sample.answer)])[0] for sample in self.samples]

    @property
    def logits(self) -> list[Tensor]:
        return [sample.logits for sample in self.samples]

    def check_prompts(self, runtime: str, tokenize: Callable[[Sample], list[int]]) -> None:
        for sample in self.samples:
            if (theirs := tokenize(sample)) != sample.prompt:
                pairs = zip([*theirs, None], [*sample.prompt, None], strict=False)
                place = next(number for number, (first, second) in enumerate(pairs) if first != second)
                decode = self._result.labeller.tokenizer.decode
                found, wanted = decode(theirs[place:][:8]), decode(sample.prompt[place:][:8])
                raise Mismatch(f"at token {place} of a prompt, {runtime} has {found!r} where the run has {wanted!r}")

    def check_stops(self, runtime: str, stops_at: Callable[[int], bool]) -> None:
        labeller = self._result.labeller
        if not self._result.is_chat_model:
            return
        for token in labeller.template.trained_stop_ids:
            if not stops_at(token):
                raise Mismatch(f"{runtime} does not stop at {labeller.tokenizer.convert_ids_to_tokens(token)}")

    def check_logits(self, runtime: str, logits: Sequence[Tensor], is_exact: bool) -> None:
        """`is_exact` says that the export is stored and computed in fp32."""
        if not (is_exact and self.precision == "fp32"):
            return self.check_drift(runtime, drift(self.logits, logits))
        largest = float((torch.cat(self.logits) - torch.cat(list(logits))).abs().max())
        if not largest <= EXACT_LOGITS:
            raise Mismatch(f"in {runtime} a logit differs by {largest:.2g}, and {EXACT_LOGITS:g} is allowed")
        measured = f"logits within {largest:.1e} (allowed: {EXACT_LOGITS:g})"
        return self._findings.add(
            f"Verified in {runtime}: the run's prompts and stops, and {measured}.", logit_difference=largest
        )

    def check_drift(self, runtime: str, measured: float, allowed: float = ROUNDED_DRIFT) -> None:
        if not measured <= allowed:
            raise Mismatch(f"in {runtime} it drifts by {measured:.2g} nats a token, and {allowed:g} are allowed")
        in_words = f"a drift of {measured:.2g} nats a token (allowed: {allowed:g})"
        self._findings.add(f"Verified in {runtime}: the run's prompts and stops, and {in_words}.", drift=measured)

    def check_quantized(self, runtime: str, measured: float, options: Options) -> None:
        allowed = options.max_drift or QUANTIZED_DRIFT
        if not measured <= allowed:
            raise Mismatch(
                f"as {options.quantize} it drifts by {measured:.2g} nats a token, and {allowed:g} are allowed. "
                "Choose a wider --quantize, or raise --max-drift"
            )
        self.check_drift(f"{runtime} as {options.quantize}", measured, allowed)

    def say_checked_instead(self, runtime: str, checked: str) -> None:
        statement = f"Not run in {runtime}, since {self._why_not}. Checked instead: {checked}."
        self._findings.add(statement, is_worrying=True, ran=False)

    def _ask_the_run(self, as_trained: bool) -> None:
        result, reason = self._result, ""
        backend, precisions = "transformers", list[Precision](["fp32", "bf16"])
        if as_trained and result.record["backend"] == "mlx":  # how it rounds depends on the precision
            backend, precisions = "mlx", [result.settings.precision or "bf16"]
        for precision in precisions:
            models = LoadedModels(result, LoadOptions(backend, None if as_trained else "none", precision))
            try:
                # An export in floating point must fit too.
                LoadedModels(result, LoadOptions("transformers", "none", precision)).plan("tuned")
                break
            except TooBigToLoad as error:
                reason = error.shortfall
        else:
            self._why_not = f"it is too big for this machine ({reason})"
            return
        self.precision = precision
        say("Asking the run, to have something to verify the export by.")
        if as_trained and result.record["backend"] == "unsloth":  # our loader would round its experts too
            models = LoadedModels(result, LoadOptions(backend, "none", precision))
            run: Model = models.on_base(result.rounded_base_files, result.folder)
        else:
            run = models["tuned"]
        answers = run.sampler.sample([each.prompt for each in self.samples], Sampling(result.stop_ids, _ANSWER_TOKENS))
        for sample, answer in zip(self.samples, answers, strict=True):
            sample.answer, sample.logits = answer.tokens, run.logits([(sample.prompt, answer.tokens)])[0]
        del run
        models.release()
        if result.was_trained_on_rounded_weights and not as_trained:
            self._measure_drift_from_training()

    def _measure_drift_from_training(self) -> None:
        models = LoadedModels(self._result, LoadOptions())
        measured = drift(self.logits_of(models["tuned"]), self.logits)
        models.release()
        is_worrying = measured > _WORRYING_DRIFT
        self._findings.add(
            f"The adapter was trained on a {models.quantization} base. On the original weights it drifts from that by "
            f"{measured:.2g} nats a token.",
            is_worrying,
            drift_from_training=measured,
        )


def prompt_by(tokenizer: Any, sample: Sample) -> list[int]:
    """As a user of transformers or mlx-lm builds it."""
    if not tokenizer.chat_template:
        return tokenizer.encode(sample.messages[-1]["content"])
    options = {"tools": sample.tools, "add_generation_prompt": True, "return_dict": False, **sample.template_options}
    return list(tokenizer.apply_chat_template(sample.messages, tokenize=True, **options))


def _samples(result: Result) -> list[Sample]:
    samples, labeller = [], result.labeller
    for turns, tools in _CONVERSATIONS:
        messages: list[Any] = [{"role": role, "content": text} for role, text in turns]
        if not result.is_chat_model:
            samples.append(Sample(messages, None, labeller.text_ids(messages[-1]["content"])))
            continue
        try:
            prompt = labeller.prompt_ids(messages, tools)
        except BadRow:
            continue  # a template may take no system prompt or no tools, and then no server gives it any
        if not (tools and prompt == labeller.prompt_ids(messages)):
            samples.append(Sample(messages, tools, prompt, labeller.template.plain_options))
    return samples
