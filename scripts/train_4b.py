"""Zen Coder 4B: LoRA on Qwen3-4B-Instruct-2507.

Hardware: 8 GB of weights in bf16, so one 16 GB GPU, or a Mac with 24 GB. --quantization 4bit needs about half.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common.cli import run_script

RECIPE = {
    "model": "qwen3-4b",
    "identity": "Zen Coder 4B",
    "output_dir": "output/zen-coder-4b",
    "epochs": 2,
    "quantization": "none",
    "lora_targets": ["attention", "mlp"],
    "optim": "adamw_torch",
    "schedule": "cosine",
    "weight_decay": 0.01,
    "warmup_ratio": 0.05,
    "report_to": "tensorboard",
    "logging_steps": 10,
    "save_steps": 500,
}

if __name__ == "__main__":
    sys.exit(run_script(RECIPE, __doc__))
