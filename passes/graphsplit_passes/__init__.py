"""graphsplit's own passes. It finds them through an entry point, as it would anyone's."""

import functools
from collections.abc import Callable

from graphsplit.passes import Epilogue, Rewriting, declared_epilogues
from graphsplit_passes.epilogues.fusing import fuse

__all__ = ["passes"]


def passes() -> dict[str, Callable[[Rewriting], None]]:
    """One for each declared epilogue, named after its fused op."""
    epilogues = sorted(declared_epilogues(), key=_turn)
    return {epilogue.fused.name(): functools.partial(fuse, epilogue) for epilogue in epilogues}


def _turn(epilogue: Epilogue) -> tuple[int, int]:
    """An op's longest epilogue goes first, and those of a fused op, which takes more, after it."""
    return len(epilogue.shared), -len(epilogue.outline.nodes)
