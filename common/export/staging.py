"""A folder that appears whole or not at all."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..errors import Stopped, TrainingError, UserError, first_line
from ..storage import remove, sync


@contextmanager
def staged(folder: Path) -> Iterator[tuple[Path, Path]]:
    """What becomes `folder`, and room to work in. Both lie in a hidden folder beside it, which only a kill leaves."""
    folder = folder.resolve()
    aside = folder.with_name(f".{folder.name}.partial")
    made, scratch, replaced = aside / "export", aside / "scratch", aside / "replaced"
    with ExitStack() as stack:
        try:
            aside.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(aside / "lock", timeout=0))
        except Timeout:
            raise UserError(f"Another export is writing {folder}. Wait, or choose another --output-dir.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write in {folder.parent} ({error.strerror}). Choose another --output-dir."
            ) from error
        stack.callback(remove, aside)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        try:
            for path in (made, scratch, replaced):
                remove(path)
            made.mkdir()
            scratch.mkdir()
            yield made, scratch
            _replace(folder, made, replaced)
        except KeyboardInterrupt:
            raise Stopped(f"Interrupted. Nothing was written to {folder}.") from None
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise TrainingError(f"The export failed ({cause}), and nothing was written to {folder}.") from error


def _replace(folder: Path, made: Path, replaced: Path) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            folder.rename(replaced)
        made.rename(folder)
    finally:
        if replaced.exists() and not folder.exists():
            replaced.rename(folder)
    sync(folder.parent)
