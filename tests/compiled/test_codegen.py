"""Inductor runs once for each distinct piece, and only equal pieces share code."""

import pytest
import torch

import graphsplit
from benchmarks.decoder import Decoder
from tests.support import Machine, counting, wave


@pytest.fixture
def inductor(device):
    return Machine(device, "inductor")


@pytest.mark.parametrize(("layers", "dynamic"), [(32, False), (4, True)])
def test_equal_layers_compile_3_pieces(inductor, layers, dynamic):
    model = Decoder(layers=layers, hidden=64, vocabulary=50, context=8).to(inductor.device)
    fast = inductor.compile(model, dynamic=dynamic, fullgraph=True, passes=[])
    with counting() as grown, graphsplit.metadata(start=0):
        for _ in range(4):
            ids = torch.randint(50, (5,), device=inductor.device)
            positions = torch.arange(5, device=inductor.device)
            got, cache = fast(ids, positions), model.cache.clone()
            torch.testing.assert_close(got, model(ids, positions), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(cache, model.cache, rtol=1e-4, atol=1e-4)
    assert (grown.compiles, grown.cache_hits, grown.replays) == (3, layers - 2, 2)


def test_eager_compiler_compiles_nothing(machine):
    assert machine.check(lambda x: wave(x + 1) * 2).compiles == 0


def product(a, b):
    return a.round() @ b.round()


def in_autocast(function):
    def piece(a, b):
        with torch.autocast(a.device.type, torch.bfloat16):
            return function(a, b)

    return piece


def add(a, b):
    return a + b


def unchanged(a, b):
    return a, b


def bump_then_add(a, b):
    return a.add_(1) + b


DIFFERENCES = {
    "nothing": (add, add, unchanged),
    "constant": (lambda a, b: a + 2, lambda a, b: a + 3, unchanged),
    "integer or float": (lambda a, b: a.int() * 1, lambda a, b: a.int() * 1.0, unchanged),
    "sign of zero": (
        lambda a, b: a.masked_fill(b > 0, 0.0),
        lambda a, b: a.masked_fill(b > 0, -0.0),
        unchanged,
    ),
    "keyword": (lambda a, b: a.add(b, alpha=2), lambda a, b: a.add(b, alpha=3), unchanged),
    "slice": (lambda a, b: a[:2] + 1, lambda a, b: a[1:3] + 1, unchanged),
    "operand order": (lambda a, b: (a + b) - a, lambda a, b: (a + b) - b, unchanged),
    "list constant": (
        lambda a, b: a + a.new_tensor([1.0, 2, 3, 4]),
        lambda a, b: a + a.new_tensor([1.0, 2, 3, 5]),
        unchanged,
    ),
    "autocast": (product, in_autocast(product), unchanged),
    "op inside a region": (
        in_autocast(lambda a, b: torch.sin(a)),
        in_autocast(lambda a, b: torch.cos(a)),
        unchanged,
    ),
    "dtype": (add, add, lambda a, b: (a.double(), b)),
    "stride": (add, add, lambda a, b: (a.t(), b)),
    "size": (add, add, lambda a, b: (a, b[:1])),
    "same tensor twice": (add, add, lambda a, b: (a, a)),
    "aliasing": (bump_then_add, bump_then_add, lambda a, b: (a, a.view(4, 4))),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_pieces_that_differ_are_not_merged(inductor, difference):
    first, second, vary = DIFFERENCES[difference]

    def model(a, b, c, d, x):
        one = first(a, b)
        cut = wave(x)
        return one, cut, second(c, d)

    originals = [inductor.randn(4, 4) for _ in range(5)]
    copies = [tensor.clone() for tensor in originals]

    def arguments(tensors):
        return *tensors[:2], *vary(*tensors[2:4]), tensors[4]

    fast = inductor.compile(model, fullgraph=True)
    with counting() as grown:
        for _ in range(3):
            torch.testing.assert_close(fast(*arguments(originals)), model(*arguments(copies)))
    assert grown.compiles == (1 if difference == "nothing" else 2)
    assert grown.replays == 1


def test_other_options_or_edited_code_miss_the_cache(inductor):
    def model(x):
        return (x + 1).cos() * 2

    def edited(x):
        return (x + 1).cos() * 3

    assert inductor.check(model).compiles == 1
    assert inductor.check(model).compiles == 0
    assert inductor.check(model, split_ops=["aten::cos"]).compiles == 2
    model.__code__ = edited.__code__
    assert inductor.check(model).compiles == 1


def test_layer_views_of_one_cache_do_not_defeat_sharing():
    def model(x, cache):
        for layer in range(6):
            x = wave(x * 2) + wave(cache[layer])
        return x

    report = graphsplit.explain(model, torch.ones(3), torch.ones(6, 3))
    assert (len(report.pieces), report.distinct_pieces) == (7, 3)


@pytest.mark.parametrize("name", ["dropout", "dropout1d", "alpha_dropout"])
def test_dropout_in_eval_mode_does_not_defeat_sharing(machine, name):
    def model(x):
        x = getattr(torch.nn.functional, name)(x.cos(), 0.1, False)
        for _ in range(4):
            x = x + wave(x * 2)
        return x

    report = machine.explain(model, machine.randn(2, 4, 6))
    assert (len(report.pieces), report.distinct_pieces) == (5, 3)
    machine.check(model, lambda: [machine.randn(2, 4, 6)])


def test_inductors_own_assumptions_become_guards(inductor):
    """Inductor indexes with 32 bits, and picks its reduction, from the sizes that it first sees."""

    def model(x):
        return wave(x * 2).softmax(0)

    fast = inductor.compile(model, dynamic=True)
    for rows in (3, 70_000, 2):
        inductor.check(model, lambda rows=rows: [inductor.randn(rows, 1)], fast=fast)
