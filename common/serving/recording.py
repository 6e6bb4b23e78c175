"""`serve --record`: each exchange as a row, which `--data` reads."""

import json
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from ..console import warn
from ..dataset.clean.redaction import redact
from ..dataset.conversation import map_strings
from ..errors import UserError
from ..storage import append_privately, create
from .exchange import Exchange

_SESSION_HEADERS = ("x-claude-code-session-id", "session-id")  # Claude Code's, and Codex's


class Recorder:
    """One file for each start of the server, its owner's alone. It has no header, no secret and no key."""

    def __init__(self, folder: Path, key: str | None) -> None:
        self._key, self.count = key, 0
        self.path = folder / f"exchanges-{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.getpid()}.jsonl"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            create(self.path, private=True).close()
            self.path.unlink()  # an empty file is no data
        except OSError as error:
            raise UserError(f"Cannot record in {folder} ({error.strerror}). Check --record.") from error

    def write(self, exchange: Exchange, headers: Mapping[str, str]) -> None:
        row = {
            "session_id": next(filter(None, map(headers.get, _SESSION_HEADERS)), None),
            "timestamp": datetime.now(UTC).isoformat(),
            "served_with": exchange.model.template_options(exchange.request),
            "request": exchange.api.body,
            "response": exchange.api.response(exchange.replies),
        }
        if key := self._key:
            row = map_strings(row, lambda text: text.replace(key, "<API_KEY>"))
        try:
            append_privately(self.path, (json.dumps(redact(row)) + "\n").encode())
        except OSError as error:
            warn(f"An exchange was answered and not recorded: cannot write {self.path} ({error.strerror}).")
        else:
            self.count += 1
