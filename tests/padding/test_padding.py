"""Any token count up to the largest size replays, and padding reaches no real row and no state."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit
from tests.support import (
    Net,
    callback,
    counting,
    like_input,
    line_of,
    no_result,
    ramp,
    several,
    warned,
    wave,
)

SIZES = [4, 8, 16]


@graphsplit.split_op("padding::store", mutates_args=("cache",))
def store(x: Tensor, slots: Tensor, cache: Tensor) -> Tensor:
    cache.index_add_(0, slots, x)
    return x + cache[slots].mean(0)


@graphsplit.allow_padding
@graphsplit.split_op("padding::masked_store", mutates_args=("cache",))
def masked_store(x: Tensor, cache: Tensor) -> Tensor:
    if (count := graphsplit.token_count()) is not None:
        x = x.where((torch.arange(len(x), device=x.device) < count)[:, None], 0)
    cache.index_add_(0, graphsplit.current_metadata().slots, x)
    return x + x.sum(0)


@graphsplit.split_op("padding::into", mutates_args=("out",))
def into(x: Tensor, out: Tensor) -> None:
    out.copy_(x.flip(0))


@graphsplit.split_op("padding::sized")
def sized(x: Tensor, count: int, shape: list[int]) -> Tensor:
    return x * count + shape[0]


@torch.library.custom_op("padding::unknown", mutates_args=())
def unknown(x: Tensor) -> Tensor:
    return x - x.mean(0)


@graphsplit.allow_padding
@torch.library.custom_op("padding::centred", mutates_args=())
def centred(x: Tensor) -> Tensor:
    count = graphsplit.token_count()
    count = len(x) if count is None else count
    return x - x.where((torch.arange(len(x), device=x.device) < count)[:, None], 0).sum(0) / count


for op in (store, masked_store, sized, unknown, centred):
    op.register_fake(like_input)
into.register_fake(no_result)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.up = nn.Embedding(9, 6), nn.RMSNorm(6), nn.Linear(6, 12)

    def forward(self, ids, slots, cache):
        x = self.embed(ids)
        for layer in range(2):
            gate, up = self.up(self.norm(x)).chunk(2, -1)
            x = x + store(F.silu(gate) * up, slots, cache[layer])
        return x.softmax(-1), x.argmax(-1)


def decoder_args(machine):
    def make(count):
        slots = torch.randperm(40, device=machine.device)[:count] + 1
        return [torch.randint(9, (count,), device=machine.device), slots]

    return make


def compilations():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_every_count_replays_after_warming_up(shipped, capfd):
    model, make = Decoder().to(shipped.device), decoder_args(shipped)
    fast, cache = shipped.compile(model, capture_sizes=SIZES), shipped.randn(2, 41, 6)
    steps = []
    seed = torch.get_rng_state(), shipped.device == "cuda" and torch.cuda.get_rng_state()
    with counting() as grown:
        graphsplit.warm_up(fast, lambda count: steps.append(count) or fast(*make(count), cache))
    assert (steps[:8], grown.recordings) == ([16, 16, 8, 8, 4, 4, 1, 1], 4)
    assert "4/4" in capfd.readouterr().err
    after = torch.get_rng_state(), shipped.device == "cuda" and torch.cuda.get_rng_state()
    torch.testing.assert_close(after, seed)

    counts, compiled = random.Random(0).sample(range(1, 17), 16) * 2, compilations()
    grown = shipped.check_counts(model, counts, make_args=make, state=[cache], fast=fast)
    assert (grown.replays, grown.recordings, grown.compiles, compilations()) == (32, 0, 0, compiled)
    grown = shipped.check_counts(
        model, [17, 30, 17, 17], make_args=make, state=[cache], fast=fast, replays=False
    )
    assert (grown.fallbacks, grown.recordings, compilations()) == (4, 0, compiled)


def test_warming_up_many_sizes(wrapped):
    model, sizes = Net().to(wrapped.device), range(2, 80, 2)
    fast = wrapped.compile(model, capture_sizes=sizes, max_recordings=1)
    graphsplit.warm_up(fast, lambda count: fast(wrapped.randn(count, 6)), progress_bar=False)
    assert wrapped.check_counts(model, range(1, 79, 7), fast=fast).replays == 12


def test_without_warming_up_the_third_call_of_a_size_replays(wrapped):
    grown = wrapped.check_counts(
        Net().to(wrapped.device), [5, 7, 6, 8, 3, 2, 4], capture_sizes=SIZES
    )
    assert (grown.recordings, grown.replays) == (2, 3)


@pytest.mark.parametrize("dynamic", [None, True])
def test_bare_backend_pads_a_symbolic_graph(either, dynamic):
    model = Net().to(either.device)
    fast = either.compile(model, dynamic=dynamic, capture_sizes=SIZES)
    graphsplit.warm_up(fast, lambda count: fast(either.randn(count, 6)), progress_bar=False)
    counts = [count for count in range(1, 17) if count != 6]  # Dynamo may take 6 for the width.
    assert either.check_counts(model, counts, fast=fast).replays == len(counts)


@pytest.mark.parametrize("poison", [float("nan"), 1e30])
def test_rows_of_an_earlier_call_do_not_linger(wrapped, poison):
    def model(x, total):
        y = torch.empty_like(x)
        into(x * 2, y)
        z = ramp(y.exp() + x)
        return callback(z * x) + total

    def body(x):
        total.add_(x.sum(0))
        return x + 1

    fast, total = wrapped.compile(model, capture_sizes=[8]), wrapped.randn(6)
    with graphsplit.metadata(callback=lambda x: x + 1):
        for count in (3, 5, 2, 7, 4):
            fast(torch.full((8, 6), poison, device=wrapped.device), total * 0)
            wrapped.check(
                model,
                lambda n=count: [wrapped.randn(n, 6), total],
                fast=fast,
                calls=1,
                replays=False,
            )
    x, before = wrapped.randn(3, 6), total.clone()
    with graphsplit.metadata(callback=body), counting() as grown:
        fast(x, before)
    assert grown.replays == 1
    torch.testing.assert_close(total, before + (ramp((x * 2).flip(0).exp() + x) * x).sum(0))


def test_bodies_see_real_rows_laid_out_as_in_eager(wrapped):
    seen = []

    def model(x):
        return callback(x * 2) + callback(x.t().contiguous()).t() + callback(x[:, 1:2])

    def body(x):
        seen.append((x.shape, x.is_contiguous()))
        return x + 1

    with graphsplit.metadata(callback=body):
        wrapped.check_counts(model, [8, 8, 5, 7], capture_sizes=[8])
    assert seen[-6:-3] == seen[-3:] == [((7, 6), True), ((6, 7), True), ((7, 1), False)]


def test_sizes_that_happen_to_be_equal(wrapped):
    weight = wrapped.randn(6, 6)

    def model(x):
        rows, square = several([x @ weight, weight * 2])
        return ramp(rows) @ ramp(square), square

    wrapped.check_counts(model, [6, 6, 6, 5, 2, 6], capture_sizes=[6])


def test_indices_that_an_op_returns_stay_in_range(wrapped):
    table = wrapped.randn(3, 6)

    def plain(x):
        return x.argmax(-1) % 3 + 1000

    def model(x):
        out = torch.empty(x.shape[0], dtype=torch.long, device=x.device).fill_(-7)
        into(x.argmin(-1) % 3, out)
        return F.embedding(plain(x) - 1000, table) + F.embedding(out, table)

    wrapped.check_counts(model, [8, 8, 2, 5], capture_sizes=[8], split_ops=[plain])


def test_sizes_reach_bodies_as_the_real_ones(wrapped):
    def model(x):
        return sized(x + 1, 2 * x.shape[0] - 1, x.shape) * 2

    wrapped.check_counts(model, [5, 6, 7, 8, 2], capture_sizes=[8])


@pytest.mark.parametrize("pick", [lambda x, i: x[i], lambda x, i: x.index_select(0, i % 2)])
def test_gathering_by_an_index_tensor(wrapped, pick):
    def model(x, last):
        return pick(ramp(x) * 2, last).cos()

    def make(count):
        return [wrapped.randn(count, 6), torch.tensor([-1, 0, -2], device=wrapped.device)]

    options = {"capture_sizes": [8], "token_dims": {"x": 0}}
    assert wrapped.check_counts(model, [5, 6, 3, 8, 2], make_args=make, **options).replays == 3


def test_first_argument_gives_the_token_count(wrapped):
    def model(x, last):
        return last.cos(), ramp(x)

    fast, last = wrapped.compile(model, capture_sizes=[8]), wrapped.randn(3)
    graphsplit.warm_up(fast, lambda n: fast(wrapped.randn(n, 6), last), progress_bar=False)
    grown = wrapped.check_counts(
        model, [1, 2, 7], make_args=lambda count: [wrapped.randn(count, 6), last], fast=fast
    )
    assert grown.replays == 3


def test_token_dims(shipped):
    def model(x, *, positions, scales):
        return callback(x * positions[..., None]).transpose(0, 1) * scales, x

    fast = shipped.compile(model, capture_sizes=[8], token_dims={0: 1, "positions": -1})
    with graphsplit.metadata(callback=lambda x: x.flip(1)), counting() as grown:
        for count in (5, 6, 7, 2, 8):
            x = shipped.randn(2, count, 6)
            named = {"positions": shipped.randn(2, count), "scales": shipped.randn(6)}
            torch.testing.assert_close(fast(x, **named), model(x, **named), check_stride=True)
    assert grown.replays == 3


@pytest.mark.parametrize(
    "make",
    [lambda x, n: x[:n, :6], lambda x, n: x[:6, :n].t(), lambda x, n: x[0, :6].expand(n, 6)],
    ids=["gaps", "transposed", "expanded"],
)
def test_inputs_that_are_not_contiguous(wrapped, make):
    def make_args(count):
        return [make(wrapped.randn(9, 9), count)]

    model = Net().to(wrapped.device)
    wrapped.check_counts(model, [5, 7, 3, 8, 2], make_args=make_args, capture_sizes=[8])


def test_caller_keeps_its_own_containers_and_tensors(wrapped):
    def model(x, state):
        state[0] = state[0] + 1
        return wave(x) + state[0], x

    fast, state = wrapped.compile(model, capture_sizes=[8]), [wrapped.randn() * 0]
    with warned(r"`state\[0\]`") if wrapped.mode == "breakable" else nullcontext():
        for count in (3, 4, 5, 6):
            assert fast(x := wrapped.randn(count, 6), state)[1] is x
    assert (state[0].item(), vars(x)) == (4, {})


def test_positions_that_would_run_past_their_table(wrapped):
    table = nn.Embedding(6, 6, device=wrapped.device)

    def model(x):
        return ramp(x + table(torch.arange(x.shape[0], device=x.device) + 0))

    assert wrapped.check_counts(model, [3, 2, 4, 5, 6, 5, 5], capture_sizes=[4, 8]).replays >= 3


def test_no_tokens(wrapped):
    wrapped.check_counts(lambda x: wave(x * 2) + 1, [0, 3, 0, 3, 0, 4], capture_sizes=[8])


def test_borrowed_outputs(wrapped):
    fast = wrapped.compile(lambda x: ramp(x) + 1, capture_sizes=[8], borrow_outputs=True)
    x = wanted = wrapped.randn(8, 6)
    for count in (8, 8, 7, 5, 5):
        x, wanted = fast(x[:count]), ramp(wanted[:count]) + 1
        torch.testing.assert_close(x, wanted)


def route(x):
    """A router sorts the pairs of token and expert, and puts their results back."""
    choices = x.topk(2).indices.flatten()
    order = choices.argsort(stable=True)
    return torch.zeros_like(x).index_add(0, order // 2, x[order // 2] * choices[order, None])


MIXERS = {
    "mean": (lambda x: x - x.mean(0), "`mean` mixes the rows"),
    "last": (lambda x: x + x[-1], "`select` mixes the rows"),
    "last rows": (lambda x: x + x[1 - x.shape[0] :].sum(0), "`slice` uses the token count"),
    "split": (lambda x: x + x.tensor_split([x.shape[0] - 1])[1], "`tensor_split` mixes the rows"),
    "twice": (lambda x: torch.cat([x, x]), "`cat` mixes the rows"),
    "count": (lambda x: x / x.shape[0], "`div` uses the token count as a number"),
    "contraction": (lambda x: x @ (x.t() @ x), "`matmul` mixes the rows"),
    "custom op": (lambda x: unknown(x), "not known whether `unknown` keeps rows apart"),
}


@pytest.mark.parametrize(("mixer", "cause"), MIXERS.values(), ids=MIXERS)
def test_op_that_mixes_rows_becomes_a_cut(wrapped, mixer, cause):
    def model(x):
        return wave(mixer(wave(x) + 1).cos()) * 2

    fast = wrapped.compile(model, capture_sizes=[8])
    grown = wrapped.check_counts(model, [5, 5, 3, 8, 4, 7, 6], fast=fast)
    assert (grown.recordings, grown.replays) == (1, 5)
    cuts = graphsplit.explain(fast, wrapped.randn(5, 6)).uncaptured
    assert cause in cuts[0].cause
    assert {cut.source for cut in cuts} == {line_of(mixer, "lambda")}


def test_a_routers_sort_gets_real_rows_and_is_in_the_dump(shipped, tmp_path):
    def model(x):
        return route(x.sin() * 2).cos()

    grown = shipped.check_counts(model, [5, 5, 3, 8, 2], capture_sizes=[8], dump_dir=tmp_path)
    assert (grown.recordings, grown.replays) == (1, 3)
    lines = [line for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()]
    source = line_of(route, "argsort")
    assert any("`argsort` mixes the rows" in line and source in line for line in lines)


def test_cuts_that_hold_most_of_the_work_get_a_warning(wrapped):
    def model(x):
        return x.cumsum(0).flip(0).softmax(0) + 1

    with warned("3 of 4 ops") as caught:
        grown = wrapped.check_counts(model, [5, 5, 3, 8], capture_sizes=[8])
    assert (len(caught), grown.recordings, grown.replays) == (1, 1, 2)
    assert line_of(model, "return") in caught[0]


BRANCHES = {
    "loop": lambda x: sum(x * step for step in range(len(x))),
    "branch": lambda x: x + 1 if x.shape[0] < 7 else x - 1,
    "parity": lambda x: x + 1 if x.shape[0] % 2 else x - 1,
}


@pytest.mark.parametrize("branch", BRANCHES.values(), ids=BRANCHES)
def test_python_that_reads_the_count_runs_at_its_exact_size(wrapped, branch):
    def model(x):
        return wave(branch(wave(x) + 1)) * 2

    with warned("not padding") as caught:
        wrapped.check_counts(model, [5, 5, 5, 3, 8, 8, 8, 3, 3, 7, 6], capture_sizes=[8])
    assert line_of(branch, "lambda") in caught[0]


def written_through(x):
    first = x[0]
    first.add_(1)
    return x * 2


def written_behind(x):
    last = x[-1:]
    x.mul_(3)
    return x + last


@pytest.mark.parametrize(("write", "view"), [(written_through, "x[0]"), (written_behind, "x[-1:]")])
def test_a_view_across_rows_is_no_cut_if_it_is_written_to(wrapped, write, view):
    with warned("its base is written to") as caught:
        wrapped.check_counts(lambda x: write(x.cos()), [5, 5, 5, 3, 8, 5], capture_sizes=[8])
    assert line_of(write, view) in caught[0]


def test_ranges_that_take_every_row_are_padded(wrapped):
    def model(x):
        whole, _ = (ramp(x) + 1).tensor_split([x.shape[0]])
        return ramp(torch.cat([whole])[-x.shape[0] :] * 2)

    assert wrapped.check_counts(model, [5, 5, 5, 3, 7, 8], capture_sizes=[8]).recordings == 1


def test_last_row_as_an_output(wrapped):
    grown = wrapped.check_counts(
        lambda x: (wave(x * 2) + 1)[-1], [5, 5, 5, 3, 8], capture_sizes=[8]
    )
    assert grown.recordings == 1


def test_branch_that_holds_for_a_whole_size_is_padded(wrapped):
    def model(x):
        return ramp(x) + 1 if x.shape[0] > 4 else ramp(x) - 1

    counts = [5, 5, 5, 3, 3, 3, 6, 7, 8, 2, 4]
    assert wrapped.check_counts(model, counts, capture_sizes=[4, 8]).recordings == 2


def test_one_token_may_take_its_own_path(wrapped):
    def model(x):
        return ramp(x) * 2 if x.shape[0] == 1 else ramp(x) + 1

    wrapped.check_counts(model, [4, 4, 4, 1, 1, 1, 2], capture_sizes=[4])


WRITERS = {
    "prefix": lambda x, slots, cache: cache[: x.shape[0]].copy_(x),
    "slots": lambda x, slots, cache: cache.index_add_(0, slots, x),
    "put": lambda x, slots, cache: cache.index_put_((slots,), x),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_write_to_state_becomes_a_cut(wrapped, write):
    def model(x, slots, cache):
        write(wave(x), slots, cache)
        return x.cos() + 1

    def make(count):
        return [wrapped.randn(count, 6), torch.randperm(20, device=wrapped.device)[:count]]

    fast, cache = wrapped.compile(model, capture_sizes=[8]), wrapped.randn(20, 6)
    grown = wrapped.check_counts(model, [5, 5, 7, 3, 8], make_args=make, state=[cache], fast=fast)
    assert (grown.recordings, grown.replays) == (1, 3)
    (cut,) = graphsplit.explain(fast, *make(5), cache).uncaptured
    assert "would write padding rows to state" in cut.cause
    assert cut.source == line_of(write, "lambda")


def test_padding_check_leaves_no_trace(breakable):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls.add_(1)
            if isinstance(x.shape[0], torch.SymInt):
                self.kept = x
            return ramp(x) + 1

    model = Model().to(breakable.device)
    fast = breakable.compile(model, capture_sizes=[8])
    with warned("`self.kept`"):
        [fast(breakable.randn(5, 6)) for _ in range(4)]
    assert (model.calls.item(), hasattr(model, "kept")) == (4, False)


def test_custom_op_that_is_vouched_for(shipped):
    def model(x):
        return ramp(centred(x * 2) + 1)

    assert shipped.check_counts(model, [5, 6, 7, 2, 8, 3], capture_sizes=[8]).replays >= 3


def test_full_graph_with_an_op_that_handles_padding(shipped):
    def model(x, cache):
        return masked_store(masked_store(x * 2, cache).cos(), cache) + 1

    options = {
        "graphs": "full",
        "capture_sizes": [4, 8],
        "token_dims": {"x": 0, "metadata.slots": 0},
    }
    fast, cache = shipped.compile(model, **options), shipped.randn(20, 6)

    def step(count):
        with graphsplit.metadata(slots=torch.randperm(20, device=shipped.device)[:count]):
            return shipped.check_counts(model, [count], state=[cache], fast=fast, replays=False)

    graphsplit.warm_up(fast, step, progress_bar=False)
    assert [step(count).replays for count in range(8, 0, -1)] == [1] * 8


def test_full_graph_leaves_out_an_op_that_would_see_padding(wrapped):
    def model(x):
        return ramp(x * 2) + 1

    with warned("allow_padding") as caught:
        wrapped.check_counts(model, [5, 6, 7, 2, 8], capture_sizes=[8], graphs="full")
    assert len(caught) == 1
    assert line_of(model, "return") in caught[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture_sizes": 8}, "list of positive integers"),
        ({"capture_sizes": [4, 0]}, "list of positive integers"),
        ({"capture_sizes": "48"}, "list of positive integers"),
        ({"token_dims": ["x"]}, "dict from argument names"),
        ({"token_dims": {"xs": 0}}, "Did you mean 'x'"),
        ({"token_dims": {"x": 2}, "capture_sizes": [4]}, r"its shape is \[3, 6\]"),
    ],
)
def test_bad_options(wrapped, options, message):
    with pytest.raises(graphsplit.GraphsplitError, match=message):
        wrapped.compile(lambda x: x + 1, **options)(wrapped.randn(3, 6))


def test_warm_up_that_would_achieve_nothing(wrapped):
    fast = wrapped.compile(lambda x: wave(x) + 1, capture_sizes=[4])
    with pytest.raises(graphsplit.GraphsplitError, match="did not reach"):
        graphsplit.warm_up(fast, wrapped.randn, progress_bar=False)
    with pytest.raises(graphsplit.GraphsplitError, match=r"token count is 1.*token_dims"):
        graphsplit.warm_up(fast, lambda count: fast(wrapped.randn(1, count)), progress_bar=False)


def test_misspelt_metadata_in_token_dims(wrapped):
    options = {"graphs": "full", "capture_sizes": [4], "token_dims": {"metadata.slot": 0}}
    fast, x = wrapped.compile(lambda x: x + 1, **options), wrapped.randn(3, 6)
    with graphsplit.metadata(slots=x), pytest.raises(graphsplit.GraphsplitError, match="'slots'"):
        fast(x), fast(x)


def test_warm_up_needs_sizes_and_a_wrapper():
    with pytest.raises(graphsplit.GraphsplitError, match="capture_sizes"):
        graphsplit.warm_up(graphsplit.wrap(Net(), "breakable"), print)
    with pytest.raises(graphsplit.GraphsplitError, match=r"graphsplit\.wrap"):
        graphsplit.warm_up(Net(), print)
    graphsplit.warm_up(graphsplit.wrap(Net(), "eager"), pytest.fail)
