"""The split points and epilogues that hold for every model in this process."""

from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from graphsplit import _torch
from graphsplit.base.targets import Target, resolve
from graphsplit.declarations.options import Options
from graphsplit.fusion.epilogue import Epilogue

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
