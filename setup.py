"""Feeds the requirements files to setuptools, whose own `file:` directive cannot follow `-r`."""

from pathlib import Path

from setuptools import setup


def requirements(file_name: str) -> list[str]:
    found: list[str] = []
    for line in (Path(__file__).parent / file_name).read_text().splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("-r "):
            found += requirements(line.removeprefix("-r "))
        elif line:
            found.append(line)
    return list(dict.fromkeys(found))


base = requirements("requirements-base.txt")
setup(
    install_requires=base,
    extras_require={
        extra: [line for line in requirements(f"requirements-{extra}.txt") if line not in base]
        for extra in ("cuda", "mlx", "cpu", "unsloth", "eval", "dev")
    },
)
