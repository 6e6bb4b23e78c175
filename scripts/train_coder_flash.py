"""Zen Coder Flash: QLoRA on the attention of GLM-4.7-Flash.

Hardware: 15 GiB of weights in NF4, so one 24 GB GPU.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common.cli import run_script

RECIPE = {
    "model": "glm47-flash",
    "identity": "Zen Coder Flash",
    "output_dir": "output/zen-coder-flash-lora",
    "epochs": 3,
    "quantization": "4bit",
    "lora_targets": ["attention"],
    "optim": "paged_adamw_8bit",
    "schedule": "linear",
    "weight_decay": 0.0,
    "warmup_ratio": 0.03,
    "report_to": "none",
    "logging_steps": 10,
    "save_steps": 100,
}

if __name__ == "__main__":
    sys.exit(run_script(RECIPE, __doc__))
