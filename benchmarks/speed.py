"""Times optimizer steps of the product beside TRL's trainer, and Unsloth on a GPU, taking turns step by step.

They get the same token ids, labels and first adapter: LoRA of rank 16 on all linear layers, dropout 0, 16 sequences a
step. It fails if their losses or gradient norms disagree.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from statistics import mean, median
from typing import Any

from common.cli.flags import positive
from common.console import warn
from common.dataset.chat.labels import Labeller
from common.dataset.conversation import TokenSequence, supervised_tokens
from common.dataset.packing import pack_sequences
from common.dataset.read.corpus import Corpus
from common.dataset.training_data import Batches, TrainingData
from common.errors import UserError
from common.families import hub
from common.modeling.twins import twin_config
from common.modeling.twins.writing import write_twin
from common.planner.hardware import GIB, is_installed
from common.planner.plan import Plan
from common.settings.recipes import resolve
from common.settings.schema import Settings
from common.train.data import following_the_data

from .arguments import writable_file
from .contenders import CHECKPOINTED, PRODUCT, UNSLOTH, Contender, Steps, plan_here, trl_settings
from .meters import StepResult, matmul_rate, needed_operations, pairs_of
from .stepping import RECIPE
from .workloads import WORKLOADS

_AGREEMENT = {"fp32": 1e-3, "bf16": 5e-2}
_BEATEN_AT = 1.1  # times the first step of TRL's fastest setting
_STEPS_TO_FIND_THE_BEST = 3
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prepare(flags: dict[str, Any]) -> tuple[Settings, TrainingData]:
    settings = resolve(RECIPE, flags)
    corpus = Corpus(settings, mixed_identities_allowed=True)  # only the rows' shape matters here
    config = hub.load_config(settings.base_model, False)
    try:
        settings = following_the_data(settings, corpus, config).replace(objective=corpus.objective)
        return settings, TrainingData(corpus, Labeller.for_run(settings, config), settings)
    except UserError as error:
        if settings.chat_template or "would drop its tool" not in str(error):
            raise
    print("The model's template ignores tools, so these rows are rendered with Qwen3-2507's.")
    return prepare(flags | {"chat_template": str(resources.files("trl") / "chat_templates/qwen3_instruct_2507.jinja")})


def draw_steps(data: TrainingData, settings: Settings, count: int) -> Steps:
    """A short warm-up step, then `count` timed ones. TRL counts sequences, so each step has `size` of them."""
    sequences: list[TokenSequence] = []
    batches, size, step = Batches(data, settings), settings.global_batch, 0
    while len(sequences) < size * count:
        step += 1
        sequences += batches.batch(step).sequences
    ends = [sequence.input_ids[-4:].tolist() for sequence in sequences[:size]]
    if data.corpus.objective == "dpo":  # both sides need one prompt
        ends = [[0, *ids] for ids in ends]
    warm_up = [TokenSequence.of(ids, [False] + [True] * (len(ids) - 1)) for ids in ends]
    steps = [sequences[start : start + size] for start in range(0, size * count, size)]
    if repeated := sum(size - len({tuple(sequence.input_ids) for sequence in step}) for step in steps):
        warn(f"{repeated} of {size * count} sequences repeat one of their step, which inflates our lead. Add rows.")
    return [warm_up, *steps]


def race(plans: dict[str, Plan], steps: Steps, every_step: bool) -> dict[str, list[StepResult]]:
    """Each one's results, the warm-up's first. TRL's settings drop out as they fall behind."""
    with ExitStack() as stack:
        trls = trl_settings(next(iter(plans.values())))
        everyone = [Contender(name, plan, steps) for name, plan in plans.items()]
        for contender in everyone:
            stack.callback(contender.close)
        for contender in everyone:
            contender.step()  # after this, all have loaded and are idle
        going = list(everyone)
        for number in range(1, len(steps)):
            for contender in list(going) if number % 2 else going[::-1]:
                contender.step()
                firsts = [each.results[1].seconds for each in everyone if each.name in trls and each.results[1:]]
                for each in [each for each in going if each.results[1:] and not every_step]:
                    is_beaten = each.name in trls and each.results[1].seconds > _BEATEN_AT * min(firsts)
                    if is_beaten or each.name == CHECKPOINTED:
                        going.remove(each)
                        each.close()
            if number == _STEPS_TO_FIND_THE_BEST and not every_step:
                rivals = [each for each in going if each.name in trls]
                for each in sorted(rivals, key=lambda each: sum(step.seconds for step in each.results[1:]))[1:]:
                    going.remove(each)
                    each.close()
        return {contender.name: contender.results for contender in everyone}


