"""Compile the kernels for sm_90 with no GPU, and print the shared memory that each needs."""

import torch

from graphsplit.transformers.kernels.causal_conv1d import causal_conv1d
from graphsplit.transformers.kernels.decode_attention import decode_attention
from graphsplit.transformers.kernels.expert_linear import expert_linear
from tests.adapter.test_kernels import attention_inputs
from tests.qwen4exp.kernels.dry_run import compile_only

if __name__ == "__main__":
    compile_only(lambda kernel: print(kernel.name, kernel.metadata.shared))
    half, single = torch.empty(0, dtype=torch.bfloat16), torch.empty(0)
    for like, width in [(half, 64), (half, 256), (single, 128)]:
        query, new, keys, values, span = attention_inputs(like, 1, 2, 4, [width] * 2, 29)
        decode_attention(query, new, keys.contiguous(), values.contiguous(), span, 0.1)
    extras = {"softcap": 5.0, "sinks": query[0, :, 0], "bias": query[0]}
    decode_attention(query, None, keys, values, span, 0.1, 9, **extras)
    causal_conv1d(half.new_empty(1, 50, 512), half.new_empty(512, 4), half.new_empty(512), 47, True)
    for like, tokens in [(half, 1), (half, 9), (half, 90), (half, 200), (half, 900), (single, 9)]:
        choices = torch.zeros(tokens, 2, dtype=torch.long)
        expert_linear(like.new_empty(tokens, 2, 512), like.new_empty(8, 256, 512), choices)
