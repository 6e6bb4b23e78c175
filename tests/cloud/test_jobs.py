"""Hugging Face Jobs, through the real client, against a hub on loopback that runs what it is sent."""

import errno
import io
import json
import os
import tarfile
import time
import tomllib
from unittest import mock

import pytest
from huggingface_hub import JobHardwareInfo
from peft import AutoPeftModelForCausalLM

from common.cloud import hub_client
from common.cloud.flavors import best_offer
from common.errors import UserError
from common.planner.timing import Workload
from common.settings.paths import SHIPPED_FILES
from common.settings.recipes import resolve
from common.train.fit import find_architecture

from ..helpers import ROOT, column, distance, numbered_rows, record_of, weights_of, write_rows
from ..loopback_hub import FLAVORS, TOKEN
from ..small_models import CHATML
from .private_rows import PRIVATE_ROWS, assert_only_cleaned_and_selected

JOB = ("--backend", "hf-jobs", "--yes")
SLEEP = ["sleep", "600"]


@pytest.mark.integration
def test_a_job_trains_what_this_machine_would(hub, train, twin, tmp_path):
    write_rows(tmp_path / "my 'data' $x/train.jsonl", numbered_rows(20))
    write_rows(tmp_path / "my 'data' $x/valid.jsonl", numbered_rows(23)[20:])
    (tmp_path / "own.jinja").write_text(CHATML.replace("<|im_start|>", "<|im_start|>Turn of the "))
    flags = ("--data", "my 'data' $x", "--chat-template", "own.jinja", "--max-steps", 3, "--lr", 1e-2)
    train(*flags, "--seed", 1, "--output-dir", "first").succeeded()
    tasks = {"trained": ["a"], "held_out": ["b"]}
    (tmp_path / "first/trained_tasks.json").write_text(json.dumps(tasks))
    flags += ("--from", "first")
    train(*flags, "--output-dir", "here").succeeded()

    hub.faults += [("whoami", 429), ("POST /api/jobs", 429), ("/logs", "drop"), (r"GET /api/jobs/\w+/0$", 503)]
    outcome = train(*flags, *JOB).succeeded()
    run, (job,) = tmp_path / "run", hub.jobs
    assert not hub.faults and "HTTP 429" in outcome.err
    assert "\n".join(job.lines) in outcome.out and outcome.out.count("Read 23 rows") == 2  # here, and there
    assert column(run, "loss") == pytest.approx(column(tmp_path / "here", "loss"), rel=1e-5)
    assert distance(weights_of(run), weights_of(tmp_path / "here")) < 1e-4
    record = record_of(run)
    assert (record["status"], record["backend"], record["job"]["backend"]) == ("finished", "hf-jobs", "transformers")
    assert record["data"] == record_of(tmp_path / "here")["data"]
    assert {path.name for path in run.iterdir()} == {path.name for path in (tmp_path / "here").iterdir()}
    assert json.loads((run / "trained_tasks.json").read_text()) == tasks
    assert AutoPeftModelForCausalLM.from_pretrained(run).name_or_path == str(twin)

    assert [repo["visibility"] for repo in hub.created] == ["private"] and not hub.repos
    assert job.spec.pop("secrets") == {"HF_TOKEN": TOKEN}
    assert TOKEN not in json.dumps(job.spec) + outcome.out + outcome.err
    written = [path for folder in (tmp_path, hub.folder) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in written if TOKEN.encode() in path.read_bytes()]
    assert "already holds" in train(*flags, *JOB).succeeded().out and len(hub.jobs) == 1


def wait_until(condition, job):
    while not condition():
        assert job.stage == "RUNNING", job.lines
        time.sleep(0.02)


@pytest.mark.integration
@pytest.mark.long
def test_a_job_that_runs_out_of_time_or_is_killed_goes_on_to_the_same_adapter(hub, cli, train, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", numbered_rows(40))
    flags = ("--data", data, "--max-steps", 500, "--save-steps", 25, "--keep-checkpoints", 1, "--val-split", 0)
    flags += ("--batch-size", 1, "--grad-accum", 1)
    train(*flags, "--output-dir", "here").succeeded()

    def saved():
        (files,) = hub.repos.values()
        return {name.split("/")[1] for name in files if name.startswith("run/checkpoint-")}

    train(*flags, *JOB, "--detach", "--job-timeout", 1).succeeded()
    machine = hub.jobs[0].folder / "zen-job"
    wait_until((machine / "run/metrics.jsonl").exists, hub.jobs[0])
    os.utime(machine / "started", (0, time.time() - 3000))
    outcome, steps = cli("job", "follow", "run"), len(column(machine / "run", "loss"))
    assert outcome.status == 1 and "time is nearly over" in outcome.out and "same train command" in outcome.err
    assert saved() == {f"checkpoint-{steps}"}

    train(*flags).refused("only --backend hf-jobs")
    train(*flags, *JOB, "--lr", 1).refused("lr was", "--overwrite")
    data.unlink()
    train(*flags, *JOB, "--detach").succeeded()
    wait_until(lambda: saved() != {f"checkpoint-{steps}"}, hub.jobs[1])
    assert "is kept" in cli("job", "cancel", "run").succeeded().out

    (last,) = saved()
    assert f"Resuming from run/{last}" in train(*flags, *JOB).succeeded().out
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "here", "loss"), rel=1e-4)
    assert distance(weights_of(tmp_path / "run"), weights_of(tmp_path / "here")) < 1e-4 and not hub.repos


