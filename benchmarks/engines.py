"""Qwen4Exp models with random weights, and engines that are quick to start."""

from collections.abc import Mapping
from typing import Any

from graphsplit_passes.kernels.tiles import padded
from qwen4exp.bench import steps
from qwen4exp.checkpoint import weights
from qwen4exp.config import parse_config
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.settings import Settings

MODES = ("breakable", "compiled")


def random_model(config: Mapping[str, Any], with_mtp: bool = False, **options: Any) -> Qwen4Exp:
    model, settings = Qwen4Exp(parse_config(config), with_mtp), Settings.parse(**options)
    weights.allocate(model, settings.device, settings.dtype)
    weights.randomize(model, 0)
    return model


def decoding_engine(
    model: Qwen4Exp, batch: int, context: int, chunk: int = 1024, **options: Any
) -> EngineCore:
    """It holds so many requests, and records only their decodes and a prefill of `chunk` tokens."""
    settings = Settings.parse(**options)
    options |= steps.Workloads([(batch, context)], []).options(model.config, settings)
    # As the default sizes would pad them.
    sizes = sorted({padded(batch * width) for width in range(1, settings.width + 1)} | {chunk})
    options = {"capture_sizes": sizes, "max_num_batched_tokens": chunk} | options
    engine = EngineCore(model, Settings.parse(progress_bar=False, **options))
    steps.release_memory(settings.device)
    return engine
