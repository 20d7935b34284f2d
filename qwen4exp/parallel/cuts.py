"""Where each of a rank's tensors lies in the whole model's.

A tensor is cut along the one dim in which the two shapes differ. That dim is a row of *segments*,
such as q, k and v, and each is dealt out evenly. Where it has fewer parts than there are ranks, as
the KV heads may, neighbouring ranks hold the same one.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from qwen4exp.model import Qwen4Exp
from qwen4exp.modules import Merged

Box = tuple[slice, ...]
"""A start and a stop for each dim."""


class Piece(NamedTuple):
    source: Box
    """Counted from the corner of the box that was asked for."""
    target: Tensor


class _Stretch(NamedTuple):
    start: int
    own_start: int
    length: int


class Cuts:
    def __init__(self, model: Qwen4Exp) -> None:
        self._shard, config = model.config.shard, model.config.whole
        self.whole = Qwen4Exp(config, model.mtp is not None) if config else model
        """Only its shapes count."""
        self._held, wholes = model.state_dict(), self.whole.state_dict()
        self._cuts = {name: self._cut(model, name, wholes[name]) for name in wholes}

    def pieces(self, name: str, box: Box) -> Iterator[Piece]:
        """What this rank holds of a box in the whole tensor."""
        dim, stretches = self._cuts[name]
        for start, own_start, length in stretches:
            low, high = max(start, box[dim].start), min(start + length, box[dim].stop)
            if low < high:
                source, target = [slice(0, each.stop - each.start) for each in box], [*box]
                source[dim] = slice(low - box[dim].start, high - box[dim].start)
                target[dim] = slice(low - start + own_start, high - start + own_start)
                yield Piece((*source,), self._held[name][*target])

    def _cut(self, model: Qwen4Exp, name: str, whole: Tensor) -> tuple[int, list[_Stretch]]:
        sizes = zip(whole.shape, self._held[name].shape, strict=True)
        dim = next((dim for dim, (size, own) in enumerate(sizes) if size != own), 0)
        segments = _segments(self.whole, name, whole, dim)
        own_segments = _segments(model, name, self._held[name], dim)
        if segments == own_segments:
            return dim, [_Stretch(0, 0, whole.shape[dim])]
        stretches, start, own_start = [], 0, 0
        for size, own in zip(segments, own_segments, strict=True):
            part = self._shard.rank * (size // own) // self._shard.size
            stretches.append(_Stretch(start + part * own, own_start, own))
            start, own_start = start + size, own_start + own
        return dim, stretches


def box_in(tensor: Tensor, *leading: slice) -> Box:
    return *leading, *(slice(0, size) for size in tensor.shape[len(leading) :])


def _segments(model: Qwen4Exp, name: str, tensor: Tensor, dim: int) -> list[int]:
    config, module = model.config, model.get_submodule(name.rpartition(".")[0])
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    qkv = [keys, keys, config.gdn_conv_dim - 2 * keys]
    if isinstance(module, Merged):
        parts = zip(module.names, module.widths, strict=True)
        return [size for part, rows in parts for size in (qkv if part == "in_proj_qkv" else [rows])]
    if name.endswith("linear_attn.conv1d.weight"):
        return qkv
    if ".gate_up_proj" in name and dim == 1:
        return [tensor.shape[dim] // 2] * 2
    return [tensor.shape[dim]]
