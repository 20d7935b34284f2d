"""What each rank would hold, worked out on the meta device."""

from typing import NamedTuple

from qwen4exp import weights
from qwen4exp.config import Config, Shard
from qwen4exp.model import Qwen4Exp
from qwen4exp.parallel.shards import config_of
from qwen4exp.settings import Settings


class Footprint(NamedTuple):
    experts: int
    """Of each layer. The rest are bytes."""
    weights: int
    table: int
    """PLE's, which is not among the `weights`, since it can stay on the host."""
    request: int
    token: int


def footprint(whole: Config, shard: Shard, settings: Settings) -> Footprint:
    config = config_of(whole, shard)
    model, layout = Qwen4Exp(config, settings.draft_tokens > 0), settings.layout(config)
    held = weights.as_allocated(model, settings.dtype) | dict(model.named_buffers())
    table = sum(tensor.nbytes for name, tensor in held.items() if name.endswith(weights.TABLE))
    return Footprint(
        len(model.get_parameter("layers.0.mlp.experts.down_proj")),
        sum(tensor.nbytes for tensor in held.values()) - table,
        table,
        layout.slot_bytes,
        layout.page_bytes // layout.page_tokens,
    )
