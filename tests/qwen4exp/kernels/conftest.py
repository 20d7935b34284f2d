import pytest
import torch

from qwen4exp.ops.launching import IS_INTERPRETED
from tests.qwen4exp.kernels.support import Case
from tests.qwen4exp.support import runs_kernels

# The interpreter gets bfloat16 wrong. Float32 has the small tiles, and 16 bits the shipped ones.
CASES = [
    ("cpu", "odd", torch.float32, "scattered"),
    ("cpu", "odd", torch.float16, "far"),
    ("cuda", "odd", torch.float32, "scattered"),
    ("cuda", "odd", torch.float16, "far"),
    ("cuda", "real", torch.bfloat16, "packed"),
]


@pytest.fixture(
    params=[pytest.param(case, marks=runs_kernels(case[0])) for case in CASES],
    ids=lambda case: "-".join(map(str, case)).replace("torch.", ""),
)
def case(request):
    yield Case(*request.param)
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    """It patches Triton's language anew at every inner call, which takes most of its time."""
    if not IS_INTERPRETED:
        return
    from triton.runtime.interpreter import InterpretedFunction

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def call_patching_once(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_patching_once)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: patched.clear() or run(*a, **k))
