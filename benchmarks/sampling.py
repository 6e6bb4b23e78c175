"""Times the embedded sampler beside transformers' `generate`, its continuous batching, and llama.cpp's server.

All get the same token ids and weights, with LoRA of rank 16, and take turns. It fails if their greedy answers differ.
"""

import argparse
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig, logging

from common.cli import main as zen_trainer
from common.cli.flags import positive
from common.console import stdout, warn
from common.deploy.engines import server_of
from common.errors import UserError
from common.inference.loading import LoadedModels, LoadOptions
from common.inference.result import Result
from common.sampling.drafts import Drafts
from common.sampling.sampler import Answer, Sampler, Sampling
from common.sampling.tree import TreeSampler
from common.settings.paths import bundled_file

from .arguments import writable_file

Contender = Callable[[list[int], int, Sampling], list[list[int]]]  # so many answers to a prompt
PRODUCT, LLAMA_CPP = "Zen Trainer", "llama.cpp"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TURN_TOKENS, _AT_ONCE = 32, 8


def by_a_sampler(sampler: Sampler) -> Contender:
    def run(prompt: list[int], count: int, how: Sampling) -> list[list[int]]:
        _forget_drafts(sampler)
        return [answer.tokens for answer in sampler.sample([prompt] * count, how)]

    return run


def _forget_drafts(sampler: Sampler) -> None:
    """These prompts are made of the same lines, so an earlier answer would give the next away."""
    if isinstance(sampler, TreeSampler):
        sampler.drafts = Drafts()


def by_generate(model: Any) -> Contender:
    def run(prompt: list[int], count: int, how: Sampling) -> list[list[int]]:
        ids = torch.tensor([prompt] * count, device=model.device)
        found = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), generation_config=_config(how))
        return found[:, len(prompt) :].tolist()

    return run


