"""The prefix cache: snapshots from which a request can start in place of its first token.

Pages alone give no hit, since a recurrent state cannot be made from them. So an entry is a snapshot
of a slot, with a share in all the pages before it. A request leaves snapshots where others are
likely to resume:

- where its prompt parts from another that is cached, running or waiting
- just before the end of its prompt, since a chat template may render that end otherwise next time
- just before the end of its reply. That end is not known in time, so this snapshot moves along

This module handles no tensors. The device takes a snapshot in a step that is yet to be queued, so
it is *pending* until the host has read that step.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from qwen4exp.engine.allocator import Allocator
from qwen4exp.engine.prefix_keys import PrefixKeys
from qwen4exp.engine.requests import EngineRequest
from qwen4exp.model.state import Block, StateLayout

_SPACING = 32
"""The fewest tokens that a snapshot must save. So many also follow the last one of a prompt."""
_REPLY_MARGIN = 8
"""How many tokens a reply must go past a snapshot, before that replaces the one before.

It is more than a step can add, so by then the host has read the step that took the snapshot.
"""


@dataclass(eq=False)
class Snapshot:
    """It can be looked up while it has `page_keys`, and has memory while it has a `slot`.

    One in a prompt gets its keys first, so that others can wait for it. One in a reply gets its
    memory first, since its tokens may not be known yet. A discarded one has neither.
    """

    position: int
    """How many tokens its state has taken in."""
    is_pending: bool = True
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    key: bytes = b""
    page_keys: list[bytes] = field(default_factory=list)
    """The keys of its whole pages."""
    keepers: int = 0
    """How many requests rely on it, as that of their prompt or the newest of their reply."""


@dataclass
class _Trail:
    """The snapshots of an unfinished request. Any of them may have been evicted."""

    keys: PrefixKeys
    in_prompt: list[Snapshot] = field(default_factory=list)
    in_reply: Snapshot | None = None
    next_in_reply: Snapshot | None = None
    newest: int = 0
    """The position of the last one that it has found, planned or taken."""

    def __iter__(self) -> Iterator[Snapshot]:
        """Yield them in the order in which they should give way."""
        return filter(None, [self.next_in_reply, self.in_reply, *self.in_prompt])


class PrefixCache:
    def __init__(self, allocator: Allocator, layout: StateLayout) -> None:
        self._allocator, self._layout = allocator, layout
        # A row of the draft layer holds the token after its own, so that is part of the key.
        self._lookahead = int(layout.drafts > 0)
        self._trails: dict[EngineRequest, _Trail] = {}
        self._by_last_page: dict[bytes, dict[bytes, Snapshot]] = {}
        self._page_users = Counter[bytes]()
        """For a page's key, how many snapshots and unfinished prompts have that page."""
        self._by_last_use: dict[Snapshot, None] = {}
        """The snapshots that have memory. The least recently used is first."""
        self._scorers: dict[int, EngineRequest] = {}
        """By the `id` of a prompt's `scored` list, the one of its completions that fills it."""
        self.queried_tokens = self.hit_tokens = 0

    @property
    def snapshots(self) -> int:
        return len(self._by_last_use)

    def add(self, request: EngineRequest) -> None:
        if keys := request.prefix_keys:
            self._trails[request] = _Trail(keys)
            self._page_users.update(keys.of_pages(len(request.prompt.token_ids)))

    def remove(self, request: EngineRequest) -> None:
        if (trail := self._trails.get(request)) is None:
            return
        if request.finish_reason == "failed":  # Its state may hold NaN.
            for snapshot in trail:
                self._discard(snapshot)
        else:
            self._replace_in_reply(request, trail)
            self._touch_all(trail)
        self.stop(request)
        self._forget(trail.keys.of_pages(len(request.prompt.token_ids)))
        del self._trails[request]

    def lookup(self, request: EngineRequest) -> Snapshot | None:
        """Return the furthest snapshot that it can start from, which may be pending."""
        if (trail := self._trails.get(request)) is None:
            return None
        page_keys = trail.keys.of_pages(len(request.tokens))
        prompt_pages = len(request.prompt.token_ids) // self._layout.page_tokens

        def is_unshared(page: int) -> bool:
            own_uses = 1 if page <= prompt_pages else 0
            return self._page_users[page_keys[page]] == own_uses

        shared = bisect.bisect(range(len(page_keys)), False, key=is_unshared)
        for page_key in filter(self._by_last_page.__contains__, reversed(page_keys[:shared])):
            found = [
                snapshot
                for snapshot in self._by_last_page[page_key].values()
                if snapshot.position <= request.skippable_tokens
                and trail.keys.of(snapshot.position + self._lookahead) == snapshot.key
            ]
            if found:
                return max(found, key=lambda snapshot: snapshot.position)
        return None

    def must_wait(self, request: EngineRequest, hit: Snapshot | None) -> bool:
        """Whether another request is computing what this one would compute too."""
        is_being_scored = request.lacks_scores and id(request.scored) in self._scorers
        return is_being_scored or bool(hit and hit.is_pending)

    def start(self, request: EngineRequest, hit: Snapshot | None) -> None:
        """Count a request that starts or resumes, and plan the snapshots of its prompt."""
        start, length = hit.position if hit else 0, len(request.prompt.token_ids)
        if is_new := not request.has_started:
            request.cached_tokens = start
        if (trail := self._trails.get(request)) is None:
            return
        self.queried_tokens += is_new * length
        self.hit_tokens += is_new * start
        if hit:
            self._touch(hit)
        if request.lacks_scores:
            self._scorers[id(request.scored)] = request
        trail.newest, end = start, length - _SPACING
        if images := request.prompt.placeholders:  # To resume inside one would need the tower.
            end = max(end, min(images[-1].end, length - 1))
        for position in [*self._branches(trail.keys.of_pages(length), start, end), end]:
            if position >= trail.newest + _SPACING:
                trail.newest = position
                if self._enter(snapshot := Snapshot(position), trail.keys) is snapshot:
                    trail.in_prompt.append(snapshot)
        if is_new and hit and trail.newest == start:  # The hit stands in for its own.
            hit.keepers += 1
            trail.in_prompt.append(hit)

    def take_in_prompt(self, request: EngineRequest, start: int, end: int) -> list[Snapshot]:
        """Return the snapshots to take from `start` up to `end`: those planned that find memory."""
        due = [each for each in self._pending_in_prompt(request) if start <= each.position < end]
        return [snapshot for snapshot in due if self._give_memory(snapshot, request)]

    def confirm(self, request: EngineRequest, end: int) -> None:
        """Open a prompt's snapshots before `end` to others, once their step has not raised."""
        for snapshot in self._pending_in_prompt(request):
            if snapshot.slot and snapshot.position < end:
                snapshot.is_pending = False

    def take_in_reply(self, request: EngineRequest) -> Snapshot | None:
        """Return a snapshot to take before a request's next decode, if one is due."""
        if (trail := self._trails.get(request)) is None:
            return None
        self._replace_in_reply(request, trail)
        # The step in flight stores the state after the newest token that the host knows. What its
        # drafts add is kept apart until the next decode, so a snapshot does not depend on them.
        position = len(request.tokens)
        is_due = trail.newest + _SPACING <= position <= request.limit - _REPLY_MARGIN
        if not is_due or request.steps_in_flight != 1:
            return None
        trail.newest, snapshot = position, Snapshot(position)
        trail.next_in_reply = (
            snapshot if self._give_memory(snapshot, request, trail.in_prompt) else None
        )
        self._touch_all(trail)
        return trail.next_in_reply

    def stop(self, request: EngineRequest) -> None:
        """Let nobody wait any longer for a request that has ended or was preempted."""
        if self._scorers.get(id(request.scored)) is request:
            del self._scorers[id(request.scored)]
        for snapshot in self._trails.get(request, ()):
            if snapshot.is_pending:
                self._discard(snapshot)

    def allocate(self, block: Block, spared: Container[Snapshot] = ()) -> int | None:
        """Take a block of the pool, for which the least recently used snapshots give way."""
        while (number := self._allocator.take(block)) is None:
            # A pending one may be written in this very step, so its slot must not serve another.
            movable = (
                each
                for each in self._by_last_use
                if block == "page" or not (each.is_pending or each in spared)
            )
            if (oldest := next(movable, None)) is None:
                return None
            self._discard(oldest)
        return number

    def _branches(self, page_keys: list[bytes], start: int, end: int) -> Iterator[int]:
        """Yield the positions between `start` and `end` where another user of the pages leaves."""
        page_tokens, first = self._layout.page_tokens, start // self._layout.page_tokens + 1
        users = [*map(self._page_users.__getitem__, page_keys[first:]), 1]
        for page, (before, after) in enumerate(itertools.pairwise(users), first):
            if before > after and (position := page * page_tokens - self._lookahead) < end:
                yield position

    def _pending_in_prompt(self, request: EngineRequest) -> list[Snapshot]:
        trail = self._trails.get(request)
        return [snapshot for snapshot in trail.in_prompt if snapshot.is_pending] if trail else []

    def _replace_in_reply(self, request: EngineRequest, trail: _Trail) -> None:
        snapshot = trail.next_in_reply
        if snapshot is None or len(request.tokens) < snapshot.position + _REPLY_MARGIN:
            return
        trail.next_in_reply = None
        if not snapshot.slot:
            return
        snapshot.is_pending = False
        if (kept := self._enter(snapshot, trail.keys)) is not snapshot:
            self._discard(snapshot)
        if not kept.is_pending:  # Or else it is another request's to confirm or to discard.
            before, trail.in_reply = trail.in_reply, kept
            if before:
                before.keepers -= 1
                if not before.keepers:
                    self._discard(before)
        self._touch_all(trail)

    def _enter(self, snapshot: Snapshot, keys: PrefixKeys) -> Snapshot:
        """Let a snapshot be looked up, unless one with its key can be. Return the one that is."""
        length = snapshot.position + self._lookahead
        key, page_keys = keys.of(length), keys.of_pages(length)
        kept = self._by_last_page.setdefault(page_keys[-1], {}).setdefault(key, snapshot)
        if kept is snapshot:
            snapshot.key, snapshot.page_keys = key, page_keys
            self._page_users.update(page_keys)
        kept.keepers += 1
        self._touch(kept)
        return kept

    def _give_memory(
        self, snapshot: Snapshot, request: EngineRequest, spared: Container[Snapshot] = ()
    ) -> bool:
        if (slot := self.allocate("slot", spared)) is None:
            self._discard(snapshot)
            return False
        snapshot.slot = slot
        snapshot.pages = request.pages[: self._layout.pages_for(snapshot.position)]
        self._allocator.share(snapshot.pages)
        self._by_last_use[snapshot] = None
        return True

    def _discard(self, snapshot: Snapshot) -> None:
        if snapshot.slot:
            del self._by_last_use[snapshot]
            self._allocator.release("slot", [snapshot.slot])
            self._allocator.release("page", snapshot.pages)
        if page_keys := snapshot.page_keys:
            del (neighbours := self._by_last_page[page_keys[-1]])[snapshot.key]
            if not neighbours:
                del self._by_last_page[page_keys[-1]]
            self._forget(page_keys)
        snapshot.is_pending, snapshot.slot, snapshot.pages, snapshot.page_keys = False, 0, [], []

    def _forget(self, page_keys: list[bytes]) -> None:
        for key in page_keys:
            if users := self._page_users.pop(key) - 1:
                self._page_users[key] = users

    def _touch(self, snapshot: Snapshot) -> None:
        if snapshot.slot:
            self._by_last_use[snapshot] = self._by_last_use.pop(snapshot)

    def _touch_all(self, trail: _Trail) -> None:
        """Keep a request's snapshots while it runs: the next turn needs them once it has ended."""
        for snapshot in trail:
            self._touch(snapshot)
