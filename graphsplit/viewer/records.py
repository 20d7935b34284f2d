"""What a dump holds, with every id resolved. docs/debugging.md explains the fields."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

Id = int | str


@dataclass(frozen=True)
class Piece:
    code: int
    ops: int
    source: str | None
    lines: tuple[str, ...]
    fx: str


@dataclass(frozen=True)
class Split:
    op: str
    source: str | None


@dataclass(frozen=True)
class Uncaptured:
    op: str
    cause: str
    fix: str
    source: str | None


Step = Piece | Split | Uncaptured


@dataclass(frozen=True)
class Code:
    inductor: str | None
    seconds: float
    cached: bool


@dataclass(frozen=True)
class Pass:
    name: str
    scope: str | None
    before: str
    after: str


@dataclass(frozen=True)
class Fusion:
    name: str
    op: str
    source: str | None


@dataclass(frozen=True)
class NearMiss:
    name: str
    op: str
    source: str | None
    reason: str


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    source: str | None


@dataclass(frozen=True)
class Bytecode:
    python: str | None
    disassembly: str


@dataclass(frozen=True)
class Compilation:
    seconds: float
    warm: bool
    missed: str | None
    not_stored: str | None


@dataclass(frozen=True)
class Failure:
    message: str
    traceback: str
    source: str | None


@dataclass(frozen=True)
class Fallback:
    headline: str
    cause: str
    fix: str
    source: str | None
    calls: int


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Timing:
    replays: int
    host_us: list[float]
    gpu_us: list[float] | None


@dataclass
class Tape:
    id: Id
    graphs: str
    tokens: int | None
    inputs: str
    seconds: float
    pool_bytes: int | None
    entries: list[Entry]
    timing: Timing | None = None


@dataclass
class Graph:
    id: Id
    mode: str
    name: str
    source: str | None
    options: dict[str, Any]
    recompile_reasons: list[str] = field(default_factory=list)
    traced: str | None = None
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    fusions: list[Fusion] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    device: str | None = None
    steps: list[Step] = field(default_factory=list)
    codes: dict[int, Code] = field(default_factory=dict)
    bytecode: Bytecode | None = None
    compilation: Compilation | None = None
    errors: list[Failure] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    tapes: list[Tape] = field(default_factory=list)

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def splits(self) -> list[Split]:
        return [step for step in self.steps if isinstance(step, Split)]

    @property
    def uncaptured(self) -> list[Uncaptured]:
        return [step for step in self.steps if isinstance(step, Uncaptured)]

    @property
    def cuts(self) -> tuple[object, ...]:
        """Equal for graphs that were cut alike, whatever their shapes."""
        return tuple((s.code, s.ops, s.source) if isinstance(s, Piece) else s for s in self.steps)

    @property
    def twins(self) -> dict[int, list[Piece]]:
        """The pieces by their code, in the order of first appearance."""
        twins: dict[int, list[Piece]] = {}
        for piece in self.pieces:
            twins.setdefault(piece.code, []).append(piece)
        return twins


@dataclass
class Run:
    """One process, which is one file."""

    path: Path
    started: datetime
    pid: int
    rank: int | None
    command: str
    versions: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    graphs: list[Graph] = field(default_factory=list)
    cut_short: bool = False
    """Whether the last line was half written."""

    @property
    def pool_bytes(self) -> int | None:
        """The most that the shared pool held."""
        sizes = [tape.pool_bytes for graph in self.graphs for tape in graph.tapes]
        return max((size for size in sizes if size is not None), default=None)
