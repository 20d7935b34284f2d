"""Decide which tokens each step computes. This module handles no tensors.

A request starts with the pages for its prompt, and takes more as it grows. When none are left, and
the prefix cache has given up all of its own, the newest request is *preempted*: it loses its state,
and waits to compute its tokens again.

A request may pass an older one that does not fit. It cannot starve that one, which takes the pages
of newer requests as soon as those would be enough.
"""

import bisect
import itertools
import operator
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from qwen4exp.engine.allocator import Allocator
from qwen4exp.engine.prefix_cache import PrefixCache, Snapshot
from qwen4exp.engine.requests import EngineRequest
from qwen4exp.model.state import Copy, StatePool

_CANDIDATES = 256
"""How many waiting requests a step looks at, which bounds its time on the host."""
_SHORTER = 4
"""A prompt that needs several steps may pass one that has so many times more tokens left."""
_arrival = operator.attrgetter("arrival")


class Chunk(NamedTuple):
    """The tokens of a request from `start` up to `end`.

    A decode's range is relative to the request's newest token, whose index only the device knows.
    """

    request: EngineRequest
    start: int
    end: int
    is_decode: bool = False
    snapshots: tuple[tuple[int, int], ...] = ()
    """The position and the slot of each snapshot that is taken inside it, in order."""

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def tokens_after(self) -> int:
        return self.request.prefill_end - self.end

    @property
    def is_sampled(self) -> bool:
        """Whether new tokens are sampled after this chunk."""
        return self.is_decode or self.end == self.request.prefill_end < self.request.limit

    @property
    def sampled_rows(self) -> int:
        """How many of its last rows are sampled from, if it `is_sampled`."""
        return self.length if self.is_decode else 1


class ScheduledStep(NamedTuple):
    chunks: list[Chunk]
    """The decodes, and then the prefills."""
    copies: list[Copy]
    """These come before the step, and in order: a later one may overwrite an earlier's source."""


