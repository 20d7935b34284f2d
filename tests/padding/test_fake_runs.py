"""The run on fake tensors takes the real run's path, or nothing is padded. It leaves no trace."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.support import Machine, line_of, ramp, warned

COUNTS = [4, 4, 4, 4, 3, 5, 6, 3]
SCALES = {"3": 2.0, "5": 3.0}


def halved(x):
    return x / 2


DEPARTURES = {
    "isinstance": lambda x: x / x.shape[0] if isinstance(x.shape[0], int) else x * 1,
    "type": lambda x: halved(x + 1) if type(x.shape[0]) is int else x + 1,
    "tensor's type": lambda x: x - x.mean(0) if type(x) is Tensor else x * 1,
    "text": lambda x: x * SCALES.get(f"{x.shape[0]}", 1.0),
    "text of a shape": lambda x: x * (1 + ("3" in str(x.shape))),
}


@pytest.mark.parametrize("model", DEPARTURES.values(), ids=DEPARTURES)
def test_code_that_can_tell_a_fake_run_is_not_padded(breakable, model):
    with warned("not padding") as caught:
        breakable.check_counts(model, COUNTS, capture_sizes=[8])
    assert line_of(model, "lambda") in caught[0] or line_of(halved, "return") in caught[0]


def test_the_fake_run_has_the_callers_modes(breakable):
    def model(x):
        return x * 2 if torch.is_inference_mode_enabled() else x.cos() - x.mean(0)

    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert breakable.check_counts(model, COUNTS, capture_sizes=[8]).recordings == 1


def test_a_first_call_may_fill_a_cache(breakable):
    @functools.lru_cache
    def rates(width, device):
        return torch.arange(width, device=device) * 0.5

    def model(x):
        return x * rates(6, x.device)

    assert breakable.check_counts(model, COUNTS, capture_sizes=[8]).recordings == 1
    assert rates.cache_info().currsize == 1


def test_the_fake_run_leaves_nothing_behind(breakable):
    by_kind, log = functools.lru_cache(lambda kind: torch.ones(6, device=breakable.device)), []

    def model(x):
        if type(x) is not Tensor:
            log.append(x)
        return x * by_kind(type(x))

    with warned("not padding"):
        breakable.check_counts(model, COUNTS, capture_sizes=[8])
    assert (log, by_kind.cache_info().currsize) == ([], 1)


def positions(x):
    return torch.arange(x.shape[0], device=x.device)


LOOKUPS = {
    "from a tensor": lambda x, table, start: table(start + positions(x)),
    "from an int": lambda x, table, start: table(positions(x) + 10),
    "repeated": lambda x, table, start: table(positions(x).repeat(1, 1) + 10)[0],
    "scaled": lambda x, table, start: table.weight[positions(x) * 3],
    "through floats": lambda x, table, start: table.weight.index_select(
        0, (positions(x) * 2.9).long()
    ),
    "one-hot": lambda x, table, start: F.one_hot(positions(x), 6).float(),
    "gathered": lambda x, table, start: x.gather(1, positions(x)[:, None]),
}


@pytest.mark.parametrize("look_up", LOOKUPS.values(), ids=LOOKUPS)
@pytest.mark.parametrize("mode", ["breakable", "compiled"])
@pytest.mark.parametrize("graphs", ["piecewise", "full"])
def test_padding_rows_never_index_past_a_table(device, mode, look_up, graphs):
    machine, table = Machine(device, "eager", mode), nn.Embedding(16, 6, device=device)
    grown = machine.check_counts(
        lambda x, start: x + look_up(x, table, start),
        COUNTS,
        make_args=lambda count: [machine.randn(count, 6), torch.tensor(16 - count, device=device)],
        capture_sizes=[8],
        graphs=graphs,
    )
    assert grown.replays >= 4


@pytest.mark.filterwarnings("ignore:not padding")
def test_padding_rows_divide_by_no_zero(wrapped):
    wrapped.check_counts(lambda x: 60 // (6 - positions(x)), COUNTS, capture_sizes=[8])


@pytest.mark.filterwarnings("ignore:not padding")
def test_indices_from_memory_that_an_op_fills(wrapped):
    def fill(out):
        out.fill_(3)

    def model(x):
        fill(out := x.new_full(x.shape[:1], 99))
        return table[out.long()]

    table = wrapped.randn(4, 6)
    wrapped.check_counts(model, COUNTS, capture_sizes=[8], split_ops=[fill])


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_helper_under_its_own_compile_replays(breakable, backend):
    helper = torch.compile(lambda x: F.silu(x) * x, backend=backend)
    counts = [3, 3, 3, 5, 4, 11, 12, 13]
    grown = breakable.check_counts(lambda x: ramp(helper(x)) + 1, counts, capture_sizes=[8, 16])
    assert (grown.recordings, grown.replays) == (2, 3)


def test_an_op_that_takes_no_symbolic_size(device):
    def model(x, weights):
        return torch.cov(x, aweights=weights)

    machine = Machine(device, "eager", "compiled")
    fast = machine.compile(model, capture_sizes=[8])
    with warned("symbolic token count"):
        for count in (4, 4, 4, 5, 6):
            given = machine.randn(3, count), machine.randn(count).abs()
            torch.testing.assert_close(fast(*given), model(*given))


def test_two_token_dims_that_a_broadcast_pairs(machine):
    def make_args():
        return [machine.randn(5, 1).abs(), machine.randn(5)]

    machine.check(lambda size, angle: torch.polar(size, angle), make_args, capture_sizes=[64])
