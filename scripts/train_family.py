"""The Zen family: zen-nano, zen-omni, zen-coder or zen-next, at the base, instruct or thinking stage.

It reads data/<stage>_training.jsonl and saves to <output-dir>/<variant>/ (<variant>-<stage>/ unless instruct).
With neither --use-lora, --use-qlora nor --config it fine-tunes every weight.

Hardware: for the 4B variants, one 16 GB GPU with LoRA, and one 80 GB GPU for every weight.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common.cli import run_script

RECIPE = {
    "model": "zen-nano",
    "stage": "instruct",
    "output_dir": "checkpoints",
    "logging_dir": "logs",
    "epochs": 3,
    "lora_targets": ["q_proj", "v_proj"],
    "optim": "adamw_torch",
    "warmup_ratio": 0.1,
    "test_split": 0.05,
    "save_steps": 500,
    "eval_steps": 100,
}

if __name__ == "__main__":
    sys.exit(run_script(RECIPE, __doc__, family=True))
