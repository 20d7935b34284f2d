"""Qwen4Exp models with random weights, and engines that are quick to start."""

from collections.abc import Mapping
from typing import Any

from qwen4exp.bench import steps
from qwen4exp.checkpoint import weights
from qwen4exp.config import parse_config
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.settings import Settings


def random_model(config: Mapping[str, Any], **options: Any) -> Qwen4Exp:
    model, settings = Qwen4Exp(parse_config(config)), Settings.parse(**options)
    weights.allocate(model, settings.device, settings.dtype)
    weights.randomize(model, 0)
    return model


def decoding_engine(model: Qwen4Exp, batch: int, context: int, **options: Any) -> EngineCore:
    """Return an engine that just holds so many requests, and prefills one in a step."""
    settings = Settings.parse(**options)
    options |= steps.Workloads([(batch, context)], []).options(model.config, settings)
    options |= {"max_num_batched_tokens": context}
    engine = EngineCore(model, Settings.parse(progress_bar=False, **options))
    steps.release_memory(settings.device)
    return engine
