"""Calls to the Hugging Face hub: retried where that is safe, explained where they fail, and never showing the token."""

import os
import time
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import httpx
from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from ..console import warn
from ..errors import TrainingError, UserError, first_line

T = TypeVar("T")

_PAUSES = (1, 2, 4, 8, 16, 30)  # seconds before each further try
_LONGEST_PAUSE = 300


class HubClient:
    def __init__(self) -> None:
        if not (token := get_token()):
            raise UserError("The cloud needs a Hugging Face token with write access. Run: hf auth login")
        self.token = token
        self.api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token)

    @cached_property
    def user(self) -> str:
        return self.call("say whose token this is", self.api.whoami)["name"]

    def call(self, purpose: str, request: Callable[[], T], may_repeat: bool = True) -> T:
        """Without `may_repeat`, it is sent again only if the hub turned it away, so that no job starts twice."""
        for pause in (*_PAUSES, None):
            try:
                return request()
            except (httpx.HTTPError, LocalEntryNotFoundError) as error:
                answer = error.response if isinstance(error, HfHubHTTPError | httpx.HTTPStatusError) else None
                status = answer.status_code if answer else None
                is_passing = status == 429 or (may_repeat and (status is None or status >= 500))
                if pause is None or not is_passing:
                    raise self._explained(purpose, status, error) from None
                asked = answer.headers.get("Retry-After", "") if answer else ""
                pause = min(int(asked), _LONGEST_PAUSE) if asked.isdigit() else pause
                warn(f"The hub did not {purpose} ({f'HTTP {status}' if status else 'no answer'}). Again in {pause} s.")
                time.sleep(pause)
        raise AssertionError("the last try returns or raises")

    def redacted(self, text: str) -> str:
        return text.replace(self.token, "[token]")

    def _explained(self, purpose: str, status: int | None, error: Exception) -> Exception:
        cause = self.redacted(getattr(error, "server_message", None) or first_line(error)).rstrip(".")
        message = f"The hub did not {purpose} ({f'HTTP {status}: ' * bool(status)}{cause})."
        if status in (401, 403):
            return UserError(f"{message} Use a token that may write repositories and run jobs: hf auth login")
        if status == 402:
            return UserError(f"{message} Add credit in the account's billing settings.")
        if status is None:
            return UserError(f"{message} Check the network and HF_ENDPOINT, then repeat the command.")
        return TrainingError(f"{message} Repeat the command later.")
