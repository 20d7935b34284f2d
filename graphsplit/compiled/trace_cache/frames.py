"""Save and load the whole result of compiling a frame: its trace, its program and its code."""

import pickle
import types
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame
from graphsplit._torch.inductor import Artifact, load_artifact
from graphsplit._torch.traces import Trace
from graphsplit.compiled.assumptions import Assumptions
from graphsplit.compiled.growing_sizes import seen_to_grow
from graphsplit.compiled.hashing import (
    NotStorableError,
    StableHasher,
    compiler_key,
    digest,
    options_key,
    shadowed_builtins,
    target_key,
)
from graphsplit.compiled.piece_cache import DiskStore
from graphsplit.compiled.program import Program
from graphsplit.compiled.trace_cache import pickling
from graphsplit.compiled.trace_cache.portable_guards import (
    CustomOpCall,
    check_coverage,
    guard_hashes,
)
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import log_once, summary_of
from graphsplit.fusion.discovery import Passes

_OWN_GLOBALS = "Dynamo's bytecode for it holds objects of this process"
_NO_ENTRY = "nothing usable is stored for this code, options and versions"


@dataclass
class BackendResult:
    """The backend's output for one graph, in the form that is stored."""

    program: Program
    unsplit: fx.GraphModule | None
    """Dynamo's graph, if some calls may have to run it in place of the program."""
    artifacts: list[dict[int, Artifact]]
    """For each of the program's variants, Inductor's artifacts by the number of a piece's code."""
    custom_op_calls: list[CustomOpCall]
    dump_lines: list[list[dict[str, Any]]] | None = None
    """Each variant's lines in a dump, or None if it was compiled without one."""
    aliases: list[tuple[str, str]] = field(default_factory=list)
    """The `Assumptions.aliases` at the time of the trace."""


@dataclass(frozen=True)
class _StoredTrace:
    trace: Trace
    guard_hashes: list[str]
    op_hashes: list[str]
    has_dump: bool
    built: bytes
    """A pickled `BackendResult`, loaded only if the hashes match: its ops may not exist."""


class _CacheMissError(Exception):
    pass


