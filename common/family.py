"""The recipe of the family script and of ZenTrainingConfig. It imports nothing, so a script can always start."""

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
    "keep_best": True,
}
