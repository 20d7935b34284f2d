"""Fuse a gate into your own op. The model stays plain torch, in both modes."""

import torch
from torch import Tensor

import graphsplit


@graphsplit.split_op("example::attention")
def attention(q: Tensor) -> Tensor:
    return (q @ q.T).softmax(-1) @ q


@graphsplit.split_op("example::gated_attention")
def gated_attention(q: Tensor, gate: Tensor) -> Tensor:
    return ((q @ q.T).softmax(-1) @ q).mul_(gate.sigmoid())  # Your kernel goes here.


attention.register_fake(torch.empty_like)
gated_attention.register_fake(lambda q, gate: torch.empty_like(q))
graphsplit.epilogue(attention, fused=gated_attention)(lambda out, gate: out * torch.sigmoid(gate))


@graphsplit.fusible  # Only breakable mode needs this mark.
def model(x: Tensor) -> Tensor:
    return attention(x) * x.cos().sigmoid()


x = torch.randn(16, 64, device="cuda" if torch.cuda.is_available() else "cpu")
graphsplit.testing.assert_epilogue(gated_attention, (x, x.cos()))
for mode in ("compiled", "breakable"):
    fast = graphsplit.wrap(model, mode)
    torch.testing.assert_close(fast(x), model(x))
    print(graphsplit.explain(fast, x))
