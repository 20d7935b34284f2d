"""What passes did to a graph, what they nearly did, and what they relied on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphsplit import _torch
from graphsplit.base.tensors import may_overlap, storage_address
from graphsplit.errors import Reason

Site = tuple[str, int]
"""The name of a pass, and the position of a call in the graph before any pass."""

INPUTS_OVERLAP = Reason(
    "an input that a fused op reads shares memory with one that the call writes to.",
    'pass a clone, or set the "passes" option to [].',
)


@dataclass(frozen=True)
class Fusion:
    name: str
    """Of the pass. For an epilogue, that is its fused op."""
    op: str
    source: str | None
    """The line that calls `op`, as "path:line"."""


@dataclass(frozen=True)
class NearMiss:
    name: str
    op: str
    reason: str
    source: str | None
    """The line that stands in the way."""


@dataclass
class Notes:
    fusions: list[Fusion] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    sites: set[Site] = field(default_factory=set)
    """Of the fusions."""
    apart: set[tuple[int, int]] = field(default_factory=set)
    """Pairs of inputs: a read of the first was moved past a write to the second."""

    def given_up(self) -> "Notes":
        """For a call for which they do not hold."""
        lost = [NearMiss(x.name, x.op, INPUTS_OVERLAP.cause, x.source) for x in self.fusions]
        return Notes(near_misses=lost + self.near_misses)

    def hold_for(self, inputs: Sequence[Any]) -> bool:
        """Tracing saw those inputs in separate memory, but nothing guards that."""
        if not self.apart:
            return True
        is_fake = any(isinstance(value, _torch.FakeTensor) for value in inputs)
        memory_of = _torch.storage_id if is_fake else storage_address
        memory = {index: memory_of(inputs[index]) for index in set().union(*self.apart)}
        return not any(
            memory[read] == memory[written]
            and (is_fake or may_overlap(inputs[read], inputs[written]))
            for read, written in self.apart
        )
