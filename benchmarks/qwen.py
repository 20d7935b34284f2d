"""Qwen4Exp at real widths: whole engine steps, and the host memory that loading takes."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import qwen4exp
from benchmarks.cases import Alone
from benchmarks.engines import MODES, random_model
from qwen4exp.bench import run as bench
from qwen4exp.bench.expert_load import experts_reached_evenly
from qwen4exp.bench.report import floor_ms, products_floor_ms
from qwen4exp.checkpoint import weights
from qwen4exp.checkpoint.names import destinations
from qwen4exp.config import parse_config
from qwen4exp.model.presets import PRESETS

SHARD_BYTES = 10**9


# The most time over the floor: of the decodes of 1, 16 and 64, and of the longest prefill.
_BOUNDS = {"slice": (1.35, 1.25, 1.25, 1.9), "bench": (1.3, 1.4, 1.4, 1.9)}


def steps(alone: Alone, preset: str) -> dict[str, Any]:
    """`qwen4exp bench`. It always has the machine to itself."""
    return [*bench.run(preset, progress_bar=False)][-1]


def targets(figures: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    preset, widest = figures["preset"], figures["modes"]["eager"]["decodes"][2]
    spread = widest["experts"] / figures["even_experts"]
    yield f"{preset}: experts in a decode of 64, over an even router's", spread, "at least", 0.9
    *decode_bounds, prefill_bound = _BOUNDS[preset]
    for mode in MODES:
        own, name = figures["modes"][mode], f"{preset}, {mode}"
        for index, (batch, bound) in enumerate(zip((1, 16, 64), decode_bounds, strict=True)):
            ratio = own["decodes"][index]["ms"] / floor_ms(figures, index)
            yield f"{name}: decode of {batch} over its floor", ratio, "at most", bound
        ratio = own["prefills"][-1]["ms"] / products_floor_ms(figures, -1)
        yield f"{name}: prefill of 8,192 over its products' floor", ratio, "at most", prefill_bound
        short, *_, long = own["decodes"]
        speed = figures["transformers"]["decode_ms"] / short["ms"]
        yield f"{name}: its speed over transformers", speed, "at least", 15
        yield f"{name}: decode at 128k over 1k", long["ms"] / short["ms"], "at most", 1.2
        yield f"{name}: launches in a decode of 1, over 450", short["launches"] / 450, "at most", 1
        brief = own["prefills"][0]
        ratio = brief["ms"] / brief["gpu_ms"]
        yield f"{name}: prefill of 128, over its GPU time", ratio, "at most", 1.25
        yield f"{name}: other memory, over 7 GB", own["extra_bytes"] / 7e9, "at most", 1
    if preset == "bench":
        yield from _bench_targets(figures)


def _bench_targets(figures: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    config = parse_config(PRESETS["bench"])
    even = experts_reached_evenly(config.num_experts, config.num_experts_per_tok, 16)
    spread = figures["modes"]["eager"]["decodes"][1]["experts"] / even
    yield "bench: experts in a decode of 16, over an even router's", spread, "at least", 0.9
    for mode in MODES:
        own, name = figures["modes"][mode], f"bench, {mode}"
        launches, rate = own["decodes"][1]["launches"], 8192e3 / own["prefills"][-1]["ms"]
        yield f"{name}: launches in a decode of 16, over 650", launches / 650, "at most", 1
        yield f"{name}: prefill, over 30,000 tokens/s", rate / 30_000, "at least", 1
        yield f"{name}: other memory, over 4 GB", own["extra_bytes"] / 4e9, "at most", 1


def loading(alone: Alone) -> dict[str, float]:
    """Four layers in the official layout. On a GPU, the PLE table alone stays on the host."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as name, alone():
        folder = Path(name)
        kept = _write_checkpoint(folder, device)
        options: dict[str, Any] = {"max_model_len": 64, "max_num_seqs": 1, "ple_on_host": True}
        peak = _peak_growth(lambda: qwen4exp.LLM(folder, "eager", progress_bar=False, **options))
        shard = max(path.stat().st_size for path in folder.iterdir())
    return {"kept, GB": kept / 1e9, "shard, GB": shard / 1e9, "peak, GB": peak / 1e9}


def _write_checkpoint(folder: Path, device: torch.device) -> int:
    """Returns the bytes that a load keeps on the host."""
    config = PRESETS["bench"] | {"num_hidden_layers": 4}
    (folder / "config.json").write_text(json.dumps(config))
    model = random_model(config, device=device)
    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, view in destinations(model).items():
        if sum(tensor.nbytes for tensor in [view, *shards[-1].values()]) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = view
    for index, shard in enumerate(filter(None, shards)):
        copies = {name: view.to("cpu", copy=True).contiguous() for name, view in shard.items()}
        save_file(copies, folder / f"model-{index}.safetensors")
    named = model.named_parameters()
    return sum(p.nbytes for name, p in named if p.is_cpu or name.endswith(weights.TABLE))


def _peak_growth(work: Callable[[], Any]) -> int:
    """Of the resident memory, with mapped files, sampled every millisecond."""

    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(resident())

    samples, done = [resident()], threading.Event()
    threading.Thread(target=watch).start()
    try:
        work()
    finally:
        done.set()
    return max(samples) - samples[0]
