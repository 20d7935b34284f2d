"""Decide which tokens each step computes. This module handles no tensors.

A request is admitted with all the pages that it may come to need. So a running request never waits
for memory, and none is evicted: its recurrent state could only be rebuilt from the first token.
"""

from collections import deque
from typing import NamedTuple

from qwen4exp.engine.requests import EngineRequest
from qwen4exp.model.state import StatePool


class Chunk(NamedTuple):
    """The tokens of a request from `start` up to `end`.

    A decode's range is relative to the request's newest token, whose index only the device knows.
    """

    request: EngineRequest
    start: int
    end: int
    is_decode: bool = False

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def is_sampled(self) -> bool:
        """Whether new tokens are sampled after this chunk."""
        prompt = len(self.request.prompt.token_ids)
        return self.is_decode or self.end == prompt < self.request.limit

    @property
    def sampled_rows(self) -> int:
        """How many of its last rows are sampled from, if it `is_sampled`."""
        return self.length if self.is_decode else 1


class Scheduler:
    def __init__(self, pool: StatePool, step_tokens: int) -> None:
        self._pages_for, self._step_tokens = pool.layout.pages_for, step_tokens
        self._width = pool.layout.width
        # These are stacks, because on a CPU, memory that is never used is never committed.
        self.free_slots = list(range(pool.slots, 0, -1))
        self.free_pages = list(range(pool.pages, 0, -1))
        self.waiting: deque[EngineRequest] = deque()
        self.running: list[EngineRequest] = []

    def next_batch(self) -> list[Chunk]:
        """Schedule first come, first served, so all decodes precede the one unfinished prefill."""
        chunks: list[Chunk] = []
        room = self._step_tokens
        while room and (len(chunks) < len(self.running) or self._admit()):
            request = self.running[len(chunks)]
            if left := len(request.prompt.token_ids) - request.computed:
                chunks.append(Chunk(request, request.computed, request.computed + min(left, room)))
            elif self._width <= room:
                chunks.append(Chunk(request, 0, self._width, is_decode=True))
            else:
                break
            room -= chunks[-1].length
        return chunks

    def remove(self, request: EngineRequest) -> None:
        if request in self.running:
            self.running.remove(request)
            self.free_slots.append(request.slot)
            self.free_pages += reversed(request.pages)
        elif request in self.waiting:
            self.waiting.remove(request)

    def _admit(self) -> bool:
        if not self.waiting or not self.free_slots:
            return False
        pages = self._pages_for(self.waiting[0].limit)
        if pages > len(self.free_pages):
            return False
        request = self.waiting.popleft()
        request.slot = self.free_slots.pop()
        request.pages = [self.free_pages.pop() for _ in range(pages)]
        self.running.append(request)
        return True
