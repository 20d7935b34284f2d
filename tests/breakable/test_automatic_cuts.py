"""What a graph cannot hold becomes a cut, and the rest replays with eager's results."""

import collections
import contextvars
import copy
import functools
import itertools
import operator
import queue
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsplit
from examples import growing_cache
from examples.growing_cache import Attention, Cache, Decoder
from tests.support import counting, line_of, warned


def busy(x):
    """Enough ops that a cut beside them is the smaller part."""
    return x.sin().cos().tanh().exp().neg().sigmoid() + x


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return busy(self.inner(busy(x)))


def check_twins(machine, model, *, calls=8, between=lambda model, call: None, **options):
    """Compare with a copy of the model that runs eagerly. Return the wrapper and the copy."""
    twin, fast = copy.deepcopy(model), machine.compile(model, **options)
    with counting() as grown:
        for call in range(calls):
            between(model, call), between(twin, call)
            x = machine.randn(4 + call % 3 * ("capture_sizes" in options), 6)
            torch.testing.assert_close(fast(x.clone()), twin(x.clone()))
    assert grown.replays > 0
    assert grown.fallbacks == 0
    return fast, twin


def cuts_of(machine, fast):
    return [(cut.source, cut.cause) for cut in explained(machine, fast).uncaptured]


def explained(machine, fast):
    return graphsplit.explain(fast, machine.randn(4, 6))


def peak_of(x):
    return x.max().item()


def normalized(x):
    return x / peak_of(x)


def test_cut_moves_outwards_until_a_graph_can_follow(breakable):
    fast, _ = check_twins(breakable, Around(normalized))
    ((source, cause),) = cuts_of(breakable, fast)
    assert source == line_of(peak_of, "item()")
    assert "waits for the device" in cause
    assert [piece.op_count for piece in explained(breakable, fast).pieces] == [7, 7]


GAIN = contextvars.ContextVar("gain", default=1)


def with_gain(x):
    return x * GAIN.get() / peak_of(x)


def with_triple_gain(x):
    token = GAIN.set(3)
    x = with_gain(x)
    GAIN.reset(token)
    return x


def test_cut_moves_outwards_past_the_state_that_is_set_for_it(breakable):
    fast, _ = check_twins(breakable, Around(with_triple_gain), calls=12)
    assert [piece.op_count for piece in explained(breakable, fast).pieces] == [7, 7]


def test_op_is_cut_alone_if_its_shape_is_fixed(breakable):
    def inner(x):
        return busy(x) + torch.tensor([[1.0] * 6] * 4, device=x.device)

    fast, _ = check_twins(breakable, Around(inner))
    assert [piece.op_count for piece in explained(breakable, fast).pieces] == [14, 8]


class Gate(nn.Module):
    def __init__(self, checks):
        super().__init__()
        self.checks = checks

    def forward(self, x):
        if self.checks and x.isnan().any():
            raise ValueError("NaN")
        return x * 2


def test_only_the_module_with_the_hazard_is_cut(breakable):
    fast, _ = check_twins(breakable, Around(nn.Sequential(Gate(False), Gate(True), Gate(False))))
    assert [piece.op_count for piece in explained(breakable, fast).pieces] == [8, 8]
    with pytest.raises(ValueError, match="NaN"):
        fast(breakable.randn(4, 6) * torch.nan)


@pytest.mark.parametrize("sizes", [{}, {"capture_sizes": [8]}], ids=["exact", "padded"])
def test_hook_that_reads_values_and_edits_the_result(breakable, sizes):
    model = Around(nn.Linear(6, 6)).to(breakable.device)
    model.inner.means = []

    def hook(layer, args, out):
        layer.means.append(out.mean().item())
        return out - layer.means[0]

    model.inner.register_forward_hook(hook)
    _, twin = check_twins(breakable, model, calls=10, **sizes)
    assert model.inner.means == pytest.approx(twin.inner.means, abs=1e-5)


