"""Compares the plan's memory with the peak of the real command, on three models at two lengths, on the CPU."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from common.bundled import bundled_file
from common.hardware import GIB
from common.twins.configs import twin_config
from common.twins.writing import write_twin

_LENGTHS = (512, 2048)
_COMMAND = (sys.executable, "-m", "common.cli")
_WIDE = {"vocab_size": 32000, "hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64, "num_hidden_layers": 8}
_ROUTED = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 512, "q_lora_rank": 256}


def peak_gib(flags: list[str]) -> float:
    child = subprocess.Popen([*_COMMAND, "train", *flags], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The run failed: {' '.join(flags)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench-plan", description=__doc__)
    parser.add_argument("--base-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    real_model = parser.parse_args().base_model
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = random.Random(0).choices(bundled_file("general_prompts.txt").read_text().split(), k=20_000)
        (folder / "text.txt").write_text(" ".join(words))
        write_twin("kimi-k2-1t", twin_config("kimi-k2-1t", **_WIDE, **_ROUTED), folder / "moe")
        write_twin("zen-nano", twin_config("zen-nano", **_WIDE, intermediate_size=3072), folder / "dense")
        cases = {
            f"{real_model.rpartition('/')[2]}, LoRA": (real_model, "--quantization none --lora-rank 16"),
            "Kimi twin, NF4, checkpointed": (folder / "moe", "--lora-rank 16 --gradient-checkpointing"),
            "Qwen3 twin, every weight": (folder / "dense", "--no-use-lora"),
        }
        for title, (model, options) in cases.items():
            for length in _LENGTHS:
                flags = ["--base-model", str(model), *options.split(), "--precision", "fp32", "--max-steps", "3"]
                flags += ["--max-seq-length", str(length), "--batch-size", "1", "--grad-accum", "1"]
                plan = json.loads(subprocess.check_output([*_COMMAND, "plan", "--json", *flags]))
                data = ["--data", str(folder / "text.txt"), "--val-split", "0", "--report-to", "none"]
                peak = peak_gib([*flags, *data, "--output-dir", str(folder / "run"), "--overwrite"])
                planned = plan["gib_per_gpu"]
                print(f"{title:32}{length:5}  plan {planned:5.2f} GiB  peak {peak:5.2f}  {planned / peak - 1:+4.0%}")
                print("   ", plan["gib_by_part"], flush=True)


if __name__ == "__main__":
    main()
