"""Piecewise CUDA graphs for any PyTorch model: `graphsplit.wrap`, or a `torch.compile` backend."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphsplit import testing
    from graphsplit.declarations.context import current_metadata, metadata, token_count, use_graphs
    from graphsplit.declarations.marks import allow_padding, epilogue, split_at, split_op
    from graphsplit.errors import CaptureError, GraphsplitError, GraphsplitWarning
    from graphsplit.events import stats
    from graphsplit.frontend.explain import explain
    from graphsplit.frontend.warm_up import warm_up
    from graphsplit.frontend.wrap import drop_recordings, wrap
    from graphsplit.fusion.discovery import fusible

__all__ = [
    "CaptureError",
    "GraphsplitError",
    "GraphsplitWarning",
    "allow_padding",
    "current_metadata",
    "drop_recordings",
    "epilogue",
    "explain",
    "fusible",
    "metadata",
    "split_at",
    "split_op",
    "stats",
    "testing",
    "token_count",
    "use_graphs",
    "warm_up",
    "wrap",
]

# The viewer and the pytest plugin are in this package too, and must start without torch.
_NAMES_BY_MODULE = {
    # This is first, so that `except graphsplit.GraphsplitError` works if the others fail to load.
    "errors": ("CaptureError", "GraphsplitError", "GraphsplitWarning"),
    "declarations.context": ("current_metadata", "metadata", "token_count", "use_graphs"),
    "events": ("stats",),
    "frontend.explain": ("explain",),
    "fusion.discovery": ("fusible",),
    "declarations.marks": ("allow_padding", "epilogue", "split_at", "split_op"),
    "frontend.warm_up": ("warm_up",),
    "frontend.wrap": ("drop_recordings", "wrap"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import all public names on first use, so that none is imported during a trace."""
        if name not in __all__:
            raise AttributeError(f"module 'graphsplit' has no attribute {name!r}")
        if name == "testing":
            return importlib.import_module("graphsplit.testing")
        for module_name, names in _NAMES_BY_MODULE.items():
            module = importlib.import_module(f"graphsplit.{module_name}")
            globals().update({each: getattr(module, each) for each in names})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
