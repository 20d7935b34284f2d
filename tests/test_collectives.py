"""torch's own collectives are captured with their pieces."""

import pytest
import torch
import torch.distributed as dist

import graphsplit
from tests.conftest import needs_gpu
from tests.qwen4exp.parallel.support import outputs_of
from tests.support import counting, wave

PROGRAM = """
import sys, torch, torch.distributed as dist
from tests.test_collectives import check
dist.init_process_group(dict(cpu="gloo", cuda="nccl")[sys.argv[1]])
for mode in ("breakable", "compiled"):
    check(mode, sys.argv[1])
dist.destroy_process_group()
"""


def model(x, total):
    y = wave(x) * 2
    dist.all_reduce(y)
    parts = [torch.empty_like(y) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, y + x)
    dist.all_reduce(total)
    return torch.cat(parts).cos()


@torch.no_grad()
def check(mode, device):
    """The tensors are large, so that a replay that did not wait for a collective would show."""
    torch.manual_seed(dist.get_rank())
    fast = graphsplit.wrap(model, mode, simulate=device == "cpu", compiler="eager", cache_dir=False)
    totals = [torch.zeros(3, device=device) for _ in range(2)]
    with counting() as grown:
        for _ in range(6):
            x = torch.randn(5, 50_000, device=device)
            got, wanted = (
                call(x, t.add_(1)) for call, t in zip((fast, model), totals, strict=True)
            )
            torch.testing.assert_close(got, wanted)
            torch.testing.assert_close(*totals)
    assert (grown.recordings, grown.replays, grown.fallbacks) == (1, 4, 0)
    graphsplit.drop_recordings()


@pytest.mark.parametrize(
    ("device", "ranks"),
    [
        ("cpu", 2),
        pytest.param("cuda", 1, marks=needs_gpu),
        pytest.param("cuda", 2, marks=needs_gpu),
    ],
)
def test_capture_and_replay(device, ranks):
    outputs = outputs_of(PROGRAM, ranks, device)
    assert not any("GraphsplitWarning" in output for output in outputs), outputs
