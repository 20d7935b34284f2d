"""The engine, in its own thread, and the queues between that and the event loop."""

import asyncio
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.requests import EngineRequest
from qwen4exp.server.errors import ApiError

_IDLE_SECONDS = 0.1


class RequestProgress(NamedTuple):
    """A request's progress. Its lists only grow, so the event loop may read up to `length`."""

    request: EngineRequest
    length: int
    has_finished: bool


Inbox = asyncio.Queue[RequestProgress | ApiError]


class EngineService:
    def __init__(self, engine: EngineCore, loop: asyncio.AbstractEventLoop) -> None:
        self.engine, self._loop = engine, loop
        # With no inbox, the requests are cancelled.
        self._commands: queue.SimpleQueue[tuple[Sequence[EngineRequest], Inbox | None]] = (
            queue.SimpleQueue()
        )
        self._unfinished: dict[EngineRequest, Inbox] = {}
        self.heartbeat = time.monotonic()

    @contextmanager
    def running(self, requests: Sequence[EngineRequest]) -> Iterator[Inbox]:
        """Submit requests from the event loop. However the block ends, their state is freed."""
        self._commands.put((requests, inbox := Inbox()))
        try:
            yield inbox
        finally:
            self.cancel(requests)

    def cancel(self, requests: Sequence[EngineRequest]) -> None:
        self._commands.put((requests, None))

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def run_once(self) -> None:
        """Take one step in the engine's thread, or wait briefly if there is none to take."""
        self._take_commands()
        self.heartbeat = time.monotonic()
        if self.is_idle:
            return self.engine.ranks.check()
        updates = []
        for request in self.engine.step():
            progress = RequestProgress(
                request, len(request.tokens), request.finish_reason is not None
            )
            updates.append((self._unfinished[request], progress))
            if progress.has_finished:
                del self._unfinished[request]
        self._deliver(updates)

    def refuse(self, error: ApiError) -> None:
        """Fail all unfinished requests. This replaces `run_once` when the engine must stop."""
        self._take_commands()
        self._deliver([(inbox, error) for inbox in self._unfinished.values()])
        self._unfinished.clear()

    def _take_commands(self) -> None:
        with suppress(queue.Empty):
            while True:
                requests, inbox = self._commands.get(self.is_idle, _IDLE_SECONDS)
                for request in requests:
                    if inbox is not None:
                        self._unfinished[request] = inbox
                        self.engine.submit(request)
                    elif self._unfinished.pop(request, None) is not None:
                        self.engine.cancel(request)

    def _deliver(self, updates: Sequence[tuple[Inbox, RequestProgress | ApiError]]) -> None:
        def put_all() -> None:
            for inbox, item in updates:
                inbox.put_nowait(item)

        if updates:
            with suppress(RuntimeError):  # The loop has closed, with its clients.
                self._loop.call_soon_threadsafe(put_all)
