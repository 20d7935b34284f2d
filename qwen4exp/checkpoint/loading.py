"""Check a checkpoint against the model from its headers alone, then stream it in."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from qwen4exp import slicing
from qwen4exp.checkpoint.files import Stored, list_tensors, opened
from qwen4exp.checkpoint.names import MTP_PREFIX, Shapes, destinations, places
from qwen4exp.config import Config, read_config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.layers import NgramTable
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.fp8 import FP8
from qwen4exp.parallel.cuts import Box, Cuts

_FLOATS = ("BF16", "F16", "F32", "F64")
_E4M3 = "F8_E4M3"
_OTHER_DTYPES = {FP8: (_E4M3,), torch.int64: ("I64",)}
_PROBLEMS_SHOWN = 5

_log = logging.getLogger("qwen4exp")


class _Read(NamedTuple):
    name: str
    box: Box
    target: Tensor


def inspect(folder: Path, with_mtp: bool = False) -> tuple[Config, list[Stored]]:
    """The config as stored, and the tensors to load. So a fault is found at once."""
    config, stored = read_config(folder / "config.json"), list_tensors(folder)
    if with_mtp and not any(tensor.name.startswith(MTP_PREFIX) for tensor in stored):
        raise Qwen4ExpError(
            f"draft_tokens needs the MTP draft layer, but {folder} has no {MTP_PREFIX}* tensors. "
            "transformers' `save_pretrained` leaves them out. Use the official checkpoint, or set "
            "draft_tokens to 0."
        )
    stored = _without(stored, "model.visual.", "vision", "the text model runs alone")
    if not with_mtp:
        stored = _without(stored, MTP_PREFIX, "MTP draft", "draft_tokens is 0")
    config = _as_stored(config, stored)
    views = destinations(Qwen4Exp(config, with_mtp), _shapes(stored))
    if problems := [*_problems(stored, views)]:
        if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
            problems[_PROBLEMS_SHOWN:] = [f"and {more:,} more"]
        raise Qwen4ExpError(
            "\n  ".join([f"the weights in {folder} do not fit its config.json:", *problems])
            + "\nCheck that all files come from one model, saved with its head, or copy or "
            "download it again."
        )
    return config, stored


def _without(stored: list[Stored], prefix: str, kind: str, why: str) -> list[Stored]:
    kept = [tensor for tensor in stored if not tensor.name.startswith(prefix)]
    if count := len(stored) - len(kept):
        _log.warning(f"Skipping {count:,} {kind} tensors ({prefix}*): {why}.")
    return kept


def _as_stored(config: Config, stored: list[Stored]) -> Config:
    def is_fp8(part: str) -> bool:
        """A scale counts too: to load its weight without it would be silently wrong."""
        return any(part in t.name and (t.dtype == _E4M3 or "scale" in t.name) for t in stored)

    has_head = any(tensor.name == "lm_head.weight" for tensor in stored)
    return replace(
        config,
        tie_word_embeddings=config.tie_word_embeddings and not has_head,
        fp8_experts=is_fp8(".experts."),
        fp8_table=is_fp8(".ngram_embedding."),
    )


def load(model: Qwen4Exp, stored: list[Stored], progress_bar: bool = True) -> None:
    """Only what this rank holds is read."""
    reads, console = _reads(model, stored), Console(stderr=True)
    for shard, parts in track(reads, "Loading", console=console, disable=not progress_bar):
        with opened(shard) as file:
            for name, box, target in parts:
                target.copy_(file.get_slice(name)[box or ...])
    for name, module in model.named_modules():
        if isinstance(module, NgramTable):
            _check_hash(name, module)


def _reads(model: Qwen4Exp, stored: list[Stored]) -> list[tuple[Path, list[_Read]]]:
    """What was read of a shard stays in memory until it is closed, so it is opened many times."""
    cuts, done = Cuts(model), 0
    where = places(cuts.whole, _shapes(stored))
    reads: dict[tuple[Path, int], list[_Read]] = {}
    for shard, name, shape, _ in stored:
        place, row = where[name], math.prod(shape[1:])
        for box, target in cuts.pieces(place.name, place.box):
            if place.is_one_row:
                box, target = box[1:], target[0]
            for read in _by_rows(_Read(name, box, target), row):
                reads.setdefault((shard, done // slicing.ELEMENTS), []).append(read)
                done += math.prod(read.target.shape[:1]) * row
    return [(shard, parts) for (shard, _), parts in reads.items()]


def _by_rows(read: _Read, row: int) -> list[_Read]:
    if not read.box:
        return [read]
    name, (own, *others), target = read
    return [
        _Read(name, (rows, *others), target[rows.start - own.start : rows.stop - own.start])
        for rows in slicing.slices(own.stop, row, own.start)
    ]


def _shapes(stored: list[Stored]) -> Shapes:
    return {tensor.name: tensor.shape for tensor in stored}


def _problems(stored: list[Stored], views: dict[str, Tensor]) -> Iterable[str]:
    found = {tensor.name: tensor for tensor in stored}
    yield from (f"{name!r} is missing" for name in views if name not in found)
    for tensor in stored:
        where, view = f"{tensor.name!r} in {tensor.shard.name}", views.get(tensor.name)
        if found[tensor.name] is not tensor:
            yield f"{where} is also in {found[tensor.name].shard.name}"
        elif view is None:
            yield f"{where} is no part of this model"
        elif tensor.shape != view.shape:
            yield f"{where} has shape {[*tensor.shape]}, not {[*view.shape]}"
        elif tensor.dtype not in (dtypes := _OTHER_DTYPES.get(view.dtype, _FLOATS)):
            yield f"{where} has dtype {tensor.dtype}, not {' or '.join(dtypes)}"


def _check_hash(name: str, module: NgramTable) -> None:
    *_, sizes, offsets = module.tensors()
    if ((sizes < 1) | (offsets < 0) | (offsets + sizes > module.rows)).any():
        raise Qwen4ExpError(
            f"ngram_heads_offsets and ngram_heads_vocab_sizes of {name} point outside its table of "
            f"{module.rows:,} rows. Copy or download the checkpoint again."
        )
