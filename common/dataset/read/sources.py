"""Turns each --data value (file, folder, glob or hub data set) into local files, each with its split."""

import glob
import os
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import xxhash

from ...console import warn
from ...errors import UserError, first_line, suggest
from ...storage import hash_file
from .files import ARROW_FILES, CONTAINERS, container_of

Split = Literal["train", "validation", "test"]

SPLITS: tuple[Split, ...] = ("train", "validation", "test")
_SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
}
_FILES_NAMED = 5
_SHARD_NAME = re.compile(r"([a-z]+)(?:[-_]\d+(?:-of-\d+.*)?)?")
_NOT_DATA = re.compile(r"readme.*|licen[cs]e.*|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<subset>[^@]+))?(?:@(?P<split>.+))?")


@dataclass(frozen=True)
class Source:
    """A local data file, and the split that it belongs to."""

    path: Path
    split: Split = "train"
    is_found: bool = False  # in a folder or by a pattern, and not named itself
    value: int = 0  # which --data it came from
    size: int = 0  # these two are of the moment when it was listed
    digest: str = ""


def find_sources(values: Sequence[str]) -> list[Source]:
    """The files of all --data values. Those on the hub are fetched."""
    sources = [replace(source, value=number) for number, value in enumerate(values) for source in _expand(value)]
    seen: set[Path] = set()
    for source in sources:
        if source.path.resolve() in seen:
            raise UserError(f"--data names {source.path} twice, which would double its rows. Name it once.")
        seen.add(source.path.resolve())
    return sources


def named_by(values: Sequence[str]) -> list[str]:
    """--data values, in a form that is the same from any working folder."""
    return [os.path.normpath(Path(value).expanduser().absolute()) for value in values]


def measured(sources: Sequence[Source]) -> list[Source]:
    """Adds each file's size and digest. An agent may be writing to one, or have deleted it since."""
    present = []
    for source in sources:
        try:
            size = source.path.stat().st_size
            present.append(replace(source, size=size, digest=hash_file(source.path, size)))
        except OSError as error:
            if not (source.is_found and isinstance(error, FileNotFoundError)):
                raise UserError(f"Cannot read {source.path}: {error.strerror}. Check its permissions.") from error
            warn(f"{source.path} was deleted just now, and is left out.")
    return present


def fingerprint_of(sources: Sequence[Source]) -> str:
    """A hash of the files' content and splits, wherever the files lie."""
    return xxhash.xxh3_128_hexdigest(repr([(source.digest, source.split) for source in sources]).encode())


def are_private(sources: Sequence[Source]) -> bool:
    """Whether any file is closed to other users, by its own mode or that of a folder above it."""

    @cache
    def is_open(path: Path, right: int) -> bool:
        try:
            return bool(path.stat().st_mode & right) and (path == path.parent or is_open(path.parent, stat.S_IXOTH))
        except OSError:
            return False

    return not all(is_open(source.path.resolve(), stat.S_IROTH) for source in sources)


def place_in(path: Path, line: int) -> str:
    """A file and a line, for a message."""
    unit = "row" if container_of(path) in ARROW_FILES else "line"
    return f"{path}, {unit} {line}"


def names_hub_data(value: str) -> bool:
    """Whether a --data value is a data set on the hub."""
    if not _HUB_ID.fullmatch(value):
        return False
    return not (Path(value).exists() or container_of(Path(value)) or glob.has_magic(value))


def _expand(value: str) -> list[Source]:
    path = Path(value).expanduser()
    if path.is_dir():
        return _folder(path)
    if path.is_file():
        return [Source(path)]
    if path.exists():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file first.")
    if glob.has_magic(value):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]  # noqa: PTH207
        files = _data_files([match for match in matches if match.is_file()])
        if not files:
            raise UserError(f"No data file matches {value}. Check the pattern given to --data.")
        return [Source(file, split_named(file.name) or "train", is_found=True) for file in files]
    hub_id = _HUB_ID.fullmatch(value)
    if hub_id and names_hub_data(value):
        return _hub_data_set(**hub_id.groupdict())
    neighbours = [file.name for file in path.parent.glob("*") if container_of(file)]
    remedy = suggest(path.name, neighbours[:20]) if neighbours else "Check the path given to --data."
    raise UserError(f"There is no file or folder {path}. {remedy}")


def _folder(folder: Path) -> list[Source]:
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    visible = [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]
    sources = []
    for file in _data_files(visible):
        top_folder = file.relative_to(folder).parts[0]
        split = split_named(file.name) or split_named(top_folder) or "train"
        sources.append(Source(file, split, is_found=True))
    if not sources:
        raise UserError(f"{folder} holds no data file. These endings are read: {', '.join(CONTAINERS)}.")
    return sources


def _data_files(files: list[Path]) -> list[Path]:
    others = {file: None for file in files if not container_of(file) or _NOT_DATA.fullmatch(file.name)}
    for file in list(others)[:_FILES_NAMED]:
        warn(f"Passing over {file}, which is not named like a data file. To read it, give it to --data itself.")
    if len(others) > _FILES_NAMED:
        warn(f"Passing over {len(others) - _FILES_NAMED:,} more such files.")
    return [file for file in files if file not in others]


def split_named(name: str) -> Split | None:
    """The split of a file or a folder with this name, if it names one."""
    shard = _SHARD_NAME.fullmatch(name.lower().partition(".")[0])
    return _SPLIT_NAMES.get(shard[1]) if shard else None


def _hub_data_set(repo: str, subset: str | None, split: str | None) -> list[Source]:
    """Downloads a data set's own files, since the Arrow tables of `datasets` would break on mixed types."""
    import httpx
    from huggingface_hub import HfFileSystem, hf_hub_download

    try:
        available = _urls_by_split(repo, subset)
        sources = []
        for name, role in _choose_splits(repo, list(available), split).items():
            for url in available[name]:
                place: Any = HfFileSystem().resolve_path(url)
                path = hf_hub_download(place.repo_id, place.path_in_repo, repo_type="dataset", revision=place.revision)
                sources.append(Source(Path(path), role))
    except UserError:
        raise
    except (OSError, ValueError, RuntimeError, httpx.HTTPError) as error:
        raise UserError(
            f"There is no file or folder {repo}, and the hub did not give such a data set: {first_line(error)} "
            "Check the name (OWNER/NAME:SUBSET@SPLIT) and the network; for a private one, run: hf auth login"
        ) from error
    return sources


def _urls_by_split(repo: str, subset: str | None) -> dict[str, list[str]]:
    """Lists a hub data set's files. No host but the hub's is asked: not the viewer, nor the download counter."""
    from datasets import config, load_dataset_builder

    saved = config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS
    config.USE_PARQUET_EXPORT = config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        files = load_dataset_builder(repo, subset).config.data_files
    finally:
        config.USE_PARQUET_EXPORT, config.HF_UPDATE_DOWNLOAD_COUNTS = saved
    return {str(name): urls for name, urls in files.items()}


def _choose_splits(repo: str, available: list[str], wanted: str | None) -> dict[str, Split]:
    if (wanted or "train") not in available:
        raise UserError(
            f"{repo} has no split {wanted or 'train'!r}. Name one of {', '.join(available)}, as {repo}@{available[0]}."
        )
    if wanted:
        return {wanted: "train"}
    for name in available:
        if name not in _SPLIT_NAMES:
            warn(f"Passing over the split {name!r} of {repo}. To train on it, add --data {repo}@{name}.")
    return {name: _SPLIT_NAMES[name] for name in available if name in _SPLIT_NAMES}
