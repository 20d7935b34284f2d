"""What only a real GPU can show: allocator reuse, streams, and CUDA's own failures."""

import gc

import pytest
import torch
from torch import Tensor

import graphsplit
from graphsplit import _torch
from tests.support import Machine, counting, like_input, line_of, warned, wave


@torch.library.custom_op("gpu_tests::synchronizing", mutates_args=())
def synchronizing(x: Tensor) -> Tensor:
    torch._C._cuda_synchronize()  # Nothing sees this coming.
    return x + 1


synchronizing.register_fake(like_input)


def deep(x):
    for _ in range(12):
        x = wave(x * 2).cos() + x
    return x


def pool_bytes():
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if tuple(s["segment_pool_id"]) != (0, 0))


def settled_pool_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return pool_bytes()


def test_layers_and_smaller_sizes_reuse_the_pool_and_it_is_given_back(gpu):
    gpu.check(lambda x: wave(x + 1))  # Makes the workspaces, which stay.
    torch.compiler.reset()
    before, fast = settled_pool_bytes(), gpu.compile(deep, dynamic=True)
    gpu.check(deep, lambda: [gpu.randn(4096, 1024)], fast=fast)
    largest = settled_pool_bytes() - before
    # Without reuse, each of the 12 layers would keep at least three tensors of this size.
    assert 0 < largest < 10 * 4096 * 1024 * 4
    for rows in (3000, 2000, 1000):
        gpu.check(deep, lambda rows=rows: [gpu.randn(rows, 1024)], fast=fast)
    assert settled_pool_bytes() - before == largest
    del fast
    torch.compiler.reset()
    assert settled_pool_bytes() == before


