"""`serve`: puts a result behind the server, on the engine that is asked for."""

import ipaddress
import os
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..console import say, warn
from ..errors import UserError, first_line
from ..families import hub
from ..inference import Side
from ..inference.loading import LoadedModels, LoadOptions
from ..inference.result import Result
from ..sampling.sampler import Sampler
from ..sampling.tree import TreeSampler
from ..serving.app import Server, in_the_background
from ..serving.guard import Guard
from ..serving.model import ServedModel
from ..serving.recording import Recorder
from . import engines
from .clients import KEY_VARIABLE, client_settings

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class ServeOptions:
    """The flags of `serve`."""

    host: str = "127.0.0.1"
    port: int = 8000
    engine: str = "auto"
    engine_arguments: tuple[str, ...] = ()  # what follows `--`
    api_key: str | None = None
    allow_host: tuple[str, ...] = ()
    record: Path | None = None
    base: bool = False
    cache_tokens: int | None = None


def serve(result: Result, loading: LoadOptions, options: ServeOptions) -> None:
    """Until it is interrupted."""
    if not result.is_chat_model:
        raise UserError(f"{result.folder} has no chat template, so it cannot answer a conversation.")
    engine = LoadedModels(result, loading).backend if options.engine == "auto" else options.engine
    _refuse_what_the_engine_lacks(engine, loading, options)
    with _listen(options) as listener, ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        host, port = listener.getsockname()[:2]
        address = ipaddress.ip_address(host)
        given_key = options.api_key or os.environ.get(KEY_VARIABLE) or None
        key = given_key or (None if address.is_loopback else f"zen-{secrets.token_hex(16)}")
        recorder = Recorder(options.record.expanduser(), key) if options.record else None
        sampler, check_the_engine = _open_sampler(engine, result, loading, options, stack)

        name = result.folder.resolve().name + ("-base" if options.base else "")
        model = ServedModel(name, result.labeller, sampler, result.was_trained_to_think, _usual_sampling(result))
        names = {options.host, *options.allow_host, *([] if address.is_loopback else [socket.gethostname()])}
        server = Server(model, Guard(key, frozenset(map(str.lower, names))), recorder.write if recorder else None)
        stack.enter_context(in_the_background(server.app, listener))

        reachable = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
        url, thinking = f"http://{reachable}:{port}", ", thinking as it was trained" if model.thinks else ""
        say(f"Serving the model {name!r} at {url}/v1, for up to {sampler.context:,} tokens{thinking}. Ctrl-C ends it.")
        if recorder:
            say(f"Recording in {recorder.path}.")
        if key and not given_key:
            say(f"Other machines can reach it, so it needs a key:\n  export {KEY_VARIABLE}={key}")
        elif key:
            say(f"The commands below take its key from {KEY_VARIABLE}.")
        say(client_settings(url, name, sampler.context, has_a_key=bool(key)))
        while True:
            check_the_engine()
            try:
                sampler.step(_SECONDS_BETWEEN_LOOKS)
            except (RuntimeError, MemoryError) as error:  # their clients have been told, and the next may do better
                warn(f"The open requests failed: {first_line(error)}")


def _refuse_what_the_engine_lacks(engine: str, loading: LoadOptions, options: ServeOptions) -> None:
    is_embedded = engine == "transformers" or (engine == "mlx" and options.base)
    if engine in ("transformers", "mlx") and options.engine_arguments:
        raise UserError(
            "What follows -- goes to --engine vllm or llama.cpp. "
            f"The {engine} engine cannot take {options.engine_arguments[0]!r}."
        )
    if options.base and not is_embedded:
        raise UserError(f"--engine {engine} serves an export of the run. For --base, use --engine transformers.")
    if loading.quantization and not is_embedded:
        raise UserError(f"--quantization is for --engine transformers. For {engine}, use export --quantize.")
    if options.cache_tokens and engine != "transformers":
        raise UserError(f"--cache-tokens is for --engine transformers. {engine} sizes its own cache.")


def _open_sampler(
    engine: str, result: Result, loading: LoadOptions, options: ServeOptions, stack: ExitStack
) -> tuple[Sampler, Callable[[], None]]:
    """With a function that raises if the engine's own process has ended."""
    if engine in ("vllm", "llama.cpp"):
        running = engines.server_of(engine, result, loading.precision, options.engine_arguments)
        sampler, process = stack.enter_context(running)
        return sampler, partial(engines.check_is_running, engine, process)
    if engine == "mlx" and not options.base:
        return engines.mlx_sampler(result, loading.precision), lambda: None
    side: Side = "base" if options.base else "tuned"
    result.model_path(side)
    sampler = LoadedModels(result, LoadOptions(engine, loading.quantization, loading.precision))[side].sampler
    if options.cache_tokens:
        if not isinstance(sampler, TreeSampler):
            raise UserError("This model's answers share no cache, so leave --cache-tokens out.")
        sampler.resize(options.cache_tokens)
    return sampler, lambda: None


def _usual_sampling(result: Result) -> dict[str, Any]:
    """That of the base model's generation config."""
    config = hub.load_generation_config(result.model_path("tuned"), result.config("tuned")).to_diff_dict()
    fields = {name: config[name] for name in ("top_p", "top_k", "min_p", "repetition_penalty") if config.get(name)}
    return fields | {"temperature": config.get("temperature", 1.0) if config.get("do_sample") else 0.0}


def _listen(options: ServeOptions) -> socket.socket:
    """Before the model loads, so that a taken port shows at once. Clients are refused until it has loaded."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise UserError(
            f"Cannot listen on {options.host}, port {options.port} ({cause}). Choose another --port or --host."
        ) from error
    return listener
