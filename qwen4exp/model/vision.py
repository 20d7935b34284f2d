"""The vision tower, which turns the patches of images into embeddings for the text model.

An *image* here is also one pair of a video's frames. A token is a block of 2 x 2 patches, and all
tensors are [tokens, patches, ...]. So a call can hold several images, and be padded by its tokens.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwen4exp.model.modules import Weight, constant
from qwen4exp.ops.vision_attention import vision_attention
from qwen4exp.vision_config import CHANNELS, VisionConfig


class VisionTower(nn.Module):
    """A vision transformer, and a merger of each token's patches.

    For the patch at row r and column c of its image:

        x = patch_embed @ pixels + pos_embed(r, c)      a grid of embeddings, sampled bilinearly
        angles = concat(r * f, c * f)                   f[j] = theta^(-j / count), for RoPE
        x = block(x)                                    for each `VisionBlock`
        embedding = merger(x)                           [tokens, the text model's hidden]
    """

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config, size = config, config.patch_size
        kernel = config.temporal_patch_size, size, size
        projection = nn.Conv3d(CHANNELS, config.hidden_size, kernel, kernel, device="meta")
        self.patch_embed = nn.ModuleDict({"proj": projection})
        self.pos_embed = Weight(config.num_position_embeddings, config.hidden_size)
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.depth))
        self.merger = PatchMerger(config)

        self.side = math.isqrt(config.num_position_embeddings)
        count, merge = config.head_dim // 4, config.spatial_merge_size
        frequencies = 1 / config.rope_theta ** (constant(range(count)).float() / count)
        self.frequencies = nn.Buffer(frequencies, persistent=False)
        offsets = torch.cartesian_prod(constant(range(merge)), constant(range(merge)))
        self.offsets = nn.Buffer(offsets, persistent=False)

    def forward(self, pixels: Tensor, places: Tensor) -> Tensor:
        """`pixels` is [tokens, patches, values], and `places` comes from `places_of`."""
        bounds, merge = places[:, 4:], self.config.spatial_merge_size
        # These are in patches, with a row and a column in the last dim.
        coordinates = places[:, None, :2] * merge + self.offsets
        last = places[:, None, 2:4] * merge - 1
        angles = (coordinates[..., None] * self.frequencies).flatten(2)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 2)

        projection: Any = self.patch_embed["proj"]
        x = F.linear(pixels, projection.weight.flatten(1), projection.bias)
        x = (x + self._positions(coordinates * (self.side - 1) / last.clamp(min=1))).to(x.dtype)
        for block in self.blocks:
            x = block(x, cos_sin, bounds)
        return self.merger(x)

    def _positions(self, points: Tensor) -> Tensor:
        """Sample the grid of position embeddings at these rows and columns, in float32."""
        before = points.long()
        after, fraction = (before + 1).clamp(max=self.side - 1), points - before

        def along(rows: Tensor) -> Tensor:
            left, right = (
                F.embedding(rows * self.side + each[..., 1], self.pos_embed.weight).float()
                for each in (before, after)
            )
            return left.lerp(right, fraction[..., 1:])

        return along(before[..., 0]).lerp(along(after[..., 0]), fraction[..., :1])


def places_of(grids: Iterable[tuple[int, int]]) -> Tensor:
    """Lay images of these heights and widths, in tokens, end to end. Return int32 [tokens, 6].

    A token has its row and column, its image's height and width, and that image's bounds.
    """
    images, first = [], 0
    for height, width in grids:
        indices = torch.arange(count := height * width, device="cpu")[:, None]
        shared = constant([height, width, first, first + count]).expand(count, -1)
        images.append(torch.cat([indices // width, indices % width, shared], 1))
        first += count
    return torch.cat(images).int()


class VisionBlock(nn.Module):
    """A pre-norm transformer block. Attention stays within an image, and is not causal.

    q, k, v = qkv @ norm1(x)
    x += proj @ attention(rope(q), rope(k), v)
    x += linear_fc2 @ gelu_tanh(linear_fc1 @ norm2(x))
    """

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        hidden, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_heads
        self.norm1, self.norm2 = _norm(hidden), _norm(hidden)
        self.attn = nn.ModuleDict(
            {"qkv": _linear(hidden, 3 * hidden), "proj": _linear(hidden, hidden)}
        )
        self.mlp = nn.ModuleDict(
            {"linear_fc1": _linear(hidden, inner), "linear_fc2": _linear(inner, hidden)}
        )

    def forward(self, x: Tensor, cos_sin: Tensor, bounds: Tensor) -> Tensor:
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        x = x + self.attn["proj"](vision_attention(qkv, cos_sin, bounds).flatten(2))
        inner = F.gelu(self.mlp["linear_fc1"](self.norm2(x)), approximate="tanh")
        return x + self.mlp["linear_fc2"](inner)


class PatchMerger(nn.Module):
    """Computes linear_fc2 @ gelu(linear_fc1 @ flatten(norm(x))), with the exact GELU."""

    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width = config.spatial_merge_size**2 * config.hidden_size
        self.norm = _norm(config.hidden_size)
        self.linear_fc1 = _linear(width, width)
        self.linear_fc2 = _linear(width, config.out_hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_fc2(F.gelu(self.linear_fc1(self.norm(x).flatten(1))))


def _linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, device="meta")


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-6, device="meta")
