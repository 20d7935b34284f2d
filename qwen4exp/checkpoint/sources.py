"""Where a model comes from: a checkpoint, or a seed. Finding one reads no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from qwen4exp.checkpoint import files, loader, validation, weights
from qwen4exp.config import Config, read_json, token_ids
from qwen4exp.errors import integer
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import config_from
from qwen4exp.settings import Settings
from qwen4exp.tokenizer import ByteTokenizer, Tokenizer, tokenizer_in


class ModelSource(Protocol):
    @property
    def config(self) -> Config: ...

    @property
    def eos_ids(self) -> frozenset[int]: ...

    @property
    def folder(self) -> Path | None: ...

    def tokenizer(self) -> Tokenizer: ...

    def generation_config(self) -> dict[str, Any]: ...

    def fill(self, model: Qwen4Exp, settings: Settings) -> None: ...


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    eos_ids: frozenset[int]
    folder: Path
    stored: list[files.StoredTensor]

    @classmethod
    def find(cls, name: Any, settings: Settings) -> "Checkpoint":
        folder = files.folder_of(name)
        config, stored = validation.inspect(folder, settings)
        eos_ids = frozenset([*config.eos_token_ids, *_stop_ids_in(folder)])
        return cls(config, eos_ids, folder, stored)

    def tokenizer(self) -> Tokenizer:
        return tokenizer_in(self.folder)

    def generation_config(self) -> dict[str, Any]:
        return _generation_config_in(self.folder)

    def fill(self, model: Qwen4Exp, settings: Settings) -> None:
        loader.load(model, self.stored, settings.progress_bar)


@dataclass(frozen=True)
class RandomWeights:
    config: Config
    seed: int
    folder: None = None

    @classmethod
    def find(cls, config: Any, settings: Settings, seed: int = 0) -> "RandomWeights":
        chosen = settings.chosen_parts(config_from(config, settings.hf_overrides))
        return cls(chosen, integer("seed", seed, least=0))

    @property
    def eos_ids(self) -> frozenset[int]:
        return frozenset(self.config.eos_token_ids)

    def tokenizer(self) -> Tokenizer:
        return ByteTokenizer()

    def generation_config(self) -> dict[str, Any]:
        return {}

    def fill(self, model: Qwen4Exp, settings: Settings) -> None:
        weights.randomize(model, self.seed)


def _stop_ids_in(folder: Path) -> list[int]:
    """Return the stop tokens outside the text config, which lacks the end of a turn."""
    ids: list[int] = []
    for path in filter(Path.exists, [folder / "config.json", folder / "generation_config.json"]):
        ids += token_ids(f"eos_token_id in {path}", read_json(path).get("eos_token_id"))
    return ids


def _generation_config_in(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}
