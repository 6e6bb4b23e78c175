"""`eval --tasks`, and training on its good tries."""

import json

import numpy as np
import pytest

from common.evaluation.tasks import difference
from common.tasks.running import Runner

from ..helpers import read_lines, record_of
from .making import needs_bubblewrap, write_task, write_tasks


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
    outcome = cli("eval", "better", *command)
    second = json.loads(outcome.out)["tasks"]
    assert "21 of the base model's 28 tries are known" in outcome.err and second["base"] == first["base"]
    assert second["tuned"]["solved"] > first["base"]["solved"]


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
