"""What no guard can cover runs as in eager mode, and a warning gives its line."""

import collections
import contextvars
import datetime
import itertools
import os
import queue
import random
import threading
import time
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import graphsplit
from tests.support import Machine, callback, counting, like_input, line_of, warned, wave

STEP = 0


def steps(state):
    global STEP
    STEP += 1
    return STEP


def fresh_state():
    global STEP
    STEP = 0
    random.seed(0)
    numpy.random.seed(0)
    return SimpleNamespace(
        count=itertools.count(),
        cycle=itertools.cycle([1, 2]),
        items=iter(range(99)),
        generator=(step for step in range(99)),
        rng=random.Random(0),
        numpy_rng=numpy.random.default_rng(0),
        log=[],
        totals=collections.Counter(),
        seen={},
        queue=queue.SimpleQueue(),
    )


UNGUARDABLE = {
    "counter": (lambda state: next(state.count), "draws from"),
    "cycle": (lambda state: next(state.cycle), "draws from"),
    "iterator": (lambda state: next(state.items), "draws from"),
    "generator": (lambda state: next(state.generator), "draws from"),
    "own random": (lambda state: state.rng.randint(0, 99), "draws from"),
    "random": (lambda state: random.gauss(0, 1), "random|changes"),
    "numpy": (lambda state: float(state.numpy_rng.random()), "draws from"),
    "numpy's own": (lambda state: float(numpy.random.rand()), "draws from"),
    "clock": (lambda state: time.time() > 0, "clock"),
    "date": (lambda state: datetime.datetime.now().year > 0, "clock"),
    "seed": (lambda state: torch.manual_seed(1) is None, "seed"),
    "append": (lambda state: state.log.append(1) or len(state.log), "changes"),
    "count": (lambda state: state.totals.update("a") or state.totals["a"], "changes"),
    "new keys": (lambda state: state.seen.setdefault(len(state.seen), len(state.seen)), "changes"),
    "queue": (lambda state: state.queue.put(1) or state.queue.qsize(), "queue"),
    "file": (lambda state: os.access(".", os.R_OK), "file"),
    "thread": (lambda state: threading.current_thread().daemon, "thread"),
    "global": (steps, "changes `STEP`"),
}


@pytest.mark.parametrize(("read", "cause"), UNGUARDABLE.values(), ids=UNGUARDABLE)
@pytest.mark.parametrize("sizes", [None, [8]])
def test_what_cannot_be_guarded_is_not_captured(breakable, read, cause, sizes):
    def run(wrap):
        state = fresh_state()
        model = wrap(lambda x: wave(x) + read(state))
        return [model(x * step) for step in range(6)]

    x = breakable.randn(4, 6)
    with warned(cause) as caught, counting() as grown:
        got = run(lambda model: breakable.compile(model, capture_sizes=sizes))
    torch.testing.assert_close(got, run(lambda model: model))
    assert (len(caught), grown.replays) == (1, 0)
    assert line_of(read, "+= 1" if read is steps else "lambda") in caught[0]


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
@pytest.mark.parametrize("name", UNGUARDABLE)
def test_compiled_mode_is_right_too(device, name):
    def run(wrap):
        state = fresh_state()
        model = wrap(lambda x: wave(x) + read(state))
        return [model(x * step) for step in range(6)]

    machine, read = Machine(device, "eager", "compiled"), UNGUARDABLE[name][0]
    x = machine.randn(4, 6)
    torch.testing.assert_close(run(machine.compile), run(lambda model: model))


def test_a_branch_that_is_not_taken_may_have_any_of_them(breakable):
    state = fresh_state()

    def model(x, training=False):
        if training and random.random() < time.time():
            state.log.append(next(state.count))
        return wave(x) + 1

    breakable.check(model)


@pytest.mark.parametrize("sizes", [None, [8]])
@pytest.mark.parametrize("into", ["list", "dict", "emptied dict"])
def test_a_hook_collects_every_calls_activations(breakable, into, sizes):
    model, log, last = nn.Sequential(nn.Tanh(), nn.Sigmoid()), [], {}

    def hook(layer, args, out):
        if into == "list":
            log.append(out)
        else:
            last[layer] = out

    model[0].register_forward_hook(hook)
    fast = breakable.compile(model, capture_sizes=sizes)
    inputs = [breakable.randn(4, 6) for _ in range(7)]
    with counting() as grown:
        for x in inputs:
            fast(x)
            log.extend(last.values())
            last.clear() if into == "emptied dict" else None
    torch.testing.assert_close(log, [x.tanh() for x in inputs])
    assert grown.replays > 0
    (cut,) = graphsplit.explain(fast, x).uncaptured
    assert cut.source == line_of(hook, "append" if into == "list" else "last[")


def test_replays_go_on_once_the_stores_are_switched_off(breakable):
    debug = SimpleNamespace(is_on=True, log=[])

    def model(x):
        if debug.is_on:
            debug.log.append(x)
        return wave(x) + 1

    fast, x = breakable.compile(model), breakable.randn(3)
    for _ in range(2):
        debug.is_on = True
        with warned("debug.log") if not debug.log else torch.no_grad():
            [fast(x) for _ in range(5)]
        debug.is_on = False
        assert breakable.check(model, lambda: [x], fast=fast, calls=5, replays=False).replays >= 2
    assert len(debug.log) == 10


