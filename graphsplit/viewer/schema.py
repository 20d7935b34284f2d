"""The record types of the dump format, with every id resolved.

docs/dump-format.md explains the fields. This module imports only the standard library.
"""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

FORMAT = "graphsplit-dump"
VERSION = 1
FILE_PATTERN = "run-*.jsonl"

RecordId = int | str


@dataclass(frozen=True)
class PieceRecord:
    """A captured piece. Pieces with the same `code` are called twins."""

    code: int
    ops: int
    source: str | None
    lines: tuple[str, ...]
    fx: str


@dataclass(frozen=True)
class SplitRecord:
    """A call of a split point."""

    op: str
    source: str | None


@dataclass(frozen=True)
class UncapturedRecord:
    """A step that runs eagerly because a graph cannot hold it."""

    op: str
    cause: str
    fix: str
    source: str | None


StepRecord = PieceRecord | SplitRecord | UncapturedRecord


@dataclass(frozen=True)
class CodeRecord:
    """The compiled code that twins share."""

    inductor: str | None
    seconds: float
    cached: bool


@dataclass(frozen=True)
class PassRecord:
    """The FX graph before and after one pass."""

    name: str
    scope: str | None
    before: str
    after: str


@dataclass(frozen=True)
class FusionRecord:
    """A fusion that a pass made."""

    name: str
    op: str
    source: str | None


@dataclass(frozen=True)
class NearMissRecord:
    """A fusion that a pass nearly made."""

    name: str
    op: str
    source: str | None
    reason: str


@dataclass(frozen=True)
class GraphBreakRecord:
    """A place where Dynamo ended its graph."""

    reason: str
    source: str | None


@dataclass(frozen=True)
class BytecodeRecord:
    """Dynamo's bytecode for a frame, and its decompiled source if there is any."""

    python: str | None
    disassembly: str


@dataclass(frozen=True)
class CompilationRecord:
    """The time that a graph took to compile, and how the cache served it."""

    seconds: float
    warm: bool
    missed: str | None
    not_stored: str | None


@dataclass(frozen=True)
class ErrorRecord:
    """An error that was raised for a graph."""

    message: str
    traceback: str
    source: str | None


@dataclass(frozen=True)
class FallbackRecord:
    """A cause of uncaptured calls, and the number of those calls."""

    headline: str
    cause: str
    fix: str
    source: str | None
    calls: int


@dataclass(frozen=True)
class EntryRecord:
    """One entry of a tape, with the positions of the steps that it runs."""

    kind: str
    name: str
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TimingRecord:
    """The median times of a tape's entries."""

    replays: int
    host_us: list[float]
    gpu_us: list[float] | None


@dataclass
class TapeRecord:
    """One recording of a graph."""

    id: RecordId
    graphs: str
    tokens: int | None
    inputs: str
    seconds: float
    pool_bytes: int | None
    entries: list[EntryRecord]
    timing: TimingRecord | None = None
    replays: int = 0


@dataclass
class GraphRecord:
    """All that a dump holds about one compiled frame, or one model in breakable mode."""

    id: RecordId
    mode: str
    name: str
    source: str | None
    options: dict[str, Any]
    recompile_reasons: list[str] = field(default_factory=list)
    traced: str | None = None
    graph_breaks: list[GraphBreakRecord] = field(default_factory=list)
    passes: list[PassRecord] = field(default_factory=list)
    fusions: list[FusionRecord] = field(default_factory=list)
    near_misses: list[NearMissRecord] = field(default_factory=list)
    device: str | None = None
    steps: list[StepRecord] = field(default_factory=list)
    codes: dict[int, CodeRecord] = field(default_factory=dict)
    bytecode: BytecodeRecord | None = None
    compilation: CompilationRecord | None = None
    errors: list[ErrorRecord] = field(default_factory=list)
    fallbacks: list[FallbackRecord] = field(default_factory=list)
    tapes: list[TapeRecord] = field(default_factory=list)
    calls: int | None = None
    warm_up_calls: int = 0
    """The calls that `graphsplit.warm_up` has made. They are not among `calls`."""
    attributes: dict[str, str] | None = None
    """The class of each module and the values of its attributes, by their paths."""
    bodies: dict[str, str] = field(default_factory=dict)
    """The source of each split point that is the user's Python."""

    @property
    def pieces(self) -> list[PieceRecord]:
        return [step for step in self.steps if isinstance(step, PieceRecord)]

    @property
    def splits(self) -> list[SplitRecord]:
        return [step for step in self.steps if isinstance(step, SplitRecord)]

    @property
    def uncaptured(self) -> list[UncapturedRecord]:
        return [step for step in self.steps if isinstance(step, UncapturedRecord)]

    @property
    def cuts(self) -> tuple[object, ...]:
        """A key that is equal for graphs that were cut alike, whatever their shapes."""
        return tuple(
            (s.code, s.ops, s.source) if isinstance(s, PieceRecord) else s for s in self.steps
        )

    @property
    def twins(self) -> dict[int, list[PieceRecord]]:
        """The pieces by their code, in the order of first appearance."""
        twins: dict[int, list[PieceRecord]] = {}
        for piece in self.pieces:
            twins.setdefault(piece.code, []).append(piece)
        return twins


@dataclass
class RunRecord:
    """The dump of one process, which is one file."""

    path: Path
    started: datetime
    pid: int
    rank: int | None
    command: str
    versions: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    graphs: list[GraphRecord] = field(default_factory=list)
    is_truncated: bool = False
    """Whether the last line was half written."""

    @property
    def pool_bytes(self) -> int | None:
        """The peak size of the shared pool."""
        sizes = [tape.pool_bytes for graph in self.graphs for tape in graph.tapes]
        return max((size for size in sizes if size is not None), default=None)


@dataclass(frozen=True)
class DumpFolder:
    """The run that is shown, and the others in its folder, newest first."""

    run: RunRecord
    equal: list[RunRecord]
    """The runs that `--diff` would find no change from."""
    different: list[RunRecord]
    warnings: list[str]
