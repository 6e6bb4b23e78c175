"""The routes, and the thread in which they are served while the model's own thread steps the sampler."""

import asyncio
import socket
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import uvicorn
from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..console import warn
from ..dataset.conversation import BadRow
from ..dataset.read.values import check_nesting
from ..errors import UserError, first_line
from ..sampling.sampler import Sampling
from .api import Api, ApiError, Json, PromptTooLong, Request
from .chat_completions import ChatCompletions
from .exchange import Exchange
from .guard import Guard, check_size
from .messages import Messages
from .model import ServedModel
from .responses import Responses

APIS: dict[str, type[Api]] = {"/v1/chat/completions": ChatCompletions, "/v1/responses": Responses}
APIS["/v1/messages"] = Messages
Keep = Callable[[Exchange, Mapping[str, str]], None]  # takes a finished exchange, with its request's headers

_MALFORMED = (LookupError, TypeError, AttributeError, RecursionError, ValueError)
_SECONDS_TO_READ_A_BODY, _SECONDS_TO_FINISH, _MOST_NOTICES = 120, 1, 100
_STREAM: dict[str, Any] = {"media_type": "text/event-stream", "headers": {"cache-control": "no-cache"}}
_noticed: set[str] = set()


class _Respond(Response):
    """A response that does its work while it is sent, so that one block covers all of a request's life."""

    def __init__(self, work: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._work(scope, receive, send)


class Server:
    """`app` is the ASGI application."""

    def __init__(
        self,
        model: ServedModel,
        guard: Guard,
        keep: Keep | None = None,
        sampling: Callable[[Request, int], Sampling] | None = None,
    ) -> None:
        """`sampling` says how each choice of a request is drawn, where that is not the request's to say."""
        self._model, self._guard, self._keep, self._sampling = model, guard, keep, sampling or model.sampling
        self._reader, self._keeper = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self.app = FastAPI(openapi_url=None)
        for refusal in (ApiError, HTTPException):
            self.app.add_exception_handler(refusal, _refuse)
        self.app.add_api_route("/health", self._health)
        self.app.add_api_route("/v1/models", self._models)
        self.app.add_api_route("/v1/models/{name:path}", self._one_model)
        self.app.add_api_route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"])
        for path in APIS:
            self.app.add_api_route(path, self._answer, methods=["POST"])

    def _model_for(self, http: HttpRequest) -> ServedModel:
        """Refuses a request that may not ask."""
        self._guard.check_origin(http.headers)
        self._guard.check_key(http.headers)
        return self._model

    async def _health(self, http: HttpRequest) -> Json:
        self._guard.check_origin(http.headers)
        return {"status": "ok"}

    async def _models(self, http: HttpRequest) -> Json:
        """With the fields of OpenAI's list and of Anthropic's."""
        model = self._model_for(http)
        entry = {"id": model.name, "object": "model", "created": 0, "owned_by": "zen-trainer"}
        entry |= {"type": "model", "display_name": model.name, "created_at": "1970-01-01T00:00:00Z"}
        return {"object": "list", "data": [entry | {"max_model_len": model.sampler.context}], "has_more": False}

    async def _one_model(self, http: HttpRequest) -> Json:
        """Under any name, as a request may give any."""
        return (await self._models(http))["data"][0]

    async def _count_tokens(self, http: HttpRequest) -> Json:
        model = self._model_for(http)
        with self._guard.place(http.headers):
            api = Messages(await self._body(http), model.name)
            try:
                return {"input_tokens": len((await self._read(api, model))[1])}
            except PromptTooLong as error:
                return {"input_tokens": error.tokens}

    async def _answer(self, http: HttpRequest) -> Response:
        model = self._model_for(http)

        async def work(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                with self._guard.place(http.headers):
                    api = APIS[http.url.path](await self._body(http), model.name)
                    await self._exchange(api, model, http, send)
            except ApiError as error:
                await _refuse(http, error)(scope, receive, send)

        return _Respond(work)

    async def _exchange(self, api: Api, model: ServedModel, http: HttpRequest, send: Send) -> None:
        try:
            request, prompt = await self._read(api, model)
        except ApiError as error:
            if not api.streams(error):
                raise
            return await Response(api.failure(error), **_STREAM)(http.scope, http.receive, send)
        samplings = [self._sampling(request, choice) for choice in range(request.choices)]
        exchange = Exchange(api, request, model, prompt, samplings)

        async def keep(finished: Exchange) -> None:
            if self._keep:
                await asyncio.get_running_loop().run_in_executor(self._keeper, self._keep, finished, http.headers)

        async def abandon_when_the_client_hangs_up() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            exchange.abandon()

        watching = asyncio.create_task(abandon_when_the_client_hangs_up())
        try:
            if request.options.stream:
                await StreamingResponse(exchange.events(keep), **_STREAM).stream_response(send)
            else:
                await _json(await exchange.whole(keep))(http.scope, http.receive, send)
        finally:
            watching.cancel()
            exchange.abandon()

    async def _body(self, http: HttpRequest) -> Json:
        content = bytearray()
        try:
            async with asyncio.timeout(_SECONDS_TO_READ_A_BODY):
                async for chunk in http.stream():
                    content += chunk
                    check_size(len(content))
            return await asyncio.get_running_loop().run_in_executor(self._reader, _parse, content)
        except (ClientDisconnect, TimeoutError) as error:
            raise ApiError(400, "The request's body did not arrive.") from error

    async def _read(self, api: Api, model: ServedModel) -> tuple[Request, list[int]]:
        """In a thread, so that other requests go on meanwhile."""

        def read() -> tuple[Request, list[int]]:
            notes = Counter[str]()
            try:
                request = api.read(notes)
                prompt = model.prompt(request)
            except UserError as error:
                raise ApiError(400, str(error)) from error
            except BadRow as error:
                raise ApiError(400, f"The request cannot be answered: {error}.") from error
            except _MALFORMED as error:  # the readers check no field, so Python's own errors stand for bad ones
                detail = f"a field {error} is missing" if isinstance(error, KeyError) else first_line(error)
                raise ApiError(400, f"The request is malformed: {detail}.") from error
            for name in request.options.unknown_fields:
                _notice(f"A request has the field {name!r:.60}, which has no effect here.")
            for note in notes:
                _notice(f"A request has {note}.")
            return request, prompt

        return await asyncio.get_running_loop().run_in_executor(self._reader, read)


def _notice(message: str) -> None:
    """Once. Agents send new fields with each release, and a refusal would end their sessions."""
    if message not in _noticed and len(_noticed) < _MOST_NOTICES:
        _noticed.add(message)
        warn(message)


def _parse(content: bytearray) -> Json:
    try:
        body = msgspec.json.decode(content, type=Json)
        check_nesting(body)
    except (msgspec.MsgspecError, UnicodeError, RecursionError, BadRow) as error:
        raise ApiError(400, f"The body is no JSON object: {error}.") from error
    return body


def _json(content: Json, status: int = 200) -> Response:
    return JSONResponse(content, status, {"retry-after": "1"} if status == 429 else None)


def _refuse(http: HttpRequest, error: Any) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. This server answers POST on {', '.join(APIS)}.")
    is_anthropics = http.url.path.startswith("/v1/messages") or "anthropic-version" in http.headers
    return _json((Messages if is_anthropics else Api).error(error), error.status)


@contextmanager
def in_the_background(app: Any, listener: socket.socket) -> Iterator[None]:
    """Serves until the block ends. The sampler must be stepped meanwhile."""
    config = uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
    server = uvicorn.Server(config)
    listener.listen(config.backlog)
    thread = threading.Thread(target=partial(server.run, [listener]), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
