"""Tasks in Harbor's format, and a twin that tries them."""

import sys

import pytest

from common.cli import main
from common.tasks.agents import BASH

from ..helpers import write_rows

needs_bubblewrap = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has bubblewrap.")
PASSES_WITH_A = "if [ -f /app/a ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


def write_task(folder, test=PASSES_WITH_A, solution="touch a", config="", instruction="Go.", **more):
    files = {
        "task.toml": config,
        "instruction.md": instruction,
        "environment/Dockerfile": "FROM debian\nWORKDIR /app\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
    }
    for name, text in (files | more).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def write_tasks(folder, **counts):
    for split, count in counts.items():
        for number in range(count):
            write_task(folder / split / f"task-{number}", config=f"# {split} {number}")
    return folder


def train_a_coin_tosser(twin, folder):
    """It makes the file a or the file b, at random, and says that it is done."""

    def session(name):
        call = {"id": "call00000", "function": {"name": "bash", "arguments": {"command": f"touch {name}"}}}
        messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "call00000", "content": "ok"}]
        return {"messages": [*messages, {"role": "assistant", "content": "<i>Done"}], "tools": [BASH]}

    flags = ["--base-model", twin, "--data", write_rows(folder / "rows.jsonl", map(session, "ab")), "--val-split", 0]
    flags += ["--chat-template", "chatml-tools", "--no-use-lora", "--lr", 1e-2, "--max-steps", 80, "--batch-size", 2]
    flags += ["--grad-accum", 1, "--report-to", "none", "--output-dir", folder / "tosser"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZEN_TRAINER_DEVICE", "cpu")
        assert main(["train", *map(str, flags)]) == 0
    return folder / "tosser"
