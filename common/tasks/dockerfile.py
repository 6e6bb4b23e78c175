"""A Dockerfile that only places files and sets variables and a folder, and so needs no image."""

import json
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WITHOUT_EFFECT = ("LABEL", "MAINTAINER", "CMD", "EXPOSE", "STOPSIGNAL")  # Harbor runs its own command
_UNPACKED_BY_ADD = (".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst")


class NeedsImage(Exception):
    """Says what only a container engine can do."""


@dataclass
class Placement:
    """`files` pairs each file or folder of the task with its path in the sandbox."""

    workdir: str = "/"
    variables: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})
    files: list[tuple[Path, str]] = field(default_factory=list)


def read_dockerfile(folder: Path) -> Placement:
    """Of a task's environment. Its base image is left out: the machine's own programs stand in for it."""
    if not (folder / "Dockerfile").is_file():
        raise NeedsImage("it has an image and no Dockerfile")
    if (folder / ".dockerignore").exists():
        raise NeedsImage("it has a .dockerignore")
    placement, stages, folders = Placement(), 0, {"/"}
    for keyword, rest in _instructions((folder / "Dockerfile").read_text(encoding="utf-8-sig")):
        stages += keyword == "FROM"
        if stages > 1:
            raise NeedsImage("its Dockerfile has several stages")
        if keyword == "WORKDIR":
            placement.workdir = _inside(placement, " ".join(_words(rest, placement)))
            folders.add(placement.workdir)
        elif keyword == "ENV":
            words = _words(rest, placement)
            pairs = (
                [word.partition("=")[::2] for word in words] if "=" in words[0] else [(words[0], " ".join(words[1:]))]
            )
            placement.variables.update(pairs)
        elif keyword in ("COPY", "ADD"):
            placement.files += _copied(keyword, _words(rest, placement), folder, placement, folders)
        elif keyword not in ("FROM", *_WITHOUT_EFFECT) and (keyword, rest) not in (("USER", "root"), ("USER", "0")):
            raise NeedsImage(f"its Dockerfile has {keyword:.20}")
    return placement


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    for line in re.sub(r"\\[ \t]*\n", "", "\n".join(lines)).splitlines():
        keyword, *rest = line.split(maxsplit=1)
        yield keyword.upper(), "".join(rest).strip()


def _words(text: str, placement: Placement) -> list[str]:
    if "<<" in text or re.search(r"\$\{\w+[^\w}]|\\\$|'[^']*\$", text):
        raise NeedsImage("its Dockerfile has a here-document, or a variable with a modifier or in quotes")
    try:
        words = json.loads(text) if text.startswith('["') else shlex.split(text)
    except ValueError as error:
        raise NeedsImage(f"its Dockerfile has a line that cannot be read ({text:.40})") from error
    if not words:
        raise NeedsImage("its Dockerfile has an instruction without a value")
    return [Template(word).safe_substitute(defaultdict(str, placement.variables)) for word in words]


def _inside(placement: Placement, path: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(placement.workdir, path)).lstrip("/")


def _copied(
    keyword: str, words: list[str], folder: Path, placement: Placement, folders: set[str]
) -> Iterator[tuple[Path, str]]:
    *patterns, written = words
    target = _inside(placement, written)
    for pattern in patterns:
        if pattern.startswith("--") or (keyword == "ADD" and ("://" in pattern or pattern.endswith(_UNPACKED_BY_ADD))):
            raise NeedsImage(f"its Dockerfile has {keyword} {pattern:.40}")
        relative = posixpath.normpath(f"/{pattern}").lstrip("/")  # as Docker does, it stays inside the folder
        sources = sorted(folder.glob(relative)) if relative else [folder]
        if not sources:
            raise FileNotFoundError(f"its Dockerfile copies {pattern:.60}, which environment/ lacks")
        for source in sources:
            is_into_a_folder = written.endswith(("/", "/.")) or target in folders or len(sources) * len(patterns) > 1
            if source.is_dir() or is_into_a_folder:
                folders.add(target)
            yield source, posixpath.join(target, source.name) if is_into_a_folder and not source.is_dir() else target
