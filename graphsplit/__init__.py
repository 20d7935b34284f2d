"""Piecewise CUDA graphs for any PyTorch model: `torch.compile(model, backend="graphsplit")`."""

from graphsplit import testing
from graphsplit.context import current_metadata, metadata
from graphsplit.counters import stats
from graphsplit.errors import CaptureError, GraphsplitError, GraphsplitWarning
from graphsplit.explaining import explain
from graphsplit.marking import split_at, split_op

__all__ = [
    "CaptureError",
    "GraphsplitError",
    "GraphsplitWarning",
    "current_metadata",
    "explain",
    "metadata",
    "split_at",
    "split_op",
    "stats",
    "testing",
]
