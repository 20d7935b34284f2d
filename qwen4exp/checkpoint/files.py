"""Find a checkpoint's files, and read what their headers list."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from qwen4exp.config import read_config, read_json
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.presets import PRESETS

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADED = ["*.json", "*.safetensors", "*.txt", "*.jinja"]


class StoredTensor(NamedTuple):
    shard: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def folder_of(checkpoint: Any) -> Path:
    """Return the checkpoint's folder. A hub name is downloaded first."""
    if isinstance(checkpoint, str | os.PathLike):
        # Unlike pathlib, os.path does not raise for a name that is too long or has no home.
        if os.path.isdir(folder := os.path.expanduser(checkpoint)):
            return Path(folder)
        if checkpoint in PRESETS:
            raise Qwen4ExpError(
                f"{checkpoint!r} is not a folder, but a preset with no weights. "
                "Use `LLM.random`, or pass --random-weights."
            )
        is_name = isinstance(checkpoint, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", checkpoint)
        if is_name and not os.path.exists(folder):
            return _download(str(checkpoint))
    raise Qwen4ExpError(
        f"{str(checkpoint)!r:.200} is not a folder, nor a hub name of the form owner/name. "
        "Give the folder that holds config.json and the safetensors files."
    )


def _download(name: str) -> Path:
    try:
        import huggingface_hub as hub
    except ImportError:
        raise Qwen4ExpError(
            f"{name} is not a folder, and a download needs `pip install 'graphsplit[qwen4exp]'`."
        ) from None
    try:
        # The wrong kind of model is refused before its weights are fetched.
        read_config(Path(hub.hf_hub_download(name, "config.json")))
        return Path(hub.snapshot_download(name, allow_patterns=_DOWNLOADED))
    except Qwen4ExpError:
        raise
    except Exception as error:  # The hub's errors, and those of its HTTP client, share no base.
        raise Qwen4ExpError(
            f"{name} is not a folder, and downloading it failed: {error}"
        ) from error


def list_tensors(folder: Path) -> list[StoredTensor]:
    stored: list[StoredTensor] = []
    for shard, listed in _shards(folder).items():
        with opened(shard) as file:
            headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            stored += [
                StoredTensor(shard, name, tuple(header.get_shape()), header.get_dtype())
                for name, header in headers.items()
            ]
        if absent := sorted(listed - headers.keys()):
            raise Qwen4ExpError(
                f"{shard} lacks the tensor {absent[0]!r}, which {_INDEX} puts there. "
                "Copy or download the checkpoint again."
            )
    return stored


def shapes_of(stored: list[StoredTensor]) -> dict[str, tuple[int, ...]]:
    return {tensor.name: tensor.shape for tensor in stored}


def _shards(folder: Path) -> dict[Path, set[str]]:
    """Return each shard's path, with the tensors that the index lists for it."""
    found, single = sorted(folder.glob("model*.safetensors")), folder / _SINGLE
    # Saving one file over shards leaves their index behind.
    if found == [single] or not (folder / _INDEX).exists():
        if not found:
            raise Qwen4ExpError(f"{folder} has no weights: it needs {_SINGLE} or {_INDEX}.")
        return {shard: set() for shard in found}
    shards = _indexed(folder)
    if single in found and single not in shards:
        raise Qwen4ExpError(
            f"{folder} has both {_SINGLE} and the shards of {_INDEX}. Remove the older of the two."
        )
    if absent := [shard.name for shard in shards if not shard.exists()]:
        raise Qwen4ExpError(
            f"{folder} lacks shards that {_INDEX} lists: {', '.join(absent)}. "
            "Copy or download them again."
        )
    return shards


def _indexed(folder: Path) -> dict[Path, set[str]]:
    weight_map = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Qwen4ExpError(f"{folder / _INDEX} has no weight_map. Mend or replace it.")
    shards: dict[Path, set[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise Qwen4ExpError(f"{folder / _INDEX} names {file!r}, which is no file beside it.")
        shards.setdefault(folder / file, set()).add(name)
    return dict(sorted(shards.items()))


@contextmanager
def opened(shard: Path) -> Iterator[Any]:
    try:
        with safe_open(shard, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise Qwen4ExpError(
            f"the shard {shard} is truncated or damaged ({error}). Copy or download it again; "
            "in a git clone, run `git lfs pull`."
        ) from None
