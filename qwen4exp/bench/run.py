"""Measure every mode on one set of random weights, and then transformers."""

import dataclasses
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch

from graphsplit_passes.kernels.launch import triton
from qwen4exp.bench import expert_load, peer, steps
from qwen4exp.bench.timers import arithmetic_rate, bandwidth
from qwen4exp.checkpoint import weights
from qwen4exp.config import parse_config
from qwen4exp.errors import Qwen4ExpError
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import PRESETS
from qwen4exp.settings import Settings

MODES = ("eager", "breakable", "compiled")
SKIPPABLE = (*MODES[1:], "transformers")
"""What `--skip` accepts. Eager mode must run, since it gives the floor and uncaptured times."""


def run(
    preset: str = "slice", skip: Collection[str] = (), **options: Any
) -> Iterator[steps.Figures]:
    """Yield all figures so far after each mode, so that a failure loses none."""
    settings, config = Settings.parse(**options), parse_config(PRESETS[preset])
    device, workloads = settings.device, steps.Workloads.of(config)
    if device.type != "cuda" and preset != "tiny":
        raise Qwen4ExpError(
            f"the {preset} preset needs a GPU. Without one, try `qwen4exp bench tiny`."
        )
    if "transformers" not in skip and not peer.is_installed():
        raise Qwen4ExpError(
            "transformers 5.17 or later is not installed. Install it, or pass --skip transformers."
        )
    options |= workloads.options(config, settings)
    batch = options["max_num_seqs"]
    figures: steps.Figures = {
        "preset": preset,
        "setup": _setup(settings),
        "device": device.type,
        "bandwidth": bandwidth(device),
        "arithmetic_rate": arithmetic_rate(device, settings.dtype),
        "workloads": dataclasses.asdict(workloads),
        "even_experts": expert_load.experts_reached_evenly(
            config.num_experts, config.num_experts_per_tok, batch
        ),
        "modes": {},
    }
    model = Qwen4Exp(config)
    weights.allocate(model, device, settings.dtype)
    weights.randomize(model, 0)
    for mode in MODES:
        if mode not in skip:
            print(f"Measuring {mode}", file=sys.stderr)
            figures["modes"][mode] = steps.measure(
                model, Settings.parse(mode=mode, **options), workloads
            )
            yield figures
    if "transformers" not in skip:
        del model
        torch.compiler.reset()  # Compiled code keeps the weights alive.
        steps.release_memory(device)
        print("Measuring transformers", file=sys.stderr)
        figures["transformers"] = peer.measure(PRESETS[preset], settings, workloads.decodes[0][1])
        yield figures


def _setup(settings: Settings) -> str:
    card = torch.cuda.get_device_name(settings.device) if settings.device.type == "cuda" else "CPU"
    ops = f"Triton {triton.__version__}" if settings.kernels else "plain torch ops"
    return f"{card}, torch {torch.__version__}, {ops}, {str(settings.dtype).removeprefix('torch.')}"
