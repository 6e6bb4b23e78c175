"""What this machine has, as far as that can be known without importing torch."""

import importlib.util
from pathlib import Path

import psutil

from .errors import UserError

GIB = 2**30
_CGROUP = Path("/sys/fs/cgroup")


def free_host_memory() -> int:
    """Bytes that this process can still take. In a container the limit can be far below the machine's memory."""
    free = int(psutil.virtual_memory().available)
    limit_file = _CGROUP / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
        statistics = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        free = min(free, int(limit) - int(statistics["anon"]))
    return free


def require_package(package: str, needed_for: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UserError(f"{needed_for} needs the package {package}, which is missing. Run: pip install {package}")
