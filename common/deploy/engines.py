"""vLLM, llama.cpp and mlx-lm as samplers, each on a verified export of the run."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from ..console import say
from ..errors import TrainingError, UserError
from ..export import export, llama_cpp
from ..export.gguf import rotary_flags
from ..export.options import Options
from ..inference.result import Result
from ..planner.cache import CACHE_SHARE
from ..planner.hardware import this_machine
from ..sampling import vllm
from ..sampling.llama_cpp import LlamaCppSampler
from ..sampling.sampler import UNSTATED_CONTEXT, Sampler
from ..settings.schema import Precision
from . import vllm_flags
from .arguments import Flags, flags_in, not_given

_SECONDS_TO_END = 20


def mlx_sampler(result: Result, precision: Precision | None) -> Sampler:
    """In this process."""
    from mlx_lm import load

    from ..modeling.mlx.loading import compile_only_on_metal
    from ..sampling.mlx import MlxSampler

    folder, trusts = _exported(result, "mlx", precision), result.settings.trust_remote_code
    compile_only_on_metal()
    model, _ = load(str(folder), {"trust_remote_code": trusts}, trust_remote_code=trusts)
    free_bytes = this_machine().device_memory - sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return MlxSampler(model, result.context or UNSTATED_CONTEXT, CACHE_SHARE * free_bytes)


@contextmanager
def server_of(
    engine: str, result: Result, precision: Precision | None, words: Sequence[str]
) -> Iterator[tuple[Sampler, subprocess.Popen[bytes]]]:
    """Runs vLLM or llama.cpp until the block ends, on loopback and with a key that only this process has."""
    command, key = command_for(engine, result, precision, words), secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, variables = f"http://127.0.0.1:{port}", {"VLLM_API_KEY": key, "LLAMA_API_KEY": key}
    say(f"Starting {engine}.")
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], env=os.environ | variables
    ) as process:
        try:
            while not _is_ready(url):
                check_is_running(engine, process)
                time.sleep(0.2)
            yield (vllm.VllmSampler if engine == "vllm" else LlamaCppSampler)(url, key), process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_END)
            process.kill()


def check_is_running(engine: str, process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        raise TrainingError(f"{engine} has ended, with status {process.returncode}. Its own messages are above.")


def command_for(engine: str, result: Result, precision: Precision | None, words: Sequence[str]) -> list[str]:
    """All but the address. A model that does not fit is refused before its export is made."""
    if engine == "vllm":
        program, given = _vllm(), vllm_flags.given_flags(words)
        flags: Flags = {"--trust-remote-code": None} if result.settings.trust_remote_code else {}
        flags |= vllm.FLAGS | vllm_flags.size_flags(result, given)
        return [program, "serve", str(_exported(result, "merged", precision)), *not_given(flags, given), *words]
    program, given = str(llama_cpp.find().server), flags_in(words, {"-m": "--model", "-lv": "--log-verbosity"})
    flags = {"--model": str(next(_exported(result, "gguf", precision).glob("*.gguf"))), **rotary_flags(result)}
    return [program, *not_given(flags | {"--log-verbosity": "1"}, given), *words]


def _exported(result: Result, kind: str, precision: Precision | None) -> Path:
    """The export lies beside the run, and the next start finds it there."""
    return Path(export(result, Options(kind, precision))["folder"])


def _vllm() -> str:
    if found := shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent):
        return found
    raise UserError("--engine vllm needs the program vllm on the PATH. Install it in an environment of its own.")


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
