"""Warn about a requested split point that a whole call went by without."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType

from graphsplit.base.targets import Target
from graphsplit.declarations import registry
from graphsplit.declarations.options import Options
from graphsplit.errors import warn

# With graph breaks, any one graph may rightly lack a split point, and the others may be cached.
_seen_in_parts: defaultdict[Options, set[Target]] = defaultdict(set)


def warn_unmatched(options: Options, matched: Iterable[Target]) -> None:
    """`matched` is all that one call of the model contains."""
    found = {*matched, *registry.declined}
    fused = {
        name for x in found if x.name in registry.epilogues for name in registry.included_in(x.name)
    }
    missing = {x for x in {*options.split_ops, *registry.unproven} - found if x.name not in fused}
    registry.unproven.clear()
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
