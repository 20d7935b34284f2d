"""What a client may ask for, and how it is told that it may not."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from graphsplit.errors import suggest

_MOST_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 32, 256
# Clients send these unasked. Each is accepted with a value that changes nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "min_p": [0],
    "min_tokens": [0],
    "parallel_tool_calls": [True, False],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}
_ROUTES = {"prompt": "/v1/completions", "messages": "/v1/chat/completions"}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
_Count = Annotated[int, Field(ge=1)]
_Listed = Annotated[int, Field(ge=0, le=_MOST_LOGPROBS)]


class Ask(_Strict):
    """What both endpoints take."""

    model: str | None = None
    max_tokens: _Count | None = None
    n: _Count = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], BeforeValidator(_listed), Field(max_length=_MOST_STOPS)] = []
    stop_token_ids: list[Any] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    user: str | None = None

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def listed_logprobs(self) -> int | None:
        """How many of the likeliest tokens to list. With None, there are no log-probabilities."""
        raise NotImplementedError


class CompletionAsk(Ask):
    prompt: Any
    logprobs: _Listed | None = None

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given if is_batch else [given]

    @property
    def listed_logprobs(self) -> int | None:
        return self.logprobs


def _text_of(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not is_text or not isinstance(part.get("text"), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


class Message(_Strict):
    # A reply that is sent back has more fields. The template may read them.
    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text_of)]

    def for_template(self) -> dict[str, Any]:
        fields = {name: value for name, value in self if value is not None}
        return fields | {"role": "system" if self.role == "developer" else self.role}


class ChatAsk(Ask):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Listed = 0
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, so_far: ValidationInfo) -> int:
        if count and not so_far.data.get("logprobs"):
            raise ValueError("this needs logprobs to be true, or else must be 0")
        return count

    @property
    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def listed_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


_Ask = TypeVar("_Ask", bound=Ask)


def parse(body: bytes, kind: type[_Ask]) -> _Ask:
    """A null is the same as no value."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(given, dict):
        raise ApiError(400, f"the body must be a JSON object, not a {type(given).__name__}.")
    given = {
        name: value
        for name, value in given.items()
        if value is not None and value not in _NEUTRAL.get(name, ())
    }
    for name in given:
        if name not in kind.model_fields:
            raise _unsupported(name, kind)
    try:
        return kind.model_validate(given)
    except ValidationError as errors:
        first = errors.errors()[0]
        param = ".".join(map(str, first["loc"]))[:80]
        fault = first["msg"].removeprefix("Value error, ")
        found = "" if first["type"] == "missing" else f", but it is {first['input']!r:.80}"
        raise ApiError(400, f"{param}: {fault}{found}.", param, "invalid_value") from None


def _unsupported(name: str, kind: type[Ask]) -> ApiError:
    name = name[:80]
    if name in _NEUTRAL:
        fix = f" Leave it out, or set it to {json.dumps(_NEUTRAL[name][0])}."
    elif name in _ROUTES:
        fix = f" Send it to {_ROUTES[name]}."
    else:
        fix = suggest(name, kind.model_fields) or " Leave it out."
    return ApiError(400, f"{name!r} is not supported.{fix}", name, "unsupported_parameter")
