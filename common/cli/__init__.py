"""The zen-trainer command, and the entry of the four scripts.

Imports are late, so that --help answers at once and a missing package gets a message like any other bad input.
"""

import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ChecksFailed, Stopped, TrainingError, UserError, explain_failed_import, printable, suggest

# Each has a module of its name here, with a `main`.
_COMMANDS = {
    "train": "Fine-tune a model on your data, or on the bundled identity set.",
    "train-all": "Train several models on the same data. Repeat --model; --output-dir holds their folders.",
    "job": "Look at a run's cloud job, follow it and fetch its result, or cancel it.",
    "check-data": "Show what a model would be trained on, without loading its weights.",
    "check-tasks": "Find the tasks whose solution fails, or that pass when nothing is done. Exits 1 if there is any.",
    "plan": "Say whether a run fits, and what it takes in memory, time and money. No weights are fetched.",
    "models": "List the registry's models, with their sizes and the hardware that they need.",
    "eval": "Judge a result beside its base: tasks, loss, identity, tool calls and drift. Exits 1 if a check fails.",
    "chat": "Talk to a result, and to its base beside it.",
    "serve": "Serve a result to Claude Code, Codex and OpenAI clients.",
    "export": "Write a result as a merged model, GGUF, MLX or BitDelta, verified in its runtime.",
    "report": "Write one HTML page on a run, or on several overlaid.",
    "setup-gguf": "Install llama.cpp's converter and programs into the cache, for export --format gguf.",
    "demo": "Teach SmolLM2-135M that it is Zen Nano, and show answers before and after.",
    "demo-agent": "Teach SmolLM2-135M to call tools, on generated sessions, and judge it.",
    "demo-tasks": "Teach SmolLM2-135M shell tasks: from a few demonstrations, and then from rewards.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status: 2 for bad input, and 1 for any other failure."""
    return _exit_status(lambda: _dispatch(sys.argv[1:] if argv is None else list(argv)))


def run_script(recipe: Mapping[str, Any], description: str | None, *, family: bool = False) -> int:
    """Runs a script's recipe under the command line's flags, and returns the exit status."""

    def command() -> None:
        from ..settings.recipes import resolve, resolve_family
        from .flags import training_flags

        flags = training_flags(Path(sys.argv[0]).name, description, sys.argv[1:])
        from .train import train

        train((resolve_family if family else resolve)(recipe, flags))

    return _exit_status(command)


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0] in ("-h", "--help"):
        print("usage: zen-trainer COMMAND [options]\n")
        print(*(f"  {name:12}{description}" for name, description in _COMMANDS.items()), sep="\n")
    elif argv[0] in _COMMANDS:
        importlib.import_module(f".{argv[0].replace('-', '_')}", __name__).main(argv[1:], _COMMANDS[argv[0]])
    elif argv[0] in ("--as-rank", "--in-job"):
        importlib.import_module(".train", __name__).serve(argv)
    else:
        raise UserError(f"Unknown command {argv[0]!r}. {suggest(argv[0], _COMMANDS)}")


def _exit_status(command: Callable[[], None]) -> int:
    # Libraries read these when they are imported. What they would report, we check and report ourselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    gc.set_threshold(20_000)  # at the default, the collector spends over a second on the libraries as they load
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a row's letters
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        command()
    except UserError as error:
        return _fail(str(error), 2)
    except ModuleNotFoundError as error:
        return _fail(explain_failed_import(error), 2)
    except TrainingError as error:
        return _fail(str(error), 1)
    except ChecksFailed:
        return 1
    except Stopped as stop:
        print(printable(str(stop)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _fail("Interrupted. The same command goes on from the last checkpoint, if there is one.", 1)
    except BrokenPipeError:  # as in `check-data --dump | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0


def _fail(message: str, status: int) -> int:
    print(f"Error: {printable(message)}", file=sys.stderr)
    return status
