"""Each kernel against its reference: in Triton's interpreter, and on a GPU at real sizes too."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from graphsplit.transformers.kernels import references
from graphsplit.transformers.kernels.causal_conv1d import causal_conv1d
from graphsplit.transformers.kernels.decode_attention import decode_attention
from graphsplit.transformers.kernels.expert_linear import expert_linear

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def on_gpu(request, gpu):
    return torch.empty(0, dtype=request.param, device=gpu.device)


def strided(like, *shape):
    """No stride is that of a contiguous tensor."""
    return torch.randn(*shape, 2, device=like.device).to(like)[..., 0]


def assert_close(got, wanted):
    tolerance = TOLERANCES[got.dtype]
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)


def attention_inputs(like, batch, kv_heads, group, widths, held, first=0):
    """Slots that hold no token are NaN. The first row starts with padding."""
    keys, values = (strided(like, batch, kv_heads, held + 3, width) for width in widths)
    keys[:, :, held - 1 :] = values[:, :, held - 1 :] = torch.nan
    is_real = torch.ones(first + held + 3, batch, dtype=torch.bool, device=like.device).T
    is_real[0, : first + held // 2] = False
    zeros = torch.zeros(batch * kv_heads, dtype=torch.int32, device=like.device)
    span = references.KVSpan(zeros[0] + first + held - 1, zeros[0] + first, is_real, zeros)
    new = tuple(strided(like, batch, kv_heads, width) for width in widths)
    return strided(like, batch, kv_heads * group, widths[0]), new, keys, values, span


def check_attention(query, new, keys, values, span, **settings):
    stored = keys.clone(), values.clone()
    wanted = references.decode_attention(query, new, *stored, span, 0.2, **settings)
    for _ in range(2):  # It must leave its counters ready for the next launch.
        assert_close(decode_attention(query, new, keys, values, span, 0.2, **settings), wanted)
    torch.testing.assert_close((keys, values), stored, rtol=0, atol=0, equal_nan=True)
    assert not span.counters.any()


@pytest.mark.parametrize("held", [1, 7, 300])
def test_attention(like, held):
    check_attention(*attention_inputs(like, 2, 2, 3, (24, 10), held))


def test_attention_with_a_window_a_soft_cap_sinks_and_a_bias(like):
    inputs = attention_inputs(like, 2, 1, 5, (8, 8), 150, first=40)
    extras = {"sinks": strided(like, 5), "bias": strided(like, 5, 153)}
    check_attention(*inputs, window=131, softcap=0.7, **extras)


def test_attention_to_stored_keys_alone_and_to_none(like):
    query, _, keys, values, span = attention_inputs(like, 2, 2, 1, (8, 8), 9)
    span.position.sub_(1)
    span.is_real[0] = False
    check_attention(query, None, keys, values, span)


@pytest.mark.parametrize(
    ("batch", "kv_heads", "group", "width", "held"),
    [(1, 8, 4, 64, 5000), (8, 8, 2, 128, 777), (3, 2, 8, 256, 2049), (70, 4, 1, 80, 130)],
)
def test_attention_at_real_sizes(on_gpu, batch, kv_heads, group, width, held):
    like = on_gpu
    query, new, keys, values, span = attention_inputs(
        like, batch, kv_heads, group, [width] * 2, held
    )
    for _ in range(20):  # A race between the splits would show now and then.
        check_attention(query.normal_(), new, keys.contiguous(), values.contiguous(), span)


def test_the_reference_of_attention_is_torchs():
    query, new, keys, values, span = attention_inputs(torch.empty(0), 2, 2, 3, (8, 6), 9, first=4)
    got = references.decode_attention(query, new, keys, values, span, 0.2, window=7)
    seen = keys[:, :, 2:9], values[:, :, 2:9], span.is_real[:, None, None, 6:13]
    wanted = F.scaled_dot_product_attention(query[:, :, None], *seen, scale=0.2, enable_gqa=True)
    assert_close(got, wanted[:, :, 0])


@pytest.mark.parametrize(("length", "history"), [(2, 0), (37, 0), (18, 4)])
def test_convolution(like, length, history):
    x, weight = strided(like, 3, history + length, 300), strided(like, 300, 4) * 0.3
    for bias, silu in [(None, True), (strided(like, 300), False)]:
        wanted = references.causal_conv1d(
            x.double(), weight.double(), bias if bias is None else bias.double(), length, silu
        )
        assert_close(causal_conv1d(x, weight, bias, length, silu), wanted.to(like))


def check_experts(x, weight, experts):
    choices = torch.randint(experts, x.shape[1::-1], device=x.device).T
    got = expert_linear(x, weight, choices)
    assert_close(got, references.expert_linear(x, weight, choices))
    assert_close(got[0, 0], weight[choices[0, 0]] @ x[0, 0])


@pytest.mark.parametrize(("tokens", "experts"), [(1, 13), (5, 13), (50, 5), (100, 3)])
def test_experts(like, tokens, experts):
    weight = strided(like, experts, 40, 70).mT * 0.1
    check_experts(strided(like, tokens, 1, 40).expand(-1, 3, -1), weight, experts)
    check_experts(strided(like, tokens, 3, 40), weight, 2)  # The other experts get no token.


@pytest.mark.parametrize("tokens", [1, 8, 200, 500, 1500])
def test_experts_at_real_sizes(on_gpu, tokens):
    like = on_gpu
    weight = torch.randn(128, 1024, 2048, device="cuda").to(like) * 0.02
    check_experts(torch.randn(tokens, 8, 2048, device="cuda").to(like), weight, 128)


@pytest.mark.slow
def test_they_compile_for_sm_90_and_fit_smaller_gpus():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.adapter.compile_kernels"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    names, shared_bytes = zip(*map(str.split, lines), strict=True)
    assert set(names) == {"_causal_conv1d", "_decode_attention", "_expert_linear"}
    assert max(map(int, shared_bytes)) <= 99 * 1024  # What compute capability 8.6 and 8.9 allow.
