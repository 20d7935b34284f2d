"""A Llama-style decoder on a flat batch of tokens, with one opaque attention op per layer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import graphsplit

HEAD_WIDTH = 64


def attend(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, layer: int) -> Tensor:
    """[tokens, heads, width] thrice -> [tokens, heads, width]. Several tokens start a sequence."""
    start = graphsplit.current_metadata().start
    end = start + q.shape[0]
    keys, values = cache[layer, :, :, :end]
    keys[0, start:] = k
    values[0, start:] = v
    out = F.scaled_dot_product_attention(
        q[None].transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), is_causal=start == 0
    )
    return out[0].transpose(0, 1).contiguous()


attention = graphsplit.split_op("bench::attention", mutates_args=("cache",))(attend)
# The same op with no tag to keep it out of stock CUDA graphs.
untagged_attention = torch.library.custom_op("bench::untagged", attend, mutates_args=("cache",))
for op in (attention, untagged_attention):
    op.register_fake(lambda q, k, v, cache, layer: q.new_empty(q.shape))


class Norm(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Layer(nn.Module):
    def __init__(self, hidden: int, index: int) -> None:
        super().__init__()
        self.index, wide = index, hidden * 11 // 4
        self.attention: Callable[..., Tensor] = attention
        self.attention_norm, self.mlp_norm = Norm(hidden), Norm(hidden)
        self.q, self.k, self.v, self.out = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(hidden, wide, bias=False) for _ in range(2))
        self.down = nn.Linear(wide, hidden, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cache: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (p(normed).unflatten(-1, (-1, HEAD_WIDTH)) for p in (self.q, self.k, self.v))
        mixed = self.attention(rotate(q, cos, sin), rotate(k, cos, sin), v, cache, self.index)
        x = x + self.out(mixed.flatten(1))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    cache: Tensor

    def __init__(
        self, layers: int = 32, hidden: int = 1024, vocabulary: int = 32000, context: int = 2048
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, hidden)
        self.layers = nn.ModuleList(Layer(hidden, index) for index in range(layers))
        self.norm, self.head = Norm(hidden), nn.Linear(hidden, vocabulary, bias=False)
        shape = (layers, 2, 1, context, hidden // HEAD_WIDTH, HEAD_WIDTH)
        self.register_buffer("cache", torch.randn(shape))

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """[tokens] twice -> [tokens, vocabulary]."""
        x = self.embed(ids)
        rates = 10000 ** (torch.arange(0, HEAD_WIDTH, 2, device=ids.device) / -HEAD_WIDTH)
        angles = (positions[:, None, None] * rates).repeat(1, 1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, self.cache)
        return self.head(self.norm(x))
