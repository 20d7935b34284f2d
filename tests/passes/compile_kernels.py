"""Compile the passes' kernels for sm_90 with no GPU, and print what each needs."""

import torch

from graphsplit.transformers.kernels.decode_attention import decode_attention
from graphsplit_passes.decode.launches import Norm
from graphsplit_passes.decode.projection import project_triton
from graphsplit_passes.kernels import launch
from tests.adapter.test_kernels import attention_inputs
from tests.passes.test_kernels import FIRST, RESIDUAL, SECOND, SWIGLU, prologue_for
from tests.qwen4exp.kernels.dry_run import compile_only


def report(kernel):
    # The second is what compute capability 8.6 and 8.9 allow.
    limit = 1024 * (227 if launch._has_hopper_shared_memory(torch.device("meta")) else 99)
    print(kernel.name, kernel.metadata.shared <= limit, "griddepcontrol.wait" in kernel.asm["ptx"])


if __name__ == "__main__":
    compile_only(report)
    for dtype, tokens in [
        (torch.bfloat16, 9),
        (torch.bfloat16, 1),
        (torch.float16, 3),
        (torch.float32, 9),
    ]:
        new = torch.empty(0, dtype=dtype, device="meta").new_empty
        x, square, wide, gain = new(tokens, 4096), new(4096, 4096), new(14336, 4096), new(4096)
        rms, layer = Norm(gain, None, 1.0, 1e-6, False), Norm(gain, gain, 0.0, 1e-5, True)
        gelu = "mul", ("tanh", FIRST), ("maximum", ("erf", FIRST), ("number", 0.5))
        project_triton(x, [square, wide], [], [FIRST, SECOND], None, rms)
        project_triton(x, [wide, wide], [], [SWIGLU], None, rms)
        project_triton(x, [square.T], [], [gelu], None, layer)
        project_triton(x, [square], [gain, x], [RESIDUAL])
        choices, experts = new(tokens, 8, dtype=torch.long), new(128, 768, 4096)
        project_triton(x, [experts, experts], [], [SWIGLU], choices, rms)
        launch._has_hopper_shared_memory = lambda device: False
    half = torch.empty(0, dtype=torch.bfloat16)
    for name in ("rope", "interleaved, with half of the columns"):
        query, new, keys, values, span = attention_inputs(half, 1, 2, 4, [12] * 2, 29)
        prologue = prologue_for(half, name, 1)
        prologue.triton(query, new[0])
        decode_attention(query, new, keys, values, span, 0.1, prologue=prologue)
