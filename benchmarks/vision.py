"""The vision tower beside transformers', and what having it loaded costs text."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import Alone, Target
from benchmarks.engines import decoding_engine, random_model
from qwen4exp.bench import steps
from qwen4exp.bench.timers import median_ms
from qwen4exp.engine.encoder import VisionEncoder
from qwen4exp.engine.prompts import ImagePatches
from qwen4exp.model.presets import PRESETS, TOWERS
from qwen4exp.ops.bodies import use_kernels
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings
from qwen4exp.vision_config import MOST_IMAGE_TOKENS

CUDA = torch.device("cuda")
# Each has its height and width in tokens, and the least speed over transformers.
IMAGES = {"448 x 448": (14, 14, 3), "1,920 x 1,080": (34, 60, 1), "4,032 x 3,024": (94, 126, 1)}
BACKENDS = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
TOWER = {"vision_config": TOWERS["slice"]}
_NOISE = 1.02
"""How far two engines that are the same may differ."""


def tower(alone: Alone, mode: str) -> dict[str, float]:
    """Time a call from patches on the host. transformers gets its faster attention kernel."""
    from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

    model = random_model(PRESETS["slice"] | TOWER | {"num_hidden_layers": 2, "num_experts": 16})
    assert model.visual
    config = modeling.Qwen4ExpVisionConfig(**TOWERS["slice"])
    with CUDA:
        peer = modeling.Qwen4ExpVisionModel._from_config(config, dtype=torch.bfloat16).eval()
    peer.load_state_dict(model.visual.state_dict())

    def theirs(image: ImagePatches, backend: SDPBackend) -> Tensor:
        grid = torch.tensor([[1, 2 * image.grid[0], 2 * image.grid[1]]], device=CUDA)
        with sdpa_kernel(backend):
            return peer(image.pixels.flatten(0, 1).to(CUDA), grid).pooler_output

    with torch.inference_mode(), use_kernels(True):
        steps.release_memory(CUDA)
        start, held = time.perf_counter(), torch.cuda.memory_reserved()
        settings = Settings.parse(mode=mode, progress_bar=False)
        encoder = VisionEncoder(model.visual, settings, MOST_IMAGE_TOKENS, Ranks())
        encoder.warm_up()
        row = {"ready, s": time.perf_counter() - start}
        row["peak memory, GB"] = (torch.cuda.max_memory_reserved() - held) / 1e9
        with alone():
            for name, (height, width, _) in IMAGES.items():
                pixels = torch.rand(height * width, *model.visual.config.token_shape) * 2 - 1
                image = ImagePatches(pixels.bfloat16(), (height, width))
                calls: list[Callable[[], Tensor]] = [functools.partial(encoder.encode, [image])]
                calls += [functools.partial(theirs, image, backend) for backend in BACKENDS]
                got, wanted, _ = (call().float() for call in calls)
                if not (got - wanted).norm() <= 0.1 * wanted.norm():
                    raise AssertionError(f"at {name}, the tower differs from transformers'.")
                count = max(1, 4000 // len(pixels))
                ours, *peers = (median_ms(call, CUDA, count) for call in calls)
                row |= {f"{name}, ms": ours, f"{name}, transformers": min(peers)}
    return row


def tower_targets(results: dict[str, Any]) -> Iterator[Target]:
    for mode, row in results.items():
        for name, (*_, bound) in IMAGES.items():
            speed = row[f"{name}, transformers"] / row[f"{name}, ms"]
            yield f"tower, {mode}, {name}: speed over transformers", speed, "at least", bound


def text(alone: Alone, mode: str) -> dict[str, float]:
    """Two engines share the weights of `slice`, and take turns. One has the tower."""
    model = random_model(PRESETS["slice"] | TOWER)
    plain = model.without_tower()
    plain.config = replace(model.config, vision=None)
    engines = {
        name: decoding_engine(each, 16, 1024, mode=mode)
        for name, each in {"with": model, "without": plain}.items()
    }
    row: dict[str, float] = {}

    def compare(load: str, works: dict[str, Callable[[], Any]], calls: int) -> None:
        rounds = [{n: median_ms(x, CUDA, calls, 1) for n, x in works.items()} for _ in range(9)]
        for name in works:
            row[f"{load}, {name}"] = statistics.median(each[name] for each in rounds)

    with alone():
        for batch in (1, 16):
            with ExitStack() as stack:
                for engine in engines.values():
                    stack.enter_context(steps.decoding(engine, batch, 1024))
                compare(f"decode of {batch}", {n: x.step for n, x in engines.items()}, 32)
        prompt = steps.prompt_of(engines["with"], 1024, 0)
        works = {n: functools.partial(steps.first_token, x, prompt) for n, x in engines.items()}
        compare("prefill of 1,024", {**works}, 4)
    return row


def text_targets(results: dict[str, Any]) -> Iterator[Target]:
    for mode, row in results.items():
        for load in dict.fromkeys(name.rpartition(", ")[0] for name in row):
            ratio = row[f"{load}, with"] / row[f"{load}, without"]
            yield f"{mode}, {load}: with the tower over without", ratio, "at most", _NOISE
