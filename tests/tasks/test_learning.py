"""`train --tasks`: its objective, its runs, and what it refuses."""

import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch

from common.dataset.conversation import Batch
from common.dataset.packing import pack_sequences
from common.sampling import tree
from common.tasks.sandboxes.sandbox import Sandbox
from common.tasks.tries import ModelCall, Try
from common.train.rewards import Grpo, example_of
from common.train.task_batches import TaskBatches
from common.train.torch_backend import TorchBackend

from ..forked_ranks import run_alone, run_ranks
from ..helpers import (
    ROOT,
    column,
    distance,
    numbered_rows,
    read_lines,
    record_of,
    run_python,
    steps_of,
    weights_of,
    write_rows,
)
from ..train.test_objectives import opened
from .making import needs_bubblewrap, write_tasks

REWARDS = """
def low(completion_ids, **_):
    return [-sum(ids) / len(ids) / 640 for ids in completion_ids]

def rare(completion_ids, **_):
    return [ids[0] < 24 for ids in completion_ids]

def by_the_task(prompts, **_):
    return [int(prompt[-2]) % 2 for prompt in prompts]

def by_a_file(completions, completion_ids, **_):
    with open("unit.txt") as file:
        unit = int(file.read())
    with open("asked.txt", "a") as file:
        file.write("." * len(completions))
    return [unit * (len(text) + sum(ids)) for text, ids in zip(completions, completion_ids)]

def fragile(completion_ids, **_):
    return [[1 / (ids[0] % 4), float("nan"), 1.0, 0.0][ids[0] % 4] for ids in completion_ids]
"""


@pytest.fixture
def on_rows(twin, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": f"Say {number}."} for number in range(20)])
    (tmp_path / "rewards.py").write_text(REWARDS)
    model = ("--base-model", twin, "--quantization", "none", "--report-to", "none", "--output-dir", "run")
    return (*model, "--tasks", "rows.jsonl", "--reward", "rewards.py:low", "--max-new-tokens", 4, "--max-steps", 3)


@pytest.fixture
def on_tasks(tosser, tmp_path):
    write_tasks(tmp_path / "tasks", train=6, validation=4)
    model = ("--base-model", tosser, "--quantization", "none", "--report-to", "none", "--output-dir", "run")
    return (*model, "--tasks", "tasks", "--batch-size", 2, "--tries", 4, "--max-new-tokens", 100, "--lr", 5e-4)


def log_probs_of(model, prompt, tokens, temperature=1.0):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1] / temperature
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def gradients_of_a_step(backend, batch, objective):
    gradients = {}

    def keep(*_):
        gradients.update({name: parameter.grad.clone() for name, parameter in backend.engine.trained.items()})

    backend.engine.optimizer.register_step_pre_hook(keep)
    return backend.train_step(batch, objective, 0.0).loss, gradients


def branching_tries(model, temperature):
    """Their second prompts go on, drop the reasoning, are compacted, and tokenize an answer otherwise."""
    dice = random.Random(0)

    def ids(count):
        return dice.choices(range(500), k=count)

    def call(prompt, tokens):
        stale = torch.tensor([dice.choice([0.0, 0.1, -0.2, 9.0]) for _ in tokens])  # the last is masked
        sampled = (log_probs_of(model, prompt, tokens, temperature) + stale).clamp(max=0)
        return ModelCall(prompt, tokens, sampled.tolist())

    prompt, opening, tries = ids(30), ids(2), []
    histories = [lambda a: prompt + a, lambda a: prompt + a[5:], lambda _: prompt[:9], lambda a: prompt + a[:3] + a[4:]]
    for number, (history, reward) in enumerate(zip(histories, (1.0, 0.0, 0.25, 0.0), strict=True)):
        answer = opening + ids(6)
        tries.append(Try("task", number, calls=[call(prompt, answer), call(history(answer) + ids(4), ids(5))]))
        tries[-1].reward = reward
    return [*tries, Try("task", 4, calls=[call(prompt, ids(3))], broken="its sandbox ended")]


