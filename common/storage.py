"""Files that are whole or absent, whenever the process or the machine stops."""

import json
import os
import shutil
import sys
import tarfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash
from safetensors import SafetensorError

from .errors import TrainingError, first_line

CHECKSUMS = "checksums.json"


def hash_file(path: Path, size: int = sys.maxsize) -> str:
    """The XXH3 digest, of 128 bits, of its first `size` bytes."""
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(min(size, 2**18)):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def create(path: Path, private: bool) -> IO[bytes]:
    """A new file, open for writing. A private one is its owner's alone, from its first byte."""
    path.unlink(missing_ok=True)
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666))


def append_privately(path: Path, content: bytes) -> None:
    """Whole, or not at all. If the file is new, it is its owner's alone."""
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        size, rest = file.tell(), memoryview(content)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def unpack(path: Path, folder: Path, wanted: tuple[str, ...] = ("",)) -> None:
    """A tar file's files whose names begin so. It makes no link, and writes nothing outside the folder.

    tarfile's own filter would do, but Debian 12's Python lacks it.
    """
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isdir() or not member.name.startswith(wanted):
                continue
            target = (folder / member.name).resolve()
            content = archive.extractfile(member) if member.isfile() or member.islnk() else None
            if content is None or not target.is_relative_to(folder.resolve()):
                raise TrainingError(f"{path.name} holds {member.name!r}, which is no plain file inside of it.")
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, create(target, private=not member.mode & 0o044) as file:
                shutil.copyfileobj(content, file)


def sync(path: Path) -> None:
    """A file's content, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path, aside: Path | None = None) -> Iterator[Path]:
    """Where to write the file or folder that is to appear whole at `path`, or else not at all.

    A writer that holds a lock names `aside`, so that the next one removes what a kill left there. Without it, several
    may make the same folder at once, and the first wins.
    """
    made = aside or path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    made.parent.mkdir(parents=True, exist_ok=True)
    remove(made)
    try:
        yield made
        sync(made)
        try:
            made.replace(path)
        except OSError:
            if aside or not path.is_dir():
                raise
    finally:
        remove(made)  # on a full disk, this is the room in which the failure is recorded


def replace_text(path: Path, text: str, private: bool = False) -> None:
    """Writes a file that is never seen half written."""
    with staged(path, path.with_name(f".{path.name}.partial")) as made, create(made, private) as file:
        file.write(text.encode())


def update_json(path: Path, changes: Mapping[str, Any]) -> None:
    """Changes keys of a JSON object, in a file that is still being made."""
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes, indent=2))


def nearest_existing(path: Path) -> Path:
    """The path itself, or the closest of its parents that exists."""
    return next(each for each in (path, *path.absolute().parents) if each.exists())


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
    if not listed:
        return f"{CHECKSUMS} lists no file"
    return f"{changed} does not match its checksum" if changed else None


def remove(path: Path) -> None:
    """A file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def explaining_failed_writes(folder: Path) -> Iterator[None]:
    """torch, safetensors, tokenizers and MLX each report a full disk in their own way."""
    try:
        yield
    except TrainingError:
        raise
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError | RuntimeError) and "(os error" not in str(error):
            raise
        raise failed_write(folder, error) from error


def failed_write(folder: Path, error: Exception) -> TrainingError:
    """The error that says why, and how much of the disk is free."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    cause = getattr(error, "strerror", None) or first_line(error)
    return TrainingError(
        f"Cannot write to {folder} ({cause}); its disk has {free / 2**30:,.1f} GiB free. "
        "Earlier checkpoints are intact. Make room, and repeat the command."
    )
