"""Check a checkpoint against the model from its headers alone, then stream it in."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import EllipsisType

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from qwen4exp import slicing
from qwen4exp.checkpoint.files import Stored, list_tensors, opened
from qwen4exp.checkpoint.names import MTP_PREFIX, destinations
from qwen4exp.config import Config, read_config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.layers import NgramTable
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.fp8 import FP8

_FLOATS = ("BF16", "F16", "F32", "F64")
_E4M3 = "F8_E4M3"
_OTHER_DTYPES = {FP8: (_E4M3,), torch.int64: ("I64",)}
_PROBLEMS_SHOWN = 5

_Read = tuple[str, slice | EllipsisType]
"""A tensor's name, and some of its rows."""

_log = logging.getLogger("qwen4exp")


def inspect(folder: Path, with_mtp: bool = False) -> tuple[Qwen4Exp, list[Stored]]:
    """The model, with no memory yet, and the tensors to load. So a fault is found at once."""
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
    model = Qwen4Exp(_as_stored(config, stored), with_mtp)
    if problems := [*_problems(stored, _destinations(model, stored))]:
        if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
            problems[_PROBLEMS_SHOWN:] = [f"and {more:,} more"]
        raise Qwen4ExpError(
            "\n  ".join([f"the weights in {folder} do not fit its config.json:", *problems])
            + "\nCheck that all files come from one model, saved with its head, or copy or "
            "download it again."
        )
    return model, stored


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
    views = _destinations(model, stored)
    console = Console(stderr=True)
    for shard, parts in track(_reads(stored), "Loading", console=console, disable=not progress_bar):
        with opened(shard) as file:
            for name, rows in parts:
                views[name][rows].copy_(file.get_slice(name)[rows])
    for name, module in model.named_modules():
        if isinstance(module, NgramTable):
            _check_hash(name, module)


def _reads(stored: list[Stored]) -> list[tuple[Path, list[_Read]]]:
    """What was read of a shard stays in memory until it is closed, so it is opened many times."""
    reads: dict[tuple[Path, int], list[_Read]] = {}
    done = 0
    for shard, name, shape, _ in stored:
        row = math.prod(shape[1:])
        for rows in slicing.slices(shape[0] if shape else 1, row):
            read = name, rows if shape else ...
            reads.setdefault((shard, done // slicing.ELEMENTS), []).append(read)
            done += (rows.stop - rows.start) * row
    return [(shard, parts) for (shard, _), parts in reads.items()]


def _destinations(model: Qwen4Exp, stored: list[Stored]) -> dict[str, Tensor]:
    return destinations(model, {tensor.name: tensor.shape for tensor in stored})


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
    table, *_, sizes, offsets = module.tensors()
    if ((sizes < 1) | (offsets < 0) | (offsets + sizes > len(table))).any():
        raise Qwen4ExpError(
            f"ngram_heads_offsets and ngram_heads_vocab_sizes of {name} point outside its table of "
            f"{len(table):,} rows. Copy or download the checkpoint again."
        )
