"""What the server needs of an API, and what the three APIs share."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..dataset.conversation import Conversation

if TYPE_CHECKING:
    from .replies import Delta, Reply

Json = dict[str, Any]
StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=32)]
Tokens = Annotated[int, Field(ge=1)]


class ApiError(Exception):
    """A refusal, which each API words in its own form."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


class PromptTooLong(ApiError):
    """Clients know it by its code or by its words, and compact their history."""

    def __init__(self, tokens: int, context: int) -> None:
        message = f"prompt is too long: {tokens} tokens > {context - 1} maximum"
        super().__init__(400, f"{message}. This model's maximum context length is {context} tokens.")
        self.code, self.tokens = "context_length_exceeded", tokens


class Options(BaseModel):
    """The fields that every API has or takes. The conversation's own are left to the readers of logs."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    # Those that the readers take, and those that cannot change an answer.
    READ_ELSEWHERE: ClassVar[tuple[str, ...]] = ("model", "tools", "metadata", "service_tier")

    stream: bool = False
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)  # vLLM's clients send -1 for all
    min_p: float | None = Field(default=None, ge=0, le=1)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    chat_template_kwargs: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, body: Json) -> Json:
        return {name: value for name, value in body.items() if value is not None}

    @classmethod
    def of(cls, body: Json) -> Any:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise ApiError(400, f"{'.'.join(map(str, first['loc'][:2])):.80}: {first['msg']}.") from error

    @property
    def unknown_fields(self) -> list[str]:
        return [name for name in self.model_extra or () if name not in self.READ_ELSEWHERE]


@dataclass
class Request:
    """What a request asks for, whatever its API."""

    conversation: Conversation
    options: Options
    max_tokens: int | None = None
    stop_strings: list[str] = field(default_factory=list)
    choices: int = 1
    allows_parallel_calls: bool = True
    thinks: bool | None = None  # None follows how the model was trained


class Api(ABC):
    """One request of an API, and its reply. Events are as they go on the wire."""

    id_prefix: ClassVar[str]

    def __init__(self, body: Json, model: str) -> None:
        self.body, self.model = body, model
        self.id, self.created = new_id(self.id_prefix), int(time.time())

    @abstractmethod
    def read(self, notes: Counter[str]) -> Request:
        """Counts in `notes` what the model cannot be shown, such as an image."""

    @abstractmethod
    def response(self, replies: list["Reply"]) -> Json:
        """The whole of it, as it is sent without streaming, and as it is recorded."""

    @abstractmethod
    def opening(self, prompt_tokens: int) -> Iterator[str]: ...

    @abstractmethod
    def events(self, delta: "Delta") -> Iterator[str]: ...

    @abstractmethod
    def closing(self, replies: list["Reply"]) -> Iterator[str]: ...

    @abstractmethod
    def ping(self) -> str:
        """Keeps the client waiting while a long prompt is read, or a long call is written."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The event for an error that comes once the stream has begun."""

    def streams(self, error: ApiError) -> bool:
        """Whether its clients expect this refusal as an event, and not as a status."""
        return False

    @staticmethod
    def error(error: ApiError) -> Json:
        """The body of a refusal, in OpenAI's form."""
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
        kind = kinds.get(error.status, "invalid_request_error")
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def event(data: Json) -> str:
    """A server-sent event, named by its `type` if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def refuse_unless(is_supported: bool, what: str) -> None:
    if not is_supported:
        raise ApiError(400, f"This server does not support {what}.", "unsupported_parameter")
