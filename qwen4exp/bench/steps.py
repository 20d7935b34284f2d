"""Time one mode's engine on the workloads."""

import functools
import gc
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from qwen4exp.bench import expert_load, floor
from qwen4exp.bench.timers import IDLE, kernel_profile, median_ms, triton_compilations
from qwen4exp.config import Config
from qwen4exp.engine.core import EngineCore
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import SamplingParams
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.settings import Settings

Figures = dict[str, Any]

_DECODES = ((1, 1024), (16, 8192), (64, 1024), (1, 131_072))
_PREFILLS = (128, 1024, 2048, 8192)
_FULL_CONTEXT = 262_144
NEW_TOKENS = 320
SAMPLED: dict[str, Any] = {"temperature": 1.0, "top_k": 20, "top_p": 0.95}


@dataclass(frozen=True)
class Workloads:
    decodes: list[tuple[int, int]]
    """The batch size and context length of each decode workload."""
    prefills: list[int]

    @classmethod
    def of(cls, config: Config) -> "Workloads":
        """Lengths shrink with a config's context, if that is shorter than the real model's."""
        context = min(config.max_position_embeddings, _FULL_CONTEXT)
        return cls(
            [(batch, length * context // _FULL_CONTEXT) for batch, length in _DECODES],
            [length * context // _FULL_CONTEXT for length in _PREFILLS],
        )

    def options(self, config: Config, settings: Settings) -> dict[str, int]:
        """Return the options for an engine that is just large enough for these workloads."""
        layout = settings.layout(config)
        slots = max(batch for batch, _ in self.decodes)
        pages = max(batch * layout.pages_for(length + NEW_TOKENS) for batch, length in self.decodes)
        return {
            "max_num_seqs": slots,
            "max_model_len": max(length for _, length in self.decodes) + NEW_TOKENS,
            "pool_bytes": max(layout.bytes_for(slots, pages), 2 * layout.bytes_for(slots, 0)),
        }


def measure(model: Qwen4Exp, settings: Settings, workloads: Workloads) -> Figures:
    """Time every workload. Eager mode also gives the routing, and the work that sets each floor."""
    device, is_eager = settings.device, settings.mode == "eager"
    release_memory(device)
    start = time.perf_counter()
    engine = EngineCore(model, settings)
    figures: Figures = {"ready_s": time.perf_counter() - start, "decodes": [], "prefills": []}
    figures["step_tokens"] = settings.max_num_batched_tokens
    with triton_compilations() as compiled:
        for batch, context in workloads.decodes:
            with decoding(engine, batch, context):
                row = _step_figures(engine, engine.step, calls=4 if is_eager else 32)
                if is_eager:
                    with expert_load.record_routing(model) as topk_ids:
                        for _ in range(8):
                            engine.step()
                    row["experts"] = expert_load.experts_reached(topk_ids)
                    row["work"] = floor.decode_work(engine, batch, context, row["experts"])
            figures["decodes"].append(row)
        for length in workloads.prefills:
            prefill = functools.partial(first_token, engine, prompt_of(engine, length, 0))
            row = _step_figures(engine, prefill, calls=1)
            if is_eager:
                row["work"] = floor.prefill_work(engine, length)
            figures["prefills"].append(row)
        if is_eager:
            with expert_load.record_routing(model) as topk_ids:
                prefill()
            figures["busiest_expert"] = expert_load.busiest_over_mean(
                topk_ids, model.config.num_experts
            )
    figures["compilations"] = len(compiled)
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        peak = (
            total
            - free
            - torch.cuda.memory_reserved(device)
            + torch.cuda.max_memory_reserved(device)
        )
        held = sum(weight.nbytes for weight in model.parameters()) + engine.pool.memory.nbytes
        figures["extra_bytes"] = peak - held
    return figures


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def _step_figures(engine: EngineCore, work: Any, calls: int) -> Figures:
    row: Figures = {"ms": median_ms(work, engine.settings.device, calls)}
    if engine.settings.device.type == "cuda":
        row["profile"] = kernel_profile(work, min(calls, 4))
        row["launches"] = round(sum(launches for launches, _ in row["profile"].values()))
        row["gpu_ms"] = sum(ms for name, (_, ms) in row["profile"].items() if name != IDLE)
    return row


@contextmanager
def decoding(engine: EngineCore, batch: int, context: int) -> Iterator[None]:
    """Keep a batch decoding, with Qwen's sampling settings, since greedy tokens soon repeat."""
    asked = SamplingParams(max_tokens=NEW_TOKENS, **SAMPLED)
    requests = [
        engine.add(prompt_of(engine, context, seed), replace(asked, seed=seed))
        for seed in range(batch)
    ]
    while not (requests[-1].generated or requests[-1].finish_reason):
        engine.step()
    yield
    for request in requests:
        if request.finish_reason:
            raise Qwen4ExpError(f"a request ended while it was timed: {request.finish_reason}.")
        engine.cancel(request)
    engine.step()


def first_token(engine: EngineCore, prompt: Prompt) -> None:
    request = engine.add(unshared(prompt), SamplingParams(max_tokens=1, seed=0, **SAMPLED))
    while request.finish_reason is None:
        engine.step()


def prompt_of(engine: EngineCore, length: int, seed: int) -> Prompt:
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(engine.model.config.vocab_size, (length,), generator=generator)
    return unshared(Prompt(ids.tolist()))


def unshared(prompt: Prompt) -> Prompt:
    """Give a prompt a salt of its own, so that the prefix cache does its work and saves none."""
    return replace(prompt, cache_salt=uuid.uuid4().hex)
