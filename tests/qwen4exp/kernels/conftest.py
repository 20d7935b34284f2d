import dataclasses

import numpy
import pytest
import torch

from graphsplit_passes.kernels.launch import IS_INTERPRETED
from qwen4exp.ops.fp8 import FP8, cast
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
def _fp8_in_the_interpreter(monkeypatch):
    """Its own casts neither round, saturate nor keep NaN as a GPU's do."""
    if not IS_INTERPRETED:
        return
    dtypes = {"fp8e4nv": FP8, "fp16": torch.float16, "fp32": torch.float32}

    def convert(data, source, target, _):
        x = torch.from_numpy(numpy.array(data).reshape(-1)).view(dtypes[source.name])
        x = cast(x.float(), dtypes[target.name])
        return (x.view(torch.uint8) if x.dtype == FP8 else x).numpy().reshape(data.shape)

    monkeypatch.setattr("triton.runtime.interpreter._convert_float", convert)


@pytest.fixture(autouse=True)
def _quick_interpreter(monkeypatch):
    """Most of its time goes into work that has no effect.

    It patches Triton's language anew at every inner call, rebuilds its table of dtypes at every
    op, and works out overflow checks that only its debug mode asserts.
    """
    if not IS_INTERPRETED:
        return
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)
    numpy_dtype, dtypes = interpreter._get_np_dtype, {}
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda x: dtypes[x.name] if x.name in dtypes else dtypes.setdefault(x.name, numpy_dtype(x)),
    )

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def call_patching_once(function, *args, **kwargs):
        if function.fn.__module__ in patched:
            return function.rewrite()(*args, **kwargs)
        patched.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_patching_once)
    monkeypatch.setattr(InterpretedFunction, "run", lambda *a, **k: patched.clear() or run(*a, **k))