def compare(name: str, flags: dict[str, Any], arguments: argparse.Namespace) -> dict[str, Any]:
    print(f"\n{name}", flush=True)
    settings, data = prepare(flags)
    steps, plan = draw_steps(data, settings, arguments.steps), plan_here(settings, data.longest)
    plans = {
        PRODUCT: plan,
        CHECKPOINTED: plan_here(settings.replace(gradient_checkpointing=True), data.longest),
    }
    for rival, own in trl_settings(plan).items():
        if arguments.no_padding_free and own.get("padding_free"):
            print(f"  {rival} is left out, as asked.")
        else:
            plans[rival] = plan
    has_unsloth = plan.machine.device == "cuda" and settings.objective == "sft"
    if has_unsloth and is_installed("unsloth"):
        plans[UNSLOTH] = plan
    elif has_unsloth:
        print("  Unsloth is left out, since it is not installed (make setup-unsloth).")
    rate = matmul_rate(plan.machine.device, plan.precision)
    results: dict[str, list[StepResult]] = {}
    for group in [{name: own} for name, own in plans.items()] if arguments.one_at_a_time else [plans]:
        results |= race(group, steps, arguments.every_step)
    rate = max(rate, matmul_rate(plan.machine.device, plan.precision))
    return summarize(name, plan, steps[1:], results, rate)


def summarize(name: str, plan: Plan, steps: Steps, results: dict[str, list[StepResult]], rate: float) -> dict[str, Any]:
    tokens, packs = [sum(map(len, step)) for step in steps], [pack_sequences(step, sys.maxsize)[0] for step in steps]
    work = {False: [(sum(map(len, step)), supervised_tokens(step), pairs_of(map(len, step))) for step in steps]}
    work[True] = [(len(pack), len(pack.label_nodes), int(pack.positions.sum()) + len(pack)) for pack in packs]
    distinct = mean(map(len, packs))
    sharing = (
        f"{mean(tokens):,.0f} tokens a step, {mean(tokens) / distinct:.2f} times the {distinct:,.0f} distinct ones"
    )
    print(f"  {sharing}; matmul at {rate / 1e9:,.0f} GFLOPS")
    print(f"  {'':36}steps  s a step (range)       tokens/s  matmul  first step: GiB    loss     norm")
    figures: dict[str, Any] = {}
    for contender, (_, *own) in results.items():
        check_agreement(contender, results[PRODUCT], results[contender], _AGREEMENT[plan.precision])
        times, first = [result.seconds for result in own], own[0]
        operations = [
            needed_operations(plan.architecture, *each) for each in work[contender in (PRODUCT, CHECKPOINTED)]
        ]
        found = figures[contender] = {
            "steps": [result._asdict() for result in own],
            "seconds": median(times),
            "tokens_per_second": median(count / time for count, time in zip(tokens, times, strict=False)),
            "share_of_matmul_rate": median(done / time / rate for done, time in zip(operations, times, strict=False)),
            "times_our_step": [time / ours.seconds for time, ours in zip(times, results[PRODUCT][1:], strict=False)],
        }
        spread = f"{found['seconds']:.2f} ({min(times):.2f} to {max(times):.2f})"
        print(
            f"  {contender:36}{len(own):5}  {spread:23}{found['tokens_per_second']:8,.0f}"
            f"{found['share_of_matmul_rate']:8.0%}{first.peak_bytes / GIB:17.2f}{first.loss:8.4f}{first.grad_norm:9.4f}"
        )
    against = {contender: median(found["times_our_step"]) for contender, found in figures.items()}
    *_, default = trls = [each for each in trl_settings(plan) if each in results]
    best = min((each for each in trls if len(results[each]) > len(steps)), key=against.__getitem__)
    ratios, memory = (
        figures[best]["times_our_step"],
        results[CHECKPOINTED][1].peak_bytes / results[default][1].peak_bytes,
    )
    print(
        f"  {against[best]:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times as fast as TRL's best ({best}), and "
        f"{against[default]:.2f} times its default. With checkpointing in both, {memory:.2f} times its memory.",
        flush=True,
    )
    return {
        **{"workload": name, "tokens": mean(tokens), "distinct": distinct, "matmul_rate": rate, "contenders": figures},
        **{"base_model": plan.settings.base_model, "precision": plan.precision, "device": plan.machine.name},
        "seconds": {contender: found["seconds"] for contender, found in figures.items()},
        "speed_against": {"best": against[best], "default": against[default]},
        "checkpointed_memory_against_trl": memory,
    }


