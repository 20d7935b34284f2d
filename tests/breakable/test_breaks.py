"""The forward pass is captured as it runs, and each split point breaks the graph."""

import dataclasses
import functools
import gc
import subprocess
import sys
import threading
import weakref
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphsplit
from graphsplit.runtime.devices import graph_device
from tests.support import (
    Net,
    Unguarded,
    accumulate,
    callback,
    counting,
    exchange,
    like_input,
    pair,
    scaled,
    several,
    warned,
    wave,
)

Point = namedtuple("Point", "x y")


@graphsplit.split_op("breaks::outer")
def outer(x: Tensor, *, shift: float = 0.0) -> Tensor:
    return wave(x + shift) * pair(x)[0]


outer.register_fake(like_input)


def test_python_runs_twice_and_op_bodies_always(breakable):
    spy = Unguarded(runs=(runs := []))

    def model(x):
        spy.runs.append("model")
        return callback(x * 2) + x

    fast = breakable.compile(model)
    with graphsplit.metadata(callback=lambda x: runs.append("body") or x + 1), counting() as grown:
        for _ in range(5):
            x = breakable.randn(3)
            torch.testing.assert_close(fast(x), 3 * x + 1)
    assert runs == ["model", "body"] * 2 + ["body"] * 3
    assert (grown.recordings, grown.replays, grown.compiles) == (1, 3, 0)


