"""Sizes that keep changing leave the pieces, so that a model with a growing cache replays."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from graphsplit.compiled.partition.roles import CHANGING_SIZE
from tests.compiled.support import check_generate, restarted
from tests.support import counting, line_of, warned, wave

WIDTH, HEADS, CONTEXT = 8, 2, 64


class Stepper(nn.Module):
    """One layer of a decoder. Each subclass keeps its keys in another way."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("rope", torch.randn(CONTEXT, WIDTH))

    def project(self, x):
        return self.first(x).sin().unflatten(-1, (2 * HEADS, -1)).transpose(1, 2).chunk(2, dim=1)

    def mix(self, x, q, keys):
        mixed = F.scaled_dot_product_attention(q, keys, keys)
        return (x + self.last(mixed.transpose(1, 2).flatten(2)).tanh() * 2).cos() / 2

    def start(self, x):
        """Return the state of a new request."""
        return x.new_zeros(len(x), HEADS, 0, WIDTH // HEADS)

    def step(self, x, state, position):
        """Return the result, and the state for the next step."""
        return self(x, state)


class InTuple(Stepper):
    def forward(self, x, past):
        q, k = self.project(x)
        start = past.shape[2]
        x = x * self.rope[start : start + x.shape[1]]
        keys = torch.cat([past, k], dim=2)
        return self.mix(x, q, keys), keys


class InDict(Stepper):
    def start(self, x):
        return {"keys": []}

    def forward(self, x, cache):
        q, k = self.project(x)
        cache["keys"][:] = [torch.cat([*cache["keys"], k], dim=2)]
        return self.mix(x, q, cache["keys"][0]), cache


class InAttribute(Stepper):
    def start(self, x):
        self.keys = super().start(x)

    def forward(self, x, _):
        q, k = self.project(x)
        self.keys = torch.cat([self.keys, k], dim=2)
        return self.mix(x, q, self.keys), None


class InBuffer(InAttribute):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", None)


class Preallocated(Stepper):
    def start(self, x):
        return x.new_zeros(len(x), HEADS, CONTEXT, WIDTH // HEADS)

    def step(self, x, state, position):
        return self(x, state, position), state

    def forward(self, x, cache, position):
        end = position + x.shape[1]
        q, k = self.project(x + torch.arange(position, end, device=x.device)[:, None] / 9)
        cache[:, :, position:end] = k * self.rope[position:end, :4]
        return self.mix(x, q, cache[:, :, :end])


class CountsItself(Preallocated):
    def start(self, x):
        self.position, self.cache = 0, super().start(x)

    def step(self, x, state, position):
        return self(x), None

    def forward(self, x):
        y = super().forward(x, self.cache, self.position)
        self.position += x.shape[1]
        return y


class GrownByTheCaller(Stepper):
    def step(self, x, state, position):
        y, k = self(x, state)
        return y, torch.cat([state, k], dim=2)

    def forward(self, x, past):
        q, k = self.project(x)
        return self.mix(x, q, torch.cat([past, k], dim=2)), k


def decode(model, prompt, steps):
    x, state, position, results = prompt, model.start(prompt), 0, []
    for _ in range(steps):
        y, state = model.step(x, state, position)
        x, position = y[:, -1].unsqueeze(1) * 1, position + x.shape[1]
        results.append(y)
    return results, state, [getattr(model, name, None) for name in ("keys", "cache", "position")]


def check_requests(machine, kind, lengths=(3, 5), steps=12, **options):
    """Compare whole requests with eager, and return the counters of the last one."""
    model = kind().to(machine.device)
    fast = copy.deepcopy(model)
    fast.compile(backend="graphsplit", options=machine.options | options)
    for length in lengths:
        prompt = machine.randn(1, length, WIDTH)
        with counting() as grown:
            got = decode(fast, prompt, steps)
        torch.testing.assert_close(got, decode(model, prompt, steps))
    return grown


@pytest.mark.parametrize(
    "kind", [InTuple, InDict, InAttribute, InBuffer, Preallocated, CountsItself, GrownByTheCaller]
)
def test_every_step_after_the_prompt_replays(machine, kind):
    grown = check_requests(machine, kind)
    assert (grown.replays, grown.recordings, grown.fallbacks) == (11, 0, 0)


@pytest.mark.parametrize("options", [{"graphs": "full"}, {"capture_sizes": [1, 8]}])
def test_full_graphs_and_buckets_leave_the_size_out_too(machine, options):
    assert check_requests(machine, Preallocated, **options).replays >= 11


@pytest.mark.parametrize("kind", [Preallocated, GrownByTheCaller])
def test_warm_start(machine, kind):
    for _ in range(2):
        with restarted() as grown:
            check_requests(machine, kind, lengths=[3], steps=16)
    assert (grown.traces, grown.replays >= 9) == (0, True)


def test_compiled_pieces_keep_the_token_count(either):
    first, second = (nn.Linear(6, 6, device=either.device) for _ in range(2))

    def model(x, past):
        keys = torch.cat([past, first(x)])
        return second(x + keys.mean(0)), keys

    fast, past = either.compile(model, dynamic=True), either.randn(7, 6)
    with counting() as grown:
        for count in (2, 3) * 4:
            x = either.randn(count, 6)
            torch.testing.assert_close(got := fast(x, past), model(x, past))
            past = got[1]
    assert (grown.recordings, grown.replays) == (2, 4)


def test_token_count_stays_in_the_pieces_however_it_grows(machine, tmp_path):
    layer, first = nn.Linear(6, 6, device=machine.device), machine.randn(1, 6)

    def model(x):
        return layer(torch.cat([first, x])).sin()

    fast = machine.compile(model, dump_dir=tmp_path)
    machine.check_counts(model, [2, 3, 4, 5, 6, 7, 7, 7], fast=fast)
    assert not any(CHANGING_SIZE in path.read_text() for path in tmp_path.rglob("*.jsonl"))


def test_views_at_a_changing_position_share_memory_as_in_eager(machine):
    def model(x, position, cache, table):
        row, returned = cache[position], table[position]
        cache[position] = wave(x * 2).cos().sin() + 1
        return (row * 2 + returned).exp().cos().sin().tanh().neg() / 2, returned

    positions, cache, table = iter(range(2, 9)), machine.randn(9, 6), machine.randn(9, 6)
    fast = machine.compile(model, dynamic=True)
    grown = machine.check(
        model, lambda: [machine.randn(6), next(positions)], state=[cache, table], fast=fast
    )
    assert grown.replays == 2
    assert fast(machine.randn(6), 7, cache, table)[1].data_ptr() == table[7].data_ptr()


def repeat_by_expanding(x):
    return x[:, :, None].expand(-1, -1, 3, -1, -1).reshape(len(x), 6, -1, 8)


def tile_by_expanding(x):
    return x[:, None].expand(-1, 3, -1, -1, -1).reshape(len(x), 6, -1, 8)


@pytest.mark.parametrize(
    ("repeat", "mask_heads"),
    [
        (repeat_by_expanding, 1),
        (repeat_by_expanding, 6),
        (tile_by_expanding, 1),
        (lambda x: x.repeat_interleave(3, dim=1), 1),
        (lambda x: x, 1),
    ],
)
@pytest.mark.filterwarnings("ignore:not capturing")
def test_attention_with_grouped_heads_and_a_mask(machine, repeat, mask_heads):
    layer = nn.Linear(8, 8, device=machine.device)

    def model(x, past, mask):
        q = layer(x)
        keys = torch.cat([past, q[:, :2]], dim=2)
        k, v = repeat(keys), repeat(keys + 1)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=0.3, enable_gqa=k is keys)
        return mixed * 2, keys

    def make_args(length):
        mask = machine.randn(2, mask_heads, 1, length + 1) > 0
        mask[..., 0] = True
        return [machine.randn(2, 6, 1, 8), machine.randn(2, 2, length, 8), mask]

    assert machine.check_counts(model, range(9, 14), make_args=make_args).replays == 2


def test_dump_lists_each_cut(machine, tmp_path):
    check_requests(machine, InTuple, lengths=[3], steps=5, dump_dir=tmp_path)
    lines = [line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()]
    text = "\n".join(line for line in lines if CHANGING_SIZE in line)
    for function, code in [(InTuple.forward, "torch.cat"), (Stepper.mix, "scaled_dot")]:
        assert json.dumps(line_of(function, code)) in text


@pytest.mark.parametrize("kind", [InTuple, Preallocated])
def test_explain_lists_each_cut_from_one_call(machine, kind):
    model, x = kind().to(machine.device), machine.randn(1, 1, WIDTH)
    state = [machine.randn(1, HEADS, 5, 4)] + [3] * (kind is Preallocated)
    report = machine.explain(model, x, *state)
    assert {cut.cause for cut in report.uncaptured} == {CHANGING_SIZE}
    assert line_of(Stepper.mix, "scaled_dot") in {cut.source for cut in report.uncaptured}


def test_warning_if_little_is_left_to_capture(machine):
    layer = nn.Linear(6, 6, device=machine.device)

    def model(past, x):
        keys = torch.cat([past, layer(x)])
        return keys.sin().cos().sum(0), keys

    with warned("4 of 5 ops") as caught:
        machine.check_counts(
            model, range(2, 7), make_args=lambda n: [machine.randn(n, 6), machine.randn(1, 6)]
        )
    assert line_of(model, "torch.cat") in caught[0]


def test_default_generate_of_a_llama(machine):
    grown = check_generate(machine, 1, [7, 11], 30)
    assert grown.calls == 60
    assert grown.replays >= 54
