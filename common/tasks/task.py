"""Tasks as they are published: folders in Harbor's format, or rows with a prompt."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import xxhash

from ..console import warn
from ..dataset.conversation import BadRow, Conversation
from ..dataset.read.files import read_rows
from ..dataset.read.shapes import read_conversation
from ..dataset.read.sources import SPLITS, Split, find_sources, place_in, split_named
from ..dataset.read.tables import column_name
from ..errors import UserError, first_line
from ..storage import hash_file

MOST_ROWS, MOST_FILE_BYTES = 200_000, 2**30
_PROBLEMS_NAMED = 10
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+\s*", re.IGNORECASE)
_FROM_THE_HOST = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_UNSUPPORTED = {
    "environment": ("gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck", "allowed_hosts"),
    "agent": ("allowed_hosts",),
    "verifier": ("environment", "collect", "allowed_hosts"),
}
_OTHER_KEYS = {
    "environment": "network_mode allow_internet build_timeout_sec docker_image os cpus gpu_types env workdir "
    "memory memory_mb storage storage_mb",
    "agent": "network_mode timeout_sec user",
    "verifier": "network_mode timeout_sec env user environment_mode",
    "solution": "env",
}


class Unsupported(Exception):
    """Says what is wrong with one task."""


@dataclass(frozen=True)
class Limits:
    """Of one try. Each has a default where the task names none."""

    agent_seconds: float = 1800
    test_seconds: float = 600
    memory_mb: int = 2048
    disk_mb: int = 1024
    processes: int = 256
    cpus: float | None = None  # only a container can keep to it


@dataclass(eq=False)
class HarborTask:
    """A folder with an instruction, an environment and tests."""

    name: str
    folder: Path
    instruction: str
    limits: Limits
    workdir: str | None
    image: str | None
    variables: dict[str, dict[str, str]]  # of the environment, the verifier and the solution

    @cached_property
    def digest(self) -> str:
        return _digest_of_a_folder(self.folder)

    @cached_property
    def problem_digest(self) -> str:
        """Of what the agent is given. A task whose test was mended is still one that it has seen."""
        return _digest([self.instruction, self.environment_digest, self.image, self.variables["environment"]])

    @cached_property
    def environment_digest(self) -> str:
        return _digest_of_a_folder(self.folder / "environment")


@dataclass(eq=False)
class PromptTask:
    """A row. `columns` are all of its own, as a reward function gets them."""

    name: str
    conversation: Conversation
    columns: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        return _digest(self.columns)

    @cached_property
    def problem_digest(self) -> str:
        """Of what the model is given, whatever other columns the row has."""
        return _digest(self.conversation["messages"])


Task = HarborTask | PromptTask


def read_tasks(path: Path) -> dict[Split, list[Any]]:
    """By split: folders or files named train, validation or test are that, and all else is for training."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give --tasks a folder of Harbor tasks, or a file of prompts.")
    folders = list(task_folders(path))
    if not folders:
        return _read_prompts(path)
    tasks: dict[Split, list[Any]] = {split: [] for split in SPLITS}
    problems = []
    for folder in folders:
        parts = folder.relative_to(path).parts or (folder.resolve().name,)
        try:
            split = split_named(parts[0]) if len(parts) > 1 else None
            tasks[split or "train"].append(read_harbor_task(folder, "/".join(parts)))
        except Unsupported as error:
            problems.append(f"{'/'.join(parts)}: {error}")
    refuse_tasks(problems, f"in {path} cannot be run", "Change them, or leave them out.")
    return tasks


def refuse_tasks(problems: list[str], what: str, remedy: str) -> None:
    """Raises, if there is any."""
    if problems:
        more = [f"and {len(problems) - _PROBLEMS_NAMED:,} more"] if len(problems) > _PROBLEMS_NAMED else []
        listed = "".join(f"\n  {line}" for line in problems[:_PROBLEMS_NAMED] + more)
        raise UserError(f"{len(problems):,} of the tasks {what}:{listed}\n{remedy}")


def digest_of(tasks: list[Task], agent_folders: Sequence[Path] = ()) -> str:
    """Of what they hold."""
    agent = map(_digest_of_a_folder, agent_folders)
    return _digest([*((task.name, task.digest) for task in tasks), *agent])


