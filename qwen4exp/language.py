"""What a model's source says of text, for `LLM` and the server alike."""

from dataclasses import dataclass
from typing import Any

from qwen4exp.config import Config
from qwen4exp.engine.prompts import checked_ids
from qwen4exp.sources import Source
from qwen4exp.tokenizer import Tokenizer


@dataclass(frozen=True)
class Language:
    tokenizer: Tokenizer
    eos_ids: frozenset[int]

    @classmethod
    def of(cls, source: Source) -> "Language":
        tokenizer = source.tokenizer()
        return cls(tokenizer, source.eos_ids | tokenizer.eos_ids)

    def stop_ids(self, given: Any, ignore_eos: bool, config: Config) -> frozenset[int]:
        ids = frozenset(checked_ids("stop_token_ids", given, config))
        return ids if ignore_eos else ids | self.eos_ids
