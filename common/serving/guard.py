"""Who may use the server, and how much of it."""

import ipaddress
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from .api import ApiError

MOST_BYTES = 32 * 2**20  # of a request, as Anthropic's API has it; images count, though the model sees none
MOST_REQUESTS, MOST_BYTES_AT_ONCE = 256, 256 * 2**20


@dataclass
class Guard:
    """Without a `key`, anyone who passes the other checks may ask. `names` are the server's own, beside localhost."""

    key: str | None = None
    names: frozenset[str] = frozenset()
    _requests: int = 0
    _bytes: int = 0

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """A web page can post to this machine, and under a name of its own can read the reply too."""
        host = headers.get("host", "")
        if not self._is_own(host):
            raise ApiError(403, "The Host header does not name this server. --allow-host adds a name.")
        if "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            raise ApiError(403, "Web pages of another origin may not use this server.")

    def check_key(self, headers: Mapping[str, str]) -> None:
        given = (headers.get("authorization", "").partition(" ")[2].strip(), headers.get("x-api-key", ""))
        if self.key and not any(secrets.compare_digest(each.encode(), self.key.encode()) for each in given):
            raise ApiError(401, "Send the server's key as a bearer token, or as x-api-key.", "invalid_api_key")

    @contextmanager
    def place(self, headers: Mapping[str, str]) -> Iterator[None]:
        """In the queue, for as long as the request is open."""
        size = int(headers.get("content-length") or MOST_BYTES)
        check_size(size)
        if self._requests >= MOST_REQUESTS or self._bytes + size > MOST_BYTES_AT_ONCE:
            limits = f"{MOST_REQUESTS} requests or {MOST_BYTES_AT_ONCE // 2**20} MiB"
            raise ApiError(429, f"The server holds at most {limits} at once. Try again.", "rate_limit_exceeded")
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    def _is_own(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if name == "localhost" or name in self.names:
                return True
            return ipaddress.ip_address(name).is_loopback or self.key is not None
        except ValueError:
            return False


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise ApiError(413, f"A request may have {MOST_BYTES // 2**20} MiB at most.")
