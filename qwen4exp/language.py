"""What a model's source says of text, for `LLM` and the server alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qwen4exp.config import Config
from qwen4exp.engine.prompts import checked_ids
from qwen4exp.sources import Source
from qwen4exp.tokenizer import Tokenizer


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    eos_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, with_defaults: bool = False) -> "Language":
        """Only the server applies a checkpoint's sampling settings, so only it reads them."""
        tokenizer = source.tokenizer()
        defaults = source.sampling_defaults() if with_defaults else {}
        return cls(tokenizer, source.eos_ids | tokenizer.eos_ids, defaults)

    def stop_ids(self, given: Any, ignore_eos: bool, config: Config) -> frozenset[int]:
        ids = frozenset(checked_ids("stop_token_ids", given, config))
        return ids if ignore_eos else ids | self.eos_ids
