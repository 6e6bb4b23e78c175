"""Kills a run with SIGKILL at seeded random moments, and fails unless it ends exactly as an undisturbed one does."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS_A_KILL = 6
DURING_THE_START = 0.15  # of the kills


def steps_logged(folder: Path) -> int:
    path = folder / "metrics.jsonl"
    return path.read_text().count('"loss"') if path.exists() else 0


def outcome(folder: Path) -> tuple[bytes, list[dict[str, float]]]:
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return (folder / "adapter_model.safetensors").read_bytes(), [line | {"seconds": 0} for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments, more = parser.parse_known_args()
    draw, steps = random.Random(arguments.seed), STEPS_A_KILL * arguments.kills
    flags = f"--tiny --max-steps {steps + 40} --batch-size 2 --grad-accum 1 --save-steps 2 --eval-steps 7".split()
    command = [sys.executable, str(ROOT / "scripts/train_4b.py"), *flags, *more]
    command += ["--data", str(ROOT / "data/instruct_training.jsonl"), "--output-dir"]
    moments: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as name:
        calm, killed = Path(name, "calm"), Path(name, "killed")
        subprocess.run([*command, str(calm)], stdout=subprocess.DEVNULL, check=True)
        for step in sorted(draw.sample(range(1, steps), arguments.kills)):
            is_early, target = draw.random() < DURING_THE_START, max(step, steps_logged(killed) + 1)
            with subprocess.Popen([*command, str(killed)], stdout=subprocess.DEVNULL) as child:
                while not is_early and steps_logged(killed) < target and child.poll() is None:
                    time.sleep(0.005)
                time.sleep(draw.uniform(0, 5 if is_early else 0.15))
                if child.poll() is not None:
                    sys.exit(f"The run ended by itself, with status {child.returncode}.")
                child.kill()
            is_saving = (killed / ".partial").exists()
            moments["starting" if is_early else "saving or pruning" if is_saving else "training"] += 1
        subprocess.run([*command, str(killed)], stdout=subprocess.DEVNULL, check=True)
        print(f"{moments.total()} kills in {steps + 40} steps: {dict(moments)}")
        if outcome(killed) != outcome(calm):
            sys.exit("The adapter or the metrics differ from those of the undisturbed run.")
    print("The adapter and the metrics equal those of the undisturbed run, bit for bit.")


if __name__ == "__main__":
    main()
