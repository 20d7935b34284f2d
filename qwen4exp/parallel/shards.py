"""Shard the model for tensor parallelism: each rank's config, and its slices of the weights.

A rank's shard is a model with fewer heads and narrower experts. A tensor is split along the one dim
in which its two shapes differ. That dim is a row of *segments*, such as q, k and v, and each is
divided evenly. If a segment has fewer parts than there are ranks, as the KV heads may, neighbouring
ranks hold the same part.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from qwen4exp.config import Config, Shard
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.modules import MergedLinear
from qwen4exp.ops.fp8 import BLOCK

_HEADS = ("num_attention_heads", "linear_num_key_heads", "linear_num_value_heads")
_KV_HEADS = "num_key_value_heads"
Box = tuple[slice, ...]
"""A start and a stop for each dim."""


def shard_config(whole: Config, shard: Shard) -> Config:
    """Return a rank's config. `vocab_size` and `num_experts` stay whole, for logits and routing."""
    if shard.size == 1:
        return whole
    if problem := _why_not_divisible(whole, shard):
        sizes = range(1, whole.num_attention_heads + 1)
        fitting = [n for n in sizes if not _why_not_divisible(whole, replace(shard, size=n))]
        by_experts = not _why_not_divisible(whole, replace(shard, splits_experts=True))
        raise Qwen4ExpError(
            f"tensor_parallel_size is {shard.size}, which {problem}. "
            f"Use {' or '.join(map(str, fitting))}"
            f"{', or set enable_expert_parallel' * by_experts}."
        )
    divided = {name: getattr(whole, name) // shard.size for name in _divided(shard)}
    divided[_KV_HEADS] = max(1, whole.num_key_value_heads // shard.size)
    return replace(whole, shard=shard, whole=whole, **divided)


def _divided(shard: Shard) -> list[str]:
    routed = [] if shard.splits_experts else ["moe_intermediate_size"]
    return [*_HEADS, "shared_expert_intermediate_size", *routed]


def _why_not_divisible(config: Config, shard: Shard) -> str | None:
    names = [*_divided(shard), "vocab_size"]
    names += ["num_experts"] * shard.splits_experts
    names += ["make_ngram_vocab_size_divisible_by"] * bool(config.ple_layers)
    names += [_KV_HEADS] * bool(shard.size % config.num_key_value_heads)
    if uneven := [name for name in names if getattr(config, name) % shard.size]:
        return "does not divide " + ", ".join(f"{n} ({getattr(config, n):,})" for n in uneven)
    cuts_fp8 = config.fp8_experts and shard.size > 1 and not shard.splits_experts
    if cuts_fp8 and (width := config.moe_intermediate_size) % (shard.size * BLOCK):
        return f"would cut moe_intermediate_size ({width}) inside the FP8 blocks of {BLOCK}"
    return None


class ShardSlice(NamedTuple):
    source: Box
    """The slice's box, relative to the corner of the box that was asked for."""
    target: Tensor


class _HeldRange(NamedTuple):
    start: int
    own_start: int
    length: int


class ShardMap:
    """Where each of a rank's tensors lies in the unsharded model's."""

    def __init__(self, model: Qwen4Exp) -> None:
        self._shard, config = model.config.shard, model.config.whole
        self.whole = Qwen4Exp(config, model.mtp is not None) if config else model
        """The unsharded model, which is used only for its shapes."""
        self._held, wholes = model.state_dict(), self.whole.state_dict()
        self._splits = {name: self._split(model, name, wholes[name]) for name in wholes}

    def held_slices(self, name: str, box: Box) -> Iterator[ShardSlice]:
        """Yield the parts that this rank holds of a box in the unsharded tensor."""
        dim, ranges = self._splits[name]
        for start, own_start, length in ranges:
            low, high = max(start, box[dim].start), min(start + length, box[dim].stop)
            if low < high:
                source, target = [slice(0, each.stop - each.start) for each in box], [*box]
                source[dim] = slice(low - box[dim].start, high - box[dim].start)
                target[dim] = slice(low - start + own_start, high - start + own_start)
                yield ShardSlice((*source,), self._held[name][*target])

    def _split(self, model: Qwen4Exp, name: str, whole: Tensor) -> tuple[int, list[_HeldRange]]:
        sizes = zip(whole.shape, self._held[name].shape, strict=True)
        dim = next((dim for dim, (size, own) in enumerate(sizes) if size != own), 0)
        segments = _segments(self.whole, name, whole, dim)
        own_segments = _segments(model, name, self._held[name], dim)
        if segments == own_segments:
            return dim, [_HeldRange(0, 0, whole.shape[dim])]
        ranges, start, own_start = [], 0, 0
        for size, own in zip(segments, own_segments, strict=True):
            part = self._shard.rank * (size // own) // self._shard.size
            ranges.append(_HeldRange(start + part * own, own_start, own))
            start, own_start = start + size, own_start + own
        return dim, ranges


def box_in(tensor: Tensor, *leading: slice) -> Box:
    return *leading, *(slice(0, size) for size in tensor.shape[len(leading) :])


def _segments(model: Qwen4Exp, name: str, tensor: Tensor, dim: int) -> list[int]:
    config, module = model.config, model.get_submodule(name.rpartition(".")[0])
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    qkv = [keys, keys, config.gdn_conv_dim - 2 * keys]
    if isinstance(module, MergedLinear):
        parts = zip(module.names, module.widths, strict=True)
        return [size for part, rows in parts for size in (qkv if part == "in_proj_qkv" else [rows])]
    if name.endswith("linear_attn.conv1d.weight"):
        return qkv
    if ".gate_up_proj" in name and dim == 1:
        return [tensor.shape[dim] // 2] * 2
    return [tensor.shape[dim]]