shared = type("Shared", (), {})()
vars(shared).update(layer=0, peak=1.0, is_large=False, table={"layer": 0}, stack=[])
variable = contextvars.ContextVar("variable", default=0)


@graphsplit.split_op("stores::reads")
def reads(x: Tensor) -> Tensor:
    return x + STEP + shared.layer + shared.table["layer"] + len(shared.stack) + variable.get()


@graphsplit.split_op("stores::sets")
def sets(x: Tensor) -> Tensor:
    shared.peak = x.max().item()
    shared.is_large = shared.peak > 20
    return x.clone()


reads.register_fake(like_input)
sets.register_fake(like_input)


def sets_a_global(x):
    global STEP
    for STEP in range(3):  # noqa: B007
        x = reads(x * 2)
    return x


def set_layer(layer):
    shared.layer = layer


def sets_and_resets(x):
    set_layer(5)
    x = reads(x * 2)
    set_layer(0)
    return x


def sets_an_item(x):
    table = shared.table
    for layer in (1, 0):
        table["layer"] = layer
        x = reads(x * 2)
    return x


def pushes_and_pops(x):
    shared.stack.append(1)
    x = reads(x * 2)
    shared.stack.pop()
    return x


def pushes_through_an_alias(x):
    held = shared.stack
    held.append(1)
    x = reads(x * 2)
    held.pop()
    return x


def sets_through_an_alias(x):
    key = "layer"
    held = shared.table
    held[key] = 1
    x = reads(x * 2)
    held[key] = 0
    return x


def sets_a_variable(x):
    token = variable.set(3)
    x = reads(x * 2)
    variable.reset(token)
    return x


class Reading(nn.Module):
    def forward(self, x):
        return x + shared.layer


class Scope:
    def __init__(self):
        self.table = dict(shared.table)

    def __enter__(self):
        return len(shared.stack)

    def __exit__(self, *_):
        pass


LAYER, SCOPE = Reading(), Scope()


@graphsplit.split_op("stores::reads_unnamed")
def reads_unnamed(x: Tensor) -> Tensor:
    """It names none of the three methods that it runs."""
    with SCOPE as depth:
        return LAYER(x) + Scope().table["layer"] + depth


reads_unnamed.register_fake(like_input)


def reads_a_number(x):
    return sets(x * 2) / shared.peak


def reads_a_flag(x):
    x = sets(x * 2)
    return x + 1 if shared.is_large else x - 1


SHARING = [sets_a_global, sets_and_resets, sets_an_item, pushes_and_pops, sets_a_variable]
SHARING += [reads_a_number, reads_a_flag, pushes_through_an_alias, sets_through_an_alias]


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
@pytest.mark.parametrize("model", SHARING)
@pytest.mark.parametrize("mode", ["breakable", "fusible", "compiled", None])
def test_state_that_the_model_and_a_body_share(device, mode, model):
    def run(model):
        fresh_state()
        return [model(x + 3 * step) for step in range(6)]

    machine = Machine(device, "eager", "breakable" if mode == "fusible" else mode)
    x = machine.randn(4, 6).clamp(-1, 1) + 2
    if mode == "fusible":

        @graphsplit.split_op("stores::fused")
        def fused(x: Tensor) -> Tensor:
            return reads(x).tanh()

        graphsplit.epilogue(reads, fused=fused)(lambda out: out.tanh())
    fast = machine.compile(graphsplit.fusible(model) if mode == "fusible" else model)
    torch.testing.assert_close(run(fast), run(model))


@pytest.mark.parametrize("model", [sets_and_resets, sets_an_item, pushes_and_pops])
def test_a_body_shares_state_through_methods_that_it_does_not_name(wrapped, monkeypatch, model):
    monkeypatch.setitem(globals(), "reads", reads_unnamed)
    with warned("is changed on one side"):
        wrapped.check(model, replays=False)


def attend(layer, x):
    return x * layer.scale


def delegate(layer, x):
    return layer.inner(x)


class Scoped(nn.Module):
    """It reads and sets outside state, as the layers that the `kernels` package decorates do."""

    def __init__(self, body):
        super().__init__()
        self.body, self.scale, self.inner = body, 2, Reading()

    def forward(self, x):
        before, shared.layer = shared.layer, 5
        x = self.body(self, x + 1)
        shared.layer = before
        return x + 1


def test_a_body_is_not_taken_to_call_the_module_that_calls_it(machine):
    model = Scoped(attend)
    del model.inner
    machine.check(model, split_ops=[attend])


def test_a_body_may_call_the_children_of_that_module(machine):
    with warned("shared.layer` is changed on one side"):
        machine.check(Scoped(delegate), split_ops=[delegate], replays=False)


