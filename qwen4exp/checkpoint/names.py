"""Where each tensor of a checkpoint goes: a view of one of the model's, by the stored name."""

import itertools
from collections.abc import Iterator, Mapping

from torch import Tensor

from qwen4exp.model import Qwen4Exp
from qwen4exp.modules import Merged
from qwen4exp.weights import SCALE, TABLE

_OFFICIAL_PREFIX, _TEXT_ONLY_PREFIX = "model.language_model.", "model."
MTP_PREFIX = "mtp."

Shapes = Mapping[str, tuple[int, ...]]


def destinations(model: Qwen4Exp, stored: Shapes | None = None) -> dict[str, Tensor]:
    """In the layout that the `stored` tensors are in, or else in the official one."""
    stored = stored or {}
    is_text_only = any(name.startswith(_TEXT_ONLY_PREFIX + "layers.") for name in stored)
    prefix = _TEXT_ONLY_PREFIX if is_text_only else _OFFICIAL_PREFIX
    # By the first word of their names: the draft layer may have been saved apart from the model.
    with_single_experts = {name.partition(".")[0] for name in stored if ".experts.0." in name}

    views: dict[str, Tensor] = {}
    for own_name, tensor in _unmerged(model):
        name = own_name if own_name.startswith(("lm_head.", MTP_PREFIX)) else prefix + own_name
        if name.endswith(TABLE) and name not in stored:
            views |= _table_shards(name, tensor, model.config.split_ngram_parts, stored)
        elif name.endswith(TABLE + SCALE) and stored.get(name) == ():
            views[name] = tensor[0]
        elif ".experts." in name and (
            model.config.fp8_experts or name.partition(".")[0] in with_single_experts
        ):
            views |= _single_experts(name, tensor)
        else:
            views[name] = tensor
    return views


def _unmerged(model: Qwen4Exp) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.state_dict().items():
        path = name.rpartition(".")[0]
        if isinstance(module := model.get_submodule(path), Merged):
            owner = path.rpartition(".")[0]
            yield from ((f"{owner}.{n}.weight", p) for n, p in module.parts_of(tensor).items())
        else:
            yield name, tensor


def _table_shards(name: str, table: Tensor, parts: int, stored: Shapes) -> dict[str, Tensor]:
    def shard(index: int) -> str:
        return f"{name.removesuffix('weight')}shard_{index}.weight"

    present = itertools.takewhile(stored.__contains__, map(shard, itertools.count()))
    rows = [stored[name][0] for name in present if stored[name]]
    # Any cut that covers the table will do. Failing that, the config's shows what is amiss.
    pieces = table.split(rows) if sum(rows) == len(table) else table.chunk(parts)
    return {shard(index): piece for index, piece in enumerate(pieces)}


def _single_experts(name: str, stacked: Tensor) -> dict[str, Tensor]:
    owner, _, kind = name.removesuffix(SCALE).rpartition(".")
    suffix = "weight_scale_inv" if name.endswith(SCALE) else "weight"
    kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    return {
        f"{owner}.{index}.{kind}.{suffix}": matrix
        for index, expert in enumerate(stacked)
        for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True)
    }
