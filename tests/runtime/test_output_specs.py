"""A split point whose result changes, on whichever call, gives eager's answer or an error."""

import pytest
import torch
from torch import Tensor

import graphsplit
from tests.support import Unguarded, like_input

CHANGES = {
    "fewer rows": lambda x: x[1:] + 1,
    "one row": lambda x: x[:1] + 1,
    "more rows": lambda x: torch.cat([x, x[:1]]),
    "as many rows as the bucket": lambda x: torch.cat([x, x[:3]]),
    "fewer columns": lambda x: x[:, :1] + 1,
    "another dtype": lambda x: x.double(),
}
switch = Unguarded(change=None)


@graphsplit.split_op("specs::changing")
def changing(x: Tensor) -> Tensor:
    return switch.change(x) if switch.change else x + 1


changing.register_fake(like_input)


@pytest.mark.parametrize("sizes", [{}, {"capture_sizes": [8]}], ids=["exact", "padded"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_result_that_changes_on_any_call(wrapped, change, sizes):
    def model(x):
        return changing(x.sin().cos() * 3) * 2

    for changes_on in range(4):
        torch.compiler.reset()
        fast, right, before = wrapped.compile(model, **sizes), 0, graphsplit.stats()
        for call in range(9):
            x, switch.change = wrapped.randn(5, 6), change if call == changes_on else None
            try:
                got = fast(x)
            except graphsplit.GraphsplitError as error:
                got, message = None, str(error)
            if got is None:
                # If the odd result was recorded, the next one is the mismatch.
                assert call in (changes_on, changes_on + 1)
                assert "changing returned" in message
            else:
                torch.testing.assert_close(got, model(x))
                right += 1
        assert right >= 8
        assert graphsplit.stats().replays > before.replays


def same_or_not(first, second):
    return first + (1 if first is second else 100)


kept = Unguarded(tensors=None)


def keep_same_or_not(first, second):
    if kept.tensors is not None:
        kept.tensors.append(first)
    return same_or_not(first, second)


@pytest.mark.parametrize("sizes", [{}, {"capture_sizes": [8]}], ids=["exact", "padded"])
def test_a_tensor_that_is_passed_twice_stays_one(wrapped, sizes):
    def model(x):
        y = x * 2
        return keep_same_or_not(y, y) * keep_same_or_not(y, second=y) * same_or_not(y, y + 1)

    kept.tensors = None
    fast = wrapped.compile(model, split_ops=[keep_same_or_not], **sizes)
    wrapped.check(model, fast=fast)
    kept.tensors = []  # The tape then makes new views of its arguments.
    wrapped.check(model, fast=fast)


def neighbour(row):
    return switch.change(row) if switch.change else row + 1


def test_a_result_that_begins_to_share_memory_with_an_argument(wrapped):
    """The two do not overlap, but the model writes to the tensor that holds both."""

    def model(x, rows):
        rows.copy_(x)
        result = neighbour(rows[0])
        rows.add_(1)
        return result * 2

    x, rows, switch.change = wrapped.randn(2, 6), wrapped.randn(2, 6), None
    fast = wrapped.compile(model, split_ops=[neighbour])
    for _ in range(3):
        torch.testing.assert_close(fast(x, rows), model(x, rows))
    switch.change = lambda row: row.as_strided((6,), (1,), 6)
    with pytest.raises(graphsplit.GraphsplitError, match="the model writes to one of the two"):
        fast(x, rows)
