"""`assert_modes_agree` passes sound models, fails broken ones, and leaves both as they were."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import graphsplit
from graphsplit import GraphsplitError
from graphsplit.testing import assert_modes_agree
from tests.passes.support import attend
from tests.support import (
    Unguarded,
    accumulate,
    callback,
    counting,
    like_input,
    line_of,
    ramp,
    scaled,
    warned,
    wave,
)

UNCOMPILED = {"compiler": "eager"}
BREAKABLE = {"modes": ["breakable"]}


def rows(device, *others):
    return lambda call, tokens: call(torch.randn(tokens, 6, device=device), *others)


@graphsplit.split_op("agreeing::remember", mutates_args=("cache",))
def remember(x: Tensor, cache: Tensor) -> Tensor:
    fields = graphsplit.current_metadata()
    cache[fields.slot] = x.sum(0)
    fields.written.add_(len(x))
    return x.cumsum(0) + cache[: fields.slot + 1].mean(0)


remember.register_fake(like_input)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.steps = nn.Linear(6, 6), nn.Buffer(torch.zeros(()))

    def forward(self, x, *, cache):
        self.steps += 1
        return {"y": remember(self.linear(x), cache).tanh() * self.steps, "cache": cache}


def test_a_sound_model_passes_and_is_left_as_it_was(either):
    model, written = Stateful().to(either.device), either.randn(1)
    cache = torch.full((64, 6), torch.nan, device=either.device)
    before, sizes = copy.deepcopy([model.state_dict(), cache, written]), []

    def step(call, tokens):
        with graphsplit.metadata(slot=len(sizes), written=written):
            sizes.append(tokens)
            assert call(either.randn(tokens, 6), cache=cache)["cache"] is cache
        assert model.steps == len(sizes)

    options = {"compiler": either.options["compiler"], "capture_sizes": [4, 8, 16]}
    with counting() as grown:
        assert_modes_agree(model, step, options=options)
    assert [size for size, _ in itertools.groupby(sizes)] == [16, 9, 3, 1] * 2
    assert grown.replays >= 2 * 4 * 3
    after = [model.state_dict(), cache, written]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("graphs", ["piecewise", "full", "none"])
def test_fused_ops_and_each_kind_of_graphs(device, graphs):
    @graphsplit.fusible
    def model(x, cache):
        return scaled(attend(x, cache) * x.sigmoid())

    def step(call, tokens):
        with graphsplit.metadata(scale=torch.randn(6, device=device)):
            call(torch.randn(tokens, 6, device=device), cache)

    cache = torch.zeros(3, device=device)
    with counting() as grown:
        assert_modes_agree(graphsplit.wrap(model, graphs=graphs, **UNCOMPILED), step)
    assert grown.replays == (0 if graphs == "none" else 4)


def test_random_numbers_inference_mode_and_low_precision(device):
    with torch.inference_mode():
        total = torch.zeros(7, 6, device=device, dtype=torch.bfloat16)

        def model(x):
            accumulate(noisy := (x + torch.rand_like(x)).bfloat16(), total)
            return torch.complex(x, wave(noisy).float())

        assert_modes_agree(model, rows(device), options=UNCOMPILED)
    assert not total.any()


frozen = Unguarded(value=0)


def with_frozen_value(device, *others):
    def step(call, tokens):
        frozen.value += 1
        call(torch.randn(tokens, 6, device=device), *others)

    frozen.value = 0
    return step


class Faulty(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.total = fault, nn.Buffer(torch.zeros(6))

    def forward(self, x, cache):
        return self.fault(self, wave(x), cache)


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (lambda self, x, cache: (x, [x * frozen.value]), r"`<result>\[1\]\[0\]` differs in 42 of"),
        (lambda self, x, cache: (x, frozen.value), r"`<result>\[1\]` is 2, and should be 3"),
        (lambda self, x, cache: [x] * frozen.value, r"`<result>\[2\]` is missing"),
        (lambda self, x, cache: [x] * (4 - frozen.value), r"`<result>\[1\]` .* should not exist"),
        (lambda self, x, cache: x[: frozen.value], r"is torch.float32\[2, 6\] on .*\[3, 6\]"),
        (lambda self, x, cache: [self.total.add_(frozen.value), x][1], "`self.total` differs"),
        (
            lambda self, x, cache: [cache.keys[frozen.value].copy_(x[0]), x][1],
            r"`cache.keys` differs in 12 of 96 elements. At \[2, 0\]",
        ),
        (
            lambda self, x, cache: [wave(x) for _ in range(frozen.value)][0],  # noqa: RUF015
            "the body of test::wave runs 3 times, and should run 4 times",
        ),
    ],
)
def test_a_replay_that_froze_something_fails(device, fault, place):
    model, cache = Faulty(fault).to(device), SimpleNamespace(keys=torch.ones(16, 6, device=device))
    with pytest.raises(AssertionError, match=place) as caught:
        assert_modes_agree(model, with_frozen_value(device, cache), **BREAKABLE)
    assert isinstance(caught.value, GraphsplitError)
    source = line_of(with_frozen_value, "call(torch")
    assert str(caught.value).startswith(
        f"breakable mode with piecewise graphs, call 3 (7 tokens, a replay) at {source} disagrees"
    )
    assert not model.total.any()
    assert (cache.keys == 1).all()


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo().min])
@pytest.mark.parametrize("kept", [1, 5])
def test_a_mask_hides_no_fault(device, mask, kept):
    added = torch.tensor([0] * kept + [mask] * (6 - kept), device=device)
    with pytest.raises(AssertionError, match="`<result>` differs"):
        assert_modes_agree(
            lambda x: wave(x) + frozen.value / 100 + added, with_frozen_value(device), **BREAKABLE
        )


def test_a_tensor_in_the_metadata_is_compared(device):
    seen = torch.zeros(6, device=device)
    with (
        graphsplit.metadata(callback=lambda x: [seen.add_(x[0]), x * 0][1], seen=seen),
        pytest.raises(AssertionError, match=r"`metadata\.seen` differs"),
    ):
        assert_modes_agree(
            lambda x: callback(x * frozen.value), with_frozen_value(device), **BREAKABLE
        )


@pytest.mark.parametrize(
    ("state", "effect"),
    [
        ([], lambda log: log.append(1)),
        ({"calls": 0}, lambda counts: counts.update(calls=counts["calls"] + 1)),
        (set(), lambda seen: seen.add(len(seen))),
        (np.zeros(2), lambda array: np.add(array, 1, out=array)),
    ],
)
def test_python_side_effects_that_a_replay_skips_fail(device, state, effect):
    def model(x):
        effect(hidden.state)
        return wave(x)

    before, hidden = repr(state), Unguarded(state=state)
    with pytest.raises(AssertionError, match=r"call 3 .*\n`<state>"):
        assert_modes_agree(model, rows(device), state=state, **BREAKABLE)
    assert repr(state) == before


def test_state_that_is_out_of_sight_is_not_blamed_on_a_mode(device):
    counts = {"calls": 0}

    def body(x):
        counts["calls"] += 1
        return x * counts["calls"]

    with graphsplit.metadata(callback=body):
        with pytest.raises(AssertionError, match=r"(?s)no sound result .* pass it as `state`"):
            assert_modes_agree(lambda x: callback(x), rows(device), **BREAKABLE)
        assert_modes_agree(lambda x: callback(x), rows(device), state=counts, **BREAKABLE)


def test_nan_fails_although_all_modes_give_it(device):
    with pytest.raises(AssertionError, match="it is nan, and should be nan"):
        assert_modes_agree(lambda x: wave(x).log(), rows(device))


def test_an_op_that_wrongly_allows_padding_fails_at_a_padded_size(wrapped):
    @graphsplit.allow_padding
    @torch.library.custom_op("agreeing::centre", mutates_args=())
    def centre(x: Tensor) -> Tensor:
        return x - x.mean(0)

    centre.register_fake(like_input)
    settings = {"options": UNCOMPILED | {"capture_sizes": [8]}, "modes": [wrapped.mode]}
    assert_modes_agree(lambda x: centre(x + 1), rows(wrapped.device), sizes=[8, 9], **settings)
    with pytest.raises(AssertionError, match=rf"^{wrapped.mode} mode .*\(7 tokens"):
        assert_modes_agree(lambda x: centre(x + 1), rows(wrapped.device), **settings)


def test_a_wrong_fused_op_fails_unless_it_is_within_the_tolerance(wrapped):
    @graphsplit.split_op("agreeing::nearly")
    def nearly(x: Tensor, bias: Tensor) -> Tensor:
        return (ramp(x) + bias) * 1.001

    nearly.register_fake(like_input)
    graphsplit.epilogue(ramp, fused=nearly)(lambda out, bias: out + bias)
    model, step = graphsplit.fusible(lambda x: ramp(x) + x), rows(wrapped.device)
    settings = {"options": UNCOMPILED, "modes": [wrapped.mode]}
    assert_modes_agree(model, step, tolerance=0.01, **settings)
    with pytest.raises(AssertionError, match=r"call 1 .*\n`<result>` differs"):
        assert_modes_agree(model, step, **settings)


def test_an_error_in_one_mode_is_a_failure(device):
    @graphsplit.split_op("agreeing::misdescribed")
    def misdescribed(x: Tensor) -> Tensor:
        return x.double()

    misdescribed.register_fake(like_input)
    with pytest.raises(AssertionError, match=r"^compiled mode .*\nit raises .*") as caught:
        assert_modes_agree(lambda x: misdescribed(x) + 1, rows(device), options=UNCOMPILED)
    assert "float64" in str(caught.value.__cause__)


def test_an_output_that_a_later_call_overwrites_fails(device):
    workspace = torch.empty(7, 6, device=device)

    @graphsplit.split_op("agreeing::reusing")
    def reusing(x: Tensor) -> Tensor:
        return workspace.copy_(x)

    with pytest.raises(AssertionError, match=r"a later call overwrote an output of .* call 1 "):
        assert_modes_agree(lambda x: reusing(x + 1), rows(device), **BREAKABLE)
    options = {"borrow_outputs": True}
    assert_modes_agree(lambda x: wave(x) + 1, rows(device), options=options, **BREAKABLE)


def test_a_model_that_never_replays_fails_with_the_cause(device):
    def model(x):
        return x * x.sum().item()

    with pytest.raises(AssertionError, match=r"(?s)did not reach 2 replays.*waits for") as caught:
        assert_modes_agree(model, rows(device), **BREAKABLE)
    assert line_of(model, ".item()") in str(caught.value)


def test_a_full_graph_that_falls_back_to_pieces_fails(device):
    def step(call, tokens):
        with graphsplit.use_graphs("full"):
            call(torch.randn(tokens, 6, device=device))

    with pytest.raises(AssertionError, match=r"with full graphs, call 10 .* had 1 fallback"):
        assert_modes_agree(lambda x: wave(x + 1), step, **BREAKABLE)


def test_warnings_of_a_model_that_passes_reach_the_caller(device):
    with warned("run between graphs"):
        options = {"capture_sizes": [4]}
        assert_modes_agree(lambda x: x.cumsum(0), rows(device), options=options, **BREAKABLE)


def test_attributes_and_layouts_are_put_back():
    class Growing(nn.Module):
        def forward(self, x, column):
            self.last = x
            return x + column.unsqueeze_(-1).sum()

    model, column = Growing(), torch.ones(2)
    assert_modes_agree(model, rows("cpu", column), options={"graphs": "none"}, **BREAKABLE)
    assert (hasattr(model, "last"), column.shape) == (False, (2,))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": (torch.ones(3),)}, "a function that makes one call"),
        ({"step": lambda call, tokens: None}, "did not call its first argument"),
        ({"step": lambda call, tokens: call(torch.ones(tokens))}, "same values every time"),
        ({"step": lambda call, tokens: call(torch.eye(2).to_sparse())}, "cannot compare `x`"),
        (
            {"step": lambda call, tokens: call(torch.randn(3)), "options": {"capture_sizes": [4]}},
            "asked for 4 tokens, and made a call whose token count is 3",
        ),
        ({"modes": "breakable"}, "modes must list"),
        ({"modes": ["eager"]}, "modes must list"),
        ({"modes": ["brekable"]}, "Did you mean 'breakable'"),
        ({"sizes": []}, "positive token counts"),
        ({"sizes": [9], "options": {"capture_sizes": [8]}}, "nothing would replay"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"options": {"graph": "full"}}, "Did you mean 'graphs'"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(GraphsplitError, match=message) as caught:
        assert_modes_agree(lambda x: x + 1, **BREAKABLE | {"step": rows("cpu")} | settings)
    assert not isinstance(caught.value, AssertionError)


def test_a_module_that_was_compiled_in_place_is_refused():
    model = nn.Linear(6, 6)
    model.compile(backend="graphsplit")
    with pytest.raises(GraphsplitError, match="compiled in place"):
        assert_modes_agree(model, rows("cpu"))
