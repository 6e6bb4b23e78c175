"""Files that are whole or absent, whenever the process or the machine stops."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from .errors import TrainingError, first_line

CHECKSUMS = "checksums.json"


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            digest.update(chunk)
    return digest.hexdigest()


def sync(path: Path) -> None:
    """A file's content, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.partial")
    aside.write_text(text, encoding="utf-8")
    sync(aside)
    aside.replace(path)


def seal(folder: Path) -> dict[str, str]:
    """Makes weights as readable as the folder, syncs all that is in it, and returns each file's checksum."""
    paths = sorted(folder.rglob("*"))
    for path in (*paths, folder):
        if path.suffix == ".safetensors" and path.is_file():  # written private, though a server may be another user
            with suppress(PermissionError):  # some mounts have no modes
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in paths if path.is_file()}


def damage(folder: Path, checksums: Mapping[str, str] | None = None) -> str | None:
    """What is wrong with the folder, by these checksums or else by its own."""
    try:
        listed = json.loads((folder / CHECKSUMS).read_bytes()) if checksums is None else checksums
        changed = next((name for name, checksum in listed.items() if hash_file(folder / name) != checksum), None)
    except OSError as error:
        return f"{Path(error.filename or folder).name}: {error.strerror}"
    except (ValueError, AttributeError):
        return f"{CHECKSUMS} cannot be read"
    return f"{changed} does not match its checksum" if changed else None if listed else f"{CHECKSUMS} lists no file"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    """torch, safetensors and MLX each report a full disk in their own way."""
    try:
        yield
    except TrainingError:
        raise
    except (OSError, SafetensorError, RuntimeError) as error:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        cause = getattr(error, "strerror", None) or first_line(error)
        raise TrainingError(
            f"Cannot write to {folder} ({cause}); its disk has {shutil.disk_usage(existing).free / 2**30:,.1f} GiB "
            "free. Earlier checkpoints are intact. Make room, and repeat the command."
        ) from error
