"""A tensor that an op's body keeps stays valid, whenever it begins to keep them."""

import contextlib
import gc
import weakref

import pytest
import torch

import graphsplit
from tests.support import Machine, callback, counting, warned, wave

KEEP = {
    "itself": lambda x: x,
    "detached": lambda x: x.detach(),
    "view": lambda x: x[1:].t(),
}


@pytest.fixture(params=["breakable", "compiled", None])
def any_mode(request, device):
    return Machine(device, "eager", request.param)


@pytest.mark.parametrize("keep", KEEP.values(), ids=KEEP)
@pytest.mark.parametrize("first", [0, 1, 4])
@pytest.mark.parametrize("sizes", [None, [8]])
def test_a_body_keeps_its_argument(any_mode, keep, first, sizes):
    def body(x):
        if step >= first:
            kept.append(keep(x))
        return x + 1

    def model(x):
        return wave(callback(x * 2) * 3) + callback(x)

    fast, kept = any_mode.compile(model, capture_sizes=sizes), []
    inputs = [any_mode.randn(4, 6) for _ in range(7)]
    with graphsplit.metadata(callback=body), counting() as grown:
        for step, x in enumerate(inputs):  # noqa: B007
            torch.testing.assert_close(fast(x), ((x * 2 + 1) * 3).sin() + x + 1)
    torch.testing.assert_close(kept, [keep(y) for x in inputs[first:] for y in (x * 2, x)])
    assert grown.replays == 5


def test_a_function_that_keeps_writes_to_and_returns_its_argument(wrapped):
    def tap(x):
        kept.append(x.add_(1))
        return x

    fast, kept = wrapped.compile(lambda x: tap(x * 2) * 3, split_ops=[tap]), []
    inputs = [wrapped.randn(4, 6) for _ in range(5)]
    torch.testing.assert_close([*map(fast, inputs)], [(x * 2 + 1) * 3 for x in inputs])
    torch.testing.assert_close(kept, [x * 2 + 1 for x in inputs])


def test_a_kept_view_of_a_cache_keeps_its_memory(breakable):
    def body(x):
        kept[:] = [x]
        return x + 1

    def model(x, cache):
        return callback(cache.add_(x)[1]) * 2

    fast, kept, cache = breakable.compile(model), [], breakable.randn(4, 6)
    with graphsplit.metadata(callback=body):
        for _ in range(4):
            fast(breakable.randn(4, 6), cache)
    assert kept[0].data_ptr() == cache[1].data_ptr()
    storage = weakref.ref(cache.untyped_storage())
    del cache
    gc.collect()
    assert storage() is not None


@pytest.mark.parametrize("first", [0, 4])
def test_an_array_that_shares_an_arguments_memory(first):
    def body(x):
        if step >= first:
            kept.append(x.numpy())
        return x + 1

    def run():
        nonlocal step
        for step, x in enumerate(inputs):  # noqa: B007
            fast(x)

    fast = Machine("cpu", "eager", "breakable").compile(lambda x: callback(x * 2))
    step, kept, inputs = 0, [], torch.randn(6, 3)
    with graphsplit.metadata(callback=body):
        if first:
            with pytest.raises(graphsplit.CaptureError, match="keep a clone"):
                run()
        else:
            run()
            torch.testing.assert_close(torch.stack([*map(torch.from_numpy, kept)]), inputs * 2)


WORKSPACE_USES = {
    "in turn": (lambda x: callback(callback(x) * 2) + 1, None),
    "both": (lambda x: callback(x) * callback(x * 2), "reuses it"),
    "written": (lambda x: callback(x).mul_(2) + 1, "writes to it"),
}


@pytest.mark.parametrize(("model", "cause"), WORKSPACE_USES.values(), ids=WORKSPACE_USES)
def test_a_body_that_returns_its_workspace(any_mode, model, cause):
    def body(x):
        return workspace.mul_(0.5).add_(x)

    def run(model):
        workspace.zero_()
        return [model(x * step).clone() for step in range(6)]

    workspace, x = any_mode.randn(2, 4, 6)
    workspace = workspace.clone()
    with graphsplit.metadata(callback=body), counting() as grown:
        with warned(cause) if cause else contextlib.nullcontext():
            got = run(any_mode.compile(model))
        torch.testing.assert_close(got, run(model))
    assert grown.replays == (0 if cause else 4)
