"""Whatever a split op returns and wherever it stands, results and state equal eager's."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import graphsplit
from graphsplit.compiled.partition.split import split_graph
from graphsplit.declarations import registry
from tests.support import (
    accumulate,
    contiguous_like_input,
    counting,
    exchange,
    like_input,
    line_of,
    no_result,
    pair,
    scaled,
    several,
    wave,
)

received = []


@graphsplit.split_op("cuts::fill", mutates_args=("out",))
def fill(x: Tensor, out: Tensor) -> None:
    received.append(out.data_ptr())
    out.copy_(x.cos())


@graphsplit.split_op("cuts::note")
def note(x: Tensor, tag: int) -> None:
    received.append((tag, x.sum().item()))


@graphsplit.split_op("cuts::affine")
def affine(x: Tensor, bias: Tensor | None = None, *, scale: float = 1.0, shift: int = 0) -> Tensor:
    return x * scale + shift + (0 if bias is None else bias)


@graphsplit.split_op("cuts::restrided")
def restrided(x: Tensor, how: str) -> Tensor:
    if how == "transposed":
        return (x + 1).t().contiguous().t()
    if how == "sliced":
        return F.pad(x + 1, (1, 2))[:, 1:-2]
    return (x[:1] + 1).expand(x.shape)


@graphsplit.split_op("cuts::misdescribed")
def misdescribed(x: Tensor) -> Tensor:
    return x[: graphsplit.current_metadata().rows] + 1


fill.register_fake(no_result)
note.register_fake(no_result)
affine.register_fake(like_input)
restrided.register_fake(contiguous_like_input)
misdescribed.register_fake(like_input)


def test_every_kind_of_result(either):
    def model(x, state):
        a, b = pair(wave(x * 2) + 1)
        c, d = several([a * b, b])
        accumulate(c - d, state)
        return exchange(c * state, state) + d, a

    either.check(model, state=[either.randn(4, 6)], fullgraph=True)


def test_whole_tuple_passed_on(machine):
    machine.check(lambda x: torch.stack(pair(x + 1)) * torch.cat(several([x, x])).sum())


@pytest.mark.parametrize(
    ("model", "splits", "pieces"),
    [
        (lambda x: wave(x) + 1, 1, 1),
        (lambda x: wave(x + 1), 1, 1),
        (lambda x: wave(x), 1, 0),
        (lambda x: wave(wave(x + 1)) * 2, 2, 2),
        (lambda x: wave(wave(x.t()).reshape(2, 3, 4)[1]).t(), 2, 0),
        (lambda x: wave(pair(x)[1]), 2, 0),
        (lambda x: x.cos() + 1, 0, 1),
    ],
    ids=["first", "last", "only", "adjacent", "views between", "unpacking between", "absent"],
)
def test_no_piece_is_empty(machine, model, splits, pieces):
    report = machine.explain(model, machine.randn(4, 6))
    assert (len(report.split_points), len(report.pieces)) == (splits, pieces)
    machine.check(model)


def test_allocation_between_ops_is_no_piece_and_keeps_its_address(either):
    def model(x):
        y = wave(x)
        out = torch.empty_like(y)
        fill(y, out)
        return out * 2

    assert len(either.explain(model, either.randn(4, 6)).pieces) == 1
    fast = either.compile(model)
    either.check(model, fast=fast)
    received.clear()
    kept = [(fast(either.randn(4, 6)), either.randn(4, 6)) for _ in range(3)]
    assert len(received) == len(kept)
    assert len(set(received)) == 1


def test_op_with_no_result_runs_in_order(either):
    def model(x):
        note(x + 1, 1)
        note(x, 2)
        y = x * 2
        note(y, 3)
        return y

    fast = either.compile(model)
    for _ in range(4):
        x = either.randn(3).round()
        received.clear()
        fast(x)
        assert received == [(1, (x + 1).sum()), (2, x.sum()), (3, 2 * x.sum())]


def test_indexing_stays_after_the_write(either):
    def model(x, index, buffer):
        before = buffer[index]
        accumulate(x, buffer)
        return before, buffer[index], buffer[0] * 1

    def make_args():
        return [either.randn(4, 6), torch.randint(4, (2,), device=either.device)]

    either.check(model, make_args, state=[either.randn(4, 6)])


def test_views_see_writes_across_cuts(either):
    def model(x):
        y = x * 2
        left, right = y.chunk(2, dim=1)
        flat = y.view(-1)
        accumulate(right + 1, left)
        right.mul_(wave(left))
        accumulate(wave(right), right)
        return flat + 1, left

    either.check(model)


def test_copies_are_not_optimised_into_aliases(either):
    def model(x):
        copy, same, first, second = x.clone(), x + 0, torch.zeros_like(x), torch.zeros_like(x)
        for target in (copy, same, first):
            accumulate(x, target)
        return copy + same + first + second + x

    either.check(model)


@pytest.mark.filterwarnings("ignore:(?s)not capturing.*copies Python data")
def test_constant_that_an_op_writes_to_starts_afresh(either):
    def model(x):
        counts = torch.tensor([float(n) for n in range(24)], device=x.device)
        accumulate(x.flatten(), counts)
        return counts + 1

    either.check(model)


def test_outputs_share_memory_as_in_eager(machine):
    def model(x):
        y = wave(x) + 1
        return y, y[1], x[0], x

    fast = machine.compile(model)
    for _ in range(4):
        x = machine.randn(4, 6)
        y, row, input_row, same = fast(x)
        assert row.data_ptr() == y[1].data_ptr()
        assert input_row.data_ptr() == x.data_ptr()
        assert same is x


def test_reshaping_in_place(either):
    def model(x):
        y = x * 2
        first = wave(y)
        y.unsqueeze_(0).transpose_(1, 2)
        accumulate(y.cos(), y)
        return first, y.squeeze_(0) + 1

    either.check(model)


def test_keyword_and_default_arguments(either):
    def model(x, *, bias=None):
        return affine(affine(x=x + 1, shift=3), scale=0.5, bias=bias * 2) - affine(x, bias)

    fast = either.compile(model)
    either.check(
        lambda x, bias: model(x, bias=bias),
        lambda: [either.randn(4, 6), either.randn(6)],
        fast=lambda x, bias: fast(bias=bias, x=x),
    )


@pytest.mark.parametrize("how", ["transposed", "sliced", "expanded"])
def test_real_strides_differ_from_traced(either, how):
    def model(x):
        return restrided(x * 2, how).reshape(-1) * 3

    either.check(model, lambda: [either.randn(3, 7)])


@pytest.mark.parametrize(
    "shape_input",
    [lambda x: x[:, 1:4], lambda x: x.t(), lambda x: x[1:], lambda x: x[:1].expand(3, 7)],
    ids=["gaps", "transposed", "misaligned", "expanded"],
)
def test_awkward_inputs(either, shape_input):
    either.check(lambda x: wave(x * 2) + x, lambda: [shape_input(either.randn(5, 7))])


@pytest.mark.parametrize("good_calls", [0, 1, 3])
def test_result_unlike_the_fake_is_an_error(machine, good_calls):
    def model(x):
        return misdescribed(x * 2) + 1

    fast, x = machine.compile(model), machine.randn(4, 6)
    with graphsplit.metadata(rows=4):
        for _ in range(good_calls):
            fast(x)
    # One row would broadcast into the four of the buffer without complaint.
    with graphsplit.metadata(rows=1), pytest.raises(graphsplit.GraphsplitError) as error:
        fast(x)
    assert "cuts::misdescribed returned torch.float32[1, 6]" in str(error.value)
    assert line_of(model, "misdescribed(") in str(error.value)
    with graphsplit.metadata(rows=4):
        machine.check(model, fast=fast)


def test_graph_breaks(either):
    def model(x, state):
        y = wave(x + 1) * 2
        torch._dynamo.graph_break()
        accumulate(y.cos(), state)
        return y + state

    state = either.randn(4, 6)
    report = either.explain(model, either.randn(4, 6), state)
    assert [point.op for point in report.split_points] == ["test::wave", "test::accumulate"]
    assert report.graph_breaks == 1
    assert either.check(model, state=[state]).recordings == 2


def test_split_op_inside_a_checkpoint_is_not_captured(either):
    def model(x):
        return checkpoint(lambda y: scaled(y + 1) * 2, x.cos(), use_reentrant=False) - x

    fast = either.compile(model)
    for scale in range(4):
        with graphsplit.metadata(scale=scale), counting() as grown:
            either.check(model, fast=fast, calls=1, replays=False)
    assert grown.replays == 1


def test_checkpoint_without_a_split_op_is_captured(either):
    either.check(lambda x: wave(checkpoint(lambda y: y.cos() * 2, x, use_reentrant=False)) + 1)


def test_running_statistics_count_as_written(either):
    def model(x, mean, variance):
        return wave(F.batch_norm(x, mean, variance, training=True))

    either.check(model, state=[either.randn(6), either.randn(6).abs()])


def test_tensor_held_by_the_graph(either):
    table = either.randn(6)
    torch._dynamo.mark_static_address(table, guard=True)

    def model(x):
        return wave(x + table) * table

    fast = either.compile(model)
    either.check(model, fast=fast)
    table.add_(1)
    either.check(model, fast=fast)


def test_the_given_graph_is_left_alone():
    def backend(graph, inputs):
        before = str(graph.graph)
        assert len(split_graph(graph, registry.targets).pieces) == 2
        assert str(graph.graph) == before
        return graph

    def model(x):
        with torch.autocast("cpu"):
            return pair(x.add(1).unsqueeze_(0))[0].view(x.shape) * 2

    assert torch.compile(model, backend=backend, dynamic=True)(torch.ones(2, 3)).shape == (2, 3)


Pair = namedtuple("Pair", "first second")


def test_namedtuple_passed_to_ops(either):
    def model(x):
        both = Pair(x * 2, wave(x))
        return torch.cat(both) + torch.cat(several(Pair(both.second, x + 1)))

    either.check(model, fullgraph=True)
