"""Compile the kernels for sm_90 with no GPU, by running an engine whose launches do nothing.

    python -m tests.qwen4exp.kernels.dry_run

It has real widths, on the meta device. It prints each compilation as a line of JSON: those of the
warm-up and then those of mixed traffic, for each of the `ENGINES`.
"""

import json
import random
import sys

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from graphsplit_passes.kernels.launch import Kernel
from qwen4exp import Prompt
from qwen4exp.config import parse_config
from qwen4exp.engine import sampling, step
from qwen4exp.engine.model_runner import ModelRunner
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.warmup import warm_up
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import PRESETS, TOWERS
from qwen4exp.model.state import StatePool
from qwen4exp.ops.bodies import use_kernels
from qwen4exp.ops.decode_state import DecodeState
from qwen4exp.ops.experts import experts_triton
from qwen4exp.ops.fp8 import FP8
from qwen4exp.ops.gdn import gdn_triton
from qwen4exp.ops.hyper import hyper_triton
from qwen4exp.ops.linear import linear_triton
from qwen4exp.ops.moe_tail import moe_tail_triton
from qwen4exp.ops.ple import ple_triton
from qwen4exp.ops.qsa import qsa_triton
from qwen4exp.ops.rope_table import rope_table_triton
from qwen4exp.ops.router import route_triton
from qwen4exp.ops.vision_attention import vision_attention_triton
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings
from tests.qwen4exp.support import FP8_CONFIG

LONGEST, STEP_TOKENS, SLOTS = 140_000, 3000, 40
KERNEL_PACKAGES = "qwen4exp.ops.", "graphsplit_passes."
ENGINES = [
    ({}, {"mode": "breakable"}),
    ({}, {"mode": "eager"}),
    (FP8_CONFIG, {"mode": "breakable", "draft_tokens": 2, "indexer_dtype": "fp8"}),
]
LAUNCHERS = {
    "experts": experts_triton,
    "gdn": gdn_triton,
    "hyper": hyper_triton,
    "linear": linear_triton,
    "moe_tail": moe_tail_triton,
    "ple": ple_triton,
    "ple_added": ple_triton,
    "qsa": qsa_triton,
    "qsa_gated": qsa_triton,
    "rope_table": rope_table_triton,
    "route": route_triton,
    "vision_attention": vision_attention_triton,
    "begin_step": step.begin_step._init_fn,
    "end_step": step.end_step._init_fn,
}


class Hopper:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class Launchers(TorchFunctionMode):
    """On the meta device an op would run its fake function."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = str(function).removeprefix("qwen4exp.").removesuffix(".default")
        return LAUNCHERS.get(name, function)(*args, **(kwargs or {}))


class AlwaysAsks(dict):
    """For a kernel's shortcut past Triton, which must lead to the code that Triton would choose."""

    def get(self, key):
        return None

    def __setitem__(self, key, value):
        assert self.setdefault(key, value).compiled is value.compiled


def compile_only(on_compiled):
    triton.runtime.driver.set_active(Hopper())
    run, seen = triton.JITFunction.run, set()

    def compiled(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        if id(kernel) not in seen:
            seen.add(id(kernel))
            on_compiled(kernel)
        return kernel

    triton.JITFunction.run = compiled
    for module in [m for name, m in sys.modules.items() if name.startswith(KERNEL_PACKAGES)]:
        for value in vars(module).values():
            if isinstance(value, Kernel):
                value._launchers = AlwaysAsks()


def mixed_chunks(draw, width):
    lengths = [0] * draw.choice([0, 1, 1, 2, 5, 16, 17, 33])
    for _ in range(draw.choice([0, 0, 1, 1, 2, 5]) or not lengths):
        lengths.append(draw.choice([1, 2, 3, 16, 31, 64, 200, 577]))
    if draw.random() < 0.2:
        lengths.append(max(2, STEP_TOKENS - sum(length or width for length in lengths)))
    for slot, length in enumerate(lengths, 1):
        start = draw.choice([0, 1, 64, 2500, 16_384, 131_000])
        prompt = Prompt([0] * (start + length + draw.choice([0, 0, 1])))
        request = EngineRequest(
            prompt,
            SamplingParams(presence_penalty=draw.choice([0, 0, 1])),
            LONGEST,
            slot=slot,
            pages=[1],
        )
        snapshots = ((start + 1, SLOTS),) * draw.randint(0, length > 1)
        prefill = Chunk(request, start, start + length, snapshots=snapshots)
        yield prefill if length else Chunk(request, 0, width, True)


def main():
    def report(kernel):
        facts = {"phase": phase, "name": kernel.name, "shared": kernel.metadata.shared}
        facts["waits"] = "griddepcontrol.wait" in kernel.asm["ptx"]
        print(json.dumps(facts | {"cubin": len(kernel.asm["cubin"])}), flush=True)

    compile_only(report)
    sampling.Download = lambda *tensors: None
    meta, draw = torch.device("meta"), random.Random(0)
    for quantization, options in ENGINES:
        shallow = {"num_hidden_layers": 4, "vision_config": TOWERS["slice"] | {"depth": 1}}
        config = parse_config(PRESETS["slice"] | shallow | quantization)
        model = Qwen4Exp(config, with_mtp=True).to(meta)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(FP8 if parameter.dtype == FP8 else torch.bfloat16)
        settings = Settings(device="cpu", max_num_batched_tokens=STEP_TOKENS, **options)
        settings.device, settings.kernels = meta, True
        pool = StatePool(settings.layout(config), SLOTS, 5000, meta)
        decode_state = DecodeState.empty(SLOTS + 1, settings.width, meta)
        runner = ModelRunner(model, pool, decode_state, settings, LONGEST, Ranks())
        with torch.inference_mode(), use_kernels(True), Launchers():
            phase = "warm-up"
            warm_up(runner, SLOTS, LONGEST, Ranks())
            phase = "traffic"
            for _ in range(30):
                chunks = [*mixed_chunks(draw, draw.randint(1, settings.width))]
                runner.sample_tokens(runner.forward(chunks), settings.draft_tokens)
            for lengths in [1], [64, 3], [2040]:
                runner.encoder.encode([*map(runner.encoder.blank, lengths)])


if __name__ == "__main__":
    main()
