"""All that came of compiling a frame, so that the next process needs no trace."""

import pickle
import types
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from graphsplit import _torch
from graphsplit._torch.frames import Frame, Trace
from graphsplit._torch.inductor import Artifact, load_artifact
from graphsplit.compiled.assumptions import Assumptions
from graphsplit.compiled.caching import NotStorableError, keys, pickling
from graphsplit.compiled.caching.facts import OpUse, check_coverage, facts_of
from graphsplit.compiled.caching.naming import Namer, digest, shadowed_builtins
from graphsplit.compiled.caching.store import Store
from graphsplit.compiled.programs.program import Program
from graphsplit.declarations.options import Options
from graphsplit.errors import log_once, summary_of
from graphsplit.fusion.discovery import Passes

_OWN_GLOBALS = "Dynamo's bytecode for it holds objects of this process"
_NO_ENTRY = "no intact entry for this code, options and versions"


@dataclass
class Built:
    """What the backend made of a graph."""

    program: Program
    unsplit: fx.GraphModule | None
    """Dynamo's graph, where some calls may need it."""
    artifacts: dict[int, Artifact]
    """By the number of a piece's code."""
    op_uses: list[OpUse]
    dump_lines: list[dict[str, Any]] | None = None
    """None if it was compiled without a dump."""
    aliases: list[tuple[str, str]] = field(default_factory=list)
    """As `Assumptions` found them."""


@dataclass(frozen=True)
class _Entry:
    trace: Trace
    facts: list[str]
    op_facts: list[str]
    has_dump: bool
    built: bytes
    """Unpickled only once the facts hold: it may name ops that this process does not have."""


class _MissError(Exception):
    pass


class FrameCache:
    def __init__(self, frame: Frame, store: Store, options: Options, passes: Passes) -> None:
        """Raises NotStorableError."""
        # A new Dynamo may trace something with no guard, and the facts would miss an edit to it.
        if _torch.is_newer_than_tested():
            why = f"torch {torch.__version__} is newer than any tested release"
            log_once(
                f"{why}, so the trace cache is off: each process traces the model again, and "
                f"still reuses Inductor's code. {_torch.advice_on_releases()}"
            )
            raise NotStorableError(why)
        self._frame, self._store, self._needs_dump = frame, store, options.dump_dir is not None
        self.missed: str | None = _NO_ENTRY
        """Why the last of the stored traces would not do."""
        namer, subject = Namer(), frame.subject
        parts = [
            keys.compiler_key(namer),
            keys.options_key(namer, options, passes),
            keys.splitting_key(namer, options, passes),
            namer.name([frame.code, frame.settings(), keys.folded_constants()]),
            shadowed_builtins(frame.globals),
            # Only so that different models are in different folders.
            "" if isinstance(subject, types.CodeType) else namer.outline(subject),
        ]
        self._key = f"frame-{digest(str(parts))}"

    def load(self) -> tuple[Built, Trace, Any, Assumptions] | None:
        """With Dynamo's guards for it, and what those leave out."""
        namer = Namer()
        for path, data in self._store.variants(self._key):
            try:
                found = self._checked(pickle.loads(data), namer)
            except Exception as error:  # Such as from a value that is no longer there.
                self.missed = str(error) if type(error) is _MissError else summary_of(error)
                continue
            self._store.note_use(path)
            self.missed = None
            return found
        return None

    def _checked(self, entry: _Entry, namer: Namer) -> tuple[Built, Trace, Any, Assumptions]:
        facts = facts_of(self._frame, entry.trace, namer)
        for (source, now), then in zip(facts, entry.facts, strict=True):
            if now != then:
                raise _MissError(f"{source.name} differs")
        if self._needs_dump and not entry.has_dump:
            raise _MissError("it was stored without a dump")
        if not (guards := self._frame.guards_for(entry.trace)):
            raise _MissError("its guards fail")
        built: Built = pickle.loads(entry.built)
        for use, now, then in zip(
            built.op_uses, _op_facts(built, namer), entry.op_facts, strict=True
        ):
            if now != then:
                raise _MissError(f"the op {use.op.name()} differs")
        self._frame.recall(entry.trace)
        if (assumptions := Assumptions(self._frame)).aliases != built.aliases:
            raise _MissError("a global names another of the model's modules")
        code = {n: load_artifact(each) for n, each in built.artifacts.items()}
        for piece in built.program.pieces:
            piece.compiled = code.get(piece.fingerprint)  # type: ignore[call-overload]
        return built, entry.trace, guards, assumptions

    def save(self, built: Built) -> None:
        """Must come before the frame runs, and changes its values. Raises NotStorableError."""
        frame, namer = self._frame, Namer()
        if frame.trace is None:
            is_part = frame.breaks or frame.is_resumed
            raise NotStorableError("it has a graph break" if is_part else _OWN_GLOBALS)
        # As the next process will have it.
        trace: Trace = pickle.loads(pickling.dumps(frame.trace))
        namer.name([frame.code, frame.settings()])
        facts, op_facts = (
            [fact for _, fact in facts_of(frame, trace, namer)],
            _op_facts(built, namer),
        )
        check_coverage(frame, namer)
        data = pickling.dumps(replace(built, program=pickling.without_code(built.program)))
        entry = _Entry(trace, facts, op_facts, built.dump_lines is not None, data)
        # As Dynamo would, prefer code for these very sizes to code for any.
        symbols = sum(dims["size"].count(None) for dims in trace.layouts.values())
        variant = f"{symbols:06}-{digest(str([facts, op_facts, trace.size_checks, built.aliases]))}"
        if problem := self._store.write(self._key, variant, pickling.dumps(entry)):
            raise NotStorableError(problem)


def _op_facts(built: Built, namer: Namer) -> list[str]:
    mode = _torch.symbolic_mode() if built.op_uses else None
    return [use.fact(namer, mode) for use in built.op_uses if mode]
