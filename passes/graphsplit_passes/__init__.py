"""graphsplit's own passes. It finds them through an entry point, as it would anyone's."""

import functools
from collections.abc import Callable

from graphsplit.passes import Rewriting, declared_epilogues
from graphsplit_passes.epilogue import fuse

__all__ = ["passes"]


def passes() -> dict[str, Callable[[Rewriting], None]]:
    """Return a pass for each declared epilogue, named after its fused op."""
    waiting = sorted(declared_epilogues(), key=lambda each: -len(each.outline.nodes))
    ordered: dict[str, Callable[[Rewriting], None]] = {}
    while waiting:
        # An op's longest epilogue goes first. That of a fused op follows the pass that makes the
        # op.
        unmade = {each.fused.name() for each in waiting}
        chosen = next((each for each in waiting if each.op.name() not in unmade), waiting[0])
        waiting.remove(chosen)
        ordered[chosen.fused.name()] = rewrite = functools.partial(fuse, chosen)
        vars(rewrite)["depends_on"] = chosen
    return ordered
