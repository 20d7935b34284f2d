"""Dynamic shapes, sizes that cross a cut, and scalar arguments."""

import pytest
import torch
from torch import Tensor

import graphsplit
from tests.support import counting, like_input, line_of, warned, wave


@graphsplit.split_op("shapes::reshaped")
def reshaped(x: Tensor, shape: list[int]) -> Tensor:
    assert type(shape) is list
    return x.reshape(shape) + 1


@graphsplit.split_op("shapes::write_row", mutates_args=("cache",))
def write_row(x: Tensor, cache: Tensor, position: int) -> Tensor:
    cache[position] = x
    return cache[: position + 1].sum(0)


@graphsplit.split_op("shapes::times")
def times(x: Tensor, factor: float) -> Tensor:
    assert type(factor) is float
    return x * factor


@graphsplit.split_op("shapes::positives")
def positives(x: Tensor) -> Tensor:
    return x[x > 0]


@graphsplit.split_op("shapes::with_count")
def with_count(x: Tensor) -> tuple[Tensor, int]:
    return x + 1, int((x > 0).sum())


reshaped.register_fake(lambda x, shape: x.new_empty(shape))
write_row.register_fake(like_input)
times.register_fake(like_input)
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))
with_count.register_fake(
    lambda x: (torch.empty_like(x), torch.library.get_ctx().new_dynamic_size())
)


def check_sizes(machine, model, sizes, **options):
    fast = machine.compile(model, **options)
    for rows in sizes:
        machine.check(model, lambda rows=rows: [machine.randn(rows, 6)], fast=fast, calls=3)


def test_sizes_cross_cuts(either):
    def model(x):
        shape, doubled = x.shape, torch.cat([x, x])
        tall, rows = doubled.size(), doubled.size(0)
        y = reshaped(wave(doubled.flatten()), tall)
        z = y[: x.size(0)].view(shape) * rows**-0.5 + tall.numel()
        return reshaped(z, shape[::-1]), y.view(tall), shape, rows + 1

    check_sizes(either, model, [4, 7, 2], dynamic=True)


def test_piece_knows_only_a_compound_size(either):
    def model(x):
        return wave(torch.cat([x, x, x[:1]])).cumsum(0)

    check_sizes(either, model, [4, 9], dynamic=True)


@pytest.mark.parametrize("sizes", [(1, 0, 2, 33, 1), (33, 2, 1, 0, 5), (0, 33, 1, 2)])
@pytest.mark.parametrize("dynamic", [None, True])
def test_sizes_zero_and_one_in_any_order(machine, sizes, dynamic):
    check_sizes(machine, lambda x: wave(x * 2).sum(0) + wave(x), sizes, dynamic=dynamic)


def test_small_sizes_and_a_piece_with_no_symbolic_input(either):
    weight = either.randn(6)

    def model(x):
        return wave(weight.cos() * 2) + wave(x)

    check_sizes(either, model, [1, 0, 2, 33])


def test_input_marked_unbacked(machine):
    def make_args(rows):
        x = machine.randn(rows, 6)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        return [x]

    def model(x):
        return wave(x * 2) + 1

    fast = machine.compile(model)
    for rows in (3, 1, 5):
        machine.check(model, lambda rows=rows: make_args(rows), fast=fast)


def test_guards_are_kept(either):
    def model(x):
        y = wave(x + 1)
        return y * 2 if x.shape[0] > 256 else y - 2

    check_sizes(either, model, [8, 300, 256, 257], dynamic=True)


def test_another_dtype_is_another_graph(either):
    table = either.randn(10, 6)

    def model(ids):
        return wave(table[ids]) + ids[:, None]

    fast = either.compile(model)
    for dtype in (torch.int32, torch.int64):

        def make_ids(dtype=dtype):
            return [torch.randint(10, (4,), dtype=dtype, device=either.device)]

        either.check(model, make_ids, fast=fast)


@pytest.mark.parametrize("values", [(2, 3, 4, 2), (0.5, 1.5, -2.0, 0.5), (True, False)])
def test_scalar_arguments_are_part_of_the_key(either, values):
    def model(x, factor):
        return wave(x * factor) + factor

    fast = either.compile(model)
    for value in values:
        either.check(model, lambda value=value: [either.randn(4, 6), value], fast=fast, calls=3)


def test_integers_that_only_ops_read_need_no_new_recording(either):
    def model(x, position, cache):
        y = write_row(x * 2, cache, position)
        return times(y + 1, 0.5) + wave(cache[position]) * times(x, 2)

    steps = iter(range(2, 12))

    def make_args():
        return [either.randn(6), next(steps)]

    grown = either.check(model, make_args, state=[either.randn(12, 6)], calls=10, dynamic=True)
    assert (grown.recordings, grown.replays) == (1, 8)


def test_data_dependent_size(either):
    def model(x):
        kept = positives(x * 2)
        return wave(kept.exp().sin().sum() + x) * 2, kept[:1] + 1, kept

    with warned("not capturing 4 of 7 ops") as caught:
        grown = either.check(model, fullgraph=True, calls=6)
    assert len(caught) == 1
    assert line_of(model, "kept.exp()") in caught[0]
    assert grown.replays == 4


def test_data_dependent_size_at_a_graph_break(machine):
    def model(x):
        return (positives(x * 2).exp().sum() + x).sin()

    machine.check(model, calls=8)


def test_data_dependent_integer(either):
    def model(x):
        y, count = with_count(x * 2)
        return wave(y * count) + 1, count

    either.check(model, fullgraph=True, calls=6)


def test_sync_in_the_graph_runs_between_graphs(either, tmp_path):
    def model(x):
        peak = (x * 2).max().item()
        return wave(x + peak) * 2

    either.check(model, fullgraph=True, dump_dir=tmp_path)
    lines = [line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()]
    assert any("waits for the device" in x and line_of(model, ".item()") in x for x in lines)


def test_branch_on_a_tensor(either):
    def model(x):
        y = x * 2
        return torch.cond(y.sum() > 0, lambda t: t.cos(), lambda t: t + 1, (y,)) * 3

    signs = iter([1, -1, 1, -1, -1, 1])
    either.check(model, lambda: [either.randn(4, 6).abs() * next(signs)], calls=6)


def test_one_compile_serves_every_size(either):
    def model(x):
        return wave(x * 2) + 1

    fast = either.compile(model, dynamic=True)
    fast(either.randn(3, 6))
    with counting() as grown, torch.compiler.set_stance("fail_on_recompile"):
        for rows in (4, 5, 90):
            either.check(model, lambda rows=rows: [either.randn(rows, 6)], fast=fast)
    assert (grown.compiles, grown.recordings) == (0, 3)


@pytest.mark.parametrize("ndim", [1, 2])
def test_lengths_read_with_tolist(either, ndim):
    def model(x, lengths):
        sizes = lengths.tolist() if ndim == 1 else lengths[None].tolist()[0]
        first, second = (x * 2).split(sizes)
        return (first.sum() - second.sum()) * x

    lengths = iter([[n, 8 - n] for n in range(2, 7)])
    with warned("waits for the device|depends on the values"):
        either.check(
            model,
            lambda: [either.randn(8), torch.tensor(next(lengths), device=either.device)],
            calls=5,
            fullgraph=True,
        )
