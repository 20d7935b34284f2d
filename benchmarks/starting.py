"""Cold and warm starts. Each is a new process, and a warm one has the caches of the cold one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import graphsplit
from benchmarks.cases import (
    COMPILERS,
    MAX_RELATIVE_ERROR,
    Alone,
    decoder_step,
    new_decoder,
    random_ids,
    seconds,
)
from qwen4exp.bench.steps import first_token, prompt_of
from qwen4exp.checkpoint import weights
from qwen4exp.config import parse_config
from qwen4exp.engine.core import EngineCore
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.presets import PRESETS
from qwen4exp.settings import Settings

DECODERS = {"stock": COMPILERS["stock"], "graphsplit": graphsplit.wrap}
MODES = ("eager", "breakable", "compiled")
PROMPT_TOKENS = 128
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "GRAPHSPLIT_CACHE_DIR")


def cold_and_warm(alone: Alone, name: str) -> dict[str, float]:
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, alone():
        caches = {variable: os.path.join(folder, variable) for variable in _CACHES}
        for start in ("cold", "warm"):
            command = [sys.executable, "-m", __name__, name]
            output = subprocess.check_output(command, env=os.environ | caches, text=True)
            found = json.loads(output.splitlines()[-1])
            figures |= {f"{start}: {figure}": value for figure, value in found.items()}
    return figures


def targets(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    if rows := results.get("start"):
        for start, bound in (("cold", 1), ("warm", 0.5)):
            ratio = rows["graphsplit"][f"{start}: s"] / rows["stock"][f"{start}: s"]
            yield f"{start} start, time over stock's", ratio, "at most", bound
    if rows := results.get("qwen4exp-start"):
        ready = rows["breakable"]["warm: ready, s"]
        yield "breakable, warm: time to get ready, over 15 s", ready / 15, "at most", 1


def _decoder(name: str) -> dict[str, float]:
    """From wrapping the model to the end of its first replay."""
    model, ids, results = new_decoder(), random_ids(1), list[torch.Tensor]()
    expected = decoder_step(model, ids)().float()

    def start() -> None:
        step = decoder_step(DECODERS[name](model), ids)
        results.extend(step().float() for _ in range(3))

    taken = seconds(start)
    if not (results[-1] - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():
        raise AssertionError(f"{name} does not match eager")
    return {"s": taken}


def _engine(mode: str) -> dict[str, float]:
    """From having the weights, with the options that `LLM` has by default."""
    settings = Settings.parse(mode=mode, progress_bar=False)
    model = Qwen4Exp(parse_config(PRESETS["bench"]))
    weights.allocate(model, settings.device, settings.dtype)
    weights.randomize(model, 0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    engine = EngineCore(model, settings)
    torch.cuda.synchronize()
    ready = time.perf_counter() - start
    first_token(engine, prompt_of(engine, PROMPT_TOKENS, 0))
    return {"ready, s": ready, "first token, s": time.perf_counter() - start}


if __name__ == "__main__":
    with torch.no_grad():
        measured = (_engine if sys.argv[1] in MODES else _decoder)(sys.argv[1])
    print(json.dumps(measured | {"compiles": graphsplit.stats().compiles}))
