"""Piecewise CUDA graphs for any PyTorch model: `graphsplit.wrap`, or a `torch.compile` backend."""

from graphsplit import testing
from graphsplit.context import current_metadata, metadata, token_count, use_graphs
from graphsplit.counters import stats
from graphsplit.errors import CaptureError, GraphsplitError, GraphsplitWarning
from graphsplit.explaining import explain
from graphsplit.fusing.declarations import epilogue
from graphsplit.fusing.marks import fusible
from graphsplit.marking import allow_padding, split_at, split_op
from graphsplit.warming import warm_up
from graphsplit.wrapping import drop_recordings, wrap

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
