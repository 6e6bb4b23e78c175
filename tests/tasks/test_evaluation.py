"""`eval --tasks`, and training on its good tries."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from common.evaluation.tasks import TaskTrial, difference
from common.tasks.running import Runner

from ..helpers import read_lines, record_of
from .making import needs_bubblewrap, write_task, write_tasks

ONE_QUESTION = """
import json, os, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Go."}], "max_tokens": 1}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers))
"""


@needs_bubblewrap
def test_base_and_tuned_try_the_tasks_and_the_good_tries_are_data(tosser, train, cli, tmp_path, monkeypatch):
    write_tasks(tmp_path / "tasks", train=3)
    write_task(tmp_path / "tasks/train/<b>broken", test="echo '<script>'")
    on_the_tosser = ("--base-model", tosser, "--val-split", 0, "--report-to", "none", "--batch-size", 1)
    train(*on_the_tosser, "--data", tosser.parent / "rows.jsonl", "--max-steps", 1, "--lr", 1e-6).succeeded()
    command = ("--tasks", "tasks", "--checks", "tasks", "--tries", 6, "--max-new-tokens", 100, "--json")

    real = Runner.run

    def interrupted(runner, model, jobs, take):
        real(runner, model, jobs[-5:], take)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", interrupted)
        assert cli("eval", "run", *command).status
    outcome = cli("eval", "run", *command)
    first = json.loads(outcome.out)["tasks"]
    assert "5 of the base model's 28 tries are known" in outcome.err
    for side in (first["base"], first["tuned"]):
        assert (side["tries"], side["greedy_tries"], side["broken"]) == (18, 3, 7)
        assert 2 < side["solved"] < 16 and side["reward"] == side["solved"] / 18
    low, high = first["difference"]["interval"]
    assert low < 0 < high and first["difference"]["tasks"] == 3
    page = (tmp_path / "run/report.html").read_text()
    assert "touch a" in page and "&lt;i&gt;Done" in page and "&lt;b&gt;broken" in page
    assert not any(text in page for text in ("<i>Done", "train/<b>", "(<script>)"))
    rows = [row for path in (tmp_path / "run/tries").rglob("*.jsonl") for row in read_lines(path)]
    assert len(rows) == 56 and all(len(call["ids"]) == len(call["log_probs"]) for call in rows[0]["calls"])

    good = ("--data", "run/tries", "--where", "reward=1", "--lr", 1e-2, "--max-steps", 6, "--grad-accum", 1)
    train(*on_the_tosser, *good, "--output-dir", "better").succeeded()
    assert record_of(tmp_path / "better")["data"]["train"]
    assert len(json.loads((tmp_path / "better/trained_tasks.json").read_text())["trained"]) == 3  # not the broken one
    write_tasks(tmp_path / "more", train=4)
    (tmp_path / "more/train/task-0/tests/test.sh").write_text("echo 1 > /logs/verifier/reward.txt")
    rest = json.loads(cli("eval", "better", "--tasks", "more", *command[2:]).out)
    assert "Left out 3 tasks that the run had for training." in rest["notes"]
    assert [task["name"] for task in rest["tasks"]["by_task"]] == ["train/task-3"]
    assert rest["tasks"]["files"]["tuned"].startswith("train/")

    (tmp_path / "better/trained_tasks.json").unlink()
    outcome = cli("eval", "better", *command)
    second = json.loads(outcome.out)["tasks"]
    assert "21 of the base model's 28 tries are known" in outcome.err and second["base"] == first["base"]
    assert second["tuned"]["solved"] > first["base"]["solved"]


@pytest.fixture
def judged(tosser, train, cli):
    """`eval --json` of a run that tosses as its base does."""
    flags = ("--base-model", tosser, "--val-split", 0, "--report-to", "none", "--max-steps", 1, "--lr", 1e-6)
    train(*flags, "--data", tosser.parent / "rows.jsonl").succeeded()
    return lambda *flags: json.loads(cli("eval", "run", "--max-new-tokens", 100, "--json", *flags).out)


@needs_bubblewrap
def test_tries_of_a_test_or_an_agent_that_has_changed_are_replaced(judged, tmp_path):
    task = write_task(tmp_path / "tasks/test/one", test="echo 1 > /logs/verifier/reward.txt")
    assert judged("--tasks", task, "--tries", 1)["tasks"]["tuned"]["solved"] == 1
    write_task(task, test="echo 0 > /logs/verifier/reward.txt")
    assert judged("--tasks", task, "--tries", 1)["tasks"]["tuned"]["solved"] == 0
    kept = [row["reward"] for path in (tmp_path / "run/tries/validation").iterdir() for row in read_lines(path)]
    assert kept == [0] * 4 and not (tmp_path / "run/tries/train").exists()

    write_task(task)
    with tempfile.TemporaryDirectory() as folder:  # `nobody` cannot enter pytest's
        Path(folder).chmod(0o755)
        flags = ("--tasks", task, "--tries", 1, "--agent", f"python3 {folder}/agent.py", "--agent-folder", folder)
        for name, solved in (("a", 1), ("b", 0)):
            Path(folder, "agent.py").write_text(f"{ONE_QUESTION}open('{name}', 'w')")
            assert judged(*flags)["tasks"]["tuned"]["solved"] == solved


@needs_bubblewrap
def test_a_side_with_many_broken_tries_decides_nothing(judged, tmp_path):
    write_task(tmp_path / "task", test="set -e; [ -f a ]; echo 1 > /logs/verifier/reward.txt")
    found = judged("--tasks", "task", "--tries", 12)
    assert found["tasks"]["base"]["reward"] == 1 and not found["passed"]
    assert "tries broke, too many to judge by. check-tasks" in found["checks"][0]["advice"]


def test_both_means_are_of_the_tasks_at_which_both_sides_have_a_reward():
    def row(task, reward):
        return {"task": task, "reward": reward, "greedy": False, "broken": reward is None}

    trial = SimpleNamespace(rows={"base": [row("easy", 1.0), row("hard", None)]})
    trial.rows["tuned"] = [row("easy", 1.0), row("hard", 0.0)]
    assert TaskTrial.mean_rewards(trial) == {"base": 1, "tuned": 1}


def test_the_interval_covers_the_truth_with_tasks_as_its_sample():
    dice, covered = np.random.default_rng(0), 0
    for _ in range(300):
        gains = dice.random(20) < 0.3  # a task is always gained, or never, so more tries tell nothing new
        base, tuned = ({str(n): [float(side * gain)] * 8 for n, gain in enumerate(gains)} for side in (0, 1))
        low, high = difference(base, tuned)["interval"]
        covered += low <= 0.3 <= high
    assert covered >= 0.95 * 300 and high - low < 0.7
    assert difference({"a": [0.0], "b": [1.0]}, {"a": [1.0] * 9}) == {
        "reward": 1,
        "interval": pytest.approx([-1, 1]),
        "tasks": 1,
    }
