"""Makes command-line flags from the settings class. A flag that was not typed leaves no value behind.

That is what lets a flag outrank YAML and a recipe. tyro and jsonargparse fill in every default, so argparse stays.
"""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar, get_args, get_origin

from ..console import notices_to_stderr
from ..errors import Stopped, UserError, suggest
from ..settings.schema import LIST_SETTINGS, SETTING_NAMES, Precision, Settings, flag_for
from ..settings.yaml_file import YAML_ALIASES

if TYPE_CHECKING:
    from ..inference.result import Result

_METAVARS = {int: "N", float: "X"}
T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """argparse's parser, with our flags. Its errors are UserErrors, which suggest the nearest flag."""

    def __init__(self, prog: str, description: str | None, usage: str = "%(prog)s [options]") -> None:
        super().__init__(prog, usage, description, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_settings(self, names: Iterable[str], also_repeated: Sequence[str] = (), takes_config: bool = True) -> None:
        if takes_config:
            self.add_argument("--config", metavar="FILE.yaml", help="settings; a flag outranks the file")
        for name in names:
            field = Settings.model_fields[name]
            kinds = (field.annotation, *get_args(field.annotation))
            options: dict[str, Any] = {"dest": name, "help": field.description}
            if bool in kinds:
                options["action"] = argparse.BooleanOptionalAction
            else:
                options["action"] = "append" if name in (*LIST_SETTINGS, *also_repeated) else "store"
                options["metavar"] = _metavar(kinds)
            self.add_argument(flag_for(name), **options)

    def typed(self, argv: Sequence[str]) -> dict[str, Any]:
        namespace, unknown = self.parse_known_intermixed_args(argv)
        if unknown:
            word = unknown[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected argument {word!r}: each value follows its own flag, as in --data FILE")
            name = YAML_ALIASES.get(word.lstrip("-").replace("-", "_"))
            meant = flag_for(name) if name and flag_for(name) in self._option_string_actions else word
            raise UserError(f"Unknown option {word!r}. {suggest(meant, self._option_string_actions)}")
        return vars(namespace)


def training_flags(
    program: str, description: str | None, argv: Sequence[str], several_models: bool = False
) -> dict[str, Any]:
    """The flags that were typed for a command that trains."""
    parser = Parser(program, description)
    parser.add_argument("--use-qlora", action="store_true", help="short for --use-lora --quantization 4bit")
    parser.add_settings(SETTING_NAMES, also_repeated=["model"] if several_models else [])
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    flags = parser.typed(argv)
    flags.pop("local_rank", None)
    return flags


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    """An argument type that takes only numbers above zero."""

    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < 1e15:
            raise argparse.ArgumentTypeError(f"it must be a number above zero, not {text}")
        return value

    return number


def _metavar(kinds: tuple[Any, ...]) -> str:
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "|".join(get_args(kind))
    return next((word for kind, word in _METAVARS.items() if kind in kinds), "TEXT")


def result_parser(command: str, description: str, loads: bool, chooses_backend: bool = True) -> Parser:
    """With the run's argument. `loads` adds the flags of a command that loads the model."""
    parser = Parser(f"zen-trainer {command}", description, usage="%(prog)s RUN [options]")
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder or a delta's" + (", or a plain model" if loads else ""))
    add("--base-model", metavar="MODEL", help="where the base is, if it has moved")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    if loads and chooses_backend:
        add("--backend", choices=("transformers", "mlx"), help="what runs the model (mlx if that trained it)")
    if loads:
        add("--quantization", choices=("none", "4bit", "8bit"), help="of the base (as in training)")
        add("--precision", choices=get_args(Precision), help="arithmetic (chosen for the hardware)")
    return parser


def open_result(flags: dict[str, Any]) -> "Result":
    """The result that the flags name."""
    from ..inference.result import Result

    return Result(flags["run"], flags.get("base_model"), flags.get("trust_remote_code", False))


def options_from(kind: type[T], flags: dict[str, Any]) -> T:
    """A dataclass, filled from the flags that have its fields' names."""
    return kind(**{field.name: flags[field.name] for field in fields(kind) if field.name in flags})  # type: ignore[arg-type]


@contextlib.contextmanager
def working_on_a_result(flags: dict[str, Any]) -> Iterator[None]:
    """Keeps standard output for JSON, if that is asked for, and turns Ctrl-C into one line."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # accelerate imports DeepSpeed, which nothing here uses
    try:
        with notices_to_stderr() if flags.get("json") else contextlib.nullcontext():
            yield
    except Stopped:
        raise
    except KeyboardInterrupt:
        raise Stopped("Interrupted.") from None
