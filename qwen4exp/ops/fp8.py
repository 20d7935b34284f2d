"""8-bit floats, in the e4m3 format: casts to them, and matrices with a scale for each block."""

import torch
from torch import Tensor

from graphsplit_passes.kernels.launch import device_function, is_compiled, tl

FP8 = torch.float8_e4m3fn
BLOCK = 128
"""The number of rows, and of columns, that share a scale."""


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast to `dtype`. FP8 saturates, as in the kernels, where torch's own cast would give NaN."""
    largest = torch.finfo(FP8).max
    return (x.clamp(-largest, largest) if dtype == FP8 else x).to(dtype)


def blocks(size: int) -> int:
    return -(-size // BLOCK)


def dequantized(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply a [..., rows, cols] weight by its block scales. The last blocks may be short.

    `scales` is [..., blocks(rows), blocks(cols)].
    """
    rows, cols = weight.shape[-2:]
    factors = scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return (weight.float() * factors[..., :rows, :cols]).to(dtype)


@device_function
def dequantized_pairs(
    pairs: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Take int16s that each hold two FP8 weights, and return the even and the odd ones, scaled.

    Bfloat16 works on two at a time, with the scales rounded to it, as the official ones are.
    """
    if is_compiled() and tl.bfloat16 == DTYPE:
        even, odd = tl.inline_asm_elementwise(
            """{
                .reg .b16 low, high, h<4>; .reg .b32 left, right; .reg .f32 f<4>;
                mov.b32 {low, high}, $2;
                cvt.rn.f16x2.e4m3x2 left, low;
                cvt.rn.f16x2.e4m3x2 right, high;
                mov.b32 {h0, h1}, left;
                mov.b32 {h2, h3}, right;
                cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; cvt.f32.f16 f2, h2; cvt.f32.f16 f3, h3;
                cvt.rn.bf16x2.f32 $0, f2, f0;
                cvt.rn.bf16x2.f32 $1, f3, f1;
            }""",
            "=r,=r,r", [pairs], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2,
        )  # fmt: skip
        return even * scales.to(DTYPE), odd * scales.to(DTYPE)
    else:
        even = pairs.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
        odd = (pairs >> 8).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
        return (even * scales).to(DTYPE), (odd * scales).to(DTYPE)
