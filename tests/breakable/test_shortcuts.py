"""A warm-up spares itself work that repeats, and still finds what differs."""

import gc
from collections import Counter

import pytest
import torch
from torch import Tensor, nn

import graphsplit
from graphsplit.breakable import fake_ops
from graphsplit.breakable import model as model_module
from graphsplit.breakable.lazy import traces
from tests.support import Unguarded, counting, like_input, warned

LAYERS, WIDTH, SIZES = 6, 4, [4, 8, 16, 32]
hooks = Unguarded()


def note(name, x):
    is_watched = torch.overrides.has_torch_function_unary(None)
    hooks.calls.append((name, len(x), is_watched))


@torch.library.custom_op("warming::scale", mutates_args=())
def scale(x: Tensor, weight: Tensor) -> Tensor:
    note("scale", x)
    hooks.inside(x, weight)
    return x * weight


@torch.library.custom_op("warming::scale_tanh", mutates_args=())
def scale_tanh(x: Tensor, weight: Tensor) -> Tensor:
    note("scale_tanh", x)
    hooks.inside(x, weight)
    return (x * weight).tanh()


@scale.register_fake
def _(x, weight):
    hooks.fakes += 1
    return torch.empty_like(x)


@graphsplit.split_op("warming::tally", mutates_args=("state",))
def tally(x: Tensor, state: Tensor) -> Tensor:
    state.add_(1)
    return x + 1


for op in scale_tanh, tally:
    op.register_fake(like_input)
for op in scale, scale_tanh, tally:
    graphsplit.allow_padding(op)


class Layer(nn.Linear):
    @graphsplit.fusible
    def forward(self, x, state):
        first, second = tally(super().forward(x), state).view(x.shape[0], 2, -1).unbind(1)
        return scale(torch.cat([second, first], 1), self.bias).tanh()


