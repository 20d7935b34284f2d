"""Plain Python functions as split points. This module plays the part of someone else's."""

import gc
import sys
import types
import weakref
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import graphsplit
from graphsplit.testing import assert_splits
from tests.support import counting, like_input, line_of, warned

this_module = sys.modules[__name__]
log = []
settings = {"scale": 1.0}


def mix(x, other, *, shift=0):
    log.append(type(x))
    return x * settings["scale"] + other + shift, None


def with_module(module, x, extra=None):
    module.calls += 1
    return [F.linear(x, module.weight), x * (2 if extra is None else extra.in_features)]


def syncs(x):
    return x / float(x.abs().max()) if x.sum() > 0 else x[: len(x)] * int(x.argmax())


def writes(state, x):
    return state.add_(x)


def sometimes_writes(x):
    if graphsplit.current_metadata().write:
        x.mul_(2)


def through_numpy(x):
    return torch.from_numpy(x.cpu().numpy() * 2).to(x.device)


@pytest.mark.parametrize("through_option", [True, False])
def test_plain_function_runs_on_every_call_and_only_then(either, monkeypatch, through_option):
    alias = mix

    def model(x):
        return mix(x + 1, x)[0] * alias(other=x.cos(), x=x, shift=2)[0]

    if not through_option:
        graphsplit.split_at(this_module, "mix")
    fast = either.compile(model, fullgraph=True, split_ops=[alias] * through_option)
    log.clear()
    for scale in range(4):
        monkeypatch.setitem(settings, "scale", scale)
        grown = either.check(model, fast=fast, calls=1, replays=False)
    assert (grown.replays, grown.compiles) == (1, 0)
    assert log == [Tensor] * 16
    assert mix is alias


def test_plain_function_is_still_inlined_for_others():
    def model(x):
        return writes(x * 2, x)

    report = graphsplit.explain(model, torch.ones(3), options={"split_ops": [writes]})
    assert report.split_points[0].op == f"{__name__}.writes"
    assert report.split_points[0].source == line_of(model, "writes(")
    assert_splits(model, torch.ones(3), [])
    graphsplit.split_at(writes)
    graphs = []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(3))
    assert "add_" in graphs[0].code


def test_plain_function_that_takes_modules(either):
    layers = [torch.nn.Linear(6, 6, device=either.device) for _ in range(2)]
    for layer in layers:
        layer.calls = 0

    def model(x, layers=layers):
        a, b = with_module(layers[0], x * 2)
        return with_module(layers[1], a + b, extra=layers[0])[1] + 1

    either.check(model, fullgraph=True, split_ops=[with_module])
    assert [layer.calls for layer in layers] == [8, 8]
    weight = weakref.ref(layers[0].weight)
    layers.clear()
    gc.collect()
    assert weight() is None


def test_plain_function_may_sync(either):
    either.check(lambda x: syncs(x * 2) + 1, fullgraph=True, split_ops=[syncs], calls=8)


def test_plain_function_that_writes_and_returns_its_argument(either):
    def model(x, state):
        y = writes(x * 2, x).mul_(2)
        return writes(state, y) + 1, y

    either.check(model, state=[either.randn(4, 6)], fullgraph=True, split_ops=[writes])


def test_write_that_tracing_did_not_see(either):
    def model(x):
        before = x + 1
        sometimes_writes(x[0])
        return before * x

    fast = either.compile(model, fullgraph=True, split_ops=[sometimes_writes])
    for write in (False, True):
        with graphsplit.metadata(write=write):
            either.check(model, fast=fast)


def test_plain_function_with_a_fake(machine):
    graphsplit.split_at(this_module, "through_numpy", fake=like_input)
    machine.check(lambda x: through_numpy(x + 1) * 2, fullgraph=True)


@pytest.mark.parametrize("function", [lambda x: x[: int(x.argmax()) + 1] * 2, lambda x: x[x > 0]])
def test_result_whose_shape_depends_on_values_is_used_between_graphs(machine, function):
    def model(x):
        return function(x * 2).sum() + x[0]

    machine.check(model, lambda: [machine.randn(5)], split_ops=[function], calls=8)


@pytest.mark.filterwarnings("ignore:not capturing")
def test_plain_function_that_cannot_be_a_step_is_a_graph_break(machine):
    def total(x):
        return x.sum().item()

    def model(x):
        return (total(x * 2) + x[0]).sum()

    graphsplit.split_at(total)
    with warned("type float"):
        machine.check(model, lambda: [machine.randn(5)], replays=False)


Pair = namedtuple("Pair", "first second")


def unpacks(pair, top, modules, activation, *, rows):
    total = pair.first - pair.second + top.values + sum(module(pair[0]) for module in modules)
    return activation(total)[rows].clone()


def test_containers_and_constants_arrive_as_they_were_given(either):
    layers = [torch.nn.Linear(6, 6, device=either.device) for _ in range(2)]

    def model(x):
        rows = slice(x.shape[0] - 1)
        return unpacks(Pair(x * 2, x + 1), x.topk(1), layers, torch.sin, rows=rows) + 1

    either.check(model, fullgraph=True, dynamic=True, split_ops=[unpacks])


def stacks(parts):
    return torch.stack([*parts.values()])


