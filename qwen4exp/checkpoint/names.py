"""Map each tensor name of a checkpoint to a box in one of the model's tensors."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from qwen4exp.checkpoint.weights import SCALE, TABLE
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.modules import MergedLinear
from qwen4exp.parallel.shards import Box, box_in

_OFFICIAL_PREFIX, _TEXT_ONLY_PREFIX = "model.language_model.", "model."
MTP_PREFIX, VISION_PREFIX = "mtp.", "model.visual."
_OTHER_PREFIXES = {"lm_head": "", "mtp": "", "visual": "model."}

Shapes = Mapping[str, tuple[int, ...]]


class TensorLocation(NamedTuple):
    name: str
    box: Box
    is_one_row: bool = False
    """Whether the checkpoint stores it without the first dim."""


def destinations(model: Qwen4Exp, stored: Shapes | None = None) -> dict[str, Tensor]:
    """Return the `locations` as views of the model's tensors."""
    tensors = model.state_dict()
    return {
        name: tensors[own][box][0] if is_one_row else tensors[own][box]
        for name, (own, box, is_one_row) in locations(model, stored).items()
    }


def locations(model: Qwen4Exp, stored: Shapes | None = None) -> dict[str, TensorLocation]:
    """Return each name's location, in the layout of `stored`, or else in the official layout."""
    stored = stored or {}
    is_text_only = any(name.startswith(_TEXT_ONLY_PREFIX + "layers.") for name in stored)
    prefix = _TEXT_ONLY_PREFIX if is_text_only else _OFFICIAL_PREFIX
    # This goes by the names' first word, since the draft layer may have been saved separately.
    with_single_experts = {name.partition(".")[0] for name in stored if ".experts.0." in name}

    found: dict[str, TensorLocation] = {}
    for own, tensor in model.state_dict().items():
        name = _OTHER_PREFIXES.get(own.partition(".")[0], prefix) + own
        if isinstance(module := model.get_submodule(own.rpartition(".")[0]), MergedLinear):
            parts = zip(module.names, _end_to_end(module.widths), strict=True)
            owner = name.rsplit(".", 2)[0]
            found |= {
                f"{owner}.{n}.weight": TensorLocation(own, box_in(tensor, r)) for n, r in parts if n
            }
        elif name.endswith(TABLE) and name not in stored:
            shards = _table_shards(name, tensor, model.config.split_ngram_parts, stored)
            found |= {shard: TensorLocation(own, box) for shard, box in shards}
        elif ".experts." in name and (
            model.config.fp8_experts or name.partition(".")[0] in with_single_experts
        ):
            found |= {
                one: TensorLocation(own, box, True) for one, box in _single_experts(name, tensor)
            }
        else:
            is_scalar = name.endswith(TABLE + SCALE) and stored.get(name) == ()
            found[name] = TensorLocation(own, box_in(tensor), is_scalar)
    return found


def _end_to_end(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _table_shards(
    name: str, table: Tensor, parts: int, stored: Shapes
) -> Iterator[tuple[str, Box]]:
    def shard(index: int) -> str:
        return f"{name.removesuffix('weight')}shard_{index}.weight"

    present = itertools.takewhile(stored.__contains__, map(shard, itertools.count()))
    sizes = [stored[name][0] for name in present if stored[name]]
    # Any cut that covers the table will do. Failing that, the config's shows what is amiss.
    if sum(sizes) != len(table):
        sizes = [*map(len, table.chunk(parts))]
    return ((shard(index), box_in(table, rows)) for index, rows in enumerate(_end_to_end(sizes)))


def _single_experts(name: str, stacked: Tensor) -> Iterator[tuple[str, Box]]:
    owner, _, kind = name.removesuffix(SCALE).rpartition(".")
    suffix = "weight_scale_inv" if name.endswith(SCALE) else "weight"
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    matrices = _end_to_end([stacked.shape[1] // len(kinds)] * len(kinds))
    return (
        (f"{owner}.{index}.{kind}.{suffix}", box_in(stacked, slice(index, index + 1), rows))
        for index in range(len(stacked))
        for kind, rows in zip(kinds, matrices, strict=True)
    )
