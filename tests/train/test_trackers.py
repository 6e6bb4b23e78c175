"""The real trackers, offline or on a local store."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from common.settings.paths import cache_folder

from ..helpers import ROOT, column, record_of

PACKAGES = cache_folder("test-downloads") / "trackers"
STOPPING_ONCE = """
import sys
from common.cli import main
from common.train.loop import TrainingLoop
begin, taken = TrainingLoop._train, []
def stopping(loop, step):
    taken.append(step)
    if taken == [1, 2, 3]:
        raise KeyboardInterrupt
    return begin(loop, step)
TrainingLoop._train = stopping
sys.exit(main(sys.argv[1:]))
"""
READING = """
import glob, json, subprocess, sys
import mlflow
from trackio.sqlite_storage import SQLiteStorage
ids, found = json.loads(sys.argv[1]), {"wandb": {}}
history = mlflow.MlflowClient().get_metric_history(ids["mlflow"], "train/loss")
found["mlflow"] = {each.step: each.value for each in history}
logs = SQLiteStorage.get_logs("zen-trainer", ids["trackio"])
found["trackio"] = {each["step"]: each["train/loss"] for each in logs if "train/loss" in each}
for path in glob.glob(f"{sys.argv[2]}/wandb/offline-run-*/run-{ids['wandb']}.wandb"):
    series = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "history", "--keys", "train/loss", path])
    found["wandb"] |= {row["_step"]: row["train/loss"] for row in json.loads(series)["rows"]}
print(json.dumps({name: [losses[step] for step in sorted(losses)] for name, losses in found.items()}))
"""
STATUS = "import sys, mlflow; print(mlflow.get_run(sys.argv[1]).info.status)"


@pytest.fixture
def with_trackers(tmp_path):
    """Runs Python with the trackers, which lie in an environment of their own on top of ours."""
    if not PACKAGES.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", PACKAGES], check=True)
        ours = next(path for path in sys.path if path.endswith("site-packages"))
        (next(PACKAGES.glob("lib/*/site-packages")) / "ours.pth").write_text(ours)
    python = PACKAGES / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", ROOT / "requirements-trackers.txt"], check=True)
    local = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    local |= {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    local |= {"TRACKIO_DIR": str(tmp_path / "trackio"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}

    def run(*arguments, **environment):
        command = [python, "-c", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | local | environment, capture_output=True, text=True)

    return run


@pytest.mark.integration
@pytest.mark.long
def test_a_resumed_run_goes_on_in_each_tracker_and_a_broken_one_costs_nothing(with_trackers, twin, rows_file, tmp_path):
    flags = ["train", "--base-model", twin, "--data", rows_file, "--quantization", "none", "--max-steps", 4]
    flags += ["--save-steps", 2, "--logging-steps", 1, "--report-to", "mlflow"]
    everywhere = [*flags, "--report-to", "wandb", "--report-to", "trackio", "--output-dir", "run"]
    stopped = with_trackers(STOPPING_ONCE, *everywhere)
    assert stopped.returncode == 1 and "goes on without it" not in stopped.stderr, stopped.stderr
    ids = record_of(tmp_path / "run")["trackers"]
    assert with_trackers(STATUS, ids["mlflow"]).stdout == "KILLED\n"
    resumed = with_trackers(STOPPING_ONCE, *everywhere)
    assert with_trackers(STATUS, ids["mlflow"]).stdout == "FINISHED\n"
    assert resumed.returncode == 0 and "goes on without it" not in resumed.stderr, resumed.stderr
    assert record_of(tmp_path / "run")["trackers"] == ids
    read = with_trackers(READING, json.dumps(ids), tmp_path)
    assert read.returncode == 0, read.stderr
    losses = pytest.approx(column(tmp_path / "run", "loss"))
    assert json.loads(read.stdout.splitlines()[-1]) == dict.fromkeys(("wandb", "mlflow", "trackio"), losses)

    Path("broken.db").write_text("This is no database, whatever its name says." * 9)
    broken = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/broken.db"}
    ended = with_trackers(STOPPING_ONCE, *flags, "--max-steps", 2, "--output-dir", "other", **broken)
    assert ended.returncode == 0 and "mlflow failed" in ended.stderr, ended.stderr


def test_a_missing_tracker_is_named_before_loading(train, rows_file, monkeypatch):
    monkeypatch.setattr("common.train.selection.is_installed", lambda name: name != "wandb")
    train("--data", rows_file, "--report-to", "wandb").refused("pip install wandb")
    train("--data", rows_file, "--report-to", "wandb", "--report-to", "none").refused("contradicts")
