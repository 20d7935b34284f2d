"""The engine, in its own thread, and the queues between that and the event loop."""

import asyncio
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from qwen4exp.engine.core import Engine
from qwen4exp.engine.requests import Request
from qwen4exp.server.errors import ApiError

_IDLE_SECONDS = 0.1


class Progress(NamedTuple):
    """The request's lists only grow, so the loop may read them up to this length."""

    request: Request
    length: int
    has_finished: bool


Inbox = asyncio.Queue[Progress | ApiError]


class Service:
    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        self.engine, self._loop = engine, loop
        # With no inbox, the requests are cancelled.
        self._orders: queue.SimpleQueue[tuple[Sequence[Request], Inbox | None]] = (
            queue.SimpleQueue()
        )
        self._unfinished: dict[Request, Inbox] = {}
        self.last_turn = time.monotonic()

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Inbox]:
        """For the event loop. However the block ends, their state is freed."""
        self._orders.put((requests, inbox := Inbox()))
        try:
            yield inbox
        finally:
            self.cancel(requests)

    def cancel(self, requests: Sequence[Request]) -> None:
        self._orders.put((requests, None))

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def turn(self) -> None:
        """For the engine's thread: a step, or a short wait if there is none to take."""
        self._take_orders()
        self.last_turn = time.monotonic()
        if self.is_idle:
            return self.engine.ranks.check()
        news = []
        for request in self.engine.step():
            progress = Progress(request, len(request.tokens), request.finish_reason is not None)
            news.append((self._unfinished[request], progress))
            if progress.has_finished:
                del self._unfinished[request]
        self._deliver(news)

    def refuse(self, error: ApiError) -> None:
        """In place of a turn, once the engine is to take no more."""
        self._take_orders()
        self._deliver([(inbox, error) for inbox in self._unfinished.values()])
        self._unfinished.clear()

    def _take_orders(self) -> None:
        with suppress(queue.Empty):
            while True:
                requests, inbox = self._orders.get(self.is_idle, _IDLE_SECONDS)
                for request in requests:
                    if inbox is not None:
                        self._unfinished[request] = inbox
                        self.engine.submit(request)
                    elif self._unfinished.pop(request, None) is not None:
                        self.engine.cancel(request)

    def _deliver(self, news: Sequence[tuple[Inbox, Progress | ApiError]]) -> None:
        def put_all() -> None:
            for inbox, item in news:
                inbox.put_nowait(item)

        if news:
            with suppress(RuntimeError):  # The loop has closed, with its clients.
                self._loop.call_soon_threadsafe(put_all)
