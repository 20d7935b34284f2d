"""`[batch, length]` is padded along both dims, and attention over the length stays in its graph."""

import pytest
import torch
import torch.nn.functional as F

import graphsplit
from graphsplit.declarations.options import Options
from tests.support import Machine, counting, line_of

PAIRS = {"capture_sizes": [8], "token_dims": {"x": (0, 1), "keep": (0, 1)}}
SHAPES = [(3, 5), (4, 4), (8, 2), (2, 8), (8, 8), (5, 7)]


def arguments(machine):
    def make(shape):
        lengths = torch.randint(shape[1], (shape[0], 1), device=machine.device)
        return [machine.randn(*shape, 8), torch.arange(shape[1], device=machine.device) <= lengths]

    return make


def attend(x, mask=None, **options):
    query, key, value = (each.unflatten(-1, (2, 4)).transpose(1, 2) for each in (x, x * 2, x + 1))
    return F.scaled_dot_product_attention(query, key, value, mask, **options).transpose(1, 2)


def distances(x):
    positions = torch.arange(x.shape[1], device=x.device)
    return (positions[:, None] - positions).abs()


def lowest_where(dropped):
    return dropped * torch.finfo(torch.float32).min


ATTENTION = {
    "no mask": lambda x, keep: attend(x, scale=0.3),
    "causal": lambda x, keep: attend(x, is_causal=True),
    "keys": lambda x, keep: attend(x, keep[:, None, None]),
    "pairs": lambda x, keep: attend(x, keep[:, None, None] & keep[:, None, :, None]),
    "window": lambda x, keep: attend(x, distances(x) < 2),
    "bias": lambda x, keep: attend(x, distances(x) * -0.5),
    # A row whose keys all have the lowest score is their mean, which padding keys must not join.
    "lowest": lambda x, keep: attend(
        x, lowest_where(~keep[:, None, :, None] & (distances(x) >= 0))
    ),
}


@pytest.mark.parametrize("model", ATTENTION.values(), ids=ATTENTION)
def test_attention_masks_its_padding_keys(wrapped, model):
    fast, make = wrapped.compile(model, **PAIRS), arguments(wrapped)
    grown = wrapped.check_counts(model, SHAPES, make_args=make, fast=fast)
    assert (grown.recordings, grown.replays) == (1, len(SHAPES) - 2)


def test_nan_in_padding_reaches_no_real_token(shipped):
    def model(x, keep):
        # The logarithm is of a negative number in each padding row, and in no real one.
        lengths = torch.ones_like(keep).sum(1, keepdim=True)
        x = x + (lengths - torch.arange(x.shape[1], device=x.device) - 0.5).log()[..., None]
        return attend(x, keep[:, None, None]).flatten(2).cos().mean(1)

    grown = shipped.check_counts(model, SHAPES, make_args=arguments(shipped), **PAIRS)
    assert grown.recordings == 1


POOLERS = {
    "first": (lambda x, keep: x[:, 0], "select"),
    "last": (lambda x, keep: x[:, -1:], "slice"),
    "mean": (lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True), "sum"),
}


@pytest.mark.parametrize(("pool", "op"), POOLERS.values(), ids=POOLERS)
def test_pooling_is_a_cut(wrapped, pool, op):
    def model(x, keep):
        return pool(x.sin() * 2, keep).tanh()

    fast, make = wrapped.compile(model, **PAIRS), arguments(wrapped)
    grown = wrapped.check_counts(model, SHAPES, make_args=make, fast=fast)
    assert (grown.recordings, grown.replays) == (1, len(SHAPES) - 2)
    cuts = graphsplit.explain(fast, *make((3, 5))).uncaptured
    assert {(cut.cause, cut.source) for cut in cuts} == {
        (f"`{op}` mixes the rows of different tokens.", line_of(pool, "lambda"))
    }


def test_a_count_of_one_leaves_the_other_dim_padded(wrapped):
    def model(x, keep):
        return attend(x, keep[:, None, None])[:, -1].cos()

    fast, make, calls = wrapped.compile(model, **PAIRS), arguments(wrapped), []

    def step(*shape):
        calls.append(shape)
        fast(*make(shape))

    graphsplit.warm_up(fast, step, progress_bar=False)
    assert [*dict.fromkeys(calls)] == [(8, 8), (8, 1), (1, 8), (1, 1)]
    shapes = [(1, 5), (1, 2), (3, 1), (7, 1), (1, 1), (3, 5)]
    grown = wrapped.check_counts(model, shapes, make_args=make, fast=fast)
    assert (grown.recordings, grown.replays) == (0, len(shapes))


def test_arguments_that_lack_an_axis(wrapped):
    def model(x, scales, positions, shared):
        return x * scales[:, None] + positions + shared

    dims = {"x": (0, 1), "scales": (0, None), "positions": (-2, -1), "shared": (0, 1)}
    fast = wrapped.compile(model, token_dims=dims)
    with counting() as grown:
        for batch, length in [(3, 5), (4, 4), (3, 16), (4, 9)]:
            shapes = (batch, length), (batch,), (length,), (1, length)
            given = [wrapped.randn(*shape) for shape in shapes]
            torch.testing.assert_close(fast(*given), model(*given), check_stride=True)
    assert (grown.recordings, grown.replays) == (1, 2)


def test_default_sizes():
    pair = {"token_dims": {"x": (0, 1)}}
    options = Options.parse(pair)
    buckets = {options.bucket_for((b, n)) for b in range(1, 9) for n in range(4, 49)}
    assert buckets == {(b, n) for b in (1, 2, 4, 8) for n in (16, 32, 48)}
    assert [options.bucket_for(x) for x in [(32, 128), (32, 129), (1, 513)]] == [
        (32, 128),
        None,
        None,
    ]
    assert Options.parse(pair | {"capture_sizes": [5, 900]}).bucket_for((2, 600)) == (5, 900)
    assert Options.parse(pair | {"capture_sizes": []}).buckets == []


@pytest.mark.parametrize(
    "dims", [{"x": (0, 0)}, {"x": (0, 1, 2)}, {"x": (0, 1), "keep": 0}, {"x": (0, 3)}]
)
def test_bad_pairs(wrapped, dims):
    with pytest.raises(graphsplit.GraphsplitError, match="token_dims"):
        wrapped.compile(lambda x, keep: x + 1, token_dims=dims)(*arguments(wrapped)((3, 5)))


def test_cut_that_writes_to_rows_with_gaps(device):
    def model(x):
        pairs = distances(x) + x.sin().cos()[..., :1]
        pairs.cumsum_(1)
        return (pairs * 2).tanh()

    machine = Machine(device, "eager", "compiled")
    make, dims = lambda shape: [machine.randn(*shape, 8)], {"token_dims": {"x": (0, 1)}}
    assert machine.check_counts(model, SHAPES, make_args=make, **PAIRS | dims).recordings == 1


def test_piece_that_has_a_size_only_in_its_strides(device):
    """The first input's symbol for the length is replaced by the second's."""

    def model(x, y):
        positions = torch.arange(x.shape[1], device=device)[:, None]
        return (y + (x + positions).sin())[:, 0].tanh(), (x * y).cos()

    def swapped(y, x):
        return model(x, y)

    machine, dims = Machine(device, "inductor", "compiled"), {"x": (0, 1), "y": (0, 1)}
    for each in model, swapped:
        machine.check(each, lambda: [machine.randn(3, 5, 6) for _ in "xy"], token_dims=dims)
