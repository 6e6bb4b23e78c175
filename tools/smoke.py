"""Trains every script's tiny twin in NF4, and fails unless its validation loss falls. Arguments go to each script."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent.parent / "scripts"
FLAGS = ("--tiny", "--use-qlora", "--max-steps", "12", "--eval-steps", "1", "--lr", "2e-3")


def main() -> None:
    failed = []
    for script in sorted(SCRIPTS.glob("train_*.py")):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, str(script), *FLAGS, *sys.argv[1:]]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if result.returncode:
                sys.exit(f"{result.stdout}{result.stderr}{script.name} ended with status {result.returncode}.")
            lines = map(json.loads, next(Path(folder).rglob("metrics.jsonl")).read_text().splitlines())
            losses = [line["eval_loss"] for line in lines if "eval_loss" in line]
        print(f"{script.name:24}validation loss {losses[0]:.3f} -> {losses[-1]:.3f}", flush=True)
        failed += [script.name] * (not losses[-1] < losses[0])
    if failed:
        sys.exit(f"The loss did not fall in {', '.join(failed)}.")


if __name__ == "__main__":
    main()
