"""The routes, and the checks that a call passes on its way to the engine."""

import asyncio
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import Send

from graphsplit.errors import suggest
from qwen4exp.media.items import DecodedMedia
from qwen4exp.media.processor import MediaProcessor
from qwen4exp.server import bodies, protocol
from qwen4exp.server.errors import ApiError
from qwen4exp.server.formats import ChatFormatter, CompletionFormatter, Json
from qwen4exp.server.input_processor import CompletionJob, InputProcessor
from qwen4exp.server.media_loader import MediaLoader
from qwen4exp.server.media_memory import Lease
from qwen4exp.server.media_sources import MediaSources
from qwen4exp.server.metrics import Metrics
from qwen4exp.server.output_processor import OutputProcessor
from qwen4exp.server.protocol import (
    ChatBody,
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    RequestBody,
)
from qwen4exp.server.responses import WhileConnected, json_response, send_events, send_whole
from qwen4exp.server.service import EngineService

_STUCK_SECONDS = 120
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_MOST_LOGGED_FIELDS = 200
_log = logging.getLogger("qwen4exp")
_Body = TypeVar("_Body", bound=RequestBody)


@dataclass(frozen=True)
class ServerOptions:
    names: list[str]
    api_key: str | None
    max_queued_requests: int
    media_sources: MediaSources = field(default_factory=MediaSources)


