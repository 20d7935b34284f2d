"""The padding plans of an uncompiled model, and their cache.

A plan holds for the counts that meet its guards, and for one value of the state outside the model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from graphsplit.analysis.call_paths import CallPath
from graphsplit.breakable.call_sites import TorchCall
from graphsplit.breakable.lazy.region import FusionSites
from graphsplit.breakable.lazy.traces import TraceTree
from graphsplit.errors import Reason
from graphsplit.fusion.rewrite import FusionNotes
from graphsplit.padding.plan import MOVE_TO_SPLIT_OP, Counts, PaddingPlan
from graphsplit.runtime.cache import CacheEntry, CheckedState
from graphsplit.runtime.executor import WarmupRun

# A branch on the token count needs a plan for each of its sides.
_MAX_PLANS_FOR_A_STATE = 4
_MAX_PLANS = 64
DIFFERENT_PATH = (
    "it takes another path on fake tensors, as code does that tests the type of a size or of a "
    "tensor."
)


@dataclass(eq=False)
class ModelPaddingPlan(PaddingPlan):
    """A plan, with what else the run on fake tensors has shown."""

    notes: FusionNotes = field(default_factory=FusionNotes)
    sites: FusionSites = field(default_factory=dict)
    """Where the passes fused. A padded run may fuse nowhere else."""
    traces: TraceTree = field(default_factory=TraceTree)
    path: CallPath = field(default_factory=CallPath)
    has_guesses: bool = False
    """Whether the token dims of some results were guessed from a real call."""
    calls_until_repeats: int = 0
    """How many of the `calls` it takes until every custom op's call repeats an earlier one."""
    cuts: Mapping[TorchCall, Reason] = field(default_factory=dict)
    """The torch calls that mix rows, and so run between graphs."""
    attention: Mapping[TorchCall, tuple[int, Sequence[int]]] = field(default_factory=dict)
    """The calls that mask their padding keys, each with its keys' axis and its result's order."""

    @cached_property
    def changed_functions(self) -> set[Any]:
        return {call.function for call in (*self.cuts, *self.attention)}

    def other_path_than(self, run: WarmupRun) -> Reason | None:
        """Return where the run on fake tensors has left the path of a real one, if it has."""
        if not (difference := run.path.first_difference(self.path)):
            return None
        source = difference.code and f"{difference.code.co_filename}:{difference.line}"
        return Reason(DIFFERENT_PATH, f"leave that test out, or {MOVE_TO_SPLIT_OP}", source)


@dataclass
class CachedPlan:
    """A plan, with the outside state that it holds for."""

    plan: ModelPaddingPlan
    state: CheckedState
    _failed_guards: dict[Counts, Reason | None] = field(default_factory=dict)

    def failed_guard(self, count: Counts) -> Reason | None:
        """Return why the plan does not hold at `count`, or None. The answer is cached."""
        if count not in self._failed_guards:
            self._failed_guards[count] = self.plan.failed_guard(count)
        return self._failed_guards[count]


class PlanCache:
    """The plans of the calls that differ only in their token count, newest first."""

    def __init__(self) -> None:
        self._plans: list[CachedPlan] = []
        self._doubted_at: Counts | None = None

    def find(self, count: Counts, bucket: Counts) -> CachedPlan | Reason | None:
        """Return the plan for `count`, or why it refuses to pad, or None if there is no plan."""
        state = key = None
        for cached in self._plans:
            if cached.failed_guard(count) is None:
                if cached.state[0] is not state:
                    state, key = cached.state[0], cached.state[0].key()
                if cached.state[1] == key:
                    return cached.plan.refusal or cached.failed_guard(bucket) or cached
        return None

    def is_full_for(self, entry: CacheEntry) -> bool:
        """Whether the entry's outside state has as many plans as it may have."""
        return len(self._for_state_of(entry)) >= _MAX_PLANS_FOR_A_STATE

    def why_none_holds(self, entry: CacheEntry, count: Counts) -> Reason | None:
        """Return the guard that fails at `count` in the oldest plan for the entry's state."""
        return self._for_state_of(entry)[-1].failed_guard(count)

    def add(
        self, plan: ModelPaddingPlan, run: WarmupRun, entry: CacheEntry, counts: Counts
    ) -> None:
        """Add `plan`, which says nothing about real calls unless it took the path of `run`.

        If the paths differ, ask for one more warm-up run. If they differ again, the plan refuses to
        pad.
        """
        if not plan.refusal and (difference := plan.other_path_than(run)):
            # A first call may set something up, and a library may act otherwise in a capture.
            if entry.retry_warmup():
                return
            plan.refusal = difference
        if plan.refusal and plan.has_guesses and self._doubted_at in (None, counts):
            self._doubted_at = counts  # A size may have equalled the count by chance.
            return
        plan.path.calls.clear()
        self._plans = [CachedPlan(plan, (entry.state, entry.state_key)), *self._plans][:_MAX_PLANS]

    def _for_state_of(self, entry: CacheEntry) -> list[CachedPlan]:
        return [cached for cached in self._plans if cached.state == (entry.state, entry.state_key)]
