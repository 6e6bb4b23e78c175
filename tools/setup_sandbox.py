"""Installs bubblewrap on a Linux machine that lacks it: Debian's for root, and else conda-forge's, into the cache.

It uses the standard library alone.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from common.settings.paths import cache_folder


def commands(folder: Path) -> "list[list[str]]":
    if os.geteuid() == 0 and shutil.which("apt-get"):
        return [["apt-get", "update", "-qq"], ["apt-get", "install", "-y", "-qq", "bubblewrap"]]
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        return []
    return [[conda, "create", "-y", "-q", "-p", str(folder), "--override-channels", "-c", "conda-forge", "bubblewrap"]]


def main() -> None:
    folder = cache_folder("bubblewrap")
    if sys.platform != "linux" or shutil.which("bwrap") or (folder / "bin/bwrap").exists():
        return
    if not commands(folder):
        print("Tries at tasks need a sandbox. Install one with 'sudo apt install bubblewrap', or start Docker.")
    for command in commands(folder):
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"Set-up failed at: {' '.join(command)}")


if __name__ == "__main__":
    main()
