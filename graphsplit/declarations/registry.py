"""The split points and epilogues that hold for every model in this process."""

from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.declarations.options import Options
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
