"""What only a real GPU can show of breakable graphs: streams, raw kernels, CUDA's own failures."""

import pytest
import torch

import graphsplit
from tests.support import Machine, Net, line_of, warned, wave


@pytest.fixture
def cuda(gpu):
    return Machine("cuda", "eager", "breakable")


def slow_cos(x):
    torch.cuda._sleep(2_000_000)  # A missing join would let the reader get there first.
    return x.cos()


def joined_after_the_break(x, side):
    main, y = torch.cuda.current_stream(), x * 2
    side.wait_stream(main)
    with torch.cuda.stream(side):
        z = slow_cos(y)
    w = wave(x)
    main.wait_stream(side)
    return w + z


def goes_on_after_the_break(x, side):
    y = x * 2
    side.wait_stream(torch.cuda.current_stream())
    w = wave(x)
    with torch.cuda.stream(side):
        z = slow_cos(y)
    torch.cuda.current_stream().wait_stream(side)
    return w + z


def event_across_the_break(x, side):
    y = x * 2
    side.wait_event(torch.cuda.current_stream().record_event())
    with torch.cuda.stream(side):
        z = slow_cos(y)
        done = side.record_event()
    w = wave(wave(x) + 1)
    done.wait()
    return w + z


def break_on_the_side_stream(x, side):
    y = x * 2
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        z = slow_cos(wave(slow_cos(y)))
    w = x + 1
    torch.cuda.current_stream().wait_stream(side)
    return w + z


def stream_as_a_block(x, side):
    y = x * 2
    side.wait_stream(torch.cuda.current_stream())
    with side:
        z = slow_cos(y)
    w = wave(x)
    torch.cuda.current_stream().wait_stream(side)
    return w + z


@pytest.mark.parametrize(
    "model",
    [
        joined_after_the_break,
        goes_on_after_the_break,
        event_across_the_break,
        break_on_the_side_stream,
        stream_as_a_block,
    ],
)
def test_side_streams(cuda, model):
    side, before = torch.cuda.Stream(), torch.cuda.current_stream()
    cuda.check(lambda x: model(x, side), calls=6)
    assert torch.cuda.current_stream() == before


def test_raw_kernel_that_writes_to_an_input(cuda):
    from tests.kernels import double_into

    def model(x, state):
        double_into(x, state)
        return wave(state) + 1

    cuda.check(model, state=[cuda.randn(4, 6)], calls=6)
    cuda.check(model, lambda: [cuda.randn(4, 6), cuda.randn(4, 6)], calls=6)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, host: wave(x) * host,
        lambda x, host: wave(x) * host.item(),
        lambda x, host: wave(x) + torch.rand(()) * 0,
        lambda x, host: wave(x)[[0, 2]],
        lambda x, host: wave(x).to("cpu"),
    ],
    ids=["operand", "item", "random", "list index", "to"],
)
def test_host_tensors_are_not_frozen(cuda, model):
    with warned("not capturing") as caught:
        cuda.check(model, lambda: [cuda.randn(4, 6), torch.randn(())], replays=False)
    assert line_of(model, "lambda") in caught[0]


def test_process_survives_a_capture_that_cuda_gives_up_on(cuda):
    def model(x):
        y = wave(x) * torch.rand_like(x).ceil()
        torch._C._cuda_synchronize()  # Nothing sees this coming.
        return wave(y) + 1

    other = Net().cuda()
    other_fast, fast = cuda.compile(other), cuda.compile(model)
    cuda.check(other, fast=other_fast)
    for _ in range(2):
        fast(cuda.randn(4, 6))
        with pytest.raises(graphsplit.CaptureError) as error:
            fast(cuda.randn(4, 6))
        assert line_of(model, "_cuda_synchronize") in str(error.value)
    with warned("not capturing"):
        cuda.check(model, fast=fast, replays=False)
    torch.cuda.empty_cache()
    cuda.check(other, fast=other_fast)
    assert cuda.check(other, lambda: [cuda.randn(9, 6)], fast=other_fast).recordings == 1
