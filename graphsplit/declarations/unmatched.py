"""Warn of a requested split point that a model does not call.

One call cannot show that: a prefill skips what only a decode calls. So there is a warning only if
the model's code does not name the split point either.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from types import FrameType, FunctionType
from typing import Any

from torch import nn

from graphsplit import _torch
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.events import warn
from graphsplit.guards.guard_set import modules_in, state_of
from graphsplit.guards.mutations import reachable_from
from graphsplit.utils.targets import Target, resolve

_OPS = (_torch.CustomOpDef, _torch.OpOverload, _torch.OpOverloadPacket)

# With graph breaks, any one graph may rightly lack a split point, and the others may be cached.
matched_so_far: defaultdict[Options, set[Target]] = defaultdict(set)


def warn_unmatched(
    options: Options, matched: Iterable[Target], model: Collection[Any]
) -> list[str]:
    """Return the requested split points that are not among those `matched` in a whole call.

    Warn of those that the `model`, a collection of functions and modules, could not call either.
    """
    found = {*matched, *registry.declined}
    fused = {
        name for x in found if x.name in registry.epilogues for name in registry.included_in(x.name)
    }
    missing = {x for x in {*options.split_ops, *registry.unmatched} - found if x.name not in fused}
    registry.unmatched.clear()
    for name in sorted(target.name for target in missing - _named_by(model, missing)):
        warn(
            f"the split point {name} matches nothing in this call, and the model's code does not "
            "name it. Check that the model calls this very op, function or module; "
            "`graphsplit.explain` shows where it is cut."
        )
    return sorted(target.name for target in missing)


def _named_by(model: Collection[Any], targets: Collection[Target]) -> set[Target]:
    """Return the targets that the model holds, or that its code refers to on any branch."""
    if not targets:
        return set()
    state = [value for part in model for value in state_of(part).values()]
    modules = [x for value in state for root in modules_in(value) for x in root.modules()]
    reads = reachable_from(*model, *modules)
    values = [guard.value for guard in reads.guards]
    values += [value for module in modules for value in vars(module).values()]
    modules += [value for value in values if issubclass(type(value), nn.Module)]
    ops = {resolve(value).name for value in values if issubclass(type(value), _OPS)}
    # A split point inside one of torch's own functions is never seen, so their names do not count.
    names = {name for code in reads.users_code() for name in code.co_names}
    # An op of torch's has one name in its functions, its methods and its module class.
    words = {*map(_word, names), *(_word(type(module).__name__) for module in modules)}

    def is_named(target: Target) -> bool:
        if target.module_class is not None:
            return any(issubclass(type(module), target.module_class) for module in modules)
        is_torchs = target.name.startswith("aten::")
        if target.function and not is_torchs and any(value is target.function for value in values):
            return True
        if type(target.function) is FunctionType and reads.has_code(target.function.__code__):
            return True
        if is_torchs:
            return target.name in ops or _word(target.name.removeprefix("aten::")) in words
        return target.name in ops or target.name.partition("::")[2] in names

    return {*filter(is_named, targets)}


def _word(name: str) -> str:
    return name.replace("_", "").lower()


def warn_unmatched_later(
    options: Options, matched: Iterable[Target], model: Collection[Any], call: FrameType
) -> None:
    """Call `warn_unmatched` once the user's `call` has returned, as it has several graphs."""
    seen = matched_so_far[options]
    seen.update(matched)
    # Dynamo has no hook for the end of a call, but the frame's locals die with it.
    if "graphsplit_end_of_call" not in call.f_locals:
        marker = call.f_locals["graphsplit_end_of_call"] = _EndOfCallMarker()
        weakref.finalize(marker, warn_unmatched, options, seen, model).atexit = False


class _EndOfCallMarker:
    """An object that lives among a frame's locals, and so dies when the call ends."""