def check_agreement(contender: str, ours: list[StepResult], theirs: list[StepResult], tolerance: float) -> None:
    for our, their in zip(ours, theirs, strict=False):
        pairs = ((our.loss, their.loss), (our.grad_norm, their.grad_norm))
        if not all(math.isclose(first, second, rel_tol=tolerance) for first, second in pairs):
            sys.exit(f"{contender} did other work than the product, so their times do not compare: {their} and {our}")


def workload_flags(name: str, folder: Path) -> dict[str, Any]:
    workload, path = WORKLOADS[name], folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in workload.rows(random.Random(0))))
    flags = {"data": [str(path)], **workload.flags}
    if workload.twin:
        key, sizes = workload.twin
        write_twin(key, twin_config(key, **sizes), folder / name)
        flags["base_model"] = str(folder / name)
    return flags


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--data", action="append", help="your own rows, in place of the workloads; repeatable")
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS), help="only this one; repeatable")
    parser.add_argument("--base-model", help=f"in place of {_SMOLLM}, and of a workload's twin")
    parser.add_argument("--chat-template")
    parser.add_argument("--quantization", choices=["none", "4bit"])
    parser.add_argument("--kernels", choices=["stock", "fused", "compiled"], help="the product's")
    parser.add_argument("--precision", choices=list(_AGREEMENT), default="fp32")
    parser.add_argument("--steps", type=positive(int), default=10, help="timed steps (10)")
    parser.add_argument("--every-step", action="store_true", help="do not stop the settings that fall behind")
    parser.add_argument("--one-at-a-time", action="store_true", help="if memory cannot hold all contenders at once")
    parser.add_argument("--no-padding-free", action="store_true", help="leave it out: on long rows its mask is huge")
    parser.add_argument("--json", type=writable_file, help="also write the figures to this file")
    arguments = parser.parse_args()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    names = ("base_model", "chat_template", "quantization", "kernels", "precision")
    given = {name: value for name in names if (value := getattr(arguments, name))}

    with tempfile.TemporaryDirectory() as folder:
        cases = {path: {"data": [path]} for path in arguments.data or ()}
        cases |= {
            name: workload_flags(name, Path(folder)) for name in arguments.workload or (() if cases else WORKLOADS)
        }
        usual = {"base_model": _SMOLLM, "output_dir": f"{folder}/output"}
        try:
            figures = [compare(name, usual | flags | given, arguments) for name, flags in cases.items()]
        except UserError as error:
            parser.exit(2, f"Error: {error}\n")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
