"""The split points and epilogues that hold for every model in this process.

This also warns of a requested split point that a whole call of a model never meets.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FrameType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.declarations.options import Options
from graphsplit.events import warn
from graphsplit.fusion.epilogue import Epilogue
from graphsplit.utils.targets import Target, resolve

targets: dict[Hashable, Target] = {}

# The split points from `split_at` that no graph has matched, and no warning has named, so far.
unmatched: set[Target] = set()

# The fake function that stands in for each plain function during a trace.
fakes: dict[Target, Callable[..., Any]] = {}
# The split points that were met only in a graph break or an uncompiled frame, with a warning.
declined: set[Target] = set()
# These two sets hold the `op_key` of each op.
uncapturable: set[Hashable] = set()
padding_safe: set[Hashable] = set()

# The epilogues, by the name of the fused op.
epilogues: dict[str, Epilogue] = {}

# This counts the changes, and is part of the key of every recording made without Dynamo.
version = 0

_compiled_code = WeakIdKeyDictionary()


def split_points(options: Options) -> dict[Hashable, Target]:
    """Return a model's split points by key. A fused op is one if an op that it includes is."""
    points = targets | {target.key: target for target in options.split_ops}
    names = {target.name for target in points.values()}
    fused = [resolve(e.fused) for name, e in epilogues.items() if names & included_in(name)]
    return {target.key: target for target in fused} | points


def declared_epilogues() -> list[Epilogue]:
    return list(epilogues.values())


def included_in(name: str) -> set[str]:
    """Return the names of the ops whose work this op does, its own name among them."""
    names = {name}
    while name in epilogues and (name := epilogues[name].op.name()) not in names:
        names.add(name)
    return names


def forget_op(name: str) -> None:
    """Forget what was declared of an op, since that does not hold for a new definition."""
    padding_safe.discard(name)
    uncapturable.discard(name)
    for fused in [fused for fused in epilogues if name in included_in(fused)]:
        del epilogues[fused]


def op_key(target: Target) -> Hashable:
    """Return a key that all overloads share, since a declaration holds for the whole op."""
    return target.name if target.function is None else target.module_class or target.function


def is_capturable(target: Target) -> bool:
    return uncapturable.isdisjoint([op_key(target), *included_in(target.name)])


def is_padding_safe(target: Target) -> bool:
    return op_key(target) in padding_safe


def note_compiled(code: CodeType) -> None:
    """Note a code object whose graphs `forget_compiled` must drop."""
    _compiled_code[code] = True


def forget_compiled() -> None:
    """Drop the graphs that a change has outdated. Dynamo has no guard on this registry."""
    global version
    version += 1
    for code in list(_compiled_code):
        _torch.forget_compiled(code)
    _compiled_code.clear()


# With graph breaks, any one graph may rightly lack a split point, and the others may be cached.
_matched_so_far: defaultdict[Options, set[Target]] = defaultdict(set)


def warn_unmatched(options: Options, matched: Iterable[Target]) -> None:
    """Warn of each requested split point that is not among those `matched` in a whole call."""
    found = {*matched, *declined}
    fused = {name for x in found if x.name in epilogues for name in included_in(x.name)}
    missing = {x for x in {*options.split_ops, *unmatched} - found if x.name not in fused}
    unmatched.clear()
    for name in sorted(target.name for target in missing):
        warn(
            f"the split point {name} matches nothing in this model, so nothing is cut there. "
            "Check that the model calls this very op, function or module; `graphsplit.explain` "
            "shows where it is cut."
        )


def warn_unmatched_later(options: Options, matched: Iterable[Target], call: FrameType) -> None:
    """Call `warn_unmatched` once the user's `call` has returned, as it has several graphs."""
    seen = _matched_so_far[options]
    seen.update(matched)
    # Dynamo has no hook for the end of a call, but the frame's locals die with it.
    if "graphsplit_end_of_call" not in call.f_locals:
        marker = call.f_locals["graphsplit_end_of_call"] = _EndOfCallMarker()
        weakref.finalize(marker, warn_unmatched, options, seen).atexit = False


class _EndOfCallMarker:
    """An object that lives among a frame's locals, and so dies when the call ends."""
