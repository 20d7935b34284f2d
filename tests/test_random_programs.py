"""Random programs of views, in-place ops and split ops behave as they do in eager mode.

Values are small whole numbers, so that results must be exactly equal.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from torch import Tensor

import graphsplit
from tests.support import Machine, counting, no_result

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


@graphsplit.split_op("random::observe")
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


@st.composite
def programs(draw):
    names, lines = ["x", "y", "state"], []
    for index in range(draw(st.integers(3, 14))):
        statement = draw(st.sampled_from(STATEMENTS))
        # Favouring recent values gives long chains of views and writes.
        pick = st.sampled_from(names[::-1] + names[-2:])
        new = {key: f"{key}{index}" for key in "cd" if f"{{{key}}}" in statement}
        lines.append(statement.format(a=draw(pick), b=draw(pick), k=draw(st.integers(0, 1)), **new))
        names += new.values()
    outputs = draw(st.lists(st.sampled_from(names[::-1]), min_size=1, max_size=3))
    body = [*lines, f"return {', '.join(outputs)},"]
    return "def program(x, y, state):\n" + "".join(f"    {line}\n" for line in body)


def run(function, device, sizes):
    """Everything that a caller could observe over several calls."""
    events.clear()
    generator, seen, tensors = torch.Generator().manual_seed(0), [], {}

    def matrix(size):
        return torch.randint(-3, 4, (size, size), generator=generator).double().to(device)

    for step, size in enumerate(sizes):
        x, y, state = tensors.setdefault(size, [matrix(size) for _ in range(3)])
        x.copy_(matrix(size))
        y.copy_(matrix(size))
        with graphsplit.metadata(step=step):
            outputs = function(x, y, state)
        seen.append((outputs, [tensor.clone() for tensor in (*outputs, x, y, state)]))
    return seen, list(events)


def check(source, machine, dynamic):
    note(source)
    torch.compiler.reset()
    namespace = dict(globals())
    exec(source, namespace)
    program = namespace["program"]
    graphsplit.split_at(plain)
    graphsplit.split_at(nested)
    sizes = [3, 3, 3, 5, 5, 3, 5] if dynamic else [3] * 4
    wanted = run(program, machine.device, sizes)
    with counting() as grown:
        got = run(machine.compile(program, dynamic=dynamic), machine.device, sizes)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    return grown


# After a graph break an intermediate is an input: its address changes, and it may be a view.
@pytest.mark.filterwarnings("ignore:(?s)not capturing.*(new address|shares memory)")
@pytest.mark.filterwarnings("ignore:the split point .*(plain|nested) matches nothing")
@pytest.mark.parametrize(("compiler", "examples"), [("eager", 120), ("inductor", 15)])
def test_random_programs(device, compiler, examples):
    replayed = []

    @settings(
        max_examples=examples * int(os.environ.get("GRAPHSPLIT_TEST_EFFORT", "1")),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate] if compiler == "inductor" else [Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(), st.booleans())
    def holds(source, dynamic):
        replayed.append(check(source, Machine(device, compiler), dynamic).replays > 0)

    holds()
    assert sum(replayed) > 0.8 * len(replayed)
