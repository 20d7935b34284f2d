"""Attention by torch's kernels, picked by name."""

import pytest
import torch
import torch.nn.functional as F

from graphsplit import _torch


def heads(device, dtype, *counts):
    return [torch.randn(3, 21, n, 16, device=device).to(dtype).transpose(1, 2) for n in counts]


def assert_close(got, *args, **kwargs):
    wanted = F.scaled_dot_product_attention(*(x.float() for x in args), **kwargs)
    tolerance = 2e-2 if got.dtype == torch.bfloat16 else 1e-4
    torch.testing.assert_close(got.float(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["causal", "mask", "bias"])
def test_attention_without_cudnn(device, dtype, kind):
    bias = torch.randn(3, 1, 21, 21, device=device).to(dtype)
    given = {"is_causal": True, "enable_gqa": True}
    if kind != "causal":
        given = {"attn_mask": bias if kind == "bias" else bias > 0}
    inputs = heads(device, dtype, 4, *[2 if kind == "causal" else 4] * 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = _torch.attention_without_cudnn(*inputs, scale=0.3, **given)
    assert not any("cudnn" in event.name for event in profile.events())
    if kind == "bias":
        given = {"attn_mask": bias.float()}
    assert_close(got, *inputs, scale=0.3, **given)


@pytest.mark.parametrize("window", [None, 4])
def test_left_padded_attention(gpu, window):
    inputs = heads("cuda", torch.bfloat16, 4, 2, 2)
    starts, keys = [0, 0, 21, 26, 42, 62, 63], [0, 21, 0, 16, 0, 1]
    bounds = [torch.tensor(each, dtype=torch.int32, device="cuda") for each in (starts, keys)]
    got = _torch.left_padded_attention(*(x.transpose(1, 2) for x in inputs), bounds, 0.3, window)
    places = torch.arange(21, device="cuda")
    behind = places[:, None] - places
    mask = (places >= 21 - bounds[1][1::2, None, None, None]) & (behind >= 0)
    mask &= behind < (window or 21)
    assert_close(got.transpose(1, 2), *inputs, attn_mask=mask, scale=0.3, enable_gqa=True)


def test_attention_bias(device):
    mask = torch.tensor([[True, False, True]] * 2, device=device)
    bias = _torch.attention_bias(mask, torch.bfloat16)
    assert (bias.dtype, bias.stride(0) % 8) == (torch.bfloat16, 0)
    assert torch.equal(bias.exp().bool(), mask)
