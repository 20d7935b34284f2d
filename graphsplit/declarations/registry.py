"""The split points and epilogues that hold for every model in this process."""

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

# Asked for with `split_at`, but neither seen in a graph nor warned about yet.
unproven: set[Target] = set()

# What stands in for a plain function on fake tensors.
fakes: dict[Target, Callable[..., Any]] = {}
# Those that were met, but in a graph break or an uncompiled frame. They have been warned about.
declined: set[Target] = set()
# Both by `family`.
uncapturable: set[Hashable] = set()
padding_safe: set[Hashable] = set()

# By the name of the fused op.
epilogues: dict[str, Epilogue] = {}

# Part of the key of every recording that is made without Dynamo.
version = 0

_compiled_code = WeakIdKeyDictionary()


def split_points(options: Options) -> dict[Hashable, Target]:
    """A fused op is one wherever an op that it includes is."""
    points = targets | {target.key: target for target in options.split_ops}
    names = {target.name for target in points.values()}
    fused = [resolve(e.fused) for name, e in epilogues.items() if names & included_in(name)]
    return {target.key: target for target in fused} | points


def declared_epilogues() -> list[Epilogue]:
    return list(epilogues.values())


def included_in(name: str) -> set[str]:
    """The names of the ops whose work the op of this name does, its own among them."""
    names = {name}
    while name in epilogues and (name := epilogues[name].op.name()) not in names:
        names.add(name)
    return names


def forget_op(name: str) -> None:
    """What was declared of an op does not hold for a new definition of it."""
    padding_safe.discard(name)
    uncapturable.discard(name)
    for fused in [fused for fused in epilogues if name in included_in(fused)]:
        del epilogues[fused]


def family(target: Target) -> Hashable:
    """What is declared of one overload holds for the whole op."""
    return target.name if target.function is None else target.function


def is_capturable(target: Target) -> bool:
    return uncapturable.isdisjoint([family(target), *included_in(target.name)])


def is_padding_safe(target: Target) -> bool:
    return family(target) in padding_safe


def note_compiled(code: CodeType) -> None:
    _compiled_code[code] = True


def forget_compiled() -> None:
    """Dynamo has no guard on this registry, so its graphs must go when they could be outdated."""
    global version
    version += 1
    for code in list(_compiled_code):
        _torch.forget_compiled(code)
    _compiled_code.clear()


# With graph breaks, any one graph may rightly lack a split point, and the others may be cached.
_seen_in_parts: defaultdict[Options, set[Target]] = defaultdict(set)


def warn_unmatched(options: Options, matched: Iterable[Target]) -> None:
    """`matched` is all that one call of the model contains."""
    found = {*matched, *declined}
    fused = {name for x in found if x.name in epilogues for name in included_in(x.name)}
    missing = {x for x in {*options.split_ops, *unproven} - found if x.name not in fused}
    unproven.clear()
    for name in sorted(target.name for target in missing):
        warn(
            f"the split point {name} matches nothing in this model, so nothing is cut there. "
            "Check that the model calls this very op or function; `graphsplit.explain` shows "
            "where it is cut."
        )


def warn_unmatched_later(options: Options, matched: Iterable[Target], call: FrameType) -> None:
    """For one graph of several: wait until the user's `call` has returned."""
    seen = _seen_in_parts[options]
    seen.update(matched)
    # Dynamo has no hook for the end of a call, but the frame's locals die with it.
    if "graphsplit_end_of_call" not in call.f_locals:
        marker = call.f_locals["graphsplit_end_of_call"] = _Marker()
        weakref.finalize(marker, warn_unmatched, options, seen).atexit = False


class _Marker:
    pass