def by_continuous_batching(model: Any) -> Contender:
    def run(prompt: list[int], count: int, how: Sampling) -> list[list[int]]:
        config = _config(how)
        config.num_return_sequences = count  # which forks one prompt's cache
        blocks = count * ((len(prompt) + how.max_new_tokens) // 32 + 2)
        sizes = ContinuousBatchingConfig(block_size=32, num_blocks=blocks, max_batch_tokens=512)
        with model.get_base_model().continuous_batching_context_manager(
            generation_config=config, continuous_batching_config=sizes, warmup=False, block=True, timeout=5
        ) as manager:
            manager.add_requests(inputs=[prompt], max_new_tokens=how.max_new_tokens)
            return [manager.get_result(timeout=600).generated_tokens for _ in range(count)]

    return run


def _config(how: Sampling) -> GenerationConfig:
    drawing = {"do_sample": True, "top_k": 0} if how.temperature else {"do_sample": False}
    return GenerationConfig(max_new_tokens=how.max_new_tokens, eos_token_id=-1, pad_token_id=0, **drawing)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    outcome = work()
    return time.perf_counter() - started, outcome


def time_answers(contenders: dict[str, Contender], prompts: list[list[int]], tokens: int) -> dict[str, Any]:
    """Each prompt is new to every contender, so that no cache has it."""
    seconds: dict[int, dict[str, list[float]]] = {count: {name: [] for name in contenders} for count in (1, _AT_ONCE)}
    for run in contenders.values():
        run(prompts[0][:16], 1, Sampling([], 2))
    for number, prompt in enumerate(prompts):
        count, answers = (1, _AT_ONCE)[number % 2], {}
        how = Sampling([], tokens, temperature=0.0 if count == 1 else 1.0)
        for name, run in contenders.items():
            taken, answers[name] = timed(lambda: run(prompt, count, how))  # noqa: B023 - it is called at once
            seconds[count][name].append(taken)
            if name != LLAMA_CPP and list(map(len, answers[name])) != [tokens] * count:
                raise SystemExit(f"{name} did not give {count} answers of {tokens} tokens.")
            if name != LLAMA_CPP and count == 1 and answers[name] != answers[PRODUCT]:
                raise SystemExit(f"The greedy answer of {name} differs from ours.")
    return {f"{count} answers": {name: median(each) for name, each in own.items()} for count, own in seconds.items()}


def time_turns(sampler: Sampler, texts: Callable[[int], list[int]], length: int, tokens: int) -> dict[str, float]:
    """A conversation's first turn, its next, and then eight different next turns at once."""

    def turns(prompts: list[list[int]]) -> tuple[float, float, list[int]]:
        _forget_drafts(sampler)
        started, times = time.perf_counter(), list[float]()
        answers = [Answer(each, Sampling([], tokens), lambda _: times.append(time.perf_counter())) for each in prompts]
        sampler.complete(answers)
        return times[0] - started, times[-1] - started, answers[0].prompt + answers[0].tokens

    first_token, _, history = turns([texts(length)])
    next_first_token, one, _ = turns([history + texts(_TURN_TOKENS)])
    _, eight, _ = turns([history + texts(_TURN_TOKENS) for _ in range(_AT_ONCE)])
    return {"first turn's first token": first_token, "next turn's": next_first_token, "one": one, "eight": eight}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-sampling", description=__doc__)
    parser.add_argument("--base-model", default=_SMOLLM)
    parser.add_argument("--prompt-tokens", type=positive(int), default=1000, help="twice as many in a conversation")
    parser.add_argument("--answer-tokens", type=positive(int), default=64)
    parser.add_argument("--rounds", type=positive(int), default=3, help="each figure is the median of so many")
    parser.add_argument("--json", type=writable_file)
    flags = parser.parse_args()
    logging.set_verbosity_error()
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        run = Path(scratch, "run")
        training = ["--base-model", flags.base_model, "--data", str(bundled_file("instruct_training.jsonl"))]
        training += ["--quantization", "none", "--max-steps", "1", "--report-to", "none", "--output-dir", str(run)]
        with stdout.capture():
            if zen_trainer(["train", *training, "--identity", "Zen", "--batch-size", "1", "--grad-accum", "1"]):
                raise SystemExit(1)
        result = Result(run)
        backend = LoadedModels(result, LoadOptions())["tuned"]
        device, dtype = next((each.device, each.dtype) for each in backend.model.parameters())
        stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(flags.base_model, dtype=dtype), run)
        contenders = {PRODUCT: by_a_sampler(backend.sampler), "generate": by_generate(stock.to(device))}
        contenders["continuous batching"] = by_continuous_batching(stock)
        try:
            room = _AT_ONCE * (flags.prompt_tokens + flags.answer_tokens + 256)  # its slots share no prompt
            words = ["--parallel", str(_AT_ONCE), "-kvu", "--ctx-size", str(room)]
            llama_cpp, _ = stack.enter_context(server_of("llama.cpp", result, None, words))
            contenders[LLAMA_CPP] = by_a_sampler(llama_cpp)
        except UserError as error:
            warn(f"llama.cpp is left out. {error}")

        lines, dice = bundled_file("general_prompts.txt").read_text(encoding="utf-8").splitlines(), random.Random(0)

        def texts(length: int) -> list[int]:
            return result.labeller.text_ids(" ".join(dice.choices(lines, k=length)))[1 : length + 1]

        prompts = [texts(flags.prompt_tokens) for _ in range(2 * flags.rounds)]
        figures = time_answers(contenders, prompts, flags.answer_tokens)
        turns = [time_turns(backend.sampler, texts, 2 * flags.prompt_tokens, flags.answer_tokens) for _ in prompts[::2]]
        figures["turns"] = {name: median(each[name] for each in turns) for name in turns[0]}
    report(figures)
    if flags.json:
        flags.json.write_text(json.dumps(figures, indent=2) + "\n")


def report(figures: dict[str, Any]) -> None:
    *answers, turns = figures.values()
    for case, seconds in zip(("One answer", "Eight answers"), answers, strict=True):
        best = min(seconds["generate"], seconds["continuous batching"])
        print(f"{case}: " + ", ".join(f"{name} {taken:.2f} s" for name, taken in seconds.items()))
        print(f"  {best / seconds[PRODUCT]:.2f} times as fast as transformers' best")
    first, later, one, eight = turns.values()
    print(
        f"A first token: {first:.2f} s in the first turn, {later:.2f} s in the next: {first / later:.1f} times sooner"
    )
    print(f"Next turns: one {one:.2f} s, eight at once {eight:.2f} s: {eight / one:.2f} times as long")


if __name__ == "__main__":
    main()
