"""Compile the kernels for sm_90 with no GPU, by running an engine whose launches do nothing.

    python -m tests.qwen4exp.kernels.dry_run

It has real widths, on the meta device. It prints each compilation as a line of JSON: those of the
warm-up and then those of mixed traffic, first with the passes and then without.
"""

import json
import random

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

from qwen4exp import Prompt
from qwen4exp.config import parse_config
from qwen4exp.engine import sampling
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.engine.runner import Runner
from qwen4exp.engine.sampling import Choices
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.experts import experts_triton
from qwen4exp.ops.gdn import gdn_triton
from qwen4exp.ops.hyper import hyper_triton
from qwen4exp.ops.launching import use_kernels
from qwen4exp.ops.linear import linear_triton
from qwen4exp.ops.ple import ple_triton
from qwen4exp.ops.qsa import qsa_triton
from qwen4exp.ops.routing import route_triton
from qwen4exp.ops.tail import moe_tail_triton
from qwen4exp.presets import PRESETS
from qwen4exp.settings import Settings
from qwen4exp.state import Layout, Pool

LONGEST, STEP_TOKENS, SLOTS = 140_000, 3000, 40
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
    "route": route_triton,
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


def compile_only(on_compiled):
    triton.runtime.driver.set_active(Hopper())
    run, seen = triton.JITFunction.run, set()

    def compiled(function, *args, warmup, **kwargs):
        kernel = run(function, *args, warmup=True, **kwargs)
        if id(kernel) not in seen:
            seen.add(id(kernel))
            on_compiled(kernel)

    triton.JITFunction.run = compiled


def mixed_chunks(draw):
    lengths = [1] * draw.choice([0, 1, 1, 2, 5, 16, 17, 33])
    for _ in range(draw.choice([0, 0, 1, 1, 2, 5]) or not lengths):
        lengths.append(draw.choice([2, 3, 16, 31, 64, 200, 577]))
    if draw.random() < 0.2:
        lengths.append(max(2, STEP_TOKENS - sum(lengths)))
    for slot, length in enumerate(lengths, 1):
        start = draw.choice([0, 1, 64, 2500, 16_384, 131_000])
        request = Request(Prompt([0] * (start + length)), Sampling(), LONGEST, slot=slot, pages=[1])
        yield Chunk(request, start, start + length)


def main():
    def report(kernel):
        facts = {"phase": phase, "name": kernel.name, "shared": kernel.metadata.shared}
        facts["waits"] = "griddepcontrol.wait" in kernel.asm["ptx"]
        print(json.dumps(facts | {"cubin": len(kernel.asm["cubin"])}), flush=True)

    compile_only(report)
    sampling.Download = lambda *tensors: None
    config, meta = parse_config(PRESETS["bench"] | {"num_hidden_layers": 4}), torch.device("meta")
    model = Qwen4Exp(config).to(meta)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    pool = Pool(Layout(config, torch.bfloat16, torch.float32), SLOTS, 5000, meta)
    draw = random.Random(0)
    for mode in ("breakable", "eager"):
        settings = Settings(mode=mode, device="cpu", max_num_batched_tokens=STEP_TOKENS)
        settings.device, settings.kernels = meta, True
        runner = Runner(model, pool, settings, LONGEST)
        with torch.inference_mode(), use_kernels(True), Launchers():
            phase = "warm-up"
            runner.warm_up()
            phase = "traffic"
            for _ in range(30):
                chunks = [*mixed_chunks(draw)]
                logits = model.logits(runner.run(chunks)[: len(chunks)].clone())
                Choices(logits, [chunk.request for chunk in chunks])


if __name__ == "__main__":
    main()
