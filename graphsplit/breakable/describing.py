"""For `explain`: one trial run of an uncompiled model, which lists what it meets."""

from collections.abc import Callable, Hashable
from typing import Any

from graphsplit import registry
from graphsplit.breakable.forward import Forward, ModelCall
from graphsplit.devices import Device, graph_device
from graphsplit.fusing.notes import NearMiss, Notes
from graphsplit.report import PieceInfo, Report, Row, SplitPoint, Uncaptured
from graphsplit.runtime.full import UNUSUAL_TENSOR
from graphsplit.runtime.trial import Trial
from graphsplit.source import calling_line
from graphsplit.unmatched import warn_unmatched

_UNMARKED = (
    "no function marked with `@graphsplit.fusible` has both the op and its epilogue, with only "
    "calls between them that can be put off."
)


class _Listing(Trial):
    def __init__(self, device: Device) -> None:
        super().__init__(device, claims_capturing=False)
        self.rows: list[Row] = []
        self._codes: dict[Hashable, int] = {}
        self._launches: list[Any] = []
        self._first_line: str | None = None

    def launched(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        self._first_line = self._first_line if self._launches else calling_line()
        self._launches.append(getattr(function, "__qualname__", None) or str(function))

    def end(self) -> None:
        super().end()
        if self._launches:
            code = self._codes.setdefault(tuple(self._launches), len(self._codes))
            self.rows.append(PieceInfo(code, len(self._launches), self._first_line))
            self._launches = []

    def reached(self, split_point: str, source: str | None) -> None:
        self.rows.append(SplitPoint(split_point, source))


def describe(call: ModelCall) -> Report:
    if not call.contents.is_ordinary:
        call.run()
        return Report([Uncaptured(UNUSUAL_TENSOR.cause, None)], [call.fuser.notes], 0)
    forward = Forward(call, None)
    with _Listing(graph_device(call.device, call.device.type != "cuda")) as trial:
        forward.execute(trial, trial.inputs(call.inputs))
    assert forward.findings is not None
    warn_unmatched(call.model.options, forward.findings.matched)
    rows = [*(Uncaptured(each.cause, each.source) for each in trial.scope.found), *trial.rows]
    unmarked = Notes(near_misses=_unmarked(call, trial.seen.custom_ops))
    return Report(rows, [call.fuser.notes, unmarked], 0)


def _unmarked(call: ModelCall, ran: dict[str, str | None]) -> list[NearMiss]:
    """For each op that ran where the passes could not see what follows it."""
    notes = call.fuser.notes
    noted = {x.op for x in notes.fusions} | {x.op for x in notes.near_misses}
    noted |= call.fuser.seen_to_the_end
    return [
        NearMiss(name, op, _UNMARKED, ran[op])
        for name, epilogue in registry.epilogues.items()
        if name in call.fuser.passes and (op := epilogue.op.name()) in ran and op not in noted
    ]