class TraceCache:
    """The stored traces of one frame, under the present options and settings."""

    def __init__(self, frame: Frame, store: DiskStore, options: Options, passes: Passes) -> None:
        """Raise NotStorableError if this frame cannot be cached."""
        # A new Dynamo may trace something with no guard, and an edit to it would go unnoticed.
        if _torch.is_newer_than_tested():
            why = f"torch {torch.__version__} is newer than any tested release"
            log_once(
                f"{why}, so the trace cache is off: each process traces the model again, and "
                f"still reuses Inductor's code. {_torch.advice_on_releases()}"
            )
            raise NotStorableError(why)
        self._frame, self._store, self._needs_dump = frame, store, options.dump_dir is not None
        self.missed: str | None = _NO_ENTRY
        """Why the last stored trace was rejected, or None after a hit."""
        hasher, subject = StableHasher(), frame.subject
        parts = [
            compiler_key(hasher),
            options_key(hasher, options, passes),
            _splitting_key(hasher, options, passes),
            sorted(seen_to_grow(frame.code)),
            hasher.hash([frame.code, frame.loader.settings(), _folded_constants()]),
            shadowed_builtins(frame.globals),
            # This only keeps different models in different folders.
            "" if isinstance(subject, types.CodeType) else hasher.shallow_hash(subject),
        ]
        self._key = f"frame-{digest(str(parts))}"

    def load(self) -> tuple[BackendResult, Trace, Any, Assumptions] | None:
        """Return a valid entry with Dynamo's guards for it and our own, or None on a miss."""
        hasher = StableHasher()
        for path, data in self._store.variants(self._key):
            try:
                found = self._validate(pickle.loads(data), hasher)
            except Exception as error:  # For example, a guarded value no longer exists.
                self.missed = str(error) if type(error) is _CacheMissError else summary_of(error)
                continue
            self._store.note_use(path)
            self.missed = None
            return found
        return None

    def _validate(
        self, entry: _StoredTrace, hasher: StableHasher
    ) -> tuple[BackendResult, Trace, Any, Assumptions]:
        hashes = guard_hashes(self._frame, entry.trace, hasher)
        for (source, found), stored in zip(hashes, entry.guard_hashes, strict=True):
            if found != stored:
                raise _CacheMissError(f"{source.name} differs")
        if self._needs_dump and not entry.has_dump:
            raise _CacheMissError("it was stored without a dump")
        if not (guards := self._frame.loader.guards_for(entry.trace)):
            raise _CacheMissError("its guards fail")
        built: BackendResult = pickle.loads(entry.built)
        for call, found, stored in zip(
            built.custom_op_calls, _op_hashes(built, hasher), entry.op_hashes, strict=True
        ):
            if found != stored:
                raise _CacheMissError(f"the op {call.op.name()} differs")
        self._frame.assume_traced(entry.trace)
        if (assumptions := Assumptions(self._frame)).aliases != built.aliases:
            raise _CacheMissError("a global names another of the model's modules")
        for program, artifacts in zip(built.program.variants, built.artifacts, strict=True):
            code = {number: load_artifact(each) for number, each in artifacts.items()}
            for piece in program.pieces:
                piece.compiled = code.get(piece.fingerprint)  # type: ignore[call-overload]
        return built, entry.trace, guards, assumptions

    def save(self, built: BackendResult) -> None:
        """Store an entry, or raise NotStorableError. Call it before the frame runs.

        The frame may change the values that are hashed.
        """
        frame, hasher = self._frame, StableHasher()
        if frame.trace is None:
            is_part = frame.breaks or frame.is_resumed
            raise NotStorableError("it has a graph break" if is_part else _OWN_GLOBALS)
        # Hash the trace as the next process will load it.
        trace: Trace = pickle.loads(pickling.dumps(frame.trace))
        hasher.hash([frame.code, frame.loader.settings()])
        hashes = [each for _, each in guard_hashes(frame, trace, hasher)]
        op_hashes = _op_hashes(built, hasher)
        check_coverage(frame, hasher)
        data = pickling.dumps(replace(built, program=pickling.without_code(built.program)))
        entry = _StoredTrace(trace, hashes, op_hashes, built.dump_lines is not None, data)
        # Variants are tried by name. As Dynamo would, prefer static sizes to symbolic ones.
        symbols = sum(dims["size"].count(None) for dims in trace.layouts.values())
        checks = [hashes, op_hashes, trace.size_checks, built.aliases]
        variant = f"{symbols:06}-{digest(str(checks))}"
        if problem := self._store.write(self._key, variant, pickling.dumps(entry)):
            raise NotStorableError(problem)


def _splitting_key(hasher: StableHasher, options: Options, passes: Passes) -> str:
    """Hash what else decides where a graph is split, and what is fused."""
    for name, run in passes.items():
        if not hasattr(run, "depends_on"):
            raise NotStorableError(f"the pass {name} has no `depends_on`")
        hasher.hash(run.depends_on)
    points = sorted(map(target_key, registry.split_points(options).values()))
    declared = [
        sorted(x if isinstance(x, str) else hasher.shallow_hash(x) for x in families)
        for families in (registry.padding_safe, registry.uncapturable)
    ]
    return hasher.hash([points, *declared])


def _folded_constants() -> list[Any]:
    """Return the results of torch's functions that Dynamo folds into constants with no guard."""
    group = torch.distributed
    is_in_group = group.is_available() and group.is_initialized()
    rank = is_in_group and (group.get_rank(), group.get_world_size())
    casts = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return [rank, torch.cuda.is_available(), casts, torch.is_autocast_cache_enabled()]


def _op_hashes(built: BackendResult, hasher: StableHasher) -> list[str]:
    mode = _torch.symbolic_mode() if built.custom_op_calls else None
    return [call.output_hash(hasher, mode) for call in built.custom_op_calls if mode]
