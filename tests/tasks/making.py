"""Tasks in Harbor's format, their image, and a twin that tries them."""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from common.cli import main
from common.tasks.agents import BASH

from ..helpers import write_rows

needs_bubblewrap = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has bubblewrap.")
IMAGE = "localhost/zen-trainer-test:1"
PROGRAMS = "bash sh cat chmod cut env find grep head ln ls mkdir mktemp nohup python3 realpath rm seq setsid sleep"
PROGRAMS += " tail tar tee timeout touch tr wc"
PASSES_WITH_A = "if [ -f /app/a ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"


def write_task(folder, test=PASSES_WITH_A, solution="touch a", config="", instruction="Go.", **more):
    files = {
        "task.toml": config,
        "instruction.md": instruction,
        "environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /app\n",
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
            write_task(folder / split / f"task-{number}", config=f"[environment.env]\nTASK = '{split} {number}'")
    return folder


def import_the_image(engine, folder):
    """It is made of a few of this machine's programs, so nothing is pulled."""
    programs = [shutil.which(name, path="/usr/bin:/bin") for name in PROGRAMS.split()]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    pythons_own = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    with tarfile.open(folder / "image.tar", "w", dereference=True) as image:
        for path in {*programs, *libraries, pythons_own, "/bin/bash", "/bin/sh"}:
            image.add(path)
        for path in ("/root", "/tmp"):
            image.add(path, recursive=False)
    subprocess.run([engine, "import", "--change", "ENV PATH=/usr/bin:/bin", folder / "image.tar", IMAGE], check=True)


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
