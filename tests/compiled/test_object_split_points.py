"""Module classes and methods as split points, which take objects and change them."""

import copy
import gc
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsplit
from tests.compiled.support import check_generate, restarted
from tests.support import counting, line_of, warned

WIDTH = 6


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0

    def update(self, layer, k):
        if layer == len(self.keys):
            self.keys.append(k)
        else:
            self.keys[layer] = torch.cat([self.keys[layer], k])
        self.length = len(self.keys[layer])
        return self.keys[layer]


def attend(q, keys):
    return F.scaled_dot_product_attention(q[None], keys[None], keys[None])[0]


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.project = layer, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        return attend(x, cache.update(self.layer, self.project(x)))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mixers = nn.ModuleList(map(Attention, range(2)))
        self.dense = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, cache):
        for mixer in self.mixers:
            x = self.dense(x + mixer(self.dense(x).sin() * 2, cache)).tanh()
        return x


def serve(machine, fast, model, prompts=(3, 2), steps=6, new_cache=Cache):
    """Compare whole requests with eager, and return the counters of the last."""
    for length in prompts:
        ours, theirs = new_cache(), new_cache()
        with counting() as grown:
            for count in [length] + [1] * steps:
                x = machine.randn(count, WIDTH)
                torch.testing.assert_close(fast(x, ours), model(x, theirs))
        torch.testing.assert_close(vars(ours), vars(theirs))
    return grown


@pytest.mark.parametrize("points", [[Attention], [Cache.update], [Cache.update, attend]])
@pytest.mark.parametrize("padded", [False, True])
def test_every_step_with_a_new_cache_replays(machine, points, padded):
    model = Decoder().to(machine.device)
    options = machine.options | {"split_ops": points}
    fast = graphsplit.wrap(model, "compiled", **options, capture_sizes=[1, 4] * padded or None)
    grown = serve(machine, fast, model, prompts=(3, 2, 4) if padded else (3, 2))
    assert (grown.replays >= 6 + padded, grown.fallbacks) == (True, 0)


@pytest.mark.parametrize("point", [Attention, Cache.update])
def test_split_at_with_the_bare_backend_and_a_full_graph(machine, point):
    graphsplit.split_at(point)
    model = Decoder().to(machine.device)
    assert serve(machine, machine.compile(model, graphs="full"), model).replays >= 6
    report = machine.explain(model, machine.randn(1, WIDTH), Cache())
    assert [each.op.endswith(point.__qualname__) for each in report.split_points] == [True] * 2


def test_stored_trace_serves_no_call_with_other_split_points(machine):
    model, x = Decoder().to(machine.device), machine.randn(1, WIDTH)
    for points, traces in [([], 1), ([Attention], 1), ([Attention], 1), ([], 0)]:
        with restarted() as grown:
            machine.compile(model, split_ops=points)(x, Cache())
        assert grown.traces == traces


class Log:
    """An object whose methods keep state in every way that the cases below need."""

    def __init__(self, x):
        self.count, self.scale, self.rows, self.last = 0, 2, [], x * 0
        self.table, self.inner = x.new_zeros(9, WIDTH), SimpleNamespace(count=0)

    def add(self, x):
        self.count += 1
        self.inner.count += 1
        if self.count > 3:
            push(self.rows, x)
        before, self.last = self.last, x
        return (before + x) * self.count * self.scale

    def fill(self, x):
        self.table[self.count] = x[0]
        self.count += 1
        return self.table[: self.count]

    def grow(self, x):
        """Tracing sees one length, since only the third call appends."""
        self.count += 1
        self.last = torch.cat([self.last] + [x] * (self.count == 3))
        return self.last * 2

    def assign(self, x, name):
        if self.count == 3:
            setattr(self, name, 5)
        self.count += 1
        return x * 2

    def fail(self, x):
        self.count += 1
        if self.count == 4:
            raise KeyError("the fourth call")
        return x * self.count


def push(rows, row):
    rows.append(row)


def average(rows):
    return rows.mean(0)


def check_log(machine, model, *points, **options):
    """Compare results and state with eager over two requests, and return the counters."""

    def run(model):
        logs = [Log(inputs[0]) for _ in range(2)]
        results = [model(x, log) for log in logs for x in inputs]
        return results, [vars(log) | {"inner": log.inner.count} for log in logs]

    inputs = [machine.randn(1, WIDTH) for _ in range(5)]
    with counting() as grown:
        fast = machine.compile(model, split_ops=points, **options)
        torch.testing.assert_close(run(fast), run(model))
    return grown


def stores_afterwards(x, log):
    y = log.add(x * 2)
    log.scale = 3
    return y + 1


