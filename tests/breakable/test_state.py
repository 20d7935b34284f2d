"""What a graph would freeze of the model, its arguments and its outputs is checked or rebuilt."""

import dataclasses
from collections import OrderedDict, namedtuple
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import Tensor, nn

import graphsplit
from tests.support import Net, accumulate, counting, line_of, warned, wave


class Sampler:
    temperature = 1

    def __call__(self, x):
        return x / self.temperature


class Scaled(Net):
    factor = 1

    def __init__(self):
        super().__init__()
        self.scale, self.table = 2.0, {"shift": [torch.zeros(())]}
        self.settings = SimpleNamespace(power=1)
        self.extras = nn.Sequential(nn.ReLU())
        self.last.bias = None
        self.sampler, self.flags, self.counts = Sampler(), set(), numpy.zeros(1)

    def forward(self, x):
        y = self.extras(super().forward(x)) * self.scale + self.table["shift"][0]
        y = self.sampler(y) * self.factor + len(self.flags) + int(self.counts[0])
        y = y + getattr(self.first, "extra", 0)
        return y**self.settings.power + self.training


def parameter(tensor):
    return nn.Parameter(tensor)


CHANGES = {
    "parameter": lambda net: setattr(net.first, "weight", parameter(net.first.weight + 1)),
    "data": lambda net: setattr(net.first.bias, "data", net.first.bias + 1),
    "same address": lambda net: setattr(net.last.weight, "data", net.last.weight.data.t()),
    "buffer": lambda net: setattr(net, "offset", net.offset + 1),
    "was none": lambda net: setattr(net.last, "bias", parameter(net.offset + 1)),
    "becomes none": lambda net: setattr(net.first, "bias", None),
    "child": lambda net: setattr(net, "last", nn.Linear(6, 6, device=net.offset.device)),
    "child's class": lambda net: net.extras.__setitem__(0, nn.Tanh()),
    "new child": lambda net: net.extras.append(nn.Tanh()),
    "scalar": lambda net: setattr(net, "scale", 3.0),
    "in an object": lambda net: setattr(net.settings, "power", 2),
    "in a list": lambda net: net.table["shift"].__setitem__(0, net.offset.sum()),
    "over a class's": lambda net: setattr(net, "factor", 2),
    "new buffer": lambda net: net.first.register_buffer("extra", net.offset + 1),
    "patched forward": lambda net: setattr(net.first, "forward", torch.cos),
    "callable object": lambda net: setattr(net.sampler, "temperature", 2),
    "set": lambda net: net.flags.add(1),
    "array": lambda net: net.counts.fill(3),
    "eval": lambda net: net.eval(),
    "hook": lambda net: net.first.register_forward_hook(lambda _, __, out: out * 2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_change_to_the_model_is_noticed(breakable, change):
    model = Scaled().to(breakable.device)
    model.table["shift"][0] = breakable.randn()
    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    kept = [*model.state_dict().values(), *model.table["shift"]]
    handle = change(model)
    assert breakable.check(model, fast=fast).recordings == 1
    if hasattr(handle, "remove"):
        handle.remove()
        assert breakable.check(model, fast=fast).recordings == 0
    del kept


def test_weights_loaded_in_place_need_no_new_recording(breakable):
    model = Net().to(breakable.device)
    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    fast.load_state_dict(Net().state_dict())
    assert breakable.check(model, fast=fast).recordings == 0


@pytest.mark.parametrize("kind", ["closure", "list", "method"])
def test_module_behind_a_function_is_checked_too(breakable, kind):
    net = Net().to(breakable.device)
    nets = [net]
    model = {"closure": lambda x: net(x), "list": lambda x: nets[0](x), "method": net.forward}[kind]
    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    old, net.offset = net.offset, net.offset + 1
    assert breakable.check(model, fast=fast).recordings == 1
    del old


def test_freed_global_drops_the_recording(breakable):
    table = {"shift": breakable.randn(6)}

    def model(x):
        return wave(table["shift"]) + x * table["shift"]

    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    table["shift"] = breakable.randn(6)
    assert breakable.check(model, fast=fast).recordings == 1


def test_call_that_replaces_a_global_is_not_captured(breakable):
    def run(wrap):
        table = {"total": x * 0}

        def model(x):
            table["total"] = table["total"] + x
            return wave(table["total"])

        fast = wrap(model)
        return [fast(x * step) for step in range(5)]

    x = breakable.randn(3)
    with warned(r"changes `table\['total'\]`"):
        got = run(breakable.compile)
    torch.testing.assert_close(got, run(lambda model: model))


def test_dropping_recordings_is_for_one_model_or_for_all(breakable):
    def model(x):
        return wave(x) * 2

    fast, other = breakable.compile(model), breakable.compile(model)

    def recordings():
        return [breakable.check(model, fast=each).recordings for each in (fast, other)]

    assert recordings() == [1, 1]
    graphsplit.drop_recordings(fast)
    assert recordings() == [1, 0]
    graphsplit.drop_recordings()
    assert recordings() == [1, 1]


class Cache:
    def __init__(self, values):
        self.layers, self.decay = [SimpleNamespace(values=values)], 0.5


@dataclasses.dataclass(slots=True)
class SlottedCache:
    layers: list
    decay: float = 0.5


def decays(x, cache):
    values = cache.layers[0].values.mul_(cache.decay)
    accumulate(x + 1, values)
    return wave(values) * 2, cache


@pytest.mark.parametrize(
    "make", [Cache, lambda values: SlottedCache([SimpleNamespace(values=values)])]
)
def test_object_arguments(breakable, make):
    values = breakable.randn(4, 6)
    fast, cache, expected = breakable.compile(decays), make(values), make(values.clone())

    def recordings(cache):
        with counting() as grown:
            for _ in range(4):
                x = breakable.randn(4, 6)
                out, returned = fast(x, cache=cache)
                torch.testing.assert_close(out, decays(x, expected)[0])
                assert returned is cache
        assert grown.replays >= 2
        return grown.recordings

    assert recordings(cache) == 1
    assert recordings(make(values)) == 0
    cache.decay = expected.decay = 0.25
    assert recordings(cache) == 1
    cache.layers[0].values = values.clone()
    assert recordings(cache) == 1


def test_body_gets_each_calls_own_object(breakable):
    seen = []

    def plain(x, cache):
        seen.append(cache)
        return x + cache.layers[0].values

    fast = breakable.compile(lambda x, cache: plain(x * 2, cache) + 1, split_ops=[plain])
    values = breakable.randn(3)
    with counting() as grown:
        for _ in range(5):
            got = fast(values + 1, cache := Cache(new := breakable.randn(3)))
            torch.testing.assert_close(got, (values + 1) * 2 + new + 1)
            assert seen.pop() is cache
    assert (grown.recordings, grown.replays) == (1, 2)


def grows(cache, x):
    cache.layers[0].values = torch.cat([cache.layers[0].values, x])


def counts(cache, x):
    cache.decay += 1


@pytest.mark.parametrize(
    ("update", "path"),
    [
        (grows, "cache.layers[0].values"),
        (counts, "cache.decay"),
        (lambda cache, x: cache.layers.append(cache.layers[0]), "cache.layers"),
        (lambda c, x: setattr(c.layers[0], "values", c.layers[0].values + x), "layers[0].values"),
        (lambda c, x: setattr(c.layers[0].values, "data", c.layers[0].values + x), "[0].values"),
    ],
    ids=["grows", "counts", "appends", "rebinds", "data"],
)
def test_call_that_changes_an_argument_runs_uncaptured_and_names_it(breakable, update, path):
    def model(x, cache):
        update(cache, x)
        return wave(cache.layers[0].values.sum(0)) * cache.decay * len(cache.layers)

    def run(model):
        cache = Cache(x.clone())
        return [model(x * step, cache) for step in range(6)]

    x = breakable.randn(1, 6)
    with warned("it changes") as caught, counting() as grown:
        got = run(breakable.compile(model))
    torch.testing.assert_close(got, run(model))
    assert (len(caught), grown.recordings, grown.fallbacks) == (1, 0, 4)
    assert f"{path}`" in caught[0]


@pytest.mark.parametrize(
    "update",
    [
        lambda cache, x: setattr(cache, "decay", cache.decay + Sampler()(1)),
        lambda cache, x: cache.layers.append(cache.layers[0]),
    ],
    ids=["attribute", "list"],
)
def test_warning_gives_the_line_that_changes_an_argument(breakable, update):
    def model(x, cache):
        y = wave(x)
        update(cache, y)
        return y * cache.decay * len(cache.layers)

    x = breakable.randn(1, 6)
    fast, cache = breakable.compile(model), Cache(x.clone())
    with warned("it changes") as caught:
        for _ in range(3):
            fast(x, cache)
    assert [text.partition("\n")[0] for text in caught] == [
        f"not capturing {line_of(update, 'lambda')}"
    ]


class Counting(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.inner = nn.Module()
        self.inner.steps = steps

    def forward(self, x):
        self.inner.steps += 1
        return wave(x) * int(self.inner.steps)


@pytest.mark.parametrize("zero", [int, lambda: numpy.zeros(())], ids=["int", "array"])
def test_call_that_changes_the_model_runs_uncaptured_and_names_it(breakable, zero):
    fast, eager, x = breakable.compile(Counting(zero())), Counting(zero()), breakable.randn(3)
    with warned("`self.inner.steps`"):
        torch.testing.assert_close([fast(x) for _ in range(6)], [eager(x) for _ in range(6)])


def test_first_call_may_set_something_up(breakable):
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "shift"):
                self.shift = torch.ones_like(x)
            return wave(x) + self.shift

    model = Lazy()
    fast = breakable.compile(model)
    breakable.check(model, fast=fast)
    old, model.shift = model.shift, model.shift + 1
    breakable.check(model, fast=fast)
    del old


def test_list_argument_that_the_model_changes(breakable):
    def model(x, history):
        history.append(x * 2)
        return wave(x)

    fast, x = breakable.compile(model), breakable.randn(3)
    with warned("`history`"):
        for _ in range(4):
            fast(x, history := [])
            torch.testing.assert_close(history, [x * 2])


@pytest.mark.parametrize(
    "values",
    [(1, 2), (1, 1.0, True), (0.0, -0.0), (None, 1), tuple(map(numpy.float32, (1, 2)))],
    ids=str,
)
def test_other_arguments_are_part_of_the_key(breakable, values):
    def model(x, named):
        value = named["value"]
        return wave(x) if value is None else 1 / torch.full((2,), value, device=x.device).float()

    fast = breakable.compile(model)
    for value in values:
        grown = breakable.check(
            model, lambda v=value: [breakable.randn(3), {"value": v}], fast=fast
        )
        assert grown.recordings == 1


def test_array_argument_changed_in_place(breakable):
    def model(x, lengths):
        return wave(x) * int(lengths[0])

    fast, lengths = breakable.compile(model), numpy.ones(2)
    for _ in range(2):
        lengths[0] += 1
        breakable.check(model, lambda: [breakable.randn(3), lengths], fast=fast)


def test_layouts_and_repeated_tensors_are_part_of_the_key(breakable):
    def model(x, y):
        return wave(x.contiguous() * 2).add_(y) + (x is y)

    fast, randn = breakable.compile(model), breakable.randn
    for make in (randn, lambda *s: randn(*s).t(), lambda *s: randn(4, 8)[:, ::2]):
        breakable.check(model, lambda make=make: [make(4, 4), make(4, 4)], fast=fast)
    for _ in range(3):
        x = randn(4, 4)
        torch.testing.assert_close(fast(x, x), model(x, x))


def test_values_that_never_repeat_get_one_warning(breakable):
    fast, x = breakable.compile(lambda x, step: wave(x) + step), breakable.randn(3)
    with warned("call after call") as caught:
        got = [fast(x, step) for step in range(40)]
    torch.testing.assert_close(got, [x.sin() + step for step in range(40)])
    assert len(caught) == 1
    with counting() as grown:
        torch.testing.assert_close([fast(x, 99) for _ in range(4)], [x.sin() + 99] * 4)
    assert grown.replays == 1


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: Tensor
    extras: OrderedDict


def test_output_containers_are_each_calls_own(breakable):
    def model(x):
        y = wave(x) + 1
        return {"all": [Output(y, OrderedDict(top=y.topk(2))), Pair(y, None)], "count": len(x)}

    fast, history = breakable.compile(model), []
    for _ in range(5):
        x = breakable.randn(4, 6)
        history.append((x, fast(x)))
        history[-1][1]["all"].append("mine")
    for x, got in history:
        (output, named, mine), wanted = got["all"], x.sin() + 1
        assert (type(output), type(output.extras), type(named)) == (Output, OrderedDict, Pair)
        assert (mine, got["count"], named.second) == ("mine", 4, None)
        assert named.first is output.logits
        torch.testing.assert_close(output.logits, wanted)
        torch.testing.assert_close(output.extras["top"].values, wanted.topk(2).values)


@pytest.mark.parametrize("sizes", [None, [8]])
def test_outputs_share_memory_with_each_other_and_with_state(breakable, sizes):
    table = breakable.randn(9, 6)

    def model(x):
        y = wave(x) + 1
        return y, y[:, 1], table[: x.shape[0]]

    fast = breakable.compile(model, capture_sizes=sizes)
    for _ in range(4):
        y, column, rows = outputs = fast(x := breakable.randn(5, 6))
        torch.testing.assert_close(outputs, model(x))
        assert (column.data_ptr(), rows.data_ptr()) == (y[:, 1].data_ptr(), table.data_ptr())


def test_outputs_share_memory_as_in_eager(breakable):
    net = Net().to(breakable.device)

    def model(x):
        y = wave(x) + 1
        return y, y[1], x[1], x, net.offset, net.offset[2:]

    fast = breakable.compile(model)
    for _ in range(4):
        x = breakable.randn(5, 6)[1:]
        y, row, input_row, same, offset, rest = outputs = fast(x)
        torch.testing.assert_close(outputs, model(x))
        addresses = [view.data_ptr() for view in (row, input_row, rest)]
        assert addresses == [view.data_ptr() for view in (y[1], x[1], net.offset[2:])]
        assert same is x
        assert offset is net.offset


def test_output_that_cannot_be_made_again(breakable):
    def model(x):
        y = wave(x) + 1
        return lambda: y

    fast, inputs = breakable.compile(model), [breakable.randn(3) for _ in range(4)]
    with warned("returns a function"):
        got = [*map(fast, inputs)]
    torch.testing.assert_close([get() for get in got], [x.sin() + 1 for x in inputs])


def test_borrowed_outputs_last_until_the_next_call(breakable):
    fast = breakable.compile(lambda x: wave(x) + 1, borrow_outputs=True)
    x = wanted = breakable.randn(3)
    addresses = set()
    for step in range(5):
        x, wanted = fast(x), wanted.sin() + 1
        torch.testing.assert_close(x, wanted)
        addresses |= {x.data_ptr()} if step else set()
    assert len(addresses) == 1


def test_gradients_run_uncaptured(breakable):
    model = Net().to(breakable.device)
    fast, x = breakable.compile(model), breakable.randn(4, 6)
    breakable.check(model, fast=fast)
    with torch.enable_grad(), warned("gradients"):
        for _ in range(4):
            got, wanted = (
                torch.autograd.grad(f(x).sum(), model.first.weight) for f in (fast, model)
            )
            torch.testing.assert_close(got, wanted)


def test_model_that_turns_gradients_off_itself_replays(breakable):
    net = Net().to(breakable.device)
    with torch.enable_grad():
        breakable.check(torch.no_grad()(lambda x: net(x)))