class Surprising(nn.Module):
    """On its sixth call only, it writes to one tensor, and then gives another a new shape."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("total", torch.zeros(4, 6))

    def count(self, x):
        self.calls += 1
        if self.calls == 6:
            x.neg_()

    def rows(self, x):
        return x[: 1 + (self.calls == 6)] * 2

    def forward(self, x):
        self.total += x
        self.count(y := busy(x))
        return busy(y + self.rows(y).sum(0)) + self.total


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("sizes", [{}, {"capture_sizes": [4]}], ids=["exact", "padded"])
@pytest.mark.filterwarnings("ignore:not padding")
def test_call_goes_on_when_a_cut_returns_a_new_shape(breakable, mode, sizes):
    with mode():
        model = Surprising().to(breakable.device)
        twin, fast, replays = copy.deepcopy(model), breakable.compile(model, **sizes), []
        for _ in range(12):
            x = breakable.randn(4, 6)
            with counting() as grown:
                torch.testing.assert_close(fast(x), twin(x))
            replays.append(grown.replays)
    assert model.calls == twin.calls
    assert replays[4:6] == [1, 0]
    assert replays[-1] == 1


def test_random_numbers_before_a_cut_that_could_vary_are_eagers(breakable):
    def model(x):
        return busy(normalized(x + torch.rand_like(x)))

    def run(function):
        torch.manual_seed(0)
        return [function(breakable.randn(4, 6)) for _ in range(9)]

    with warned("waits for the device"):
        torch.testing.assert_close(run(breakable.compile(model)), run(model))


class Steps:
    def __init__(self, start=0):
        self.count = start

    def scaled(self, x):
        self.count += 1
        return x * self.count


class Stepping(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = Steps()

    def forward(self, x):
        return self.steps.scaled(x)


@pytest.mark.parametrize(
    "replace",
    [
        lambda model: setattr(model.inner.steps, "count", 100),
        lambda model: setattr(model.inner, "steps", Steps(50)),
        lambda model: setattr(model, "inner", Stepping()),
    ],
    ids=["attribute", "object", "module"],
)
def test_cut_gets_the_state_that_the_caller_has_put_in(breakable, replace):
    def between(model, call):
        replace(model) if call == 6 else None

    check_twins(breakable, Around(Stepping()), calls=9, between=between)


class Copied:
    def __init__(self, steps):
        self.count = steps.count


def matched(steps):
    match steps:
        case Steps(count=count):
            return count


COUNT_OF = operator.attrgetter("count")


@pytest.mark.parametrize(
    "read",
    [
        lambda steps: Copied(steps).count,
        lambda steps: COUNT_OF(steps),
        lambda steps: next(map(COUNT_OF, [steps])),
        lambda steps: int("{0.count}".format(steps)),  # noqa: UP030, UP032
        lambda steps: vars(steps)["count"],
        matched,
    ],
    ids=["constructor", "attrgetter", "map", "format", "vars", "match"],
)
@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
def test_state_that_is_read_without_its_name_is_never_stale(breakable, read):
    def model_of(steps):
        return lambda x: busy(steps.scaled(busy(x))) + read(steps)

    attributes, fast = {*vars(Steps)}, breakable.compile(model_of(Steps()))
    breakable.check(model_of(Steps()), fast=fast, replays=False, calls=12)
    assert {*vars(Steps)} == attributes


@pytest.mark.filterwarnings("ignore::graphsplit.GraphsplitWarning")
def test_hook_that_begins_to_keep_a_tensor_which_is_then_written_to(breakable):
    def hook(layer, args, out):
        layer.calls += 1
        if layer.calls % 9 == 0:
            layer.kept.append(out)

    model = Around(nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True))).to(breakable.device)
    model.inner[0].calls, model.inner[0].kept = 0, []
    model.inner[0].register_forward_hook(hook)
    twin = copy.deepcopy(model)
    assert breakable.check(twin, fast=breakable.compile(model), replays=False, calls=20).replays
    assert len(twin.inner[0].kept) == 2
    torch.testing.assert_close(model.inner[0].kept, twin.inner[0].kept)


class Rescaling(nn.Module):
    """On its ninth call only, it writes to a buffer that has been read, and returns a new shape."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("scale", torch.ones(6))

    def rows(self, x):
        self.calls += 1
        if self.calls == 9:
            self.scale.mul_(2)
        return x[: 1 + (self.calls == 9)] * 2

    def forward(self, x):
        y = x * self.scale
        return y + self.rows(y).sum(0)


def test_rare_write_before_a_new_shape_is_seen_only_by_later_code(breakable):
    check_twins(breakable, Around(Rescaling()).to(breakable.device), calls=14)


def test_unseen_branch_that_leads_through_a_long_chain_of_calls(breakable):
    chain = "".join(f"def step{n}(x):\n    return step{n + 1}(x)\n" for n in range(1000))
    source = f"{chain}def cut(x):\n    return step0(x) if x.sum() > 1e9 else x * 2\n"
    exec(source, namespace := {})
    check_twins(breakable, Around(namespace["cut"]))


def test_unseen_branch_that_cannot_be_examined_is_not_captured(breakable):
    nested = functools.reduce(lambda inner, _: [inner], range(5000), [])
    source = "def rare(x):\n    return x * len(nested)\n"
    source += "def cut(x):\n    return rare(x) if x.sum() > 1e9 else x * 2\n"
    exec(source, namespace := {"nested": nested})
    with warned("waits for the device"):
        grown = breakable.check(Around(namespace["cut"]), replays=False, calls=10)
    assert grown.replays == 0


