"""The vision tower beside transformers'."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.engines import random_model
from benchmarks.timing import Alone, Target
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


def measure(alone: Alone) -> dict[str, dict[str, float]]:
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
        settings, rows = Settings.parse(progress_bar=False), {}
        encoder = VisionEncoder(model.visual, settings, MOST_IMAGE_TOKENS, Ranks())
        encoder.warm_up()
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
                rows[name] = {
                    "ms": ours,
                    "transformers, ms": min(peers),
                    "speed": min(peers) / ours,
                }
    return rows


def targets(rows: dict[str, Any]) -> Iterator[Target]:
    for name, (*_, bound) in IMAGES.items():
        yield f"tower, {name}: speed over transformers", rows[name]["speed"], "at least", bound
