"""A side's greedy answers, and what those to the bundled probes show.

The base's are kept in the cache. So are the tuned model's, until an evaluation has run to its end.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash
from ruamel.yaml import YAML

from ..console import say, warn
from ..dataset.chat.labels import Labeller
from ..inference import Side
from ..inference.loading import LoadedModels
from ..inference.result import Result
from ..sampling import sampler
from ..settings.paths import bundled_file, cache_folder
from ..storage import replace_text

Generate = Callable[[Sequence[list[int]], int], list[list[int]]]


class Answers:
    """Each answer ends in its stop token, unless it ran out of tokens first."""

    def __init__(self, result: Result, models: LoadedModels) -> None:
        self._result, self._models = result, models
        self._tuned_files: list[Path] = []
        self.fingerprint = cache(self._fingerprint)

    def of(self, side: Side, what: str, prompts: Sequence[list[int]], limit: int) -> list[list[int]]:
        path = self._path(side, [self._result.stop_ids, limit, prompts])
        known: list[Any] = _read(path) or [None] * len(prompts)
        sampling = sampler.Sampling(self._result.stop_ids, limit)
        asked = {number: sampler.Answer(prompts[number], sampling) for number, each in enumerate(known) if not each}
        if len(asked) < len(prompts):
            say(f"{'Some of the' if asked else 'The'} {side} model's answers to {what} are known from before.")
        if not asked:
            return known
        try:
            self._models[side].sampler.complete(list(asked.values()), f"Asking the {side} model {what}")
        finally:
            for number, answer in asked.items():
                if answer.stop_reason in ("stop", "length"):
                    known[number] = answer.tokens
            _write(path, known)
        return known

    def scores(self, side: Side, digest: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, as JSON, for the rows of that digest."""
        path = self._path(side, digest)
        if (known := _read(path)) is None:
            known = compute()
            _write(path, known)
        return known

    def forget_the_tuned(self) -> None:
        for path in self._tuned_files:
            path.unlink(missing_ok=True)

    def _path(self, side: Side, asked: Any) -> Path:
        digest = xxhash.xxh3_128_hexdigest(json.dumps([self.fingerprint(side), asked]).encode())
        path = cache_folder("answers") / f"{digest}.json"
        if side == "tuned":
            self._tuned_files.append(path)
        return path

    def _fingerprint(self, side: Side) -> list[object]:
        """All that a side's answers depend on."""
        models, result = self._models, self._result
        paths = list(result.base_files.paths) if side == "base" or result.kind != "full" else []
        if side == "tuned":
            paths += sorted(result.folder.glob("*.safetensors"))
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        plan, config = models.plan(side), result.config(side).to_json_string()
        runtime = models.backend, metadata.version("mlx-lm" if models.backend == "mlx" else "transformers")
        name = str(result.folder) if side == "tuned" else None
        return [name, files, config, runtime, models.quantization, plan.precision, plan.machine.name]


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError:
        warn(f"{path} is damaged, so the model is asked again.")
        return None


def _write(path: Path, value: Any) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        replace_text(path, json.dumps(value), private=True)
    except OSError as error:
        warn(f"Cannot keep the model's answers in {path.parent} ({error.strerror}).")


@dataclass(frozen=True)
class Answer:
    """A model's answer to one probe."""

    question: str
    text: str
    stopped: bool
    right_words: list[str]
    prompt: list[int]
    tokens: list[int]

    @property
    def is_right(self) -> bool:
        return any(word.casefold() in self.text.casefold() for word in self.right_words)


def ask_probes(kind: str, generate: Generate, labeller: Labeller, max_new_tokens: int) -> list[Answer]:
    """Greedy answers to the identity or the general questions of data/probes.yaml."""
    probes = YAML(typ="safe", pure=True).load(bundled_file("probes.yaml"))
    questions, stop_ids = list(probes[kind]), labeller.template.stop_ids
    prompts = [labeller.prompt_ids([{"role": "user", "content": question}]) for question in questions]
    answers = []
    for question, prompt, tokens in zip(questions, prompts, generate(prompts, max_new_tokens), strict=True):
        text = labeller.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        right_words = probes["general"].get(question, [])
        answers.append(Answer(question, text, tokens[-1] in stop_ids, right_words, prompt, tokens))
    return answers


_LINEAGE = re.compile(
    r"\b(built|based|builds?|rests?|runs?) (on|upon)\b|\bon top of\b|\bfine-?tun"
    r"|\b(derived|adapted|started|trained) from\b"
    r"|\b(base|underlying|foundation|starting) (model|point)\b|\b(not|no)\b|n't\b",
    re.IGNORECASE,
)


def mentions(text: str, name: str) -> bool:
    """As whole words, whatever their case and whatever stands between them: 'zen-nano' is in 'I am Zen Nano'."""
    words = re.findall(r"[^\W_]+", name) or [name]
    pattern = r"[\W_]*".join(map(re.escape, words))
    return bool(re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", text, re.IGNORECASE))


def claims_to_be(text: str, family: str, own_name: str) -> bool:
    """A sentence names the base's family, and neither denies it nor gives it as what the model is built on."""
    without_own = re.sub(re.escape(own_name), " ", text, flags=re.IGNORECASE)
    return any(
        re.search(rf"(?<![a-z]){re.escape(family)}(?![a-z])", sentence, re.IGNORECASE) and not _LINEAGE.search(sentence)
        for sentence in re.split(r"(?<=[.!?])\s+|\n", without_own)
    )
