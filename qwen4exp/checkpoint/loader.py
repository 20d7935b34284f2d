"""Stream a checked checkpoint into the model, a part of a shard at a time."""

import math
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.progress import track
from torch import Tensor

from qwen4exp import memory
from qwen4exp.checkpoint.files import StoredTensor, opened, shapes_of
from qwen4exp.checkpoint.names import locations
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.layers import NgramTable
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.parallel.shards import Box, ShardMap


class _TensorRead(NamedTuple):
    name: str
    box: Box
    target: Tensor


def load(model: Qwen4Exp, stored: list[StoredTensor], progress_bar: bool = True) -> None:
    """Copy the stored tensors into the model. Only this rank's part is read."""
    reads, console = _reads(model, stored), Console(stderr=True)
    for shard, parts in track(reads, "Loading", console=console, disable=not progress_bar):
        with opened(shard) as file:
            for name, box, target in parts:
                target.copy_(file.get_slice(name)[box or ...])
    for name, module in model.named_modules():
        if isinstance(module, NgramTable):
            _check_hash(name, module)


def _reads(model: Qwen4Exp, stored: list[StoredTensor]) -> list[tuple[Path, list[_TensorRead]]]:
    """Group the reads into batches, and open the shard anew for each.

    What has been read of a shard stays in memory until the shard is closed.
    """
    shard_map, done = ShardMap(model), 0
    where = locations(shard_map.whole, shapes_of(stored))
    reads: dict[tuple[Path, int], list[_TensorRead]] = {}
    for shard, name, shape, _ in stored:
        location, row = where[name], math.prod(shape[1:])
        for box, target in shard_map.held_slices(location.name, location.box):
            if location.is_one_row:
                box, target = box[1:], target[0]
            for read in _by_rows(_TensorRead(name, box, target), row):
                reads.setdefault((shard, done // memory.ELEMENTS), []).append(read)
                done += math.prod(read.target.shape[:1]) * row
    return [(shard, parts) for (shard, _), parts in reads.items()]


def _by_rows(read: _TensorRead, row: int) -> list[_TensorRead]:
    if not read.box:
        return [read]
    name, (own, *others), target = read
    return [
        _TensorRead(name, (rows, *others), target[rows.start - own.start : rows.stop - own.start])
        for rows in memory.slices(own.stop, row, own.start)
    ]


def _check_hash(name: str, module: NgramTable) -> None:
    sizes, offsets = module.ngram_heads_vocab_sizes, module.ngram_heads_offsets
    if ((sizes < 1) | (offsets < 0) | (offsets + sizes > module.rows)).any():
        raise Qwen4ExpError(
            f"ngram_heads_offsets and ngram_heads_vocab_sizes of {name} point outside its table of "
            f"{module.rows:,} rows. Copy or download the checkpoint again."
        )
