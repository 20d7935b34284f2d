"""Build a warmed-up engine, on one rank or several, and its tokenizer from a model source."""

from dataclasses import dataclass
from typing import Any

from qwen4exp.checkpoint import weights
from qwen4exp.checkpoint.sources import ModelSource
from qwen4exp.config import Config
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.lockstep import Follower, Leader
from qwen4exp.engine.prompts import checked_ids
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.parallel import torch_settings
from qwen4exp.parallel.launch import launch
from qwen4exp.parallel.ranks import DistributedRanks, Ranks
from qwen4exp.parallel.shards import shard_config
from qwen4exp.settings import Settings
from qwen4exp.tokenizer import Tokenizer


def start(source: ModelSource, settings: Settings) -> EngineCore:
    settings.fit_to(source.config)
    if settings.shard.size == 1:
        return EngineCore(_model(source, settings, Ranks()), settings)
    shard_config(source.config, settings.shard)  # Refuse a bad size before spawning.
    return start_rank(source, settings, launch(source, settings))


def start_rank(
    source: ModelSource, settings: Settings, ranks: DistributedRanks
) -> Leader | Follower:
    with ranks.fail_together():
        if ranks.rank:
            torch_settings.adopt(ranks.receive())
        else:
            ranks.send(torch_settings.current())
        # Under torchrun, each rank was given its own.
        ranks.require_same(f"start with {settings.common}", source.config)
        return (Follower if ranks.rank else Leader)(
            _model(source, settings, ranks), settings, ranks
        )


def _model(source: ModelSource, settings: Settings, ranks: Ranks) -> Qwen4Exp:
    model = Qwen4Exp(
        shard_config(source.config, settings.shard), with_mtp=settings.draft_tokens > 0
    )
    weights.allocate(model, settings.device, settings.dtype, settings.ple_on_host, ranks.free_bytes)
    source.fill(model, settings)
    return model


@dataclass(frozen=True)
class TokenizerInfo:
    """A model's tokenizer and EOS tokens, for `LLM` and the server alike."""

    tokenizer: Tokenizer
    eos_ids: frozenset[int]

    @classmethod
    def of(cls, source: ModelSource) -> "TokenizerInfo":
        tokenizer = source.tokenizer()
        return cls(tokenizer, source.eos_ids | tokenizer.eos_ids)

    def stop_ids(self, given: Any, ignore_eos: bool, config: Config) -> frozenset[int]:
        ids = frozenset(checked_ids("stop_token_ids", given, config))
        return ids if ignore_eos else ids | self.eos_ids
