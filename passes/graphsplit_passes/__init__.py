"""graphsplit's own passes. It finds them through an entry point, as it would anyone's."""

import functools
from collections.abc import Callable

from graphsplit.passes import Rewriting, declared_epilogues
from graphsplit_passes.decode.experts import stream_experts
from graphsplit_passes.decode.norm import fuse_norms
from graphsplit_passes.decode.pointwise import fuse_epilogues
from graphsplit_passes.decode.projection import stream_projections
from graphsplit_passes.decode.rope import fuse_rope
from graphsplit_passes.decode.shared_input import merge_projections
from graphsplit_passes.epilogue import fuse
from graphsplit_passes.kernels.launch import has_kernels

__all__ = ["DECODE_PASSES", "passes"]

# An epilogue would take the first calls of a norm or of RoPE, so those go before it.
DECODE_PASSES: dict[str, Callable[[Rewriting], None]] = {
    "graphsplit::projection": stream_projections,
    "graphsplit::experts": stream_experts,
    "graphsplit::shared_input": merge_projections,
    "graphsplit::norm": fuse_norms,
    "graphsplit::rope": fuse_rope,
    "graphsplit::pointwise": fuse_epilogues,
}
for _rewrite in DECODE_PASSES.values():
    vars(_rewrite).update(depends_on=None, runs_on=has_kernels)


def passes() -> dict[str, Callable[[Rewriting], None]]:
    """Return the passes in their order. A user's own fused ops have the first pick."""
    return _epilogue_passes() | DECODE_PASSES


def _epilogue_passes() -> dict[str, Callable[[Rewriting], None]]:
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
