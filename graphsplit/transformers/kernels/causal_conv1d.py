"""A causal depthwise convolution and its activation, on channels-last tensors.

torch's own convolution needs channels first, which costs two transposing copies.
"""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS, _CHANNELS = 16, 256


@triton.jit(do_not_specialize=["length", "history"])  # type: ignore[untyped-decorator]
def _causal_conv1d(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    weight_strides: tl.tuple,
    bias: tl.tensor,
    bias_strides: tl.tuple,
    result: tl.tensor,
    length: tl.tensor,
    history: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, TOKENS)
    row = (tl.program_id(0) // tiles).to(tl.int64)
    tokens = (tl.program_id(0) % tiles * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channels = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
    is_inside = (tokens < length) & (channels < WIDTH)
    x += row * x_strides[0] + channels * x_strides[2]
    total = tl.zeros([TOKENS, CHANNELS], tl.float32)
    if bias is not None:
        total += tl.load(bias + channels * bias_strides[0], channels < WIDTH, 0.0)
    for tap in tl.static_range(TAPS):
        sources = history + tokens - (TAPS - 1 - tap)
        inputs = tl.load(x + sources * x_strides[1], is_inside & (sources >= 0), 0.0)
        taps = weight + channels * weight_strides[0] + tap * weight_strides[1]
        total += inputs.to(tl.float32) * tl.load(taps, channels < WIDTH, 0.0).to(tl.float32)
    if SILU:
        total *= tl.sigmoid(total)
    result += (row * length + tokens) * WIDTH + channels
    tl.store(result, total.to(result.dtype.element_ty), is_inside)


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor | None, length: int, silu: bool
) -> Tensor:
    batch, tokens, width = x.shape
    result = x.new_empty(batch, length, width)
    _causal_conv1d[batch * triton.cdiv(length, _TOKENS), triton.cdiv(width, _CHANNELS)](
        *(x, x.stride(), weight, weight.stride(), bias, None if bias is None else bias.stride()),
        *(result, length, tokens - length),
        WIDTH=width,
        TAPS=weight.shape[1],
        SILU=silu,
        TOKENS=_TOKENS,
        CHANNELS=_CHANNELS,
    )
    return result
