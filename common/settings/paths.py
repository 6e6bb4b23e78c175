"""Finds the cache, and the files of data/, which lie beside the package in a checkout and inside it in a wheel."""

import os
import zlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# By name, as in pyproject.toml, so that a private file in data/ never leaves this machine.
SHIPPED_FILES = (
    *("base_models.yaml", "twin_templates/*.jinja", "identity.yaml", "general_prompts.txt", "probes.yaml"),
    *("base_training.jsonl", "instruct_training.jsonl", "thinking_training.jsonl", "report.html.jinja"),
    *("chat_templates/*.jinja", "agent_demo.yaml", "shell_tasks.yaml"),
)


def bundled_file(name: str) -> Path:
    """The path of a file of data/."""
    folder = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent / "data"
    return folder / name


def template_file(named: Path) -> Path:
    """The file that --chat-template means: the user's own, or else the bundled one of that name."""
    bundled = bundled_file(f"chat_templates/{named.name}.jinja")
    return bundled if len(named.parts) == 1 and not named.exists() and bundled.exists() else named


def cache_folder(kind: str) -> Path:
    """The cache's folder for one kind of thing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zen-trainer"
    return Path(os.environ.get("ZEN_TRAINER_CACHE") or default).absolute() / kind


def quantized_cache_folder(base_model: str, quantization: str) -> Path:
    """Where --cache-quantized keeps that model's weights."""
    source = str(Path(base_model).resolve()) if Path(base_model).is_dir() else base_model
    return cache_folder("quantized") / f"{Path(source).name}-{quantization}-{zlib.crc32(source.encode()):08x}"
