"""Qwen4Exp at real widths: whole engine steps, and the host memory that loading takes."""

import functools
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import qwen4exp
from benchmarks.cases import Alone, seconds
from qwen4exp import weights
from qwen4exp.checkpoint.names import destinations
from qwen4exp.config import parse_config
from qwen4exp.engine.requests import Sampling
from qwen4exp.model import Qwen4Exp
from qwen4exp.presets import PRESETS

CONTEXT, STEPS = 1024, 24
SHARD_BYTES = 10**9


def steps(alone: Alone, mode: str) -> dict[str, float]:
    """Always has the machine to itself."""
    start = time.perf_counter()
    llm = qwen4exp.LLM.random(
        "bench", mode=mode, max_model_len=8192, max_num_seqs=16, progress_bar=False
    )
    figures, engine = {"ready, s": time.perf_counter() - start}, llm._engine
    torch.manual_seed(0)
    prompts = torch.randint(engine.model.config.vocab_size, (16, CONTEXT))
    prefill = functools.partial(llm.generate, prompts[:1], max_tokens=1)
    figures["prefill, ms"] = 1e3 * statistics.median(seconds(prefill) for _ in range(3))
    for batch in (1, 16):
        sampling = Sampling(max_tokens=STEPS + 2 * batch)
        requests = [engine.add(qwen4exp.Prompt(ids.tolist()), sampling) for ids in prompts[:batch]]
        while not requests[-1].generated:
            engine.step()
        median = statistics.median(seconds(engine.step) for _ in range(STEPS))
        figures[f"decode of {batch}, ms"] = 1e3 * median
        for request in requests:
            engine.cancel(request)
    return figures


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
    model = Qwen4Exp(parse_config(config))
    weights.allocate(model, device, torch.bfloat16)
    weights.randomize(model, 0)
    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, view in destinations(model).items():
        if sum(tensor.nbytes for tensor in [view, *shards[-1].values()]) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = view
    for index, shard in enumerate(filter(None, shards)):
        copies = {name: view.to("cpu", copy=True) for name, view in shard.items()}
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
