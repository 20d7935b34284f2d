"""What a checkpoint says of generating: where to stop, and how to sample."""

import functools
from pathlib import Path
from typing import Any

from qwen4exp.config import read_json, token_ids
from qwen4exp.errors import integer, number


def stop_ids_in(folder: Path) -> list[int]:
    """Those outside the text config, which lacks the end of a turn."""
    ids: list[int] = []
    for path in filter(Path.exists, [folder / "config.json", folder / "generation_config.json"]):
        ids += token_ids(f"eos_token_id in {path}", read_json(path).get("eos_token_id"))
    return ids


def sampling_in(folder: Path) -> dict[str, Any]:
    """The settings that generation_config.json recommends."""
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else {}
    if given.get("do_sample") is False:
        given["temperature"] = 0
    checks: dict[str, Any] = {
        "temperature": number,
        "top_k": functools.partial(integer, least=0),
        "top_p": functools.partial(number, most=1),
    }
    return {
        name: check(f"{name} in {path}", given[name])
        for name, check in checks.items()
        if given.get(name) is not None
    }
