"""Unsloth must be imported before transformers and TRL, which it patches for the whole process."""

import importlib
import os

from ..bundled import cache_folder
from ..errors import BackendRefusal, first_line


def import_unsloth() -> None:
    os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", str(cache_folder("unsloth")))  # else the working folder
    os.environ.setdefault("UNSLOTH_DISABLE_STATISTICS", "1")
    # With several cards in sight, transformers' Trainer would spread each batch over them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    try:
        importlib.import_module("unsloth")
    except (ImportError, RuntimeError) as error:
        raise BackendRefusal.of("unsloth", f"it does not import ({first_line(error)})") from error
