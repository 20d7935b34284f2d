"""Run the passes on the marked functions that one call of an uncompiled model reaches."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from graphsplit import _torch
from graphsplit.breakable.deferring.deferral import Deferral
from graphsplit.breakable.deferring.scripts import Script
from graphsplit.breakable.deferring.traces import Step, Traces
from graphsplit.breakable.points import SplitPoints
from graphsplit.declarations.options import Options
from graphsplit.errors import Reason
from graphsplit.fusion.discovery import Passes, handled_by
from graphsplit.fusion.rewrite import FusionNotes, FusionSite
from graphsplit.watching.diverting import Diversions

Sites = Mapping[Hashable, Collection[FusionSite]]
"""For each run of calls: by its function, and by how many of that function's came before it."""


class PassWatch(Protocol):
    def watching(self, passes: Passes, scope: str) -> Passes:
        """The same passes, for the marked function with the name `scope`."""


@dataclass(eq=False)
class Fuser:
    traces: Traces
    passes: Passes
    options: Options
    device: torch.device
    watch: PassWatch | None = None
    allowed: Sites | None = None
    """The only places at which to fuse."""
    notes: FusionNotes = field(init=False, default_factory=FusionNotes)
    sites: dict[Hashable, Collection[FusionSite]] = field(init=False, default_factory=dict)
    """Those at which it has fused."""
    ops: dict[str, Reason | None] = field(init=False, default_factory=dict)
    """The ops that marked functions ran, each with what kept the passes from seeing its users."""
    _runs: Counter[Hashable] = field(init=False, default_factory=Counter)

    @cached_property
    def _points(self) -> SplitPoints:
        return SplitPoints(self.options)

    def around(self, model: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with handled_by(self if self.passes else None):
                return model(*args, **kwargs)

        return run

    def stop(self) -> None:
        """Let marked functions run as they are from now on."""
        self.passes = {}

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.passes:
            return function(*args, **kwargs)
        deferral = Deferral(self, function, args)
        with Diversions() as diversions, handled_by(deferral), deferral.seeing_both():
            self._points.divert_functions(diversions, deferral.on_plain_split_point)
            diversions.add(_torch.frame_compiler(), _torch.leave_frame_uncompiled)
            try:
                return function(*args, **kwargs)
            finally:
                deferral.flush_deferred(None)

    def flush_deferred(self, why: str | None) -> None:
        """Outside a marked function, nothing is put off."""

    def script_for(
        self,
        code: Hashable,
        step: Step,
        inputs: Sequence[Tensor],
        outputs: tuple[int, ...],
        interruption: Reason | None,
    ) -> Script:
        """For the run that ends in `step`: at the function's end, or else at an `interruption`."""
        run, split_points = (code, self._runs[code]), self._points.targets
        self._runs[code] += 1
        allowed = None if self.allowed is None else frozenset(self.allowed.get(run, ()))
        scope = getattr(code, "co_qualname", "a marked function")
        passes = self.watch.watching(self.passes, scope) if self.watch else self.passes
        script = step.script(outputs, passes, split_points, allowed)
        notes = script.notes
        with _torch.without_function_modes():
            if not notes.hold_for(inputs):
                script, notes = step.script(outputs, {}, split_points, None), notes.unfused()
        hint = f" {interruption.cause} {interruption.fix}" if interruption else ""
        self.notes.fusions += notes.fusions
        self.notes.near_misses += [replace(x, reason=x.reason + hint) for x in notes.near_misses]
        self.sites[run] = notes.sites
        self.ops = dict.fromkeys(script.ops, interruption) | self.ops
        return script
