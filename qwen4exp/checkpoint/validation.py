"""Check a checkpoint against its model from the headers alone, before any memory is taken."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qwen4exp.checkpoint.files import StoredTensor, list_tensors, shapes_of
from qwen4exp.checkpoint.names import MTP_PREFIX, VISION_PREFIX, destinations
from qwen4exp.config import Config, read_config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.ops.fp8 import FP8
from qwen4exp.settings import Settings

_FLOATS = ("BF16", "F16", "F32", "F64")
_E4M3 = "F8_E4M3"
_OTHER_DTYPES = {FP8: (_E4M3,), torch.int64: ("I64",)}
_PROBLEMS_SHOWN = 5

_log = logging.getLogger("qwen4exp")


def inspect(folder: Path, settings: Settings) -> tuple[Config, list[StoredTensor]]:
    """Return the config as stored, and the tensors to load. Raise if they do not match."""
    config = settings.chosen_parts(read_config(folder / "config.json", settings.hf_overrides))
    stored, with_mtp = list_tensors(folder), settings.draft_tokens > 0
    if with_mtp and not any(tensor.name.startswith(MTP_PREFIX) for tensor in stored):
        raise Qwen4ExpError(
            f"draft_tokens needs the MTP draft layer, but {folder} has no {MTP_PREFIX}* tensors. "
            "transformers' `save_pretrained` leaves them out. Use the official checkpoint, or set "
            "draft_tokens to 0."
        )
    if not any(tensor.name.startswith(VISION_PREFIX) for tensor in stored):
        config = config.without_vision(f"the checkpoint has no {VISION_PREFIX}* tensors")
    if not config.vision:
        stored = _without(stored, VISION_PREFIX, "vision", config.why_no_vision)
    if not with_mtp:
        stored = _without(stored, MTP_PREFIX, "MTP draft", "draft_tokens is 0")
    config = _as_stored(config, stored)
    views = destinations(Qwen4Exp(config, with_mtp), shapes_of(stored))
    if problems := [*_problems(stored, views)]:
        if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
            problems[_PROBLEMS_SHOWN:] = [f"and {more:,} more"]
        raise Qwen4ExpError(
            "\n  ".join([f"the weights in {folder} do not fit its config.json:", *problems])
            + "\nCheck that all files come from one model, saved with its head, or copy or "
            "download it again."
        )
    return config, stored


def _without(stored: list[StoredTensor], prefix: str, kind: str, why: str) -> list[StoredTensor]:
    kept = [tensor for tensor in stored if not tensor.name.startswith(prefix)]
    if count := len(stored) - len(kept):
        _log.warning(f"Skipping {count:,} {kind} tensors ({prefix}*): {why}.")
    return kept


def _as_stored(config: Config, stored: list[StoredTensor]) -> Config:
    def is_fp8(part: str) -> bool:
        """A scale counts too, since loading its weight without it would be silently wrong."""
        return any(part in t.name and (t.dtype == _E4M3 or "scale" in t.name) for t in stored)

    has_head = any(tensor.name == "lm_head.weight" for tensor in stored)
    return replace(
        config,
        tie_word_embeddings=config.tie_word_embeddings and not has_head,
        fp8_experts=is_fp8(".experts."),
        fp8_table=is_fp8(".ngram_embedding."),
    )


def _problems(stored: list[StoredTensor], views: dict[str, Tensor]) -> Iterable[str]:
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
