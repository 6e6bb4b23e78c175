"""Times a whole step of learning from rewards, sampling and training, beside TRL's GRPOTrainer.

Both are the real trainers, each in a process of its own, on the same prompts, and every answer runs to its limit.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

from common.cli.flags import positive
from common.planner.hardware import GIB, this_machine
from common.settings.paths import bundled_file

from .arguments import writable_file
from .meters import Meter

_SMOLLM, _TRIES, _RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 16
_CASES = {"long prompts": (1000, 1), "short prompts": (60, 2)}  # tokens of a prompt, and tasks of a step
# How TRL samples, and its sequences in a pass. Each half's best is taken, whichever setting gave it.
_TRL_SETTINGS = (("generate", 1), ("continuous batching", _TRIES))


class Work(NamedTuple):
    base_model: str
    steps: list[list[str]]  # the prompts of each. The first only warms up.
    answer_tokens: int


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Tries differ in it, so that no task is passed over."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]


def time_ours(work: Work, folder: Path) -> dict[str, float]:
    from common.cli import main as zen_trainer
    from common.sampling.tree import TreeSampler
    from common.tasks.agents import Policy
    from common.train.task_batches import TaskBatches

    rows = [{"prompt": [{"role": "user", "content": prompt}]} for step in work.steps for prompt in step]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder, "reward.py").write_text("from benchmarks.rl import reward\n")
    size, meter, sampling, batch = len(work.steps[0]), Meter(this_machine().device), Policy.sampling, TaskBatches.batch
    halves: list[tuple[float, int, int]] = []

    def timed_batch(source: Any, step: int) -> Any:
        sampler = source._sampling._setup.backend.sampler
        assert isinstance(sampler, TreeSampler)
        started, before = time.perf_counter(), sampler.computed_tokens
        made = batch(source, step)
        sequences = [each.input_ids.tolist() for example in made.examples for each in example.sequences]
        halves.append((time.perf_counter() - started, sampler.computed_tokens - before, _distinct(sequences)))
        return made

    flags = ["--base-model", work.base_model, "--quantization", "none", "--lora-rank", _RANK, "--val-split", 0]
    flags += ["--tasks", folder / "rows.jsonl", "--reward", f"{folder}/reward.py:reward", "--tries", _TRIES]
    flags += ["--batch-size", size, "--max-new-tokens", work.answer_tokens, "--output-dir", folder / "run"]
    with (
        mock.patch.object(Policy, "sampling", lambda *given: replace(sampling(*given), stop_ids=[])),
        mock.patch.object(
            TaskBatches, "_tasks_of", lambda own, step: own._prepared.tasks["train"][(step - 1) * size :][:size]
        ),
        mock.patch.object(TaskBatches, "batch", timed_batch),
        (folder / "printed.txt").open("w") as printed,
        redirect_stdout(printed),
    ):
        meter.start()
        if zen_trainer(["train", *map(str, flags), "--report-to", "none"]):
            raise SystemExit(1)
        meter.stop()
    steps = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()][1:]
    seconds, sampled, distinct = zip(*halves[1:], strict=True)
    return {
        "sampling": median(seconds),
        "training": median(step["seconds"] - own for step, own in zip(steps, seconds, strict=True)),
        "peak_gib": meter.peak_bytes / GIB,
        "sampled_over_distinct": sum(sampled) / sum(distinct),
        "trained_over_distinct": sum(step["computed_tokens"] for step in steps) / sum(distinct),
    }


def _distinct(sequences: list[list[int]]) -> int:
    nodes: dict[tuple[int, int], int] = {}
    for sequence in sequences:
        node = -1
        for token in sequence:
            node = nodes.setdefault((node, token), len(nodes))
    return len(nodes)


def time_trl(work: Work, how: str, in_a_pass: int, folder: Path) -> dict[str, float]:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    device, tries = this_machine().device, _TRIES * len(work.steps[0])
    blocks = {"block_size": 32, "num_blocks": tries * 40, "max_batch_tokens": 512}
    arguments = GRPOConfig(
        **{"output_dir": str(folder), "use_cpu": device == "cpu", "bf16": device == "cuda", "shuffle_dataset": False},
        **{"per_device_train_batch_size": in_a_pass, "gradient_accumulation_steps": tries // in_a_pass},
        **{"num_generations": _TRIES, "max_completion_length": work.answer_tokens, "max_steps": len(work.steps)},
        **{"loss_type": "dapo", "scale_rewards": "none", "beta": 0.0, "gradient_checkpointing": False},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        generation_kwargs={"eos_token_id": -1},
        use_transformers_continuous_batching=how != "generate",
        transformers_continuous_batching_config=blocks,
    )
    rows = [{"prompt": [{"role": "user", "content": prompt}]} for step in work.steps for prompt in step]
    marks: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def marked_reward(**given: Any) -> list[float]:
        marks.append(time.perf_counter())
        return reward(**given)

    meter = Meter(device)
    meter.start()
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(
            work.base_model, dtype=torch.bfloat16 if arguments.bf16 else torch.float32
        ),
        marked_reward,
        arguments,
        Dataset.from_list(rows),
        peft_config=LoraConfig(r=_RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    meter.stop()
    begun, sampled, ended = (marks[3 + place :: 3] for place in range(3))
    return {
        "sampling": median(stop - start for start, stop in zip(begun, sampled, strict=True)),
        "training": median(stop - start for start, stop in zip(sampled, ended, strict=True)),
        "peak_gib": meter.peak_bytes / GIB,
    }


def _in_a_process(timing: Any) -> dict[str, float]:
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawning) as process:
        return process.submit(timing, Path(folder)).result()


def prompts_for(base_model: str, tokens: int, tasks: int, steps: int) -> list[list[str]]:
    from transformers import AutoTokenizer

    tokenizer, dice = AutoTokenizer.from_pretrained(base_model), random.Random(0)
    lines = bundled_file("general_prompts.txt").read_text(encoding="utf-8").splitlines()
    template = len(
        tokenizer.apply_chat_template([{"role": "user", "content": ""}], add_generation_prompt=True).input_ids
    )

    def prompt(length: int) -> str:
        words = tokenizer.encode(" ".join(dice.choices(lines, k=length // 4)), add_special_tokens=False)
        return str(tokenizer.decode(words[: max(length - template, 4)]))

    return [[prompt(tokens if step else 40) for _ in range(tasks)] for step in range(steps + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-rl", description=__doc__)
    parser.add_argument("--base-model", default=_SMOLLM)
    parser.add_argument("--answer-tokens", type=positive(int), default=32)
    parser.add_argument("--steps", type=positive(int), default=3, help="each figure is the median of so many")
    parser.add_argument("--json", type=writable_file)
    flags, figures = parser.parse_args(), dict[str, Any]()
    for case, (tokens, tasks) in _CASES.items():
        work = Work(flags.base_model, prompts_for(flags.base_model, tokens, tasks, flags.steps), flags.answer_tokens)
        print(f"{case}: {tasks} x {_TRIES} tries of {work.answer_tokens} tokens, after {tokens:,}", flush=True)
        timings = {f"TRL, {how}, {size} in a pass": partial(time_trl, work, how, size) for how, size in _TRL_SETTINGS}
        found = figures[case] = {}
        for name, timing in {"Zen Trainer": partial(time_ours, work), **timings}.items():
            own = found[name] = _in_a_process(timing)
            halves = f"sampling {own['sampling']:6.1f} s, training {own['training']:6.1f} s"
            print(f"  {name:40}{halves}, peak {own['peak_gib']:.1f} GiB", flush=True)
        ours, *theirs = found.values()
        best = sum(min(each[half] for each in theirs) for half in ("sampling", "training"))
        print(f"  {best / (ours['sampling'] + ours['training']):.2f} times as fast as the best of TRL's halves")
        computed = f"{ours['sampled_over_distinct']:.3f} in sampling, {ours['trained_over_distinct']:.3f} in training"
        print(f"  Tokens computed over distinct tokens: {computed}")
    if flags.json:
        flags.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
