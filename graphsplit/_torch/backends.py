"""Read the global settings by which torch chooses kernels, and call attention kernels by name.

cuDNN's attention plans anew for each length, at about 40 ms a plan. torch's switch for that backend
applies to the whole process, so the attention functions here avoid it by naming a kernel.
"""

import functools
import math
import warnings
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

_ALIGNMENT = 16


def enabled_attention_backends() -> list[str]:
    names = torch.nn.attention._backend_names
    enabled = [getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in names]
    return list(_attention_backends(*enabled, *torch._C._get_sdp_priority_order()))


@functools.cache
def _attention_backends(*state: int) -> list[str]:
    """Return the enabled backends by priority. `state`, which is quick to read, is the key."""
    backends = torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)
    return [backend.name for backend in backends]


def settle_attention_order() -> None:
    """Trigger the reordering of backends that torch does at a process's first GPU attention."""
    if torch.cuda.is_initialized():
        empty = torch.empty(0, 1, 1, 8, device="cuda")
        with suppress(RuntimeError), warnings.catch_warnings():  # No backend may take it.
            warnings.simplefilter("ignore")
            torch._fused_sdp_choice(empty, empty, empty)


def attention_choices() -> tuple[bool, ...]:
    """Return which attention backends are enabled, bypassing the slower public getters."""
    c = torch._C
    return (
        c._get_flash_sdp_enabled(),
        c._get_mem_efficient_sdp_enabled(),
        c._get_cudnn_sdp_enabled(),
        c._get_math_sdp_enabled(),
    )


def precision_choices() -> tuple[Any, ...]:
    """Return the default dtype and the flags for determinism, cuDNN, TF32 and reductions."""
    c = torch._C
    return (
        torch.get_default_dtype(),
        c._get_deterministic_algorithms(),
        c._get_cudnn_enabled(),
        c._get_cudnn_benchmark(),
        c._get_cudnn_deterministic(),
        c._get_fp32_precision_getter("cuda", "matmul"),
        c._get_fp32_precision_getter("cuda", "conv"),
        c._get_cublas_allow_fp16_accumulation(),
        c._get_cublas_allow_fp16_reduced_precision_reduction(),
        c._get_cublas_allow_bf16_reduced_precision_reduction(),
    )


def attention_without_cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, by flash or efficient attention where possible."""
    aten = torch.ops.aten
    # torch pads other head sizes, and casts under autocast, before it calls a kernel.
    if query.is_cuda and not query.shape[-1] % 8 and not torch.is_autocast_enabled("cuda"):
        given = cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        if cuda.can_use_flash_attention(given):
            flash = aten._scaled_dot_product_flash_attention.default
            return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
        if cuda.can_use_efficient_attention(given):
            bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[-2])
            efficient = aten._scaled_dot_product_efficient_attention.default
            return efficient(query, key, value, bias, False, dropout_p, is_causal, scale=scale)[0]
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def left_padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: tuple[Tensor, Tensor],
    scale: float,
    window: int | None,
) -> Tensor:
    """Run causal flash attention on [batch, length, heads, width], with no mask or KV repeat.

    Each row is two sequences: its padding, which attends to nothing and gets zeros, and its tokens.
    `bounds` holds their start offsets in the flat batch (followed by its end) and their key counts.
    """
    (starts, keys), length = bounds, query.shape[1]
    flat = (x.flatten(0, 1) for x in (query, key, value))
    result = torch.ops.aten._flash_attention_forward.default(
        *(*flat, starts, starts, length, length, 0.0, True, False),
        scale=scale,
        window_size_left=window and window - 1,
        window_size_right=window and 0,
        seqused_k=keys,
    )[0]
    return result.view(query.shape)


def attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask as the efficient kernel takes it: an additive bias with aligned rows."""
    *rows, keys = mask.shape
    bias = mask.new_zeros(*rows, keys + -keys % _ALIGNMENT, dtype=dtype)[..., :keys]
    return bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Return the mask's bias for each query. A result of `attention_bias` is not copied again."""
    if mask.shape[-1] != keys:
        mask = mask.expand(*mask.shape[:-1], keys)
    *strides, last = mask.stride()
    is_aligned = last == 1 and not math.gcd(mask.storage_offset(), *strides) % _ALIGNMENT
    if mask.dtype != query.dtype or not is_aligned:
        mask = attention_bias(mask, query.dtype)
    return mask.expand(*query.shape[:-1], keys)
