"""`serve`: the flags of a server on a result."""

import argparse
import re
from pathlib import Path

from ..console import say
from ..errors import Stopped
from .flags import open_result, options_from, positive, result_parser, working_on_a_result

_OURS_ON_EITHER_SIDE = ("--host", "--port", "--api-key")  # of `--`, since clients reach only our server


def main(argv: list[str], description: str) -> None:
    parser = result_parser("serve", description, loads=True, chooses_backend=False)
    add = parser.add_argument
    add("--host", help="the address to listen on (127.0.0.1, which only this machine reaches)")
    add("--port", metavar="N", type=int, help="(8000; 0 takes a free one)")
    add(
        "--engine",
        choices=("auto", "transformers", "vllm", "mlx", "llama.cpp"),
        help="auto: transformers, or mlx if that trained it",
    )
    add("--api-key", metavar="KEY", help="that clients must send (ZEN_TRAINER_API_KEY; off loopback, one is made)")
    add("--allow-host", metavar="NAME", action="append", help="another name under which it is reached; repeatable")
    add("--record", metavar="FOLDER", type=Path, help="write each exchange there, as data that --data reads")
    add("--base", action="store_true", help="serve the run's untuned base instead")
    add("--cache-tokens", metavar="N", type=positive(int), help="that the cache holds (four contexts, if they fit)")
    parser.usage = "%(prog)s RUN [options] [-- ENGINE'S OPTIONS]"
    parser.epilog = "What follows -- goes to vllm or llama.cpp, and outranks the flags that it would get."
    end = argv.index("--") if "--" in argv else len(argv)
    ours = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in _OURS_ON_EITHER_SIDE:
        ours.add_argument(name, dest=name)
    moved, theirs = ours.parse_known_args(argv[end + 1 :])
    flags = parser.typed([*argv[:end], *(f"{name}={value}" for name, value in vars(moved).items())])
    flags["engine_arguments"] = tuple(theirs)
    if not 0 <= flags.get("port", 0) <= 65535:
        parser.error("--port must lie between 0 and 65535")
    if not flags.get("host", "given").strip():
        parser.error("--host is empty")
    if not re.fullmatch("[!-~]+", flags.get("api_key", "given")):
        parser.error("--api-key must be of visible ASCII characters, which a header can hold")
    if flags.get("cache_tokens", 2) < 2:
        parser.error("--cache-tokens must leave room for a prompt and its answer")
    try:
        with working_on_a_result(flags):
            from ..deploy import ServeOptions, serve
            from ..inference.loading import LoadOptions

            serve(open_result(flags), options_from(LoadOptions, flags), options_from(ServeOptions, flags))
    except Stopped:
        say("The server has stopped.")
