"""Assertions about split points, fusions, ops and modes. They need no GPU."""

from graphsplit.testing.modes import assert_modes_agree
from graphsplit.testing.ops import assert_epilogue, assert_op
from graphsplit.testing.steadiness import assert_steady
from graphsplit.testing.structure import assert_fusions, assert_splits

__all__ = [
    "assert_epilogue",
    "assert_fusions",
    "assert_modes_agree",
    "assert_op",
    "assert_splits",
    "assert_steady",
]
