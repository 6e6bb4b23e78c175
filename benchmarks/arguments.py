"""Argument types that refuse at the start what would otherwise fail after minutes of measuring."""

from argparse import ArgumentTypeError
from pathlib import Path
from tempfile import TemporaryFile


def writable_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir():
        raise ArgumentTypeError(f"{path} is a folder")
    try:
        TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise ArgumentTypeError(f"cannot write in {path.parent} ({error.strerror})") from error
    return path
