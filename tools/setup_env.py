"""Creates .venv for this machine's hardware and installs the project in it. Uses the standard library alone."""

import argparse
import hashlib
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
STAMP = VENV / "installed.sha256"


def detect_hardware() -> str:
    if platform.system() == "Darwin" and platform.machine() == "arm64":
        return "mlx"
    if shutil.which("nvidia-smi") and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout:
        return "cuda"
    return "cpu"


def install(extras: str) -> None:
    python = VENV / "bin" / "python"
    if not (VENV / "bin" / "pip").exists():
        subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    # torch goes first, or another package pulls in a newer build of several GB.
    torch = next(line for line in (ROOT / "requirements-base.txt").read_text().split() if line.startswith("torch=="))
    subprocess.run([*pip, torch], check=True)
    subprocess.run([*pip, "--editable", f"{ROOT}[{extras}]"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", choices=["auto", "cuda", "mlx", "cpu"], default="auto")
    parser.add_argument("--dev", action="store_true", help="add what tests, benchmarks and linters need")
    parser.add_argument("--unsloth", action="store_true", help="add Unsloth")
    parser.add_argument("--eval", action="store_true", help="add lm-eval")
    arguments = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything has checked the version
        sys.exit("Zen Trainer needs Python 3.11 or newer. Name one: make setup PYTHON=python3.12")

    hardware = detect_hardware() if arguments.hardware == "auto" else arguments.hardware
    inputs = [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("requirements-*.txt"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs) + bytes(ROOT)).hexdigest()
    # The tests cover quantization and compare with TRL, so a Mac gets those packages as well.
    extras = [hardware, "cpu", "dev"] if arguments.dev else [hardware]
    extras += ["unsloth"] * arguments.unsloth + ["eval"] * arguments.eval
    installed = STAMP.read_text().split() if STAMP.exists() else []
    if {digest, *extras} <= set(installed):
        return

    print(f"Setting up .venv for {hardware}. The first time takes a few minutes.", flush=True)
    try:
        install(",".join(dict.fromkeys(extras)))
    except subprocess.CalledProcessError as error:
        sys.exit(f"Set-up failed at: {' '.join(error.cmd)}")
    STAMP.write_text("\n".join([digest, *extras]))


if __name__ == "__main__":
    main()
