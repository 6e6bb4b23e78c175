"""What the process that forks the ranks imports first."""

import gc
import importlib

for name in (
    *(
        "tests.test_sharding",
        "tests.test_resume",
        "tests.test_guards",
        "common.pipeline",
        "common.recipes",
        "common.engines.fsdp",
        "common.engines.zero",
    ),
    *("common.backends.transformers_backend", "bitsandbytes", "peft.utils.transformers_weight_conversion"),
):
    importlib.import_module(name)
assert importlib.import_module("deepspeed").ops.__compatible_ops__  # its probe of the CPU takes over a second
gc.freeze()
