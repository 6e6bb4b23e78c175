"""Times optimizer steps of the product beside TRL's SFTTrainer: the same token ids, labels and first adapter.

LoRA of rank 16 on all linear layers, dropout 0, 16 sequences a step. It fails if their losses or gradients disagree.
"""

import argparse
import json
import logging
import math
import random
import statistics
import sys
import tempfile
from importlib import resources
from pathlib import Path
from typing import Any

import transformers

from common import hub
from common.config import Settings
from common.dataset.conversation import TokenSequence
from common.dataset.corpus import Corpus
from common.dataset.labels import Labeller
from common.dataset.packing import pack_sequences
from common.dataset.training_data import TrainingData
from common.errors import UserError
from common.recipes import resolve

from .contenders import TRL_DEFAULT, TRL_SETTINGS, StepResult, Steps, run_product, run_trl
from .workloads import WORKLOADS

PRODUCT = "Zen Trainer"
_AGREEMENT = {"fp32": 1e-3, "bf16": 5e-2}
_RECIPE = {
    "lora_rank": 16,
    "lora_dropout": 0.0,
    "batch_size": 4,
    "grad_accum": 4,
    "optim": "adamw_torch",
    "schedule": "constant",
    "warmup_ratio": 0.0,
    "val_split": 0.0,
    "train_control_tokens": False,
}


def prepare(path: str, arguments: argparse.Namespace) -> tuple[Settings, TrainingData]:
    flags = {"data": [path], "base_model": arguments.base_model, "precision": arguments.precision}
    settings = resolve(_RECIPE, flags | {"chat_template": arguments.chat_template})
    corpus = Corpus(settings, mixed_identities_allowed=True)  # only the rows' shape matters here
    config = hub.load_config(settings.base_model, False)
    try:
        return settings, TrainingData(corpus, Labeller.for_run(settings, config), settings)
    except UserError as error:
        if arguments.chat_template or "would drop its tool" not in str(error):
            raise
    print("The model's template ignores tools, so these rows are rendered with Qwen3-2507's.")
    template = resources.files("trl") / "chat_templates" / "qwen3_instruct_2507.jinja"
    settings = resolve(_RECIPE, flags | {"chat_template": str(template)})
    return settings, TrainingData(corpus, Labeller.for_run(settings, config), settings)


def draw_steps(data: TrainingData, size: int, count: int) -> Steps:
    """A short warm-up step, then `count` timed ones. TRL counts sequences, so each step has `size` of them."""
    sequences: list[TokenSequence] = []
    step = 0
    while len(sequences) < size * count:
        step += 1
        sequences += data.step(step, size)
    ends = [sequence.input_ids[-12:].tolist() for sequence in sequences[:size]]
    warm_up = [TokenSequence.of(ids, [False] + [True] * (len(ids) - 1)) for ids in ends]
    return [warm_up, *(sequences[start : start + size] for start in range(0, size * count, size))]


def compare(name: str, path: str, arguments: argparse.Namespace) -> dict[str, Any]:
    print(f"\n{name}")
    settings, data = prepare(path, arguments)
    steps = draw_steps(data, settings.global_batch, arguments.steps)
    tokens = statistics.mean(sum(map(len, step)) for step in steps[1:])
    distinct = statistics.mean(sum(map(len, pack_sequences(step, sys.maxsize))) for step in steps[1:])
    print(f"  {tokens:,.0f} tokens a step, {distinct:,.0f} of them distinct")

    seconds: dict[str, float] = {}
    run_product(settings, data, steps[1:2])  # or the first contender alone would pay for growing the heap
    ours = run_product(settings, data, steps)
    for contender in (PRODUCT, *TRL_SETTINGS):
        results = ours if contender == PRODUCT else run_trl(settings, data, steps, TRL_SETTINGS[contender])
        seconds[contender] = statistics.mean(result.seconds for result in results[1:])
        last = results[-1]
        print(f"  {contender:36}{seconds[contender]:7.2f} s a step   loss {last.loss:.4f}   norm {last.grad_norm:.4f}")
        check_agreement(contender, ours, results, _AGREEMENT[arguments.precision])
    best = min(TRL_SETTINGS, key=seconds.__getitem__)
    against = {"best": seconds[best] / seconds[PRODUCT], "default": seconds[TRL_DEFAULT] / seconds[PRODUCT]}
    print(f"  {against['best']:.2f} times as fast as the best ({best}), {against['default']:.2f} times the default")
    return {"workload": name, "tokens": tokens, "distinct": distinct, "seconds": seconds, "speed_against": against}


def check_agreement(contender: str, ours: list[StepResult], theirs: list[StepResult], tolerance: float) -> None:
    for our, their in zip(ours, theirs, strict=True):
        pairs = ((our.loss, their.loss), (our.grad_norm, their.grad_norm))
        if not all(math.isclose(first, second, rel_tol=tolerance) for first, second in pairs):
            sys.exit(f"{contender} did other work than the product, so their times do not compare: {their} and {our}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--data", action="append", help="your own rows, in place of the three workloads; repeatable")
    parser.add_argument("--base-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template")
    parser.add_argument("--precision", choices=list(_AGREEMENT), default="fp32")
    parser.add_argument("--steps", type=int, default=2, help="timed steps for each contender")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be 1 or more")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("trl").setLevel(logging.ERROR)

    with tempfile.TemporaryDirectory() as folder:
        files = {path: path for path in arguments.data or ()}
        for name, make_rows in () if files else WORKLOADS.items():
            files[name] = f"{folder}/{name}.jsonl"
            Path(files[name]).write_text("".join(json.dumps(row) + "\n" for row in make_rows(random.Random(0))))
        try:
            figures = [compare(name, path, arguments) for name, path in files.items()]
        except UserError as error:
            parser.exit(2, f"Error: {error}\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
