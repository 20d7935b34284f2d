"""What the token loop tells the dispatcher about its decode steps, and learns from it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from graphsplit.adapters import Repeater
from graphsplit.transformers.calls import DecoderCall
from graphsplit.transformers.probe import ProbeResult
from graphsplit.transformers.static_buffers import CacheBinding
from graphsplit.transformers.steps import FullGraphStep


class NotAheadError(Exception):
    """A step cannot be launched ahead, since it could not be dropped. Nothing of it has run."""


@dataclass
class BoundStep:
    """A decode step that ran as one graph, on the static buffers of `binding`."""

    dispatcher: object
    call: DecoderCall
    probed: ProbeResult
    binding: CacheBinding
    decode: FullGraphStep
    positions: int | None
    """The size of the model's table of positions, if it may have one."""
    repeater: Repeater | None


class StepSequence:
    """The decode steps of one call of `generate`."""

    def __init__(self, is_sealed: bool) -> None:
        self.is_sealed = is_sealed
        """Whether none of the user's code runs between steps, so that no guard can fail."""
        self.is_ahead = False
        """Whether the present step may yet be dropped. The cache must then not show its token."""
        self.last: BoundStep | None = None

    @contextmanager
    def step(self, *, is_ahead: bool) -> Iterator[None]:
        self.is_ahead, token = is_ahead, current_sequence.set(self)
        try:
            yield
        finally:
            current_sequence.reset(token)

    def can_run_ahead(self, is_cache_seen: bool) -> bool:
        """Whether the next step would only fill a slot past the cache's end, or nobody can tell."""
        if (last := self.last) is None or not last.binding.has_room:
            return False
        has_position = last.positions is None or last.binding.length < last.positions
        return has_position and not (is_cache_seen and last.binding.has_recurrent_state)

    def keep_step(self) -> None:
        """Add the step that ran ahead to the cache."""
        assert self.last is not None
        self.last.binding.advance(lengths_only=self.is_sealed)


current_sequence: ContextVar[StepSequence | None] = ContextVar("sequence", default=None)