class Api:
    """The HTTP routes. They run in the event loop."""

    def __init__(self, options: ServerOptions) -> None:
        self._service: EngineService | None = None
        self._options, self._created = options, int(time.time())
        self._metrics = Metrics(lambda: self._service.engine if self._service else None)
        self._admitted, self._logged_fields = 0, set[str]()
        # Schemas have threads of their own, so that slow ones hold up no call without a grammar.
        self._compilers = ThreadPoolExecutor(4, "grammars")

        self.app = FastAPI(openapi_url=None)
        self.app.api_route("/health", methods=["GET", "HEAD"])(self._health)
        self.app.get("/metrics")(self._metrics_text)
        guarded = APIRouter(dependencies=[Depends(self._authorize)])
        guarded.get("/v1/models")(self._models)
        guarded.get("/v1/models/{name:path}")(self._model)
        guarded.post("/v1/completions")(self._complete)
        guarded.post("/v1/chat/completions")(self._chat)
        guarded.post("/tokenize")(self._tokenize)
        guarded.post("/detokenize")(self._detokenize)
        self.app.include_router(guarded)
        for kind in (ApiError, HTTPException, Exception):
            self.app.add_exception_handler(kind, self._error_response)

    def open(
        self,
        service: EngineService,
        input_processor: InputProcessor,
        media_processor: MediaProcessor,
    ) -> None:
        """Start serving, once the engine is warm. Any thread may call this."""
        self._input_processor = input_processor
        self._media = MediaLoader(media_processor, self._options.media_sources, service.engine)
        self._service = service

    async def _health(self) -> Response:
        if (seconds := time.monotonic() - self._ready().heartbeat) > _STUCK_SECONDS:
            raise ApiError(503, f"a step has taken {seconds:.0f} s so far.", code="stuck")
        return json_response({"status": "ready"})

    async def _metrics_text(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self) -> Response:
        return json_response(
            {"object": "list", "data": [*map(self._model_card, self._options.names)]}
        )

    async def _model(self, name: str) -> Response:
        return json_response(self._model_card(self._served(name)))

    async def _complete(self, request: Request) -> Response:
        return await self._accept(request, CompletionRequest, CompletionFormatter)

    async def _chat(self, request: Request) -> Response:
        return await self._accept(request, ChatCompletionRequest, ChatFormatter)

    async def _tokenize(self, request: Request) -> Response:
        self._ready()
        with self._media.memory.lease() as lease:
            given = await self._read(request, lease)
            is_chat = given.get("messages") is not None
            body: Any = self._parse(
                given, protocol.TokenizeChatRequest if is_chat else protocol.TokenizeTextRequest
            )

            async def tokenize() -> Json:
                media = await self._media_of(body, lease)
                return await asyncio.to_thread(self._input_processor.prompts.tokenize, body, media)

            return await self._respond(tokenize)

    async def _detokenize(self, request: Request) -> Response:
        body = self._parse(await self._read(request, None), protocol.DetokenizeRequest)
        prompts = self._input_processor.prompts
        return await self._respond(lambda: asyncio.to_thread(prompts.detokenize, body))

    async def _respond(self, answer: Callable[[], Awaitable[Json]]) -> Response:
        async with self._admitted_work(1, answer) as result:
            return json_response(result)

    async def _accept(
        self, request: Request, kind: type[GenerationRequest], formatter: type[CompletionFormatter]
    ) -> Response:
        arrival, service = time.monotonic(), self._ready()
        lease = self._media.memory.lease()
        try:
            given = await self._read(request, lease if issubclass(kind, ChatBody) else None)
            body = self._parse(given, kind)
        except BaseException:
            lease.close()
            raise
        answer = functools.partial(self._answer, service, body, formatter, arrival, lease)
        return WhileConnected(answer)

    async def _answer(
        self,
        service: EngineService,
        body: GenerationRequest,
        formatter: type[CompletionFormatter],
        arrival: float,
        lease: Lease,
        send: Send,
    ) -> None:
        count, tokenizer = len(body.prompts) * body.n, self._input_processor.tokenizer
        with lease:
            model = self._served(body.model)
            async with self._admitted_work(count, lambda: self._jobs(body, lease)) as jobs:
                with service.running([job.request for job in jobs]) as inbox:
                    answer = OutputProcessor(body, jobs, tokenizer)
                    deltas = answer.deltas(inbox, service, self._metrics, arrival)
                    reply = send_events if body.stream else send_whole
                    await reply(deltas, formatter(answer, model, tokenizer), send)

    async def _read(self, request: Request, lease: Lease | None) -> Json:
        most_text = bodies.most_text_bytes(self._ready().engine.max_len)
        return await bodies.read_object(request, most_text, lease)

    async def _media_of(self, body: RequestBody, lease: Lease) -> list[DecodedMedia]:
        return (
            await self._media.load(body, lease) if isinstance(body, ChatBody) and body.media else []
        )

    async def _jobs(self, body: GenerationRequest, lease: Lease) -> list[CompletionJob]:
        media, loop = await self._media_of(body, lease), asyncio.get_running_loop()
        jobs = await asyncio.to_thread(self._input_processor.jobs, body, media)
        if jobs[0].constraint is not None:
            await loop.run_in_executor(self._compilers, self._input_processor.constrain, jobs)
        return jobs

    def _parse(self, given: Json, kind: type[_Body]) -> _Body:
        body, logged = protocol.parse(given, kind), self._logged_fields
        self._served(body.model)
        for name in body.ignored():
            if name not in logged and len(logged) < _MOST_LOGGED_FIELDS:
                logged.add(name)
                hint = suggest(name, kind.model_fields)
                _log.warning("Ignoring the field %r, in this call and later ones.%s", name, hint)
        return body

    @asynccontextmanager
    async def _admitted_work(
        self, count: int, prepare: Callable[[], Awaitable[Any]]
    ) -> AsyncIterator[Any]:
        """Hold `count` places in the queue for the block, which gets the result of `prepare`."""
        self._admit(count, self._ready())
        preparing = asyncio.ensure_future(prepare())
        try:
            yield await asyncio.shield(preparing)
        finally:  # A thread cannot be cancelled, so its call keeps its place until it ends.
            preparing.add_done_callback(lambda _: self._release(count))

    def _release(self, count: int) -> None:
        self._admitted -= count

    def _admit(self, count: int, service: EngineService) -> None:
        most = service.engine.pool.slots + self._options.max_queued_requests
        if count > most:
            fault = f"prompts times n is {count!r:.20}, but the server holds {most:,} completions"
            raise ApiError(400, f"{fault}. Make several calls.", "n", "invalid_value")
        if self._admitted + count > most:
            fault = f"the queue is full: {self._admitted:,} completions run or wait, of {most:,}"
            raise ApiError(429, f"{fault}. Try again shortly.", code="queue_full")
        self._admitted += count

    async def _authorize(self, request: Request) -> None:
        if (key := self._options.api_key) is None:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), key.encode())
        if not is_right or scheme.lower() != "bearer":
            fault = "the API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise ApiError(401, fault, code="invalid_api_key")

    def _ready(self) -> EngineService:
        if self._service is None:
            raise ApiError(503, "the model is loading. Wait for /health.", code="not_ready")
        return self._service

    def _served(self, name: str | None) -> str:
        names = self._options.names
        if name is not None and name not in names:
            fault = f"the model {name!r:.200} is not served here. Use {names[0]!r}."
            raise ApiError(404, fault, "model", "model_not_found")
        return name or names[0]

    def _model_card(self, name: str) -> Json:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "qwen4exp"}
        return card | {"max_model_len": self._ready().engine.max_len}

    async def _error_response(self, request: Request, error: Exception) -> Response:
        headers = getattr(error, "headers", None)
        if isinstance(error, HTTPException):
            fault = f"{error.detail}: {request.method} {request.scope['path']:.200}"
            error = ApiError(error.status_code, fault)
        elif not isinstance(error, ApiError):
            error = ApiError(500, "the server failed. Its log has the cause.")
        self._metrics.refusals.labels(error.status).inc()
        if (path := request.scope["path"]) != "/health":
            # With %r, no client can write control characters or lines of its own to the log.
            _log.warning("Refused %r with %d: %r", path[:200], error.status, str(error)[:500])
        return json_response(error.body, error.status, headers or _HEADERS.get(error.status))
