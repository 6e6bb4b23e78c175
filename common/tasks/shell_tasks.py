"""A seeded set of small shell tasks in Harbor's format. Held-out tasks have names and values of their own."""

import random
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ..settings.paths import bundled_file
from ..storage import remove, staged

_CONFIG = """schema_version = "1.4"

[metadata]
category = "{kind}"

[agent]
timeout_sec = 300.0

[verifier]
timeout_sec = 30.0

[environment]
network_mode = "no-network"
memory_mb = 512
storage_mb = 64
"""
_DOCKERFILE = "FROM debian:stable-slim\nWORKDIR /app\nCOPY files/ /app/\n"
_TEST = """#!/bin/bash
# Passes if /app holds exactly the expected folders and files, with their texts.
export LC_ALL=C
shopt -s globstar dotglob nullglob
found=$(cd /app && for path in **; do if [ -d "$path" ]; then echo "$path/"; else echo "$path: $(< "$path")"; fi; done)
echo "$found"
if [ "$found" = "$(< /tests/expected.txt)" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt
"""


def write_shell_tasks(folder: Path, seed: int, train: int, validation: int, wording: str = "instruction") -> None:
    """Into `train/` and `validation/`, with the kinds in turn. It replaces the folder.

    `wording` is the field of a kind that its instruction is made from.
    """
    recipe = YAML(typ="safe", pure=True).load(bundled_file("shell_tasks.yaml"))
    dice, kinds = random.Random(seed), list(recipe["kinds"].items())
    words = dice.sample(recipe["words"].split(), len(recipe["words"].split()))
    splits = {"train": (train, words[len(words) // 4 :]), "validation": (validation, words[: len(words) // 4])}
    with staged(folder) as made:
        for split, (count, own_words) in splits.items():
            for number in range(count):
                kind, template = kinds[number % len(kinds)]
                values = dict(zip("abcdefgh", dice.sample(own_words, 8), strict=True))
                worded = template | {"instruction": template[wording]}
                _write_task(made / split / f"{number:04}-{kind}", kind, worded, values)
        remove(folder)


def _write_task(folder: Path, kind: str, template: dict[str, Any], values: dict[str, str]) -> None:
    def filled(texts: dict[str, str | None]) -> dict[str, str | None]:
        return {name.format(**values): text and text.format(**values) for name, text in texts.items()}

    before = filled(template["files"])
    after = {name: text for name, text in (before | filled(template["changes"])).items() if text is not None}
    expected = [name if name.endswith("/") else f"{name}: {text}" for name, text in sorted(after.items())]
    files = {
        "task.toml": _CONFIG.format(kind=kind),
        "instruction.md": template["instruction"].format(**values) + "\n",
        "environment/Dockerfile": _DOCKERFILE,
        "solution/solve.sh": "#!/bin/bash\n" + "".join(f"{line.format(**values)}\n" for line in template["solution"]),
        "tests/test.sh": _TEST,
        "tests/expected.txt": "".join(f"{line}\n" for line in expected),
    }
    files |= {f"environment/files/{name}": f"{text}\n" for name, text in before.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755 if name.endswith(".sh") else 0o644)
