"""The vision tower's dimensions, under the names that config.json's `vision_config` gives them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from qwen4exp.errors import Qwen4ExpError, integer, number, one_of

CHANNELS = 3
MOST_IMAGE_TOKENS = 16_384
"""The most tokens of one image, which is the official processor's limit too."""
# Any other value would need code that the tower does not have.
_SUPPORTED = {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": CHANNELS,
    "deepstack_visual_indexes": [],
}


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """The defaults are what an absent key means to transformers."""

    depth: int = 27
    hidden_size: int = 1152
    intermediate_size: int = 4304
    num_heads: int = 16
    patch_size: int = 16
    temporal_patch_size: int = 2
    spatial_merge_size: int = 2
    num_position_embeddings: int = 2304
    out_hidden_size: int = 3584
    rope_theta: float = 10_000

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def token_shape(self) -> tuple[int, int]:
        """The patches that are merged into one token, and the values of each."""
        return self.spatial_merge_size**2, CHANNELS * self.temporal_patch_size * self.patch_size**2


def parse_vision_config(given: Mapping[str, Any], text_hidden_size: int) -> VisionConfig:
    for name, supported in _SUPPORTED.items():
        one_of(name, given.get(name) or supported, [supported])
    rope = given.get("rope_parameters") or {}
    if not isinstance(rope, Mapping):
        raise Qwen4ExpError(f"rope_parameters must be a JSON object, not {rope!r:.80}.")
    one_of("rope_type", rope.get("rope_type", "axial"), ("axial", "default"))
    config = VisionConfig(
        rope_theta=number("rope_theta", rope.get("rope_theta", VisionConfig.rope_theta), least=1),
        **{
            field.name: integer(field.name, given.get(field.name, field.default))
            for field in fields(VisionConfig)
            if field.type is int
        },
    )
    one_of("out_hidden_size", config.out_hidden_size, [text_hidden_size])
    if config.hidden_size % (4 * config.num_heads):
        raise Qwen4ExpError("hidden_size must be a multiple of four times num_heads.")
    if math.isqrt(config.num_position_embeddings) ** 2 != config.num_position_embeddings:
        raise Qwen4ExpError("num_position_embeddings must be a square.")
    return config
