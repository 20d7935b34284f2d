"""The bodies of calls: which fields are read, which are ignored, and which are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from qwen4exp.chat.content import content_of, media_in
from qwen4exp.engine.requests import MOST_BIAS, RANGES
from qwen4exp.media.items import MediaItem
from qwen4exp.media_options import checked_processor_kwargs
from qwen4exp.server.errors import ApiError

_MOST_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 32, 256
_MOST_TOOLS = 1024
_USE_FORMAT, _USE_TOOLS = "Use response_format.", "Use tools and tool_choice."
# These fields of OpenAI's, vLLM's and SGLang's would change the output. Each has the values that
# change nothing, and what to do instead. Any other field that is not read is ignored.
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json"], ([], _USE_FORMAT)),
    **dict.fromkeys(["guided_regex", "ebnf", "json_schema", "regex"], ([], _USE_FORMAT)),
    **dict.fromkeys(["structural_tag", "structured_outputs"], ([{}], _USE_FORMAT)),
    **dict.fromkeys(["allowed_token_ids", "bad_words"], ([[]], "Use logit_bias.")),
    **dict.fromkeys(["thinking_budget", "thinking_token_budget"], ([], "Use reasoning_effort.")),
    **dict.fromkeys(["audio", "lora_path", "prompt_embeds", "web_search_options"], ([], "")),
    **dict.fromkeys(["documents", "logits_processors", "stop_regex"], ([[]], "")),
    "best_of": ([1], "Use n."),
    "chat_template": ([], ""),
    "echo": ([False], "Only /v1/completions has it. Use prompt_logprobs."),
    "function_call": (["none", "auto"], _USE_TOOLS),
    "functions": ([[]], _USE_TOOLS),
    "media_io_kwargs": ([{}], "Use mm_processor_kwargs."),
    "modalities": ([["text"]], ""),
    "suffix": ([""], ""),
    "truncate_prompt_tokens": ([], "Shorten the prompt with /tokenize."),
    "use_beam_search": ([False], ""),
}
_ROUTES = {"prompt": "/v1/completions", "messages": "/v1/chat/completions"}


def _whole(value: Any) -> Any:
    """Accept 4.0 as 4, since JSON has one kind of number and some clients write it so."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


def _within(name: str) -> Any:
    least, most = RANGES[name]
    return Field(None, ge=least, le=most)


_Integer = Annotated[int, BeforeValidator(_whole)]
_Count = Annotated[_Integer, Field(ge=0)]
_Listed = Annotated[_Count, Field(le=_MOST_LOGPROBS)]
_Stop = Annotated[str, Field(max_length=_LONGEST_STOP)]
_Stops = Annotated[list[_Stop], BeforeValidator(_stops), Field(max_length=_MOST_STOPS)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-MOST_BIAS, le=MOST_BIAS)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class RequestBody(_Object):
    model: str | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    def ignored(self) -> Iterator[str]:
        """Yield the names of the fields that are not read."""
        return (name[:80] for name in self.model_extra or () if name not in _UNSUPPORTED)


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(_Object):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    of_object: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    """The schema that some clients put here, with the type "json_object"."""

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if self.type == "json_schema" and not self.json_schema:
            raise ValueError('this type needs "json_schema": {"schema": {...}}')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.definition
        return None if self.type == "text" else self.of_object


class GenerationRequest(RequestBody):
    """The fields that completions and chat completions share."""

    max_tokens: _Count | None = None
    min_tokens: _Count | None = None
    n: Annotated[_Integer, Field(ge=1)] = 1
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: float | None = _within("top_p")
    top_k: Annotated[_Integer, Field(ge=-1)] | None = None
    min_p: float | None = _within("min_p")
    presence_penalty: float | None = _within("presence_penalty")
    frequency_penalty: float | None = _within("frequency_penalty")
    repetition_penalty: float | None = _within("repetition_penalty")
    logit_bias: dict[_TokenId, _Bias] = {}
    seed: _Integer | None = None
    stop: _Stops | None = None
    stop_token_ids: list[Any] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    prompt_logprobs: _Listed | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def ignored(self) -> Iterator[str]:
        yield from super().ignored()
        yield from (f"stream_options.{name:.80}" for name in self.stream_options.model_extra or ())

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


class TextBody(RequestBody):
    prompt: Any
    add_special_tokens: bool = True


class CompletionRequest(TextBody, GenerationRequest):
    logprobs: _Listed | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
        return given if is_batch else [given]

    @property
    def listed_logprobs(self) -> int | None:
        return self.logprobs


class _Function(_Object):
    name: str


class _NamedFunction(_Object):
    """A call in a chat's history, or the tool that must be called."""

    type: Literal["function"] = "function"
    function: _Function


class Message(_Object):
    """A chat message. The template may read more fields than these."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Any, BeforeValidator(content_of)] = ""
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_NamedFunction] = []


class ChatBody(RequestBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=_MOST_TOOLS)] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    preserve_thinking: bool | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    mm_processor_kwargs: Annotated[dict[str, Any], BeforeValidator(checked_processor_kwargs)] = {}

    @field_validator("add_generation_prompt")
    @classmethod
    def _not_both(cls, adds: bool, so_far: ValidationInfo) -> bool:
        if adds and so_far.data.get("continue_final_message"):
            raise ValueError("this must be false with continue_final_message")
        return adds

    @property
    def media(self) -> list[MediaItem]:
        return media_in(message.content for message in self.messages)

    @property
    def template_variables(self) -> dict[str, Any]:
        names = {"reasoning_effort", "enable_thinking", "preserve_thinking"}
        return self.chat_template_kwargs | self.model_dump(include=names, exclude_none=True)


class ChatCompletionRequest(ChatBody, GenerationRequest):
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Listed = 0
    tool_choice: Literal["auto", "none", "required"] | _NamedFunction = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, so_far: ValidationInfo) -> int:
        if count and not so_far.data.get("logprobs"):
            raise ValueError("this needs logprobs to be true, or else must be 0")
        return count

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _one_message(cls, given: Any, check: Any) -> Any:
        try:
            return check(given)
        except ValidationError:
            named = '{"type": "function", "function": {"name": ...}}'
            raise ValueError(f'this must be "auto", "none", "required" or {named}') from None

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def listed_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class DetokenizeRequest(RequestBody):
    tokens: list[Any]


class TokenizeTextRequest(TextBody):
    return_token_strs: bool = False


class TokenizeChatRequest(ChatBody):
    return_token_strs: bool = False


_Body = TypeVar("_Body", bound=RequestBody)


def parse(given: dict[str, Any], kind: type[_Body]) -> _Body:
    """Validate a body. A null is the same as no value."""
    for name, (neutral, fix) in _UNSUPPORTED.items():
        if name not in kind.model_fields and given.get(name) not in (None, *neutral):
            fault = f"{name!r} is not supported. {fix or 'Leave it out.'}"
            raise ApiError(400, fault, name, "unsupported_parameter")
    try:
        return kind.model_validate(given)
    except ValidationError as errors:
        first = errors.errors()[0]
        param = ".".join(map(str, first["loc"]))[:80]
        fault = first["msg"].removeprefix("Value error, ").removesuffix(".")
        if first["type"] != "missing":
            fault += f", but it is {first['input']!r:.80}"
        elif param in _ROUTES and (other := [*given.keys() & _ROUTES.keys() - {param}]):
            fault += f". Send a body with {other[0]!r} to {_ROUTES[other[0]]}"
        raise ApiError(400, f"{param}: {fault}.", param, "invalid_value") from None
