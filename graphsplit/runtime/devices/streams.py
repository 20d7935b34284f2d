"""Carry a model's side streams from one CUDA graph of a recording to the next.

A graph can end only when all its streams are joined. So they are joined at each break, and forked
again after it. That orders more work than the model asked for, and never less.
"""

from collections.abc import Callable
from typing import Any

import torch

from graphsplit import _torch
from graphsplit.watching import hazards
from graphsplit.watching.diverting import Diversions


class SideStreams:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sides: dict[int, torch.cuda.Stream] = {}
        self._in_use: torch.cuda.Stream | None = None
        self._graphs_ended = 0
        self._events: dict[torch.cuda.Event, int] = {}
        """The graph that each was last recorded in. A weak reference to an event would crash."""

    def fork(self) -> None:
        """Call on the capture stream, once its capture has begun."""
        self._main = torch.cuda.current_stream(self._device)
        for side in self._sides.values():
            side.wait_stream(self._main)
        if self._in_use is not None:
            torch.cuda.set_stream(self._in_use)
        self._diversions = Diversions().__enter__()
        self._diversions.add(torch.cuda.Event.record, self._record)
        self._diversions.add(torch.cuda.Event.wait, self._wait)
        self._diversions.add(torch.cuda.set_stream, self._set_stream)

    def join(self) -> None:
        self._diversions.__exit__()
        self._graphs_ended += 1
        self._in_use = torch.cuda.current_stream(self._device)
        torch.cuda.set_stream(self._main)
        for side in self._sides.values():
            self._main.wait_stream(side)

    def note_current(self) -> None:
        """For streams that are used through `torch.Stream`, whose methods cannot be diverted."""
        if not self._knows(_torch.current_stream_id(self._device.index)):
            if not _torch.is_stream_capturing():
                hazards.report(
                    "it runs on a stream that has not waited for the model's own.",
                    "call `wait_stream` on it first.",
                )
            side = torch.cuda.current_stream(self._device)
            self._sides[side.stream_id] = side

    def _knows(self, stream_id: int) -> bool:
        return stream_id == self._main.stream_id or stream_id in self._sides

    def _adopt(self, stream: Any) -> None:
        if stream is not None and not self._knows(stream.stream_id):
            self._sides[stream.stream_id] = stream
            stream.wait_stream(self._main)

    def _set_stream(self, proceed: Callable[..., None], stream: Any) -> None:
        self._adopt(stream)
        proceed(stream)

    def _record(self, proceed: Callable[..., None], event: Any, stream: Any = None) -> None:
        self._adopt(stream)
        self._events[event] = self._graphs_ended
        proceed(event, stream)

    def _wait(self, proceed: Callable[..., None], event: Any, stream: Any = None) -> None:
        self._adopt(stream)
        # What an earlier graph did is complete, and its events mean nothing in this one.
        if self._events.get(event, self._graphs_ended) == self._graphs_ended:
            proceed(event, stream)
