"""transformers' own Qwen4Exp, with random weights of the same config."""

import copy
import importlib.util
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from qwen4exp.bench.timers import median_ms
from qwen4exp.settings import Settings


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None and hasattr(
        importlib.import_module("transformers"), "Qwen4ExpTextConfig"
    )


def cache_keyword(model: Any) -> str:
    """Return the name of the model's cache argument, which differs after transformers 5.17."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def measure(config: Mapping[str, Any], settings: Settings, context: int) -> dict[str, Any]:
    """Time one request: its prefill, and greedy decode steps on the default cache.

    It uses flash-linear-attention if that is installed.
    """
    import transformers

    with settings.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen4ExpTextConfig(**copy.deepcopy(config)), dtype=settings.dtype
        ).eval()
    prompt = torch.randint(model.config.vocab_size, (1, context), device=settings.device)
    state: dict[str, Any] = {}
    name = cache_keyword(model)

    def step(ids: torch.Tensor, **cache: Any) -> None:
        out = model(ids, use_cache=True, logits_to_keep=1, **cache)
        state.update(ids=out.logits[:, -1:].argmax(-1), cache=getattr(out, name))

    def decode() -> None:
        step(state["ids"], **{name: state["cache"]})

    with torch.inference_mode():
        step(prompt)
        prefill_ms = median_ms(lambda: step(prompt), settings.device, rounds=1)
        decode()
        decode_ms = median_ms(decode, settings.device, calls=4)
    return {
        "version": transformers.__version__,
        "has_fla": importlib.util.find_spec("fla") is not None,
        "decode_ms": decode_ms,
        "prefill_ms": prefill_ms,
    }
