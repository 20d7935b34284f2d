"""`assert_steady` passes blocks that only replay."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import graphsplit
from graphsplit.testing import assert_steady
from tests.support import wave


def model(x):
    return wave(x + 1) * 2


@pytest.fixture
def fast(wrapped):
    fast = wrapped.compile(model, capture_sizes=[8])
    graphsplit.warm_up(fast, lambda n: fast(wrapped.randn(n, 6)), progress_bar=False)
    return fast


def test_what_a_block_may_do_after_warming_up(wrapped, fast):
    with assert_steady():
        for count in (3, 1, 8):
            fast(wrapped.randn(count, 6))
    with pytest.raises(AssertionError, match="had 1 fallback"), assert_steady():
        fast(fast(wrapped.randn(3, 6)).repeat(3, 1))
    with pytest.raises(AssertionError, match="replayed nothing"), assert_steady():
        model(wrapped.randn(3, 6))
    with assert_steady(replays=False):
        fast(wrapped.randn(9, 6))


@pytest.mark.parametrize("replays", [True, False])
def test_each_step_towards_a_new_recording_fails(wrapped, replays):
    fast, x = wrapped.compile(model), wrapped.randn(3, 6)
    first = "compil" if wrapped.mode == "compiled" else "first call of a new shape"
    for message in (first, "record"):
        failing = pytest.raises(AssertionError, match=rf"(?s)The block:.*{message}.*Fix")
        with failing as caught, assert_steady(replays=replays):
            fast(x)
        assert isinstance(caught.value, graphsplit.GraphsplitError)
    with assert_steady(replays=replays):
        fast(x)


def test_a_recording_on_another_thread_fails(breakable):
    fast, x = breakable.compile(model), breakable.randn(3, 6)
    failing = pytest.raises(AssertionError, match=r"(?s)The block:.*record.*Fix")
    with failing, assert_steady(), ThreadPoolExecutor(1) as pool:
        list(pool.map(fast, [x] * 3))


def test_an_error_in_the_block_is_not_hidden():
    with pytest.raises(KeyError), assert_steady():
        raise KeyError