class Scheduler:
    def __init__(self, pool: StatePool, step_tokens: int) -> None:
        self._layout, self._pages, self._step_tokens = pool.layout, pool.pages, step_tokens
        self.allocator = Allocator(pool)
        self.cache = PrefixCache(self.allocator, pool.layout)
        # This is a stack, because on a CPU, memory that is never used is never committed.
        self.free_slots = list(range(pool.slots, 0, -1))
        self.held_pages = Counter[int]()
        """How many running requests hold each page. All other pages are free, or can be freed."""
        # Both of these are in the order of arrival.
        self.waiting: list[EngineRequest] = []
        self.running: list[EngineRequest] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._too_large: set[EngineRequest] = set()
        """Waiting requests that did not fit, and so cannot until another starts or stops."""
        self._chunks: dict[EngineRequest, Chunk] = {}
        self._copies: list[Copy] = []

    def submit(self, request: EngineRequest) -> None:
        request.arrival = next(self._arrivals)
        self.waiting.append(request)
        self.cache.add(request)

    def schedule(self, width: int) -> ScheduledStep:
        """Each decode gets `width` rows."""
        self._schedule_prefills(self._schedule_decodes(width))
        # Snapshots get their memory last, so that no page of this step can take it away again.
        chunks = [*map(self._with_snapshots, self._chunks.values())]
        copies, self._chunks, self._copies = self._copies, {}, []
        return ScheduledStep(chunks, copies)

    def release(self, request: EngineRequest) -> None:
        """Free a request's slot and pages, if it is running."""
        if not request.slot:
            return
        self._too_large.clear()
        self.running.remove(request)
        self.free_slots.append(request.slot)
        self.allocator.release("page", request.pages)
        for page in request.pages:
            if holders := self.held_pages.pop(page) - 1:
                self.held_pages[page] = holders
        request.slot, request.pages, request.mapped_pages = 0, [], 0

    def remove(self, request: EngineRequest) -> None:
        """Forget a request that has its `finish_reason`."""
        self.cache.remove(request)
        self.release(request)
        self._leave_queue(request)

    def _schedule_decodes(self, width: int) -> int:
        """Return how many tokens of the step are left."""
        room = self._step_tokens
        for request in [*self.running]:
            if request.is_prefilled and width <= room and self._grow(request):
                self._chunks[request] = Chunk(request, 0, width, is_decode=True)
                room -= width
        return room

    def _schedule_prefills(self, room: int) -> None:
        """Go by arrival. The first that needs more than the room leaves half to short ones."""
        candidates = [request for request in self.running if not request.is_prefilled]
        candidates += self.waiting[:_CANDIDATES] if self.free_slots else []
        long_chunk, promised_slots = None, 0
        for request in sorted(candidates, key=_arrival):
            if not room:
                break
            hit = None
            if not request.slot:
                # One that was just preempted has a token on its way, which it must resume after.
                is_blocked = request.steps_in_flight or request in self._too_large
                if is_blocked or len(self.free_slots) <= promised_slots:
                    continue
                if self.cache.must_wait(request, hit := self.cache.lookup(request)):
                    promised_slots += 1  # Or a newer request could keep it out for a whole reply.
                    continue
            left = len(request.tokens) - (hit.position if hit else request.computed)
            if long_chunk and left > max(room, long_chunk.tokens_after // _SHORTER):
                continue
            if request.slot or self._admit(request, hit):
                is_long = not long_chunk and left > room
                length = room - room // 2 if is_long else min(left, room)
                self._chunks[request] = Chunk(request, request.computed, request.computed + length)
                long_chunk = self._chunks[request] if is_long else long_chunk
                room -= length
        if long_chunk:
            self._chunks[long_chunk.request] = long_chunk._replace(end=long_chunk.end + room)

    def _admit(self, request: EngineRequest, hit: Snapshot | None) -> bool:
        if fits := self._make_room(request, hit):
            self._start(request, hit)
        else:
            self._too_large.add(request)
        return fits

    def _with_snapshots(self, chunk: Chunk) -> Chunk:
        request, inside = chunk.request, []
        if chunk.is_decode:
            if snapshot := self.cache.take_in_reply(request):
                self._copies.append(Copy("slot", request.slot, snapshot.slot))
            return chunk
        for snapshot in self.cache.take_in_prompt(request, chunk.start, chunk.end):
            if snapshot.position == chunk.start:
                self._copies.append(Copy("slot", request.slot, snapshot.slot))
            else:
                inside.append((snapshot.position, snapshot.slot))
        return chunk._replace(snapshots=tuple(inside))

    def _pages_needed(self, request: EngineRequest) -> int:
        """Count the pages that its next step may write to, if all drafts are accepted."""
        layout = self._layout
        reach = len(request.tokens) + request.steps_in_flight * layout.width + 2 * layout.drafts
        return layout.pages_for(min(reach, request.limit))

    def _grow(self, request: EngineRequest) -> bool:
        """Give a request the pages that it needs. Return whether it is still running."""
        while request.slot and len(request.pages) < self._pages_needed(request):
            if page := self.cache.allocate("page"):
                request.pages.append(page)
                self.held_pages[page] = 1
            else:
                self._preempt_newest()
        return bool(request.slot)

    def _make_room(self, request: EngineRequest, hit: Snapshot | None) -> bool:
        """Return whether a waiting request fits, once it has preempted newer ones if it must."""
        place = bisect.bisect(self.running, request.arrival, key=_arrival)
        older, newer = self.running[:place], self.running[place:]
        shared, needed = self._whole_pages(hit), self._pages_needed(request)
        if request.has_started or self.waiting[0].has_started:
            # Pages have just run out. Without a spare for each, it would soon be preempted too.
            needed += len(older)

        def shortfall(held: Collection[int]) -> int:
            # Who holds one of a snapshot's pages also holds those before it.
            already_held = bisect.bisect(shared, False, key=lambda page: page not in held)
            return len(held) + needed - already_held - self._pages

        if (missing := shortfall(self.held_pages)) <= 0:
            return True
        if missing > sum(len(each.pages) for each in newer):
            return False
        if shortfall({page for each in older for page in each.pages}) > 0:
            return False
        while shortfall(self.held_pages) > 0:
            self._preempt_newest()
        return True

    def _start(self, request: EngineRequest, hit: Snapshot | None) -> None:
        self._leave_queue(request)
        bisect.insort(self.running, request, key=_arrival)
        request.slot, request.pages = self.free_slots.pop(), self._whole_pages(hit)
        request.computed, request.prefill_end = hit.position if hit else 0, len(request.tokens)
        self.allocator.share(request.pages)
        self.held_pages.update(request.pages)
        self.cache.start(request, hit)
        shared, partial = len(request.pages), []
        if hit:
            self._copies.append(Copy("slot", hit.slot, request.slot))
            partial = hit.pages[shared:]
        # This may evict the hit, whose memory stays as it is until the copies have been made.
        self._grow(request)
        self._copies += [Copy("page", page, request.pages[shared]) for page in partial]

    def _whole_pages(self, hit: Snapshot | None) -> list[int]:
        """Return the pages that a request shares with its hit. A partial one must be copied."""
        return hit.pages[: hit.position // self._layout.page_tokens] if hit else []

    def _preempt_newest(self) -> None:
        request = self.running[-1]
        self._chunks.pop(request, None)
        self.cache.stop(request)
        self.release(request)
        request.computed = 0
        if request.logits:
            request.logits.clear()
        bisect.insort(self.waiting, request, key=_arrival)
        self.preemptions += 1

    def _leave_queue(self, request: EngineRequest) -> None:
        place = bisect.bisect_left(self.waiting, request.arrival, key=_arrival)
        if self.waiting[place : place + 1] == [request]:
            del self.waiting[place]
            self._too_large.clear()