@pytest.mark.parametrize(
    ("flags", "temperature"), [({}, 1.0), ({"tile_tokens": 23}, 0.7), ({"use_lora": False}, 0.7)], ids=str
)
def test_the_loss_and_gradients_are_a_plain_implementations_on_tries_that_branch(twin, flags, temperature):
    plain = opened(twin, **flags)
    tries, terms = branching_tries(plain.model, temperature), []
    for attempt in tries[:-1]:
        for prompt, tokens, sampled in attempt.calls:
            now, then = log_probs_of(plain.model, prompt, tokens, temperature).exp(), torch.tensor(sampled).exp()
            terms.append(-(attempt.reward - 1.25 / 4) * now / then * ((now - then).abs() <= 0.3))
    loss = torch.cat(terms).mean()
    loss.backward()
    assert 0 < (torch.cat(terms) == 0).sum() < len(torch.cat(terms)) / 2

    alike = [Try("other", number, calls=tries[number].calls, reward=1.0) for number in range(2)]
    batch = Batch(map(example_of, (tries, alike)), 1)
    found, gradients = gradients_of_a_step(opened(twin, **flags), batch, Grpo(temperature, allowed_gap=9))
    assert found == pytest.approx(loss.item(), rel=1e-4)
    assert distance(gradients, {name: parameter.grad for name, parameter in plain.engine.trained.items()}) < 1e-4
    assert len(pack_sequences(example_of(tries).sequences, sys.maxsize)[0]) < 120


def test_a_try_that_runs_out_gets_half_of_its_reward():
    call = ModelCall([1], [2], [-1.0])
    tries = [Try("task", 0, calls=[call], ending=ending, reward=1.0) for ending in ("finished", "out of turns")]
    assert [float(each.values["advantage"][0]) for each in example_of(tries).sequences] == [0.25, -0.25]


def test_with_matching_settings_they_are_trls(twin, tmp_path):
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    model, tokenizer = AutoModelForCausalLM.from_pretrained(twin), AutoTokenizer.from_pretrained(twin)
    groups, theirs = {}, {}

    def reward(prompts, completion_ids, **_):
        for text, ids in zip(prompts, completion_ids, strict=True):
            prompt = tokenizer.encode(text)
            call = ModelCall(prompt, ids, log_probs_of(model, prompt, ids).tolist())
            groups.setdefault(text, []).append(Try(text, 0, calls=[call], reward=sum(ids) % 7 / 7))
        return [sum(ids) % 7 / 7 for ids in completion_ids]

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            theirs.update({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    options = {"loss_type": "dapo", "scale_rewards": "none", "beta": 0.0, "max_grad_norm": 1e9, "max_steps": 1}
    options |= {"num_generations": 4, "per_device_train_batch_size": 8, "max_completion_length": 20}
    options |= {"generation_kwargs": {"eos_token_id": list(range(560, 640))}, "save_strategy": "no"}
    model.generation_config.eos_token_id = options["generation_kwargs"]["eos_token_id"]
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **options)
    rows = Dataset.from_list([{"prompt": "One"}, {"prompt": "Another one"}])
    loss = (
        GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, callbacks=[Keep()]).train().training_loss
    )

    found, ours = gradients_of_a_step(opened(twin, use_lora=False), Batch(map(example_of, groups.values()), 1), Grpo())
    assert abs(loss) > 1e-3 and found == pytest.approx(loss, rel=1e-4) and distance(ours, theirs) < 1e-4


@needs_bubblewrap
def test_an_agent_learns_from_its_tasks_tests(on_tasks, cli, tmp_path):
    outcome, run = cli("train", *on_tasks, "--max-steps", 8, "--tries", 6).succeeded(), tmp_path / "run"
    steps = steps_of(run)
    assert fmean(step["reward"] for step in steps[:2]) < 0.8 < fmean(step["reward"] for step in steps[-2:])
    assert max(filter(None, column(run, "logprob_gap"))) < 1e-3 and column(run, "eval_greedy_success")[-1] == 1
    assert all(word in outcome.out for word in ("reward", "success", "entropy", "length"))
    page = (run / "report.html").read_text()
    assert "entropy" in page.lower() and "touch a" in page and "<i>Done" not in page
    assert len(read_lines(run / "tries/train/step-00001.jsonl")) == 12


