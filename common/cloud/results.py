"""Fits a result that was trained elsewhere to this machine."""

import json
from pathlib import Path


def point_at_base(folder: Path, base_model: str) -> None:
    """An adapter names its base by the path that it had there."""
    config = folder / "adapter_config.json"
    if config.exists():
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base_model}, indent=2)
        )