def test_calls_from_different_streams(gpu):
    fast, streams = gpu.compile(deep), [torch.cuda.Stream() for _ in range(2)]
    inputs = [gpu.randn(1024, 1024) for _ in range(8)]
    torch.cuda.synchronize()
    outputs = []
    for index, x in enumerate(inputs):
        with torch.cuda.stream(streams[index % 2]):
            outputs.append(fast(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(outputs, [deep(x) for x in inputs])


def test_side_stream_in_the_model(gpu):
    side = torch.cuda.Stream()

    def model(x):
        y = x * 2
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            z = y.cos()
        w = wave(x)
        torch.cuda.current_stream().wait_stream(side)
        return w + z

    with warned("stream"):
        gpu.check(model, replays=False)


def test_process_survives_a_capture_that_cuda_gives_up_on(gpu):
    def bad(x):
        return wave(synchronizing(x * torch.rand_like(x)))

    good = gpu.compile(deep)
    gpu.check(deep, fast=good)
    fast = gpu.compile(bad)
    fast(gpu.randn(4, 6))
    with pytest.raises(graphsplit.CaptureError) as error:
        fast(gpu.randn(4, 6))
    assert line_of(synchronizing._init_fn, "_cuda_synchronize") in str(error.value)
    torch.cuda.empty_cache()
    gpu.check(deep, fast=good)
    assert gpu.check(deep, lambda: [gpu.randn(9, 6)], fast=good).recordings == 1


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
@pytest.mark.filterwarnings("ignore:not capturing .* ops, which run between graphs")
def test_cpu_tensors_are_not_frozen(gpu, compiler):
    def model(x, scale, offsets):
        y = wave(x * 2) * scale
        return (y + offsets.cos().to(x.device)).exp() + torch.tensor(
            [2.0], device=x.device
        ), y.cpu()

    Machine("cuda", compiler).check(
        model, lambda: [gpu.randn(4, 6), torch.randn(()), torch.randn(6)]
    )


def test_call_inside_the_users_own_capture(gpu):
    def model(x):
        return x.cos() * 2

    fast, x, graph = gpu.compile(model), gpu.randn(4, 6), torch.cuda.CUDAGraph()
    gpu.check(model, fast=fast)
    with warned("another graph"), torch.cuda.graph(graph):
        result = fast(x)
    x.add_(1)
    graph.replay()
    torch.testing.assert_close(result, model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_graphs_survive_torch_freeing_its_blas_workspaces(gpu, dtype):
    layer = torch.nn.Linear(8192, 64, device="cuda", dtype=dtype)

    def model(x):
        return wave(layer(x)) @ layer.weight

    def make_args():
        return [gpu.randn(4, 8192, dtype=dtype)]

    fast = gpu.compile(model)
    gpu.check(model, make_args, fast=fast)
    torch._C._cuda_clearCublasWorkspaces()  # Stock reduce-overhead does this.
    torch.cuda.empty_cache()
    canaries = [torch.ones(2**23, device="cuda") for _ in range(4)]
    gpu.check(model, make_args, fast=fast)
    assert all(canary.eq(1).all() for canary in canaries)


def test_triton_kernels_in_pieces(gpu):
    import triton
    import triton.language as tl

    @triton.jit
    def add_into(source, target, SIZE: tl.constexpr):
        offsets = tl.arange(0, SIZE)
        tl.store(target + offsets, tl.load(target + offsets) + tl.load(source + offsets))

    def model(x, state):
        for _ in range(4):
            add_into[(1,)](x, state, SIZE=32)
            x = wave(state * 2)
        return x

    with counting() as grown:
        Machine("cuda", "inductor").check(model, lambda: [gpu.randn(32)], state=[gpu.randn(32)])
    assert (grown.compiles, grown.recordings) == (1, 1)


def test_a_side_streams_blas_workspace_outlives_torchs_own(gpu):
    layer = torch.nn.Linear(8192, 64, dtype=torch.bfloat16, device="cuda")
    side = torch.cuda.Stream()

    def model(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = layer(x)
        torch.cuda.current_stream().wait_stream(side)
        return wave(y)

    fast, x = graphsplit.wrap(model, "breakable"), gpu.randn(16, 8192, dtype=torch.bfloat16)
    wanted = model(x)
    [fast(x) for _ in range(3)]
    _torch.free_blas_workspaces()  # As "reduce-overhead" does.
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        canaries = [torch.ones(2**23, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    with counting() as grown:
        torch.testing.assert_close(fast(x), wanted)
    assert grown.replays == 1
    assert all(canary.eq(1).all() for canary in canaries)


@pytest.mark.parametrize("mode", ["breakable", "compiled"])
@pytest.mark.parametrize("sizes", [None, [64]])
def test_a_tapes_tensors_on_the_host_stay_valid(gpu, mode, sizes):
    def to_host(x):
        return x.cpu()

    def model(x):
        # Compiled mode would make the constant between graphs, and warn.
        constants = [torch.full((64, 6), 3.0, device="cpu")] if mode == "breakable" else []
        return to_host(x * 2), *constants

    fast = graphsplit.wrap(model, mode, split_ops=[to_host], capture_sizes=sizes)
    canaries = []
    with counting() as grown:
        for _ in range(6):
            torch.testing.assert_close(fast(x := gpu.randn(5, 6)), model(x))
            canaries += [torch.ones(64, 6) for _ in range(32)]
    assert grown.replays
    assert all(canary.eq(1).all() for canary in canaries)


def test_a_body_that_writes_to_a_constant_on_the_host(gpu):
    def count(x, totals):
        totals += len(x)
        return x + 1

    def model(x):
        return count(x * 2, totals := torch.zeros(2, device="cpu")), totals

    with warned("made on the CPU"):
        Machine("cuda", "eager", "breakable").check(model, split_ops=[count], replays=False)


def test_the_allocators_cache_is_emptied_for_a_capture_that_needs_its_memory(gpu, monkeypatch):
    def model(x):
        return wave(x.expand(2**17, 512).contiguous().sin().sum(0))

    fast, x = graphsplit.wrap(model, "breakable"), gpu.randn(1, 512)
    torch.cuda.empty_cache()
    fast(x)
    cached = torch.cuda.memory_reserved()
    # Other tests share the card, so it only claims to be full.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**36))
    torch.testing.assert_close(fast(x), fast(x))
    assert torch.cuda.memory_reserved() < cached + 2**28
