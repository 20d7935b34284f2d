"""Autocast, grad mode and other global state hold on both sides of a cut."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphsplit
from tests.support import accumulate, counting, like_input, line_of, warned, wave

seen = []


@graphsplit.split_op("regions::spy")
def spy(x: Tensor) -> Tensor:
    if getattr(graphsplit.current_metadata(), "fail", False):
        raise KeyError("from the body")
    seen.append((torch.is_autocast_enabled(x.device.type), torch.backends.cuda.flash_sdp_enabled()))
    return x + 1


spy.register_fake(like_input)


def test_autocast_spans_a_cut(either):
    weight = torch.eye(6, device=either.device) * 2

    def model(x):
        with torch.autocast(either.device, torch.bfloat16):
            inside = spy(x @ weight).float() @ weight
            with torch.autocast(either.device, enabled=False):
                nested = spy(x @ weight) @ weight
            again = nested @ weight
        return inside, nested, again, spy(x) @ weight

    seen.clear()
    either.check(model)
    assert [autocast for autocast, _ in seen] == [True, False, False] * 8
    assert not torch.is_autocast_enabled(either.device)


def test_callers_autocast_and_reloaded_weights(either):
    layer = torch.nn.Linear(6, 6, device=either.device)

    def model(x):
        return wave(layer(x).float())

    fast = either.compile(model)
    for _ in range(2):
        with torch.autocast(either.device, torch.bfloat16):
            either.check(model, lambda: [either.randn(4, 6).round()], fast=fast)
        either.check(model, fast=fast)
        layer.weight.mul_(2)


def test_attention_backend_spans_a_cut(machine):
    def model(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = spy(x * 2)[None, None]
            y = F.scaled_dot_product_attention(y, y, y)
        return spy(y)

    seen.clear()
    machine.check(model)
    assert [flash for _, flash in seen] == [False, True] * 8


def test_an_exception_leaves_no_mode_on(machine):
    def model(x):
        with torch.autocast(machine.device, torch.bfloat16), torch.no_grad():
            return spy(x * 2) + 1

    fast = machine.compile(model)
    with torch.enable_grad():
        for _ in range(3):
            with graphsplit.metadata(fail=True), pytest.raises(KeyError, match="from the body"):
                fast(machine.randn(4, 6))
            assert torch.is_grad_enabled()
            assert not torch.is_autocast_enabled(machine.device)
            machine.check(model, fast=fast, calls=1, replays=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_model_that_turns_gradients_off_is_captured(either, mode):
    layer = torch.nn.Linear(6, 6, device=either.device)

    def model(x, state):
        with mode():
            accumulate(layer(x), state)
            return layer(wave(state))

    with torch.enable_grad():
        either.check(model, state=[either.randn(4, 6)])
        assert torch.is_grad_enabled()


def test_callers_switch_between_inference_mode_and_no_grad(either):
    def model(x, state):
        accumulate(x * 2, state)
        return wave(state) + 1

    fast, state = either.compile(model), either.randn(4, 6)
    for inference in (True, False, True):
        with torch.inference_mode(inference), torch.no_grad():
            either.check(model, state=[state], fast=fast)
            assert fast(either.randn(4, 6), state).is_inference() == inference


def test_graph_that_leaves_gradients_off(machine):
    def model(x):
        y = wave(x + 1)
        torch.set_grad_enabled(False)
        return y * 2

    fast = machine.compile(model)
    for _ in range(3):
        with torch.enable_grad():
            fast(machine.randn(3))
            assert not torch.is_grad_enabled()


class Trainable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + wave(layer(x).t()).t()
        with torch.no_grad():
            frozen = wave(self.layers[0](x)) * 2
        y = wave(x * frozen).exp() + 1
        row = y[0]
        y.mul_(wave(x))
        return y.sum() + row.sum()


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_are_right_without_graphs(either, dynamic):
    model = Trainable().to(either.device)
    fast = either.compile(model, dynamic=dynamic)

    def train():
        for _ in range(3):
            x = either.randn(4, 6, requires_grad=True)
            got, wanted = (
                (loss, torch.autograd.grad(loss, [x, *model.parameters()]))
                for loss in (fast(x), model(x))
            )
            torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)

    with warned("gradients") as caught, torch.enable_grad(), counting() as grown:
        train()
    assert (len(caught), grown.recordings, grown.fallbacks) == (1, 0, 3)
    either.check(model, fast=fast)


def test_training_with_graphs_off_is_quiet(machine):
    layer = torch.nn.Linear(6, 6, device=machine.device)
    with torch.enable_grad(), counting() as grown:
        loss = machine.compile(lambda x: wave(layer(x)).sum(), graphs="none")(machine.randn(6))
    assert loss.requires_grad
    assert grown.fallbacks == 0


def test_autograd_notices_a_replayed_write(machine):
    def model(x, state):
        state.add_(x)
        return wave(state)

    fast, state, x = machine.compile(model), machine.randn(3), machine.randn(3)
    for _ in range(3):
        fast(x, state)
    with torch.enable_grad():
        loss = (machine.randn(3, requires_grad=True) * state).sum()
    fast(x, state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: wave(torch.vmap(torch.cos)(x)), "state that a cut would lose"),
        (lambda x: wave(x[1:].as_strided((2, 2), (1, 1), 0) + 1), "as_strided"),
        (lambda x: wave((torch.complex(x, x).conj() * 1j).real), "conjugated"),
    ],
    ids=["vmap", "as_strided", "conjugate"],
)
def test_graph_that_cannot_be_cut_runs_as_it_is(machine, model, cause):
    with warned(cause) as caught:
        grown = machine.check(model, replays=False)
    assert (len(caught), grown.fallbacks) == (1, 4)
    assert line_of(model, "lambda") in caught[0]
