"""The shortcuts of `graphsplit.warm_up`, which halve its time on a deep model.

A warm-up makes two runs for each bucket, and most of their time goes to tracking ops in layers that
only repeat earlier ones. So an op that has proved steady (see `RepeatedCalls`) is tracked once for
each distinct call in a run. And once a padding plan has had a whole warm-up run with steady ops,
its other warm-up runs *fast-forward*: after the last distinct call, they neither track nor fuse.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from graphsplit.analysis.accesses import RepeatedCalls
from graphsplit.declarations.context import metadata_fields, warm_up_memo
from graphsplit.guards.flatten import FlatInputs
from graphsplit.padding.plan import Padding, PaddingPlan
from graphsplit.runtime.executor import CheckedRun, WarmupRun
from graphsplit.utils.tensors import is_ordinary, storage_address


@dataclass
class _WarmupHistory:
    """What a warm-up has found out about calls that differ only in their sizes."""

    steady_ops: set[Hashable] = field(default_factory=set)
    has_cached_tensors: bool = False
    """Whether captured code has kept a tensor, so that later calls show less than the first."""
    accessed: dict[PaddingPlan, tuple[list[int], list[int]]] = field(default_factory=dict)
    """For each plan, the positions of the mutated inputs and of the escaped ones."""


class RunShortcuts:
    """The shortcuts that one run may take. Outside a warm-up there are none."""

    def __init__(
        self, kind: Hashable, run: CheckedRun, inputs: Sequence[Any], padding: Padding | None
    ) -> None:
        """Calls of one `kind` differ only in their sizes."""
        memo = warm_up_memo()
        self._history: _WarmupHistory | None = (
            None if memo is None else memo.setdefault(kind, _WarmupHistory())
        )
        self._run, self._inputs = run, inputs
        self.repeats = RepeatedCalls(self._history.steady_ops) if self._history else None
        # Only without padding rows can the model get past a split point with no help.
        is_exact = padding is not None and not run.records and padding.counts == padding.bucket
        self._plan = padding.plan if padding and is_exact else None
        accessed = self._history.accessed.get(self._plan) if self._history and self._plan else None
        self.may_fast_forward = accessed is not None
        if accessed is not None:  # Start with the accesses that a fully tracked run has seen.
            written, escaped = accessed
            run.accesses.writes += [storage_address(inputs[index]) for index in written]
            run.accesses.escaped.update(storage_address(inputs[index]) for index in escaped)

    def finish(self) -> None:
        """Pass on what the run has shown. Call this after it has concluded."""
        history, run = self._history, self._run
        if history is None or self.repeats is None:
            return
        history.has_cached_tensors |= isinstance(run, WarmupRun) and run.stores.has_cached_tensors
        if run.scope.found or history.has_cached_tensors:
            return
        self.repeats.finish()
        # A dump lists all that a run does, so none may fast-forward.
        if self._plan is None or not self.repeats.are_steady or run.events.is_detailed:
            return
        writes, metadata = set(run.accesses.writes), FlatInputs(metadata_fields()).tensors
        # The metadata's tensors have no fixed positions, so writes to them must be seen each time.
        if any(not is_ordinary(x) or storage_address(x) in writes for x in metadata):
            return
        addresses = [storage_address(x) if isinstance(x, Tensor) else None for x in self._inputs]
        history.accessed[self._plan] = (
            [index for index, address in enumerate(addresses) if address in writes],
            [index for index, address in enumerate(addresses) if address in run.accesses.escaped],
        )
