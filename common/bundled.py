"""Finds the files of data/, which lie beside the package in a checkout and inside it in a wheel."""

from pathlib import Path


def bundled_file(name: str) -> Path:
    package = Path(__file__).resolve().parent
    folder = package / "data" if (package / "data").is_dir() else package.parent / "data"
    return folder / name