def test_threads_go_on_while_one_of_them_moves_the_cuts(breakable):
    def rows(x):
        if is_long := bool(x[0, 0] > 50):
            time.sleep(0.02)  # The other threads then wait to replay the same tape.
        return x[: 1 + is_long] * 2

    def model(x):
        return busy(busy(x) + rows(x).sum(0))

    def run(x):
        with torch.no_grad():
            return fast(x)

    fast, inputs = breakable.compile(model), [breakable.randn(4, 6) for _ in range(120)]
    for x in inputs[40:48] + inputs[48::3]:
        x[0, 0] = 60
    with ThreadPoolExecutor(4) as pool, counting() as grown:
        torch.testing.assert_close([*pool.map(run, inputs)], [*map(model, inputs)])
    assert grown.replays > 60


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.sent = collections.deque(maxlen=3), queue.Queue()

    def forward(self, x):
        self.recent.append(x)
        self.sent.put(len(self.recent))
        return sum(self.recent)


def test_state_inside_a_librarys_objects(breakable):
    model, twin = Around(Windowed()), Around(Windowed())
    assert breakable.check(twin, fast=breakable.compile(model), calls=8).replays > 2
    assert model.inner.sent.queue == twin.inner.sent.queue


def test_state_that_the_model_itself_changes_is_not_captured(breakable):
    class Model(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return busy(x) * self.calls

    with warned("it changes `self.calls`") as caught:
        grown = breakable.check(Model(), fast=breakable.compile(Model()), replays=False, calls=6)
    assert grown.recordings == 0
    assert line_of(Model.forward, "+= 1") in caught[0]


def test_cut_that_holds_most_of_the_work_is_warned_of_once(breakable):
    def inner(x):
        return busy(x) / peak_of(x)

    with warned("not capturing 10 of 11 ops") as caught:
        breakable.check(lambda x: inner(x) + 1, calls=8)
    assert len(caught) == 1
    assert line_of(peak_of, "item()") in caught[0]


def test_cut_inside_a_fusible_function(breakable):
    @graphsplit.fusible
    def block(x):
        positive = (y := busy(x))[y > 0]
        return busy(y + positive.sum()) * len(positive)

    check_twins(breakable, Around(lambda x: busy(busy(busy(block(x))))), calls=12)


def test_warm_up_records_every_size_of_a_model_with_cuts(breakable):
    model = Around(normalized)
    fast = breakable.compile(model, capture_sizes=[4, 8])
    graphsplit.warm_up(fast, lambda count: fast(breakable.randn(count, 6)), progress_bar=False)
    assert breakable.check_counts(model, [1, 3, 5, 8], fast=fast).replays == 4


def test_dump_lists_the_cut(breakable, tmp_path):
    check_twins(breakable, Around(normalized), dump_dir=tmp_path)
    text = "".join(path.read_text() for path in tmp_path.rglob("*.jsonl"))
    assert "normalized" in text
    assert line_of(peak_of, "item()") in text
    assert "waits for the device" in text


def decode(model, device, prompts, steps):
    logits = []
    for length in prompts:
        cache, ends = Cache(), range(length, length + steps + 1)
        for start, end in itertools.pairwise([0, *ends]):
            positions = torch.arange(start, end, device=device)
            logits.append(model(positions[None], positions, cache))
        logits.append(cache.keys + cache.values)
    return logits


@pytest.mark.parametrize(
    "split_ops", [[], [Cache.update], [Attention]], ids=["none", "method", "class"]
)
@pytest.mark.parametrize("sizes", [None, [8]], ids=["exact", "padded"])
@pytest.mark.filterwarnings("ignore:not padding")
def test_growing_cache_over_several_requests(breakable, split_ops, sizes):
    model, device = Decoder().to(breakable.device), breakable.device
    fast = breakable.compile(model, split_ops=split_ops, capture_sizes=sizes)
    for prompts in [5, 1], [6, 1, 6, 3]:
        with counting() as grown:
            got = decode(fast, device, prompts, 12)
        torch.testing.assert_close(got, decode(model, device, prompts, 12), atol=1e-4, rtol=1e-4)
    assert grown.replays >= 4 * 12


def test_attention_over_a_growing_cache_is_a_cut_of_its_own(breakable):
    model = Decoder().to(breakable.device)
    decode(fast := breakable.compile(model), breakable.device, [5], 10)
    ids = torch.zeros(1, 1, dtype=torch.long, device=breakable.device)
    cuts = graphsplit.explain(fast, ids, ids[0], Cache()).uncaptured
    assert {cut.source for cut in cuts} == {
        line_of(Cache.update, "self.keys.append"),
        line_of(Attention.forward, F.scaled_dot_product_attention.__name__),
    }


def test_example(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["growing_cache.py", "--device", device])
    monkeypatch.setattr(graphsplit, "wrap", functools.partial(graphsplit.wrap, compiler="eager"))
    growing_cache.main()
    shares = [*map(int, re.findall(r"same tokens as eager, (\d+)%", capsys.readouterr().out))]
    assert len(shares) == 2
    assert min(shares) >= 90