class Stack(nn.ModuleList):
    def __init__(self):
        super().__init__(Layer(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x, states):
        for layer, state in zip(self, states, strict=True):
            x = layer(x, state)
        return x


class Case:
    def __init__(self, device, graphs, model=None):
        self.device, self.graphs, self.model = device, graphs, (model or Stack()).to(device)
        self.states = [torch.zeros(1, device=device) for _ in range(LAYERS)]
        options = {"graphs": graphs, "capture_sizes": SIZES, "token_dims": {"x": 0}}
        self.fast = graphsplit.wrap(self.model, "breakable", simulate=device == "cpu", **options)
        self.steps = 0

    def step(self, count):
        x = torch.randn(count, WIDTH, device=self.device)
        self.steps += 1
        return x, self.fast(x, self.states)

    def warm_up(self, step=None):
        graphsplit.warm_up(self.fast, step or self.step, progress_bar=False)

    def check(self, count):
        x, found = self.step(count)
        spare = [torch.zeros(1, device=self.device) for _ in self.states]
        calls, hooks.calls = hooks.calls, []
        torch.testing.assert_close(found, self.model(x, spare))
        hooks.calls = calls


@pytest.fixture(params=["piecewise", "full"])
def case(request, device):
    vars(hooks).update(calls=[], fakes=0, inside=lambda x, weight: None)
    graphsplit.epilogue(scale, fused=scale_tanh)(lambda out: out.tanh())
    with torch.inference_mode():
        yield Case(device, request.param)


def calls_at(size):
    return Counter((name, is_watched) for name, count, is_watched in hooks.calls if count == size)


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_each_call_takes_effect_once_and_every_size_replays(case):
    case.warm_up(case.check)
    with counting() as grown:
        for count in 1, 3, 4, 8, 9, 32:
            case.check(count)
    assert (grown.replays, grown.recordings, grown.fallbacks) == (6, 0, 0)
    assert [state.item() for state in case.states] == [case.steps] * LAYERS


def test_layers_that_repeat_are_watched_once_and_tried_unfused(case):
    case.warm_up()
    found = calls_at(4)
    assert found["scale_tanh", True] == 2  # The warm-up run's first call, and the recording's.
    assert found["scale", False] >= LAYERS - 3
    assert found["scale_tanh", False] + found["scale", False] == 2 * (LAYERS - 1)


def test_outside_a_warm_up_every_call_is_watched(case):
    for count in 32, 32, 32, 16, 16, 4, 4:
        case.step(count)
    assert calls_at(4) == {("scale_tanh", True): 2 * LAYERS}


def test_a_fast_forwarded_run_binds_what_a_whole_one_did(case):
    case.warm_up()
    (cache,) = case.fast.graphsplit_wrapped.monitor.caches
    entries = [entry for each in cache.by_key.values() for entry in each.entries.values()]
    written = {len(entry.mutated) for entry in entries if entry.warm_threads}
    assert written == {LAYERS}


@pytest.mark.parametrize("habit", ["reads a table", "keeps a table"])
def test_an_op_whose_layers_differ_unseen_is_always_watched(case, habit):
    tables = {layer.bias.data_ptr(): layer.bias.clone() for layer in case.model}

    def inside(x, weight):
        if habit == "reads a table":
            tables[weight.data_ptr()].neg()
        elif (key := (weight.data_ptr(), len(x))) not in tables:
            tables[key] = weight.clone()

    hooks.inside = inside
    case.warm_up()
    assert calls_at(4)["scale", False] == 0
    assert calls_at(4)["scale_tanh", True] > LAYERS


def test_a_hazard_at_one_size_is_still_found_by_its_warmup_run(case):
    hooks.inside = lambda x, weight: len(x) == 4 and x.sum().item()
    with warned("(?s)run between graphs.*waits for the device"):
        case.warm_up()
    with counting() as grown:
        for count in SIZES:
            case.check(count)
    assert (grown.replays, grown.fallbacks) == (len(SIZES), 0)


def test_a_sync_in_an_unwatched_layer_fails_the_capture(case):
    if case.device != "cuda":
        pytest.skip("a simulated graph runs the body again, sync and all")
    last = case.model[-1].bias.data_ptr()
    hooks.inside = lambda x, weight: (len(x), weight.data_ptr()) == (4, last) and x.sum().item()
    with pytest.raises(graphsplit.CaptureError, match=r"test_shortcuts\.py"):
        case.warm_up()
    case.check(8)


def test_a_new_call_at_the_end_keeps_the_warmup_run_whole(case):
    class WithHead(Stack):
        def forward(self, x, states):
            return scale(super().forward(x, states), self[0].bias[:1])

    Case(case.device, "piecewise", WithHead()).warm_up()
    assert calls_at(4)["scale", False] == 0
    assert calls_at(4)["scale", True] == 2


@pytest.mark.parametrize("inference", [True, False])
def test_sizes_take_their_fusions_from_the_padding_check(case, monkeypatch, inference):
    rewrites = counted(monkeypatch, traces, "run_passes")
    with torch.inference_mode(inference), torch.no_grad():
        other = Case(case.device, case.graphs)
        other.warm_up(other.check)
    assert len(rewrites) == 3  # The first call, the check, and one token.
    assert all(calls_at(size)["scale_tanh", True] for size in SIZES)


def test_the_padding_check_works_out_equal_calls_once(case, monkeypatch):
    class Unmarked(Stack):
        def forward(self, x, states):
            for layer in self:
                x = scale(x, layer.bias)
            return x

    made = counted(monkeypatch, fake_ops, "_factory_for")
    other = Case(case.device, "piecewise", Unmarked())
    other.step(32)
    assert (hooks.fakes, len(made)) == (1, 1)


def test_the_model_is_walked_again_only_once_it_has_changed(case, monkeypatch):
    walks = counted(monkeypatch, model_module, "GuardSet")

    def step(count):
        if count == 8 and case.model[0].bias is bias:
            case.model[0].bias = nn.Parameter(bias + 1)
        case.check(count)

    bias = case.model[0].bias
    case.warm_up(step)
    assert sum([*roots] == ["self"] for roots, *_ in walks) == 2


def test_the_collector_is_left_as_it_was(case):
    before = gc.get_threshold()
    with pytest.raises(ZeroDivisionError):
        case.warm_up(lambda count: 1 / 0)
    assert gc.get_threshold() == before
