"""`stats().calls`, and the one warning of a wrapper that never replays."""

import pytest
import torch

import graphsplit
from tests.support import counting, warned, wave


def model(x):
    return wave(x * 2) + 1


def test_every_call_counts(wrapped):
    fast = wrapped.compile(model, capture_sizes=[4], graphs="piecewise")
    with counting() as grown:
        for tokens in (4, 4, 4, 9):
            fast(wrapped.randn(tokens, 6))
    assert (grown.calls, grown.recordings, grown.replays, grown.fallbacks) == (4, 1, 1, 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "not on a CUDA device"), ({"simulate": True, "capture_sizes": [2]}, "largest capture")],
)
@pytest.mark.parametrize("mode", ["compiled", "breakable"])
def test_many_calls_with_no_replay(mode, options, cause):
    fast = graphsplit.wrap(model, mode, compiler="eager", **options)
    for _ in range(39):
        fast(torch.ones(3, 6))
    with warned(f"(?s)no replay in 40 calls.*{cause}") as messages:
        for _ in range(50):
            fast(torch.ones(3, 6))
    assert len(messages) == 1


def test_code_that_dynamo_skips():
    fast = graphsplit.wrap(torch.compiler.disable(model), compiler="eager", simulate=True)
    with warned("Dynamo made no graph"), counting() as grown:
        for _ in range(40):
            fast(torch.ones(3, 6))
    assert grown.calls == 40


def test_no_warning_where_no_graphs_were_asked_for(wrapped):
    fast = wrapped.compile(model, graphs="none")
    with counting() as grown:
        for _ in range(50):
            fast(wrapped.randn(3, 6))
    assert (grown.calls, grown.fallbacks) == (50, 0)