@pytest.mark.parametrize("flags", [("--quantization", "4bit", "--tile-tokens", 16), ("--no-use-lora",)])
def test_held_out_reward_rises_on_rows(flags, on_rows, cli, tmp_path):
    steps = ("--max-steps", 20, "--max-new-tokens", 1, "--batch-size", 1, "--tries", 96, "--lr", 3e-3)
    cli("train", *on_rows, *steps, "--reward", "rewards.py:rare", "--val-split", 0.4, *flags).succeeded()
    before, after = column(tmp_path / "run", "eval_reward")
    assert after > before + 0.2 and max(filter(None, column(tmp_path / "run", "logprob_gap"))) < 1e-3


def test_what_has_no_reward_is_counted_and_a_run_without_a_signal_stops(on_rows, cli, tmp_path):
    outcome = cli("train", *on_rows, "--reward", "rewards.py:fragile").succeeded()
    rows = read_lines(tmp_path / "run/tries/train/step-00001.jsonl")
    rewards, first = [row["reward"] for row in rows if not row["broken"]], steps_of(tmp_path / "run")[0]
    assert first["broken_tries"] == 32 - len(rewards) > 0 and first["reward"] == pytest.approx(fmean(rewards))
    assert f"cut off tries {first['cut_off_tries']}" in outcome.out and "tries broke" in outcome.err
    outcome = cli("train", *on_rows, "--reward", "rewards.py:by_the_task", "--max-steps", 99, "--output-dir", "idle")
    assert outcome.status == 1 and "In 10 steps" in outcome.err and "demonstrations" in outcome.err
    assert [steps_of(tmp_path / "idle")[0][name] for name in ("tasks_without_signal", "computed_tokens")] == [4, 0]


def test_from_goes_on_with_the_same_weights_and_the_next_tasks_and_eval_asks_the_reward_anew(on_rows, cli, tmp_path):
    (tmp_path / "unit.txt").write_text("1")
    flags = (*on_rows, "--max-steps", 1, "--tries", 2, "--reward", "rewards.py:by_a_file")
    cli("train", *flags).succeeded()
    on_tasks_alone = flags[flags.index("--tasks") :]
    cli("train", *on_tasks_alone, "--report-to", "none", "--from", "run", "--output-dir", "next").succeeded()
    assert record_of(tmp_path / "next")["settings"]["quantization"] == "none"
    tried = [read_lines(tmp_path / run / "tries/train/step-00001.jsonl") for run in ("run", "next")]
    assert len({row["task"] for rows in tried for row in rows}) == 8

    asking = ("eval", "next", "--reward", "rewards.py:by_a_file", "--checks", "tasks", "--json")
    before = json.loads(cli(*asking).out)["tasks"]
    (tmp_path / "unit.txt").write_text("-2")
    (tmp_path / "asked.txt").unlink()
    kept = tmp_path / "next/tries" / before["files"]["tuned"]
    write_rows(kept, read_lines(kept)[:5])  # as after an interruption
    outcome = cli(*asking)
    after = json.loads(outcome.out)["tasks"]
    assert "10 of the base model's 10 tries are known" in outcome.err and "5 of the tuned model's" in outcome.err
    assert len((tmp_path / "asked.txt").read_text()) == 20
    assert all(after[side]["reward"] == -2 * before[side]["reward"] < 0 for side in ("base", "tuned"))


def test_eval_leaves_out_the_tasks_that_the_run_or_an_earlier_one_trained_on(on_rows, cli, tmp_path):
    cli("train", *on_rows, "--max-steps", 1, "--tries", 2).succeeded()
    write_rows(tmp_path / "chats.jsonl", numbered_rows(8))
    on_data = ("--from", "run", "--data", "chats.jsonl", "--max-steps", 1, "--report-to", "none")
    cli("train", *on_data, "--output-dir", "next").succeeded()
    assert record_of(tmp_path / "next")["settings"]["quantization"] == "none"
    assert "4bit" not in cli("plan", *on_data[:4]).succeeded().out
    assert cli("check-data", *on_data[:4], "--json").figures["conversations"] == 8

    asking = ("--reward", "rewards.py:low", "--tries", 1, "--max-new-tokens", 2, "--json")
    held_out = {row["task"] for row in read_lines(tmp_path / "run/tries/validation/step-00000.jsonl")}
    for run in ("run", "next"):
        found = json.loads(cli("eval", run, "--tasks", "rows.jsonl", *asking).out)
        assert {task["name"] for task in found["tasks"]["by_task"]} == held_out and len(held_out) == 2
        assert found["tasks"]["files"]["tuned"].startswith("validation/")
        assert "Left out 18 tasks that the run had for training." in found["notes"]
        assert "had all of these" not in found["verdict"]
    seen = read_lines(tmp_path / "run/tries/train/step-00001.jsonl")[0]["messages"][0]["content"]
    write_rows(tmp_path / "seen.jsonl", [{"prompt": seen, "id": 7}])
    assert "had all of these" in json.loads(cli("eval", "run", "--tasks", "seen.jsonl", *asking).out)["verdict"]


