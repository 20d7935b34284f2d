import gc
import os
import signal
import uuid

import pytest
import torch

from graphsplit._torch import releases
from graphsplit.declarations import registry, unmatched
from tests.support import Machine

# Workers that each spin on every core make small ops several times slower.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# It declares a split op, which must be among the marks that each test starts with.
import graphsplit_passes  # noqa: F401

# These tests are what makes a release a tested one, so they run the trace cache on a newer one too.
if releases.is_newer_than_tested():
    releases.TESTED_RELEASES.append(torch.__version__)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def _scalar_cpu_kernels():
    """They compile in a third less time. Tests that start a process keep Inductor's default."""
    from torch._inductor import config  # This imports Triton.

    config.cpp.simdlen = 1


@pytest.fixture(autouse=True, scope="session")
def _quick_collections(_scalar_cpu_kernels):
    """Each full collection would go through all of torch and transformers."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()  # Or Triton's bindings would report leaks at exit.


@pytest.fixture(autouse=True, scope="module")
def _still_quick_collections(_quick_collections):
    """Imports and caches go on growing. On a GPU, a frozen cycle could hold device memory."""
    if not torch.cuda.is_available():
        torch.compiler.reset()
        gc.collect()
        gc.freeze()


@pytest.fixture
def ctrl_c():
    """A shell's background jobs ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path_factory):
    """Each test starts with no compiled code, one seed, no gradients, and the marks of imports."""
    for name in ("GRAPHSPLIT_DUMP_DIR", "GRAPHSPLIT_DUMP_TIMINGS"):
        monkeypatch.delenv(name, raising=False)
    # Not made until something is stored.
    cache = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("GRAPHSPLIT_CACHE_DIR", str(cache))
    targets, epilogues = dict(registry.targets), dict(registry.epilogues)
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    registry.targets.clear()
    registry.targets.update(targets)
    registry.epilogues.clear()
    registry.epilogues.update(epilogues)
    registry.unmatched.clear()
    registry.declined.clear()
    registry.fakes.clear()
    unmatched.matched_so_far.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def like(request, device):
    """An empty tensor of each dtype, on each device where Triton's kernels run."""
    if device == "cpu" and (torch.cuda.is_available() or request.param is torch.bfloat16):
        pytest.skip("needs the interpreter, which gets bfloat16 wrong")
    return torch.empty(0, dtype=request.param, device=device)


@pytest.fixture
def machine(device):
    """Simulated graphs on the CPU, and real ones on a GPU. Pieces are not compiled."""
    return Machine(device, "eager")


@pytest.fixture(params=["eager", "inductor"])
def either(request, device):
    """The same, with each compiler."""
    return Machine(device, request.param)


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)])
def gpu(request):
    return Machine(request.param, "eager")


@pytest.fixture
def breakable(device):
    return Machine(device, "eager", "breakable")


@pytest.fixture(params=["breakable", "compiled"])
def wrapped(request, device):
    """Both modes of `wrap` that have graphs. Pieces are not compiled."""
    return Machine(device, "eager", request.param)


@pytest.fixture(params=["breakable", "inductor"])
def shipped(request, device):
    """The same, as users run them."""
    return Machine(device, "inductor", "compiled" if request.param == "inductor" else "breakable")
