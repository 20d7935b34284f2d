"""Send a call's answer, at once or as events, for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from qwen4exp.server.errors import ApiError
from qwen4exp.server.formats import CompletionFormatter, Json
from qwen4exp.server.output_processor import CompletionDelta

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def json_response(body: Json, status: int = 200, headers: Any = None) -> Response:
    """Return a response in ASCII, since an error may quote text that UTF-8 cannot hold."""
    return Response(_encode(body), status, headers, "application/json")


class WhileConnected(Response):
    """Runs `answer`, which sends the response, and cancels it if the client leaves."""

    def __init__(self, answer: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

        answering = asyncio.create_task(self._answer(send))
        watching = asyncio.create_task(watch())
        try:
            await asyncio.wait([answering])
        finally:
            answering.cancel()
            watching.cancel()
        if not answering.cancelled():
            answering.result()


async def send_whole(
    deltas: AsyncGenerator[CompletionDelta], formatter: CompletionFormatter, send: Send
) -> None:
    wholes: dict[int, CompletionDelta] = {}
    async with aclosing(deltas):
        async for delta in deltas:
            wholes.setdefault(delta.index, CompletionDelta(delta.index, is_first=True)).extend(
                delta
            )
    response = json_response(formatter.whole([wholes[index] for index in sorted(wholes)]))
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


async def send_events(
    deltas: AsyncGenerator[CompletionDelta], formatter: CompletionFormatter, send: Send
) -> None:
    async def send_chunks(chunks: Iterable[Json], end: str = "") -> None:
        events = "".join(f"data: {_encode(chunk)}\n\n" for chunk in chunks) + end
        await send({"type": "http.response.body", "body": events.encode(), "more_body": not end})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    # The opening chunks wait for the first token, which is when clients stop their clocks.
    chunks = [*formatter.opening_chunks()]
    try:
        async with aclosing(deltas):
            async for delta in deltas:
                await send_chunks([*chunks, formatter.chunk(delta)])
                chunks = []
        chunks = [*formatter.closing_chunks()]
    except ApiError as error:
        chunks = [error.body]
    await send_chunks(chunks, end="data: [DONE]\n\n")