def test_a_variable_may_be_set_around_the_bodies_that_do_not_read_it(breakable):
    def model(x):
        token = variable.set(3)
        x = wave(x * 2)
        variable.reset(token)
        return reads(x + 1)

    breakable.check(model)


def test_the_warning_gives_the_store_that_a_body_would_miss(wrapped):
    with warned("shared.layer` is changed on one side") as caught:
        wrapped.check(sets_and_resets, replays=False)
    assert len(caught) == 1
    assert line_of(set_layer, "= layer") in caught[0]


def test_a_body_that_first_changes_shared_state_on_a_replay_raises(breakable):
    scales = [1]

    def body(x, held=scales):
        if x.sum() > 100:
            held.insert(0, 2)
        return x + 1

    fast, x = breakable.compile(lambda x: callback(x) * scales[0]), breakable.randn(3)
    with graphsplit.metadata(callback=body):
        [fast(x) for _ in range(3)]
        with pytest.raises(graphsplit.CaptureError, match="an op body has changed"):
            fast(x + 100)
        torch.testing.assert_close(fast(x), (x + 1) * 2)


def test_a_plain_function_is_traced_without_its_side_effects(machine):
    class Cursor:
        at = 0

    def step():
        Cursor.at += 1

    def advance(x):
        step()
        return x * Cursor.at

    fast, x = machine.compile(lambda x: advance(x + 1), split_ops=[advance]), machine.randn(3)
    torch.testing.assert_close([fast(x) for _ in range(4)], [(x + 1) * n for n in range(1, 5)])


@pytest.mark.parametrize("signs", [(-1, -1, -1, 1), (1, 1, 1, -1)])
def test_an_error_that_the_model_catches(breakable, signs):
    def body(x):
        if x.min() < 0:
            raise ValueError("unsupported")
        return x * 10

    def model(x):
        try:
            return callback(x + 0) + 1
        except ValueError:
            return x + 1

    fast, x = breakable.compile(model), breakable.randn(3).abs()
    with graphsplit.metadata(callback=body), warned("catch") as caught:
        for sign in signs:
            torch.testing.assert_close(fast(x * sign), model(x * sign))
    assert line_of(model, "callback") in caught[0]


def test_a_handler_that_raises_again_is_no_hazard(breakable):
    def model(x):
        try:
            with torch.no_grad():
                return wave(x) + 1
        except RuntimeError as error:
            raise ValueError("in the model") from error
        finally:
            del x

    breakable.check(model)


def test_a_factorization_that_is_retried(breakable):
    def model(a):
        try:
            return torch.linalg.cholesky(a)
        except torch.linalg.LinAlgError:
            return torch.linalg.cholesky(a + eye)

    fast, eye = breakable.compile(model), torch.eye(2, device=breakable.device)
    with warned("waits for the device"):
        for scale in (4, 4, 4, 4, 4, 4, 0):
            torch.testing.assert_close(fast(eye * scale), model(eye * scale))


class Rounding(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        return out.round() + 1 if function is F.linear else out  # It must not be applied twice.


def test_modes_around_a_call_see_it(breakable):
    model, x = nn.Linear(6, 6, device=breakable.device), breakable.randn(4, 6)
    breakable.check(model, fast=(fast := breakable.compile(model)))
    with warned("under a Rounding"), Rounding():
        got, wanted = fast(x), model(x)
    torch.testing.assert_close(got, wanted)
    with warned("under a _?FlopCounter"), FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 4 * 6 * 6
    assert breakable.check(model, fast=fast).recordings == 0


def test_a_mode_that_the_model_enters_around_a_split_point(wrapped):
    def plain(x):
        return F.linear(x, weight)

    def model(x):
        with Rounding():
            return plain(x * 2)

    weight = wrapped.randn(6, 6)
    with warned("under a Rounding"):
        wrapped.check(model, split_ops=[plain], replays=False)


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
@pytest.mark.parametrize("is_op", [False, True])
def test_a_callers_mode_sees_a_plain_body_but_not_an_ops(wrapped, is_op):
    def body(x: Tensor) -> Tensor:
        return F.linear(x, x.new_ones(6, 6))

    if is_op:
        body = graphsplit.split_op("stores::linear")(body)
        body.register_fake(like_input)
    for _ in ("cold", "warm"):
        torch.compiler.reset()
        with Rounding():
            model = lambda x: F.linear(body(x * 2), x)  # noqa: E731
            wrapped.check(model, replays=False, split_ops=[] if is_op else [body])


def test_a_setting_that_the_model_changes_around_a_split_point(breakable):
    def plain(x):
        return x + torch.ones((), device=x.device).element_size()

    def model(x):
        torch.set_default_dtype(torch.double)
        x = plain(x * 2)
        torch.set_default_dtype(torch.float)
        return x

    with warned("changed a global setting"):
        breakable.check(model, split_ops=[plain], replays=False)


def test_a_batch_of_lu_factorizations_waits_for_the_device(wrapped):
    with warned("waits for the device"):
        wrapped.check(lambda a: torch.linalg.lu(a), lambda: [wrapped.randn(4, 5, 5)], replays=False)
