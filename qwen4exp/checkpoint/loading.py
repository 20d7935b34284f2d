"""Check a checkpoint against the model from its headers alone, then stream it in."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import track
from torch import Tensor

from qwen4exp import slicing
from qwen4exp.checkpoint.files import Stored, list_tensors, opened
from qwen4exp.checkpoint.names import destinations
from qwen4exp.config import read_config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model import NgramTable, Qwen4Exp

_SKIPPED = {"model.visual.": "vision", "mtp.": "MTP draft"}
_FLOATS = ("BF16", "F16", "F32", "F64")
_PROBLEMS_SHOWN = 5

_log = logging.getLogger("qwen4exp")


def inspect(folder: Path) -> tuple[Qwen4Exp, list[Stored]]:
    """The model, with no memory yet, and the tensors to load. So a fault is found at once."""
    config, stored = read_config(folder / "config.json"), list_tensors(folder)
    if any(tensor.name == "lm_head.weight" for tensor in stored):
        config = replace(config, tie_word_embeddings=False)
    model = Qwen4Exp(config)
    for prefix, kind in _SKIPPED.items():
        if count := sum(tensor.name.startswith(prefix) for tensor in stored):
            _log.warning(f"Skipping {count} {kind} tensors ({prefix}*): the text model runs alone.")
    stored = [tensor for tensor in stored if not tensor.name.startswith(tuple(_SKIPPED))]
    if problems := [*_problems(stored, _destinations(model, stored))]:
        if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
            problems[_PROBLEMS_SHOWN:] = [f"and {more:,} more"]
        raise Qwen4ExpError(
            "\n  ".join([f"the weights in {folder} do not fit its config.json:", *problems])
            + "\nCheck that all files come from one model, saved with its head, or copy or "
            "download it again."
        )
    return model, stored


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


def _reads(stored: list[Stored]) -> list[tuple[Path, list[tuple[str, slice]]]]:
    """What was read of a shard stays in memory until it is closed, so it is opened many times."""
    reads: dict[tuple[Path, int], list[tuple[str, slice]]] = {}
    done = 0
    for shard, name, shape, _ in stored:
        row = math.prod(shape[1:])
        for rows in slicing.slices(shape[0], row):
            reads.setdefault((shard, done // slicing.ELEMENTS), []).append((name, rows))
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
        elif tensor.dtype not in (dtypes := _FLOATS if view.is_floating_point() else ("I64",)):
            yield f"{where} has dtype {tensor.dtype}, not {' or '.join(dtypes)}"


def _check_hash(name: str, module: NgramTable) -> None:
    table, _, sizes, offsets = module.tensors()
    if ((sizes < 1) | (offsets < 0) | (offsets + sizes > len(table))).any():
        raise Qwen4ExpError(
            f"ngram_heads_offsets and ngram_heads_vocab_sizes of {name} point outside its table of "
            f"{len(table):,} rows. Copy or download the checkpoint again."
        )
