import pytest
import torch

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
