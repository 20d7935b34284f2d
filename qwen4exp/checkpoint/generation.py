"""What a checkpoint says of generating: where to stop, and how to sample."""

from pathlib import Path
from typing import Any

from qwen4exp.config import read_json, token_ids


def stop_ids_in(folder: Path) -> list[int]:
    """Those outside the text config, which lacks the end of a turn."""
    ids: list[int] = []
    for path in filter(Path.exists, [folder / "config.json", folder / "generation_config.json"]):
        ids += token_ids(f"eos_token_id in {path}", read_json(path).get("eos_token_id"))
    return ids


def config_in(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}
