"""Random programs of views, in-place ops and split ops behave as they do in eager mode.

Square ones try aliasing, in every mode and kind of graph. Those on rows of tokens try padding, and
automatic cuts.
Values are small whole numbers, so that results must be exactly equal.
"""

import itertools
import os
import threading
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, example, given, note
from hypothesis import strategies as st
from torch import Tensor, nn

import graphsplit
from tests.support import Machine, contiguous_like_input, counting, no_result, seeded

events = []


@graphsplit.split_op("random::one")
def one(x: Tensor) -> Tensor:
    # Contiguous, whatever the fake says.
    return (x + graphsplit.current_metadata().step).contiguous()


@graphsplit.split_op("random::two")
def two(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return x - y, y * 2


@graphsplit.split_op("random::many")
def many(xs: list[Tensor]) -> list[Tensor]:
    return [x + index for index, x in enumerate(xs)]


@graphsplit.split_op("random::observe", capturable=False)
def observe(x: Tensor) -> None:
    events.append(x.tolist())


@graphsplit.split_op("random::bump", mutates_args=("x",))
def bump(x: Tensor, y: Tensor) -> None:
    x.add_(y.clone())


@graphsplit.split_op("random::swap", mutates_args=("x",))
def swap(x: Tensor) -> Tensor:
    before = x.clone()
    x.neg_()
    return before


@graphsplit.split_op("random::across")
def across(x: Tensor) -> Tensor:
    return x.flip(0) + x.sum(0) * len(x)


@graphsplit.allow_padding
@graphsplit.split_op("random::total", mutates_args=("state",))
def total(x: Tensor, state: Tensor) -> Tensor:
    if (count := graphsplit.token_count()) is not None:
        x = x.where((torch.arange(len(x), device=x.device) < count)[:, None], 0)
    return x + state.add_(x.sum(0))


def plain(x):
    x[0] += 1
    return x, [x * 2]


def nested(pair, named):
    named["target"][1] -= pair[0][0].clone()
    return pair[0] - pair[1]


one.register_fake(torch.empty_like)
two.register_fake(lambda x, y: (torch.empty_like(x), torch.empty_like(y)))
many.register_fake(lambda xs: [torch.empty_like(x) for x in xs])
observe.register_fake(no_result)
bump.register_fake(no_result)
swap.register_fake(torch.empty_like)
across.register_fake(contiguous_like_input)
total.register_fake(contiguous_like_input)

# Every value is a square matrix. {a} and {b} are earlier values; {c} and {d} are new.
STATEMENTS = [
    "{c} = one({a})",
    "{c}, {d} = two({a}, y={b})",
    "{c}, {d} = many([{a}, {b}])",
    "observe({a}[{k}:])",
    "bump({a}, {b})",
    "bump({a}[{k}], {b}[:, 0])",
    "{c} = swap({a})",
    "{c}, ({d},) = plain({a})",
    "{c} = nested(({a}, {b}), {{'target': {b}}})",
    "{c} = {a} + {b}",
    "{c} = {a} * {k}",
    "{c} = {a} + 0",
    "{c} = {a}.clone()",
    "{c} = {a}.flip({k})",
    "{c} = {a}.amax({k}, keepdim=True) - {b}",
    "{c} = torch.zeros_like({a})",
    "{c} = torch.empty_like({a}); {c}.copy_({b})",
    "{c} = torch.cat([{a}, {b}])[: {a}.shape[0]]",
    "{c} = {a}.sort({k}).values",
    "{c} = {a}.t()",
    "{c} = {a}.view({b}.shape)",
    "{c} = {a}.detach()",
    "{c} = {a}[None].unbind(0)[0]",
    "{c} = {a}.add_({k})",
    "{a}.neg_()",
    "{a}[{k}] = {b}[0] + 1",
    "{a}[:, {k}].mul_(2)",
    "{a} += {b} * 1",
    "torch._dynamo.graph_break()",
]

# Here every value is [tokens, 3], and `state` is [3].
ROW_STATEMENTS = [
    "{c} = one({a})",
    "{c}, {d} = two({a}, y={b})",
    "{c}, {d} = many([{a}, {b}])",
    "{c} = across({a})",
    "{c} = total({a}, state)",
    "observe({a}[:, {k}:])",
    "observe({a}.t().contiguous())",
    "{c} = {a} * 1; bump({c}, {b})",
    "{c} = {a} + 1; {d} = swap({c})",
    "{c}, ({d},) = plain({a} + 0)",
    "{c} = {a} + {b} - state",
    "state.add_({k}); {c} = {a} * {k}",
    "{c} = {a}.flip(1)",
    "{c} = {a}.amax(1, keepdim=True) - {b}",
    "{c} = {a}.t().contiguous().t()",
    "{c} = {a}.reshape(-1).neg().view({b}.shape)",
    "{c} = {a}[:, :1].expand(-1, 3)",
    "{c} = torch.zeros_like({a}); {c}[:, {k}] = {b}[:, 0]",
    "{c} = {a} + torch.arange({a}.shape[0], device={a}.device)[:, None]",
    "{c} = {a} + {b}[({a}[:, 0] > 0).long() - {k}]",
    "torch._dynamo.graph_break()",
]
MIXING_STATEMENTS = [
    "{c} = {a} - {b}.sum(0)",
    "{c} = {a}.cumsum(0)",
    "{c} = {a} + {b}[-1]",
    "{c} = {a} * {b}.shape[0]",
    "{c} = {a}.t().reshape(-1, 3)",
    "{c} = {a} + 1 if {a}.shape[0] > 5 else {a} - 1",
    "state.add_({a}.amax(0))",
    "{c} = {a} + {b}[0]",
    "{c} = {a}[{b}[:, 0].argsort(stable=True)]",
    "{c} = {a} + {b}[-1:, :1].neg_() * 0; {d} = {b}.flip(0)",
]

# Each of these needs an automatic cut. Their branches depend on the values, so any call may be the
# first to take one.
CUT_STATEMENTS = [
    "{c} = shifted_by_first({a})",
    "{c} = maybe_negated({a})",
    "{c} = {a} * 1; maybe_clamp({c})",
    "{c} = {a} + positives({b}).sum()",
    "{c} = {a} + {b}[{b} > {k}].sum()",
    "{c} = {a} + maybe_doubled_row({b}).sum(0)",
    "{c} = {a} + maybe_pair({b})[-1]",
    "{c} = {a}.cpu().to({a}.device) + {k}",
    "{c} = {a} + sign_of({b})",
    "{c} = self.watched({a})",
    "{c} = self.edited({a})",
    "{c} = self.counter({a})",
    "{c} = {a} + self.history.append({b}).sum(0)",
    "{c} = {a} + self.history.total()",
    "{c} = {a} - self.running({b})",
    "self.trip({a})",
    "{c} = self.unless_tripped({a})",
    "state.add_({k} + 1); {c} = {a} + state",
]
RETURNS_ITS_INPUT = ["shifted_by_first(y)", "c = maybe_negated(y)", "return maybe_negated(c),"]
WRITES_BEFORE_CUTS = [
    "c0 = total(y, state)",
    "c1 = shifted_by_first(c0)",
    "c2 = c1 + y[y > 1].sum()",
    "c3 = shifted_by_first(c2)",
    "c4 = shifted_by_first(c3)",
    "c5 = shifted_by_first(c0)",
    "c6 = shifted_by_first(c5)",
    "return c6,",
]


def shifted_by_first(x):
    return x + x[0, 0].item()


def maybe_negated(x):
    return -x if x.sum() > 4 else x


def maybe_clamp(x):
    if x.sum() > 4:
        x.clamp_(max=1)


def positives(x):
    return x[x > 0]


def maybe_doubled_row(x):
    return x[:2] * 2 if x.sum() > 4 else x[:1] * 2


def maybe_pair(x):
    return (x + 1, x + 2) if x.sum() > 6 else (x + 3,)


def sign_of(x):
    return 1 if x.sum() > 0 else -1


class History:
    def __init__(self, device):
        self.rows = torch.zeros(1, 3, device=device).double()

    def append(self, x):
        self.rows = torch.cat([self.rows, x[:1].clamp(-3, 3)])
        return self.rows

    def total(self):
        return self.rows.sum(0)


class CallCounter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + self.calls


class Running(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.register_buffer("peak", torch.zeros(3, device=device).double())

    def forward(self, x):
        self.peak = torch.maximum(self.peak - 1, x.amax(0))
        return self.peak


class Host(nn.Module):
    """The hooks and the state that statements use. A subclass has a program as its `forward`."""

    def __init__(self, device):
        super().__init__()
        self.seen, self.is_tripped = [], False
        self.history, self.running, self.counter = History(device), Running(device), CallCounter()
        self.watched, self.edited = nn.ReLU(), nn.ReLU()
        self.watched.register_forward_hook(lambda _, args, out: self.seen.append(out + 0))
        self.edited.register_forward_pre_hook(lambda _, args: args[0] - int(args[0].max()))

    def trip(self, x):
        if x.sum() > 6:
            self.is_tripped = not self.is_tripped

    def unless_tripped(self, x):
        return x * 2 if self.is_tripped else x + 1


# These read Python state that changes between calls, and the last two store to it.
PYTHON_STATEMENTS = [
    "{c} = {a} * SCALE",
    "{c} = {a} + 1 if settings.is_on else {a} - {b}",
    "{c} = {a} + settings.table['shifts'][{k}]",
    "{c} = {a} + Switch.level",
    "{c} = Switch().apply({a})",
    "{c} = {a} - variable.get()",
    "{c} = {a} + local.shift",
    "{c} = {a} * int(os.environ.get('RANDOM_PROGRAM', '3'))",
    "{c} = shifted({a})",
    "{c} = {a} + settings.rows[{k}]",
]
STORING_STATEMENTS = [
    "settings.count += 1; {c} = {a} + settings.count",
    "settings.log.append({a} + 0)",
]
settings, local, variable = SimpleNamespace(), threading.local(), ContextVar("variable")
METHODS = [lambda self, x: x + 1, lambda self, x: x * 2]


class Switch:
    pass


@graphsplit.allow_padding
@torch.library.custom_op("random::shifted", mutates_args=())
def shifted(x: Tensor) -> Tensor:
    return x + Switch.level * variable.get()


shifted.register_fake(torch.empty_like)


def set_python_state(namespace, bits, rows):
    """Each of the bits sets another part of it."""
    namespace["SCALE"], settings.is_on, shift, Switch.level, method, *rest = bits
    settings.table, Switch.apply = {"shifts": [shift, 2 * shift]}, METHODS[method]
    variable.set(rest[0]), vars(local).update(shift=rest[1])
    settings.rows = rows[rest[2] :]
    os.environ.update(RANDOM_PROGRAM="2") if rest[3] else os.environ.pop("RANDOM_PROGRAM", None)


@st.composite
def programs(draw, statements, names, longest=14):
    names, lines = list(names), []
    for index in range(draw(st.integers(3, longest))):
        statement = draw(st.sampled_from(statements))
        # Favouring recent values gives long chains of views and writes.
        pick = st.sampled_from(names[::-1] + names[-2:])
        new = {key: f"{key}{index}" for key in "cd" if f"{{{key}}}" in statement}
        lines.append(statement.format(a=draw(pick), b=draw(pick), k=draw(st.integers(0, 1)), **new))
        names += new.values()
    outputs = draw(st.lists(st.sampled_from(names[::-1]), min_size=1, max_size=3))
    return program_of([*lines, f"return {', '.join(outputs)},"])


def program_of(body):
    return "def program(x, y, state):\n" + "".join(f"    {line}\n" for line in body)


def run(function, device, sizes, shapes, graphs=("piecewise",)):
    """Everything that a caller could observe over several calls."""
    events.clear()
    generator, seen, tensors = torch.Generator().manual_seed(0), [], {}

    def values(shape):
        return torch.randint(-3, 4, shape, generator=generator).double().to(device)

    for step, (size, kind) in enumerate(zip(sizes, itertools.cycle(graphs))):
        *given, state = (
            tensors.setdefault((index, shape), values(shape))
            for index, shape in enumerate(shapes(size))
        )
        x, y = (tensor.copy_(values(tensor.shape)) for tensor in given)
        with graphsplit.metadata(step=state.new_full((), step)), graphsplit.use_graphs(kind):
            outputs = function(x, y, state)
        seen.append((outputs, [tensor.clone() for tensor in (*outputs, x, y, state)]))
    return seen, list(events)


def check(source, machine, calls, graphs, **options):
    """Returns how many calls replayed."""
    note(source)
    torch.compiler.reset()
    namespace = dict(globals())
    exec(source, namespace)
    program = namespace["program"]
    graphsplit.split_at(plain)
    graphsplit.split_at(nested)
    wanted = run(program, machine.device, *calls)
    with counting() as grown:
        got = run(machine.compile(program, **options), machine.device, *calls, graphs)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    return grown.replays


kinds_of_graphs = st.sampled_from([("piecewise",), ("full",), ("piecewise", "full")])
pytestmark = [
    # After a graph break an intermediate is an input: its address changes, and it may be a view.
    pytest.mark.filterwarnings("ignore:(?s)not capturing.*(new address|shares memory)"),
    pytest.mark.filterwarnings("ignore:the split point .*(plain|nested) matches nothing"),
]


@pytest.mark.parametrize(
    ("mode", "compiler", "examples"),
    [(None, "eager", 80), (None, "inductor", 10), ("breakable", "eager", 150)],
)
def test_random_programs(device, mode, compiler, examples):
    replays = []

    @seeded(examples, compiler)
    @given(programs(STATEMENTS, ["x", "y", "state"]), st.booleans(), kinds_of_graphs)
    def holds(source, dynamic, graphs):
        sizes = [3, 3, 3, 3, 5, 5, 3, 5] if dynamic else [3] * 6
        calls = sizes, lambda size: [(size, size)] * 3
        replays.append(
            check(source, Machine(device, compiler, mode), calls, graphs, dynamic=dynamic)
        )

    holds()
    assert sum(map(bool, replays)) > 0.8 * len(replays)


@pytest.mark.filterwarnings("ignore:(not padding|leaving out of the full|.* run between graphs)")
@pytest.mark.parametrize(
    ("mode", "compiler", "examples"),
    [("compiled", "eager", 30), ("compiled", "inductor", 6), ("breakable", "eager", 80)],
)
@pytest.mark.parametrize("mixes", [False, True], ids=["apart", "mixing"])
@pytest.mark.slow
def test_random_programs_with_padding(device, mode, compiler, examples, mixes):
    replays = []

    @seeded(examples // (1 + mixes), compiler)
    # A piecewise call shows that no graph reads a result, and then a full graph holds one side.
    @example(program_of(["return total(one(y), state) - y,"]), ("piecewise", "full"))
    @example(program_of(["return one(total(y, state)),"]), ("piecewise", "full"))
    @given(programs(ROW_STATEMENTS + MIXING_STATEMENTS * mixes, ["x", "y"]), kinds_of_graphs)
    def holds(source, graphs):
        # No count comes twice, so only a padded recording can replay.
        calls = [9, 5, 10, 7, 6, 8, 4, 11, 2], lambda size: [(size, 3), (size, 3), (3,)]
        machine = Machine(device, compiler, mode)
        replays.append(check(source, machine, calls, graphs, capture_sizes=[3, 10]))

    holds()
    assert mixes or sum(map(bool, replays)) > 0.8 * len(replays)


@pytest.mark.filterwarnings("ignore:(not capturing|not padding|leaving out of the full graph)")
@pytest.mark.parametrize(("mode", "examples"), [("compiled", 5), ("breakable", 50)])
def test_random_programs_with_automatic_cuts(device, mode, examples):
    replays, machine = [], Machine(device, "eager", mode)
    statements = CUT_STATEMENTS + ROW_STATEMENTS[:-1] + MIXING_STATEMENTS[:3]

    @seeded(examples, "eager")
    # It returns its input on some calls, and the first of those that is padded is the recording.
    @example(program_of(RETURNS_ITS_INPUT), ("piecewise",), True)
    # Only in a full graph is the write before the cuts one that a call could not resume after.
    @example(program_of(WRITES_BEFORE_CUTS), ("piecewise", "full"), True)
    @given(programs(statements, ["x", "y"], longest=8), kinds_of_graphs, st.booleans())
    def holds(source, graphs, pads):
        note(source)
        torch.compiler.reset()
        graphsplit.split_at(plain)
        source = source.replace("program(", "forward(self, ")
        exec(source, namespace := dict(globals()))
        kind = type("Model", (Host,), {"forward": namespace["forward"]})
        sizes = ([4, 5, 3, 6] if pads else [4] * 4) * 4

        def observe(wrap, graphs):
            host = kind(device)
            seen = run(wrap(host), device, sizes, lambda size: [(size, 3), (size, 3), (3,)], graphs)
            state = host.history.rows, host.running.peak, host.counter.calls, host.is_tripped
            return seen, host.seen, state

        wanted = observe(lambda host: host, ("piecewise",))
        # Later calls overwrite the inputs, and a returned view of a padded one is a copy.
        assume(not pads or all(x._base is None for outputs, _ in wanted[0][0] for x in outputs))
        options = {"capture_sizes": [8] if pads else None}
        with counting() as grown:
            got = observe(lambda host: machine.compile(host, **options), graphs)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
        replays.append(grown.replays)

    holds()
    assert sum(map(bool, replays)) > 0.4 * len(replays)


@pytest.mark.filterwarnings("ignore:(not capturing|not padding|leaving out of the full graph)")
@pytest.mark.parametrize(("mode", "examples"), [("compiled", 12), ("breakable", 50)])
def test_random_programs_with_python_state(device, mode, examples):
    replays, machine = [], Machine(device, "eager", mode)
    rows = [*torch.arange(9.0, device=device).double().view(3, 3)]
    bits = st.tuples(*[st.integers(0, 1)] * 9)
    statements = ROW_STATEMENTS[:5] + PYTHON_STATEMENTS * 3 + STORING_STATEMENTS

    @seeded(examples, "eager")
    @given(programs(statements, ["x", "y"]), st.tuples(bits, bits), kinds_of_graphs, st.booleans())
    def holds(source, states, graphs, pads):
        note(source)
        torch.compiler.reset()
        exec(source, namespace := globals())

        def observe(function, graphs):
            settings.count, settings.log = 0, []
            turns = iter([0, 0, 0, 1, 1, 1, 0, 1, 0])

            def call(*args):
                set_python_state(namespace, states[next(turns)], rows)
                return function(*args)

            seen = run(call, device, [4] * 9, lambda size: [(size, 3), (size, 3), (3,)], graphs)
            return seen, settings.count, settings.log

        wanted = observe(namespace["program"], ("piecewise",))
        fast = machine.compile(namespace["program"], capture_sizes=[8] if pads else None)
        with counting() as grown:
            torch.testing.assert_close(observe(fast, graphs), wanted, rtol=0, atol=0)
        replays.append(grown.replays or "settings.count" in source or "settings.log" in source)

    try:
        holds()
    finally:
        os.environ.pop("RANDOM_PROGRAM", None)
    assert sum(map(bool, replays)) > 0.9 * len(replays)