def test_dict_argument_gains_and_reorders_keys(machine):
    def model(x, parts):
        return stacks(parts) * x.cos()

    fast = machine.compile(model, fullgraph=True, split_ops=[stacks])
    x = machine.randn(3)
    for keys in ["ab"] * 3 + ["ba"] * 3 + ["abc"] * 3:
        parts = {key: machine.randn(3) for key in keys}
        torch.testing.assert_close(fast(x, parts), model(x, parts))


def stores(x, cache):
    cache["total"] = cache["total"] + x
    return cache["total"] * 2


def appends(x, cache):
    if graphsplit.current_metadata().keep:
        cache["seen"].append(1)
    return x * 2


@pytest.mark.parametrize("function", [stores, appends])
def test_changes_to_a_container_reach_the_caller(machine, function):
    def model(x, cache):
        return function(x + 1, cache) + 1

    def run(model):
        cache = {"total": x * 0, "seen": []}
        with graphsplit.metadata(keep=True):
            return [model(x * step, cache) for step in range(4)], cache

    x = machine.randn(3)
    with warned("changes a list or dict"):
        got = run(machine.compile(model, split_ops=[function]))
    torch.testing.assert_close(got, run(model))


def test_change_to_a_container_that_tracing_did_not_see_is_an_error(machine):
    fast = machine.compile(lambda x, cache: appends(x + 1, cache), split_ops=[appends])
    with graphsplit.metadata(keep=False):
        fast(machine.randn(3), {"seen": []})
    with graphsplit.metadata(keep=True), pytest.raises(graphsplit.GraphsplitError, match="is lost"):
        fast(machine.randn(3), {"seen": []})


@pytest.mark.parametrize(
    "rows_of",
    [
        lambda module, x: module.cache,
        lambda module, x: module.cache[: len(x)],
        lambda module, x: graphsplit.current_metadata().cache[: len(x)],
    ],
    ids=["buffer", "view of a buffer", "view of metadata"],
)
def test_result_that_is_state_stays_that_state(machine, rows_of):
    def model(x, module):
        return rows_of(module, x * 2).add_(x) + 1

    def run(model):
        module = torch.nn.Module()
        module.register_buffer("cache", x * 0)
        with graphsplit.metadata(cache=module.cache):
            return [model(x * step, module) for step in range(5)], module.cache

    x = machine.randn(3)
    with warned("keeps a tensor that the model then writes to"):
        got = run(machine.compile(model, split_ops=[rows_of]))
    torch.testing.assert_close(got, run(model))


@pytest.mark.parametrize(
    "clip",
    [lambda x: x / 4 if x.max() > 4 else x, lambda x: x if x.max().item() < 4 else x / 4],
    ids=["new when guessed", "same when guessed"],
)
@pytest.mark.filterwarnings("ignore:not capturing")
def test_function_that_returns_its_argument_for_some_values(machine, clip):
    def model(x):
        y = x * 2
        return clip(y).neg_() + y

    scales = iter([0.1, 9] * 3)
    with warned("whether it returns its own argument"):
        machine.check(
            model, lambda: [machine.randn(9).abs() * next(scales)], split_ops=[clip], replays=False
        )


def maybe_halves(x):
    return x / 2 if graphsplit.current_metadata().halve else x


@pytest.mark.parametrize("written", ["result", "argument", "neither"])
def test_argument_that_tracing_did_not_see_returned(machine, written):
    def model(x):
        y = (x * 2).add_(1)
        z = maybe_halves(y)
        if written != "neither":
            (z if written == "result" else y).neg_()
        return y + z

    fast = machine.compile(model, split_ops=[maybe_halves])
    with graphsplit.metadata(halve=True):
        machine.check(model, fast=fast)
    with graphsplit.metadata(halve=False):
        if written == "neither":
            machine.check(model, fast=fast)
        else:
            with pytest.raises(graphsplit.GraphsplitError, match="return a clone"):
                fast(machine.randn(4, 6))


def per_request(x):
    requests = graphsplit.current_metadata().requests
    requests.seen.append(x.clone())
    return torch.cat([part.cumsum(0) for part in x.split(requests.lengths.tolist())])


def test_tracing_reads_metadata_but_leaves_it_alone(machine):
    def model(x):
        return per_request(x * 2) + 1

    fast = machine.compile(model, fullgraph=True, split_ops=[per_request])
    with counting() as grown:
        for first in range(4):
            requests = types.SimpleNamespace(seen=[], lengths=torch.tensor([first, 7 - first]))
            x = machine.randn(7)
            with graphsplit.metadata(requests=requests):
                torch.testing.assert_close(fast(x), model(x))
            torch.testing.assert_close(requests.seen, [x * 2] * 2)
    assert grown.replays == 2


def as_module(function):
    class Decorated(torch.nn.Module):
        def forward(self, *args):
            return function(*args)

    return Decorated()


@as_module
def decorated(x):
    return x.sin() + 1


def test_function_that_a_decorator_made_a_module_is_a_split_point(wrapped):
    fast = wrapped.compile(model := lambda x: decorated(x * 2).cos(), split_ops=[decorated])
    (point,) = graphsplit.explain(fast, wrapped.randn(4, 6)).split_points
    assert point.op.endswith(".decorated")
    wrapped.check(model, fast=fast)