def test_a_sampler_that_has_drifted_stops_the_run(on_rows, cli, monkeypatch):
    draw = tree.draw
    monkeypatch.setattr(tree, "draw", lambda logits, answers: draw(1.2 * logits, answers))
    outcome = cli("train", *on_rows)
    assert outcome.status == 1 and "At step 1 the sampler's log-probabilities" in outcome.err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--backend", "mlx"), "mlx"),
        (("--gpus", 2, "--sharding", "fsdp"), "--sharding fsdp"),
        (("--lora-dropout", 0.1), "--lora-dropout"),
        (("--tries", 1), "--tries"),
        (("--data", "rows.jsonl"), "--data"),
        (("--agent", "codex"), "--agent"),
        (("--agent", "codex", "--agent-folder", "/"), "would show the agent your home"),
        (("--reward", "rewards.py:absent"), "no function absent"),
        (("--sampler-url", "http://user:key@127.0.0.1:1"), "VLLM_API_KEY"),
    ],
)
def test_what_cannot_be_done_is_refused_before_anything_loads(flags, named, on_rows, cli):
    cli("train", *on_rows, *flags).refused(named)


def test_two_ranks_equal_one(on_rows, cli, tmp_path):
    cli("train", *on_rows, "--output-dir", "alone").succeeded()
    assert run_ranks(*on_rows, "--batch-size", 2, "--sharding", "ddp") == [0, 0]
    assert column(tmp_path / "run", "reward") == column(tmp_path / "alone", "reward")
    assert distance(weights_of(tmp_path / "run"), weights_of(tmp_path / "alone")) < 1e-4


def kill_in(owner, name, step):
    """At the first call of that method once the step has begun."""
    method, batch = getattr(owner, name), TaskBatches.batch

    def begun(source, number):
        if number == step:
            setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        return batch(source, number)

    assert callable(method)
    TaskBatches.batch = begun


@needs_bubblewrap
@pytest.mark.integration
def test_five_kills_change_nothing(on_tasks, tmp_path):
    flags = (*on_tasks, "--max-steps", 5, "--save-steps", 2, "--eval-steps", 5, "--lr", 1e-3)
    assert run_alone(*flags, "--output-dir", "whole") == 0
    sampling, tests, update = (tree.TreeSampler, "_draw"), (Sandbox, "must_run"), (TorchBackend, "train_step")
    for place, step in ((sampling, 2), (update, 3), (tests, 4), (update, 4), (sampling, 5)):
        assert run_alone(*flags, before=partial(kill_in, *place, step)) == -signal.SIGKILL
    assert run_alone(*flags) == 0
    assert column(tmp_path / "run", "reward") == column(tmp_path / "whole", "reward")
    assert distance(weights_of(tmp_path / "run"), weights_of(tmp_path / "whole")) == 0


@pytest.mark.integration
def test_a_script_loads_nothing_of_tasks_or_serving_without_tasks(rows_file, twin, tmp_path):
    flags = [
        "train_4b.py",
        "--base-model",
        twin,
        "--data",
        rows_file,
        "--max-steps",
        1,
        "--output-dir",
        tmp_path / "run",
    ]
    program = (
        f"import atexit, runpy, sys; sys.argv = {list(map(str, flags))}\n"
        "atexit.register(lambda: print('LOADED', *sys.modules))\n"
        f"runpy.run_path({str(Path(ROOT, 'scripts/train_4b.py'))!r}, run_name='__main__')"
    )
    ended = run_python("-c", program)
    loaded = ended.stdout.rpartition("LOADED")[2].split()
    assert ended.returncode == 0 and "common.train.loop" in loaded
    assert not [name for name in loaded if name.startswith(("common.tasks", "common.serving", "fastapi"))]