def test_an_upload_holds_only_the_cleaned_and_selected_rows(hub, train, tmp_path):
    hub.command_instead = SLEEP
    train(
        "--data", write_rows(tmp_path / "rows.jsonl", PRIVATE_ROWS), "--where", "team=ours", *JOB, "--detach"
    ).succeeded()
    assert_only_cleaned_and_selected(b"".join(hub.uploaded) + json.dumps(hub.jobs[0].spec).encode())


def test_a_transfer_that_breaks_off_is_tried_again_and_a_full_disk_is_not(hub, monkeypatch):
    monkeypatch.setattr(hub_client, "_pause", lambda _: 0)
    broken = [RuntimeError("Error while uploading"), ValueError("Invalid etag"), OSError("Consistency check failed")]
    client, request = hub_client.HubClient(), mock.Mock(side_effect=[*broken, "sent"])
    assert client.call("take a file", request) == "sent"
    with pytest.raises(UserError, match="did not take a file .Error while uploading"):
        client.call("take a file", mock.Mock(side_effect=broken[0]))
    with pytest.raises(OSError, match="No space"):
        client.call("send a file", mock.Mock(side_effect=[OSError(errno.ENOSPC, "No space"), "sent"]))


def test_a_failed_job_ends_with_its_last_line_and_no_token(hub, train, rows_file, tmp_path):
    hub.command_instead = ["bash", "-c", 'echo one; echo two; echo "Error: out of luck with $HF_TOKEN"; exit 1']
    hub.faults.append(("/logs", 502))
    outcome = train("--data", rows_file, *JOB)
    assert outcome.status == 1 and "The job failed" in outcome.err and "out of luck with [token]" in outcome.err
    assert TOKEN not in outcome.out + outcome.err and record_of(tmp_path / "run")["status"] == "failed"
    assert train("--data", rows_file, *JOB).status == 1 and len(hub.jobs) == 2


def test_a_detached_job_is_found_again_and_cancelled(hub, cli, train, rows_file, tmp_path):
    hub.command_instead = SLEEP
    for _ in range(2):
        assert "job follow" in train("--data", rows_file, *JOB, "--detach", "--job-timeout", 0.5).succeeded().out
    (job,) = hub.jobs
    assert job.spec["timeoutSeconds"] == 1800
    train("--data", rows_file, "--overwrite").refused("job cancel")
    assert ": running" in cli("job", "status", "run").succeeded().out
    cli("job", "cancel", "run").succeeded()
    assert job.stage == "CANCELED" and record_of(tmp_path / "run")["status"] == "cancelled" and not hub.repos
    assert cli("job", "follow", "run").status == 1
    cli("job", "follow", "elsewhere").refused("no cloud job")


@pytest.mark.parametrize("answer", ["", "n\n"])
def test_nothing_is_rented_without_a_yes(hub, train, rows_file, tmp_path, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    outcome = train("--data", rows_file, "--backend", "hf-jobs")
    outcome.refused("--yes")
    assert "l4x1 costs $0.80 an hour" in outcome.out and not hub.created and not (tmp_path / "run").exists()


def test_a_token_that_is_refused_or_missing(hub, train, rows_file, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    outcome = train("--data", rows_file, *JOB)
    outcome.refused("HTTP 401", "hf auth login")
    assert "hf_expired" not in outcome.err
    monkeypatch.setattr("common.cloud.hub_client.get_token", lambda: None)
    train("--data", rows_file, *JOB).refused("needs a Hugging Face token")


def test_a_start_whose_fate_is_unknown_is_not_repeated(hub, train, rows_file):
    hub.faults += [("POST /api/jobs", 504)]
    outcome = train("--data", rows_file, *JOB)
    assert outcome.status == 1 and "HTTP 504" in outcome.err and not hub.jobs


def test_a_flavor_with_several_gpus_keeps_the_step(hub, train, rows_file):
    hub.command_instead = SLEEP
    train("--data", rows_file, *JOB, "--flavor", "a100").refused("Did you mean")
    train("--data", rows_file, *JOB, "--flavor", "a100x4", "--gpus", 2).refused("it has 4 GPUs")
    train("--data", rows_file, *JOB, "--flavor", "a100x4", "--detach").succeeded()
    (files,) = hub.repos.values()
    with tarfile.open(fileobj=io.BytesIO(files["input.tar"])) as parcel:
        sent = json.load(parcel.extractfile("settings.json"))
    assert (sent["gpus"], sent["batch_size"] * sent["grad_accum"]) == (4, 4)


@pytest.mark.parametrize(("key", "flavor"), [("glm47-flash", "a100-large"), ("kimi-k2-1t", "h200x8")])
def test_the_flavor_follows_the_plan(key, flavor):
    settings = resolve({}, {"model": key, "quantization": "4bit" if "kimi" in key else "none"})
    hardware = [JobHardwareInfo(**each) for each in FLAVORS]
    assert best_offer(hardware, find_architecture(settings), settings, 2048, Workload(100, 1000)).flavor == flavor


def test_a_job_gets_the_files_that_the_wheel_ships():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert set(project["tool"]["setuptools"]["package-data"]["zen_trainer.data"]) == set(SHIPPED_FILES)
