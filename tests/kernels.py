"""Raw Triton kernels, which no mode of torch's can see into. Import only with a GPU."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, 2 * tl.load(source + offsets, offsets < size), offsets < size)


def double_into(source, target):
    _double[(triton.cdiv(source.numel(), 32),)](source, target, source.numel(), BLOCK=32)


def autotuned_double():
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    kernel = triton.autotune(configs, key=["size"])(_double)

    def double(x):
        out = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    return double