def test_nothing_is_compiled():
    program = """
import sys, torch, graphsplit
options = dict(simulate=True, split_ops=[torch.cos], capture_sizes=[4])
fast = graphsplit.wrap(lambda x: torch.cos(x + 1) * 2, "breakable", **options)
for _ in range(3):
    fast(torch.randn(3))
frames = torch._dynamo.utils.counters["frames"]["total"]
print(graphsplit.stats().replays, frames, "torch._inductor.compile_fx" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["1", "0", "False"]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x * 2,
        wave,
        lambda x: wave(wave(wave(x))),
        lambda x: sum(pair(x + 1)) * x,
        lambda x: several([x * 2, x.t(), x[1]]),
        lambda x: outer(x=x + 1, shift=2.0) * 3,
        lambda x: torch.ops.test.wave(x * 2) + torch.ops.test.wave.default(x.t()).t(),
        lambda x: wave(x[:0]).sum() + wave(x.sum()),
        lambda x: wave(x[:1].expand(4, 6)) + x,
    ],
    ids=["none", "alone", "adjacent", "tuple", "list", "nested", "spellings", "empty", "expanded"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_kinds_of_ops(breakable, model, mode):
    with mode():
        breakable.check(model)


def test_ops_that_write(breakable):
    def model(x, state):
        out = torch.empty_like(x).copy_(x)
        accumulate(x * 2, out)
        accumulate(out, state)
        return exchange(x[0] + 1, state[1]) + state

    breakable.check(model, state=[breakable.randn(4, 6)], calls=6)


@dataclasses.dataclass
class Result:
    value: Tensor
    label: str


def mingle(point, named, *, into=None):
    scale = graphsplit.current_metadata().scale
    into.add_(1)
    return {"same": into, "row": into[0], "new": [Result(point.x * named["y"][0] * scale, "a")]}


@pytest.mark.parametrize("how", ["option", "split_at", "by name", "partial"])
def test_plain_function_with_nested_arguments_and_results(breakable, how):
    alias, code = functools.partial(mingle) if how == "partial" else mingle, mingle.__code__

    def model(x):
        y = x * 2
        found = alias(Point(x + 1, None), {"y": [y]}, into=y)
        found["same"].mul_(3)
        return found["new"][0].value + found["row"] + y

    if how in ("split_at", "by name"):
        graphsplit.split_at(*[mingle] if how == "split_at" else [sys.modules[__name__], "mingle"])
    fast = breakable.compile(model, split_ops=[alias] if how in ("option", "partial") else [])
    with counting() as grown:
        for scale in range(4):
            with graphsplit.metadata(scale=scale):
                breakable.check(model, fast=fast, calls=1, replays=False)
    assert grown.replays == 2
    assert mingle.__code__ is code


@pytest.mark.parametrize(
    "target",
    [
        F.scaled_dot_product_attention,
        "aten::scaled_dot_product_attention",
        F.layer_norm,
        "aten::layer_norm",
        torch.ops.aten.mul.Tensor,
        "aten::mm",
        Tensor.relu_,
        Tensor.t,
    ],
    ids=lambda target: getattr(target, "__name__", target),
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_ops(breakable, target, mode):
    def model(x):
        y = F.layer_norm(x * x, (8,))[None, None]
        return (F.scaled_dot_product_attention(y, y, y)[0, 0] @ x.t()).relu_() + 1

    with mode():
        breakable.check(model, lambda: [breakable.randn(4, 8)], split_ops=[target])


def test_unmatched_split_point_is_named(breakable):
    with warned("mingle matches nothing"):
        breakable.check(lambda x: x + 1, split_ops=[mingle])


@pytest.mark.filterwarnings("ignore:the split point .* matches nothing")
def test_split_point_that_cannot_be_seen_is_not_captured(breakable):
    with warned("cannot be seen"):
        grown = breakable.check(lambda x: abs(x) + 1, split_ops=[abs], replays=False)
    assert grown.recordings == 0


def test_plain_function_inside_a_nested_compile(breakable):
    def plain(x):
        return x * graphsplit.current_metadata().scale

    inner = torch.compile(lambda x: plain(x.cos()) + 1, backend="eager")
    fast, x = breakable.compile(lambda x: inner(x) * 2, split_ops=[plain]), breakable.randn(3)
    with counting() as grown:
        for scale in range(5):
            with graphsplit.metadata(scale=scale):
                torch.testing.assert_close(fast(x), (x.cos() * scale + 1) * 2)
    assert grown.replays == 3


def test_split_at_after_a_recording_takes_effect(breakable):
    scales = [1]

    def plain(x):
        return x * scales[0]

    def model(x):
        return plain(x + 1) * 2

    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    graphsplit.split_at(plain)
    breakable.check(model, fast=fast)
    scales[0] = 5
    assert breakable.check(model, fast=fast).recordings == 0


def test_other_threads_call_a_patched_function_as_it_is(breakable):
    spy = Unguarded(results=(results := []))

    def plain(x, factor=2, *, offset=1):
        return x * factor + offset

    def model(x):
        thread = threading.Thread(target=lambda: spy.results.append(plain(3)))
        thread.start()
        thread.join()
        return plain(x) + 1

    breakable.check(model, split_ops=[plain])
    assert set(results) == {7}


def test_modes_span_a_break(breakable):
    layer, seen = torch.nn.Linear(6, 6, device=breakable.device), []

    def body(x):
        flash = torch.backends.cuda.flash_sdp_enabled()
        seen.append((torch.is_autocast_enabled(breakable.device), flash))
        return x + 1

    def model(x):
        with torch.autocast(breakable.device, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            y = layer(callback(layer(x)))
        return callback(y.float())

    with graphsplit.metadata(callback=body):
        breakable.check(model)
    assert seen == [(True, False), (False, True)] * 8


def test_callers_autocast_is_part_of_the_key(breakable):
    model = Net().to(breakable.device)
    fast = breakable.compile(model)
    for enabled in (True, False, True):
        with torch.autocast(breakable.device, torch.bfloat16, enabled, cache_enabled=True):
            breakable.check(model, fast=fast)
        model.first.weight.mul_(2)


def test_small_python_constants_are_captured(breakable):
    def model(x):
        counts = torch.tensor([1.0, 2, 3, 4, 5, 6], device=x.device)
        accumulate(x[0], counts)
        one = torch.tensor(1.0)
        return counts * x.new_tensor(2) * one + F.one_hot(x.argmax(-1), 6) * one.item()

    breakable.check(model)


def test_metadata_reaches_bodies_on_every_call(breakable):
    def model(x):
        return scaled(x + 1) * 2

    fast = breakable.compile(model)
    with counting() as grown:
        for scale in (1.0, 2.0, breakable.randn(6), 3):
            with graphsplit.metadata(scale=scale):
                breakable.check(model, fast=fast, calls=1, replays=False)
    assert grown.replays == 2


def test_result_on_the_host_reaches_the_next_body(breakable):
    def lengths(x):
        return (x[0] > 0).sum().cpu()

    def shifted(x, length):
        return x.roll(int(length), 0)

    breakable.check(
        lambda x: shifted(x * 2, lengths(x + 1)) + 1, split_ops=[lengths, shifted], calls=8
    )


def test_write_that_begins_after_the_recording_reaches_the_caller(breakable):
    def sometimes_writes(x):
        if graphsplit.current_metadata().writes:
            x[0] += 1

    def model(x):
        sometimes_writes(x[1:])
        return x * 2

    fast = breakable.compile(model, split_ops=[sometimes_writes])
    for writes in (False, True):
        with graphsplit.metadata(writes=writes):
            breakable.check(model, fast=fast)


def test_result_that_becomes_its_argument_is_an_error_if_written(breakable):
    def maybe_halves(x):
        return x / 2 if graphsplit.current_metadata().halve else x

    def model(x):
        y = x * 2
        return maybe_halves(y).neg_() + y

    fast = breakable.compile(model, split_ops=[maybe_halves])
    with graphsplit.metadata(halve=True):
        breakable.check(model, fast=fast)
    with graphsplit.metadata(halve=False):
        with pytest.raises(graphsplit.CaptureError, match="return a clone"):
            fast(breakable.randn(4, 6))
        with warned("return a clone"):
            breakable.check(model, fast=fast, replays=False)


def test_returned_state_that_is_written_to_is_not_copied(breakable):
    def rows_of(x):
        return graphsplit.current_metadata().cache[: len(x)]

    def model(x):
        return rows_of(x * 2).add_(x) + 1

    def run(model):
        with graphsplit.metadata(cache=x * 0):
            return [model(x * step) for step in range(5)]

    x = breakable.randn(3)
    with warned("returns a buffer or other state"):
        got = run(breakable.compile(model, split_ops=[rows_of]))
    torch.testing.assert_close(got, run(model))


def test_recordings_die_with_the_wrapper_and_hold_no_state(breakable):
    def model(x, state):
        accumulate(x * 2, state[0])
        return wave(state + 1)

    graphsplit.drop_recordings()  # Those of other tests share the pool.
    fast, state = breakable.compile(model), breakable.randn(2, 4, 6)
    breakable.check(model, state=[state], fast=fast)
    device = graph_device(state.device, breakable.options["simulate"])
    pool, memory = weakref.ref(device.pool(None)), weakref.ref(state.untyped_storage())
    del state
    gc.collect()
    assert (pool(), memory()) == (None, None)

    net = Net().to(breakable.device)
    breakable.check(net)
    pool, memory = weakref.ref(device.pool(None)), weakref.ref(net.offset.untyped_storage())
    del net
    gc.collect()
    assert (pool(), memory()) == (None, None)