def task_folders(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Each that has a task's file, so that one which lacks another is named, and not passed over."""
    if (path / "task.toml").exists() or (path / "instruction.md").exists():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        for child in sorted(path.iterdir()):
            if not child.name.startswith((".", "__")):
                yield from task_folders(child, (*above, path.resolve()))


def read_harbor_task(folder: Path, name: str) -> HarborTask:
    """Raises Unsupported."""
    try:
        _check_files(folder)
        config = tomllib.loads(_text(folder / "task.toml"))
        sections = {name: dict(config.get(name, {})) for name in ("environment", "agent", "verifier", "solution")}
        if uses := next(_unsupported_uses(config, sections, folder), None):
            raise Unsupported(f"it uses {uses}")
        for section, keys in sections.items():
            for key in sorted(keys.keys() - {*_OTHER_KEYS[section].split(), *_UNSUPPORTED.get(section, ())}):
                _warn_of_an_unknown_key(f"{section}.{key}")
        for needed in ("instruction.md", "tests/test.sh"):
            if not (folder / needed).is_file():
                raise Unsupported(f"it has no {needed}")
        environment = sections["environment"]
        if not (environment.get("docker_image") or (folder / "environment/Dockerfile").is_file()):
            raise Unsupported("it has no environment/Dockerfile, and no docker_image")
        instruction = _CANARY.sub("", _text(folder / "instruction.md")).strip()
        if not instruction:
            raise Unsupported("its instruction.md is empty")
        variables = {name: _variables(section.get("env", {})) for name, section in sections.items()}
        workdir, image = (str(environment[key]) if key in environment else None for key in ("workdir", "docker_image"))
        return HarborTask(name, folder, instruction, _limits(sections), workdir, image, variables)
    except OSError as error:
        raise Unsupported(f"its {Path(error.filename or folder).name} cannot be read ({error.strerror})") from error
    except (ValueError, TypeError, AttributeError, LookupError) as error:
        raise Unsupported(f"its task.toml is malformed ({first_line(error)})") from error


@cache
def _warn_of_an_unknown_key(name: str) -> None:
    """Once for each. Harbor passes over it too, and published tasks have some."""
    warn(f"A task.toml has {name!r:.60}, which Harbor's format lacks, so it has no effect.")


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise Unsupported(f"its {path.name} is not UTF-8 text")
    return text


def _check_files(folder: Path) -> None:
    """A task comes from a stranger, and must not take the user's files into its sandbox."""
    size, root = 0, folder.resolve()
    for above, folders, files in os.walk(folder):
        for path in (Path(above, name) for name in (*folders, *files)):
            if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(root):
                raise Unsupported(f"its {path.relative_to(folder)} is a link that leads out of the task")
            size += path.lstat().st_size
    if size > MOST_FILE_BYTES:
        raise Unsupported(f"its files are larger than {MOST_FILE_BYTES // 2**30} GiB")
    for script in (folder / "tests/test.sh", folder / "solution/solve.sh"):
        if script.is_file() and b"\r\n" in script.read_bytes()[:4096]:
            raise Unsupported(f"its {script.name} has Windows line endings, on which bash fails")


def _unsupported_uses(config: dict[str, Any], sections: dict[str, Any], folder: Path) -> Iterator[str]:
    if config.get("steps"):
        yield "steps"
    for section, keys in _UNSUPPORTED.items():
        yield from (f"{section}.{key}" for key in keys if sections[section].get(key))
    yield from (
        f"{name}.user" for name in ("agent", "verifier") if sections[name].get("user", 0) not in (0, "0", "root")
    )
    if sections["environment"].get("os", "linux").lower() != "linux":
        yield "another system than Linux"
    if sections["verifier"].get("environment_mode") == "separate":
        yield "a separate verifier"
    yield from (
        path.name for pattern in ("environment/*compose.y*ml", "**/.harborignore") for path in folder.glob(pattern)
    )


def _variables(written: dict[str, Any]) -> dict[str, str]:
    variables = {}
    for name, value in written.items():
        template = _FROM_THE_HOST.fullmatch(str(value))
        if template and template[2] is None:
            raise Unsupported(f"it takes {template[1]} from your environment, which no try may see")
        variables[name] = template[2] if template else str(value)
    return variables


def _limits(sections: dict[str, Any]) -> Limits:
    environment = sections["environment"]

    def megabytes(name: str) -> int | None:
        if name not in environment:
            return environment.get(f"{name}_mb")
        size = environment[name].strip().upper()  # the older form, as in "2G"
        return int(float(size[:-1]) * {"K": 1 / 1024, "M": 1, "G": 1024}[size[-1]])

    given = {
        "agent_seconds": sections["agent"].get("timeout_sec"),
        "test_seconds": sections["verifier"].get("timeout_sec"),
        "memory_mb": megabytes("memory"),
        "disk_mb": megabytes("storage"),
        "cpus": environment.get("cpus"),
    }
    limits: dict[str, Any] = {name: float(value) for name, value in given.items() if value is not None}
    if not all(0 < value < 1e9 for value in limits.values()):
        raise ValueError("a limit is not a number above zero")
    return Limits(**{name: int(value) if name.endswith("_mb") else value for name, value in limits.items()})


def _read_prompts(path: Path) -> dict[Split, list[Any]]:
    tasks: dict[Split, list[Any]] = {split: [] for split in SPLITS}
    places = Counter[str]()
    for source in find_sources([str(path)]):
        for line, row in read_rows(source.path, ("prompt",), warn):
            # Tries are grouped by name. A JSON list may have one line, and files in two folders the same name.
            place = f"{source.path.name}:{line}"
            places[place] += 1
            name = place if places[place] == 1 else f"{place}#{places[place]}"
            try:
                tasks[source.split].append(_prompt_task(row, name))
            except BadRow as error:
                raise UserError(f"{place_in(source.path, line)}: {error}. Check --tasks.") from error
            if sum(map(len, tasks.values())) > MOST_ROWS:
                raise UserError(f"{path} has more than {MOST_ROWS:,} rows. Give --tasks a sample of it.")
    if not any(tasks.values()):
        raise UserError(f"{path} holds no task: no task.toml, and no row.")
    return tasks


def _prompt_task(row: Any, name: str) -> PromptTask:
    if isinstance(row, BadRow):
        raise row
    keys = {column_name(key): key for key in row} if isinstance(row, dict) else {}
    prompt = row[keys["prompt"]] if "prompt" in keys else None
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise BadRow("it has no prompt")
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    _, conversation = read_conversation({"messages": messages})
    if conversation["messages"][-1]["role"] == "assistant":
        raise BadRow("its prompt ends with the assistant's message")
    for message in conversation["messages"]:
        if message["role"] == "assistant":
            message["context_only"] = True
    columns = {key.strip(): value for key, value in row.items() if key != keys["prompt"]}
    return PromptTask(name, conversation, {"prompt": prompt, **columns})


def _digest_of_a_folder(folder: Path) -> str:
    files = [path for path in sorted(folder.rglob("*")) if os.access(path, os.R_OK) and path.is_file()]
    return _digest([(path.relative_to(folder).as_posix(), hash_file(path)) for path in files])


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
