"""One request on its way through the sampler, to a reply or a stream of events."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from ..errors import first_line
from ..sampling.sampler import Answer, Sampling
from .api import Api, ApiError, Json, Request
from .model import ServedModel
from .replies import Delta, Reply

SECONDS_BETWEEN_PINGS = 10.0


class Exchange:
    """It lives in the server's event loop. The sampler's thread only wakes it."""

    def __init__(self, api: Api, request: Request, model: ServedModel, prompt: list[int], samplings: list[Sampling]):
        self.api, self.request, self.model, self._prompt = api, request, model, prompt
        self._loop, self._has_news = asyncio.get_running_loop(), asyncio.Event()
        answers = [Answer(prompt, sampling, self._wake) for sampling in samplings]
        tokenizer = model.labeller.tokenizer
        self.replies = [Reply(number, each, request, tokenizer, model.syntax) for number, each in enumerate(answers)]
        self.is_abandoned = False

    async def whole(self, keep: Callable[["Exchange"], Awaitable[None]]) -> Json:
        """`keep` is awaited before the client has the end, so that a client's next turn is kept after this one."""
        async for _ in self._deltas():
            pass
        await keep(self)
        return self.api.response(self.replies)

    async def events(self, keep: Callable[["Exchange"], Awaitable[None]]) -> AsyncIterator[str]:
        api, sent = self.api, self._loop.time()
        yield "".join(api.opening(len(self._prompt)))
        try:
            async for deltas in self._deltas():
                is_due = self._loop.time() - sent >= SECONDS_BETWEEN_PINGS
                if deltas or is_due:
                    yield "".join(text for delta in deltas for text in api.events(delta)) or api.ping()
                    sent = self._loop.time()
            await keep(self)
        except ApiError as error:
            yield api.failure(error)
        else:
            yield "".join(api.closing(self.replies))

    def abandon(self) -> None:
        """Frees its place in the sampler, if it still has one."""
        self.is_abandoned = True
        for reply in self.replies:
            reply.answer.cancel()

    async def _deltas(self) -> AsyncIterator[list[Delta]]:
        """What has come, after each token, and at least once between pings."""
        for reply in self.replies:
            self.model.sampler.submit(reply.answer)
        while not all(reply.has_ended for reply in self.replies):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), SECONDS_BETWEEN_PINGS)
            self._has_news.clear()
            deltas = [delta for reply in self.replies for delta in reply.grown()]
            for reply in self.replies:
                if reply.answer.error:
                    raise ApiError(500, f"The model failed: {first_line(reply.answer.error)}")
                if self.is_abandoned or (reply.answer.stop_reason == "cancelled" and not reply.stop_string):
                    raise ApiError(503, "The answer was broken off.")
            yield deltas

    def _wake(self, _: Answer) -> None:
        with suppress(RuntimeError):  # the loop has closed, and nobody waits
            self._loop.call_soon_threadsafe(self._has_news.set)
