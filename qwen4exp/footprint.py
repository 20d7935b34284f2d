"""`qwen4exp memory`: what each rank would hold, worked out on the meta device."""

from dataclasses import replace
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from qwen4exp import weights
from qwen4exp.config import Config, Shard
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model import Qwen4Exp
from qwen4exp.parallel.shards import config_of
from qwen4exp.settings import Settings

_RANKS = 1, 2, 4, 8
_UNITS = {"weights, GB": 1e9, "n-gram table, GB": 1e9, "a request, MB": 1e6, "a token, kB": 1e3}


class _Footprint(NamedTuple):
    experts: int
    """Of each layer. The rest are bytes."""
    weights: int
    table: int
    """PLE's, which is not among the `weights`, since it can stay on the host."""
    request: int
    token: int


def footprints(config: Config, settings: Settings) -> list[RenderableType]:
    """A table, and then why each count of ranks that it lacks is refused."""
    table, refusals = Table("ranks", "experts", *_UNITS, title="On each rank"), []
    for ranks in _RANKS:
        try:
            experts, *held = _footprint(config, replace(settings.shard, size=ranks), settings)
        except Qwen4ExpError as error:
            refusals.append(Text(str(error)))
            continue
        cells = (f"{size / unit:.1f}" for size, unit in zip(held, _UNITS.values(), strict=True))
        table.add_row(str(ranks), f"{experts} of {config.num_experts}", *cells)
    return [table, *refusals]


def _footprint(whole: Config, shard: Shard, settings: Settings) -> _Footprint:
    config = config_of(whole, shard)
    model, layout = Qwen4Exp(config, settings.draft_tokens > 0), settings.layout(config)
    held = weights.as_allocated(model, settings.dtype) | dict(model.named_buffers())
    table = sum(tensor.nbytes for name, tensor in held.items() if name.endswith(weights.TABLE))
    return _Footprint(
        len(model.get_parameter("layers.0.mlp.experts.down_proj")),
        sum(tensor.nbytes for tensor in held.values()) - table,
        table,
        layout.slot_bytes,
        layout.page_bytes // layout.page_tokens,
    )
