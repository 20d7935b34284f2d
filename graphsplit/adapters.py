"""The names that `graphsplit.transformers` is written against, besides those of `graphsplit`."""

from graphsplit._torch import (
    attention_without_cudnn,
    is_hook_table,
    left_padded_attention,
    module_tables,
)
from graphsplit.debug.report import Report, Uncaptured
from graphsplit.errors import Reason, summary_of
from graphsplit.frontend.adapter import Adapter, AdapterHost
from graphsplit.frontend.repeat import Repeater, call_to_repeat
from graphsplit.frontend.wrap import warm_up_sizes

__all__ = [
    "Adapter",
    "AdapterHost",
    "Reason",
    "Repeater",
    "Report",
    "Uncaptured",
    "attention_without_cudnn",
    "call_to_repeat",
    "is_hook_table",
    "left_padded_attention",
    "module_tables",
    "summary_of",
    "warm_up_sizes",
]