@pytest.mark.parametrize(
    ("model", "points"),
    [
        (lambda x, log: log.last * 2 + log.add(log.add(x * 2) + 1) * log.scale, [Log.add]),
        (stores_afterwards, [Log.add]),
        (lambda x, log: log.fill(x * 2).sum(0).sin() + log.table.sum(0), [Log.fill]),
        (lambda x, log: average(log.grow(x * 2)) + 1, [Log.grow, average]),
    ],
    ids=["reads before", "stores afterwards", "view of its state", "unseen change of shape"],
)
def test_state_that_is_shared_in_order_replays(machine, model, points):
    grown = check_log(machine, model, *points)
    assert (grown.replays >= 6, grown.fallbacks) == (True, 0)


def test_full_graph_leaves_out_the_user_of_a_result_of_any_shape(machine):
    def model(x, log):
        return average(log.grow(x * 2)) + 1

    assert check_log(machine, model, Log.grow, average, graphs="full").replays >= 6


def holds_a_list(x, log):
    rows = log.rows
    return log.add(x * 2) + len(rows)


def returns_what_it_read(x, log):
    last = log.last
    return log.add(x * 2), last


def stores_between(x, log):
    y = log.add(x * 2)
    log.scale = 3
    return log.add(y)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x, log: log.add(x * 2) + log.inner.count, "`SimpleNamespace.count` is changed"),
        (lambda x, log: log.add(x * 2) + vars(log)["count"], "is changed on one side"),
        (holds_a_list, "`Log.rows` is changed"),
        (returns_what_it_read, "`Log.last` is changed"),
        (stores_between, "changes an object that it takes"),
    ],
)
@pytest.mark.filterwarnings("ignore:not capturing")
def test_state_that_is_shared_out_of_order_has_the_split_point_traced(machine, model, cause):
    with warned(cause) as caught:
        check_log(machine, model, Log.add)
    assert '"split_ops"' in caught[0]


def test_attribute_that_is_set_under_a_computed_name(machine):
    with warned("`Log.scale` is changed"):
        check_log(machine, lambda x, log: log.assign(x + 1, "scale") * log.scale, Log.assign)


def test_size_that_python_branches_on_has_the_split_point_traced(machine):
    def model(x, log):
        rows = log.fill(x * 2)
        return (x + 1).sin().cos() * (2 if rows.shape[0] > 2 else 3)

    with warned("Python depends on that size") as caught:
        check_log(machine, model, Log.fill)
    assert line_of(model, "log.fill") in caught[0]


def test_write_to_a_tensor_that_the_split_point_keeps(machine):
    def model(x, log):
        y = x * 2
        return log.add(y) + y.add_(1)

    with warned("keeps a tensor that the model then writes to"):
        check_log(machine, model, Log.add)


@pytest.mark.parametrize("length_of", [len, lambda rows: rows.t().size(1)])
def test_unseen_change_of_a_size_that_was_read_is_an_error(machine, length_of):
    def model(x, log):
        return average(rows := log.grow(x * 2)) + length_of(rows)

    with pytest.raises(graphsplit.GraphsplitError, match=r"\[2, 6\] where"):
        check_log(machine, model, Log.grow, average)


def test_no_cache_is_kept_alive(machine):
    model, caches = Decoder().to(machine.device), weakref.WeakSet()
    fast = machine.compile(model, split_ops=[Attention])
    for _ in range(3):
        caches.add(cache := Cache())
        fast(machine.randn(1, WIDTH), cache)
    del cache
    gc.collect()
    assert not caches


def test_calls_go_on_after_one_has_raised(machine):
    fast = machine.compile(lambda x, log: log.fail(x * 2) + 1, split_ops=[Log.fail])
    log = Log(x := machine.randn(1, WIDTH))
    for count in range(1, 6):
        with pytest.raises(KeyError) if count == 4 else nullcontext():
            torch.testing.assert_close(fast(x, log), x * 2 * count + 1)


class Counter(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.total = step, 0

    def forward(self, x):
        self.total += self.step
        return x * self.total


@pytest.mark.parametrize("graphs", ["piecewise", "full"])
def test_module_that_changes_itself_and_is_replaced(machine, graphs):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Counter(1), nn.Tanh()).to(machine.device)
    twin = copy.deepcopy(model)
    fast = machine.compile(twin, split_ops=[Counter], graphs=graphs)
    for step in (0.1, 0.2):
        model[1], twin[1] = Counter(step), Counter(step)
        machine.check(model, fast=fast)


@pytest.mark.parametrize("name", ["LlamaAttention", "DynamicCache.update"])
def test_llama(machine, name):
    transformers = pytest.importorskip("transformers")
    llama = transformers.models.llama.modeling_llama
    point = llama.LlamaAttention if name == "LlamaAttention" else transformers.DynamicCache.update
    assert check_generate(machine, 2, [7], 6, split_ops=[point]).replays >= 2
