"""What the samplers on another program's server share. Each answer is one streamed request, in a thread."""

import json
import threading
from abc import abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from ..errors import TrainingError, first_line
from .sampler import Answer, Sampler

_MOST_AT_ONCE, _SECONDS_A_STEP = 256, 0.05


class RemoteSampler(Sampler):
    """It is given token ids, so its prompts are the trained ones whatever that program does with templates."""

    program: str
    route: str

    def __init__(self, url: str, key: str | None = None) -> None:
        """Asks the server for its context."""
        super().__init__()
        self._client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(3600, connect=30),
            limits=httpx.Limits(max_connections=_MOST_AT_ONCE + 1, max_keepalive_connections=0),
            trust_env=False,
        )
        self._threads, self._has_ended = ThreadPoolExecutor(_MOST_AT_ONCE), threading.Event()
        self._started: set[Answer] = set()
        try:
            self.context = self._ask_for_the_context()
        except (LookupError, TypeError, ValueError) as error:
            raise self._broke_off(error) from error

    def forget(self) -> None:
        """The server keeps its own cache."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def ask(self, route: str, body: Any = None) -> httpx.Response:
        """A request that is not streamed: a GET, unless it has a body."""
        try:
            return self._checked(self._client.request("GET" if body is None else "POST", route, json=body))
        except httpx.HTTPError as error:
            raise self._broke_off(error) from error

    def _advance(self, answers: list[Answer]) -> None:
        for answer in answers:
            if answer not in self._started:
                self._threads.submit(self._stream, answer)
        self._started = set(answers)
        if answers:
            self._has_ended.wait(_SECONDS_A_STEP)
            self._has_ended.clear()

    def _stream(self, answer: Answer) -> None:
        """Closing the connection makes the server drop a cancelled answer."""
        if answer.stop_reason:
            return
        tokens = min(answer.sampling.max_new_tokens, self.context - len(answer.prompt))
        try:
            with self._client.stream("POST", self.route, json=self._body(answer, tokens)) as response:
                self._take(self._chunks(self._checked(response), answer), answer)
            answer.end("failed", TrainingError(f"{self.program} ended an answer early."))
        except TrainingError as error:
            answer.end("failed", error)
        except (httpx.HTTPError, LookupError, TypeError, ValueError) as error:
            answer.end("failed", self._broke_off(error))
        finally:
            self._has_ended.set()

    def _chunks(self, response: httpx.Response, answer: Answer) -> Iterator[Any]:
        for line in response.iter_lines():
            if answer.stop_reason:
                return
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise TrainingError(f"{self.program} failed: {chunk['error']!s:.300}")
                yield chunk

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_error:
            response.read()
            raise TrainingError(f"{self.program} refuses {response.url.path}: {response.text:.300}")
        return response

    def _broke_off(self, error: Exception) -> TrainingError:
        return TrainingError(f"{self.program} does not answer as expected ({first_line(error)}).")

    @abstractmethod
    def _ask_for_the_context(self) -> int: ...

    @abstractmethod
    def _body(self, answer: Answer, tokens: int) -> dict[str, Any]:
        """Of the request for so many tokens at most."""

    @abstractmethod
    def _take(self, chunks: Iterator[Any], answer: Answer) -> None:
        """Adds the events' tokens to the answer, and ends it where the server does."""


def common_fields(answer: Answer) -> dict[str, Any]:
    """Those that both servers name alike. Each is given, since a server has defaults of its own."""
    how = answer.sampling
    return {
        **{"prompt": answer.prompt, "stream": True, "seed": answer.seed},
        **{"temperature": 0 if how.is_greedy else how.temperature, "top_k": how.top_k, "min_p": how.min_p},
        "top_p": max(how.top_p, 1e-6),
        **{"frequency_penalty": how.frequency_penalty, "presence_penalty": how.presence_penalty},
    }
