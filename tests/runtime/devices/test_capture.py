"""What an ordinary custom op does inside a piece, where the traced graph cannot see it."""

import gc

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit.analysis import hazards
from tests.support import Unguarded, counting, like_input, line_of, warned, wave

behaviour = Unguarded()


@torch.library.custom_op("capture::inside", mutates_args=())
def inside(x: Tensor) -> Tensor:
    return behaviour.body(x)


inside.register_fake(like_input)


def model(x):
    return wave(inside(x * 2) + 1) * 3


def reads_item(x):
    return x + x.sum().item()


def reads_list(x):
    return x + x[0].tolist()[0]


def moves_to_host(x):
    return x.cpu().cos().to(x.device)


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def reads_metadata(x):
    return x * graphsplit.current_metadata().scale


def calls_split_op(x):
    return wave(x)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (reads_item, "waits for the device"),
        (reads_list, "waits for the device"),
        (moves_to_host, "waits for the device"),
        (branches, "waits for the device"),
        (reads_metadata, "metadata"),
        (calls_split_op, "split op test::wave"),
    ],
)
def test_first_call_finds_what_cannot_be_captured(either, body, cause):
    behaviour.body = body
    fast = either.compile(model)

    def call():
        for scale in range(5):
            with graphsplit.metadata(scale=scale):
                either.check(model, fast=fast, calls=1, replays=False)

    with warned(cause) as caught, counting() as grown:
        call()
    assert (len(caught), grown.recordings, grown.fallbacks) == (1, 0, 3)
    assert line_of(body, "return") in caught[0]


def test_constant_made_on_the_first_call_is_fine(either):
    constants = []

    def lazy(x):
        if not constants:
            constants.append(torch.tensor([float(x.abs().max() >= 0)], device=x.device))
        return x + constants[0]

    behaviour.body = lazy
    either.check(model, calls=5)


def test_inner_compile_fires_before_the_capture(machine):
    behaviour.body = torch.compile(lambda x: x.cos() + 1)
    machine.check(model)


def raises(x):
    raise ValueError("not now")


@pytest.mark.parametrize("body", [reads_item, reads_metadata])
def test_failed_capture_names_the_line_and_the_next_one_works(either, body):
    def counted(x, count):
        count.add_(1)
        return model(wave(x) + torch.rand_like(x) * 0)

    fast, count = either.compile(counted), torch.zeros(1, device=either.device)
    behaviour.body = torch.cos
    fast(either.randn(4, 6), count)
    behaviour.body = body
    with graphsplit.metadata(scale=2), pytest.raises(graphsplit.CaptureError) as error:
        fast(either.randn(4, 6), count)
    assert line_of(body, "return") in str(error.value)
    assert "state may be partly updated" in str(error.value)
    assert count.item() == 2
    assert gc.isenabled()
    behaviour.body = torch.cos
    either.check(counted, state=[count], fast=fast)


def test_capture_that_keeps_failing_is_given_up(machine):
    def fails_in_capture(x):
        scope = hazards.current_scope()
        return raises(x) if scope and scope.capturing else x.cos()

    behaviour.body = fails_in_capture
    fast = machine.compile(model)
    for _ in range(2):
        fast(machine.randn(4, 6))
        with pytest.raises(ValueError, match="not now"):
            fast(machine.randn(4, 6))
    with warned("not now"):
        assert machine.check(model, fast=fast, replays=False).fallbacks == 4


@pytest.mark.parametrize("enabled", [True, False])
def test_garbage_collector_is_off_while_capturing_then_restored(machine, enabled):
    behaviour.states = states = []
    behaviour.body = lambda x: behaviour.states.append(gc.isenabled()) or x + 1
    fast = machine.compile(model)
    fast(machine.randn(4, 6))
    (gc.enable if enabled else gc.disable)()
    try:
        fast(machine.randn(4, 6))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
    assert states[1:] == [False]
