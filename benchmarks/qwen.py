"""Whole engine steps of Qwen4Exp at its real shape, as `qwen4exp bench` measures them."""

from collections.abc import Iterator
from typing import Any

from benchmarks.timing import Alone, Target
from qwen4exp.bench import run as bench
from qwen4exp.bench.report import floor_ms, products_floor_ms

# The most time over the floor: of the decodes of 1, 16 and 64, and of the longest prefill.
_DECODE_BOUNDS, _PREFILL_BOUND = (1.35, 1.25, 1.25), 1.9


def steps(alone: Alone) -> dict[str, Any]:
    with alone():
        return [*bench.run("slice", progress_bar=False)][-1]


def targets(figures: dict[str, Any]) -> Iterator[Target]:
    preset, widest = figures["preset"], figures["modes"]["eager"]["decodes"][2]
    spread = widest["experts"] / figures["even_experts"]
    yield f"{preset}: experts in a decode of 64, over an even router's", spread, "at least", 0.9
    for mode in bench.MODES[1:]:
        own, name = figures["modes"][mode], f"{preset}, {mode}"
        for index, (batch, bound) in enumerate(zip((1, 16, 64), _DECODE_BOUNDS, strict=True)):
            ratio = own["decodes"][index]["ms"] / floor_ms(figures, index)
            yield f"{name}: decode of {batch} over its floor", ratio, "at most", bound
        ratio = own["prefills"][-1]["ms"] / products_floor_ms(figures, -1)
        yield f"{name}: prefill of 8,192 over its products' floor", ratio, "at most", _PREFILL_BOUND
        short, *_, long = own["decodes"]
        speed = figures["transformers"]["decode_ms"] / short["ms"]
        yield f"{name}: its speed over transformers", speed, "at least", 15
        yield f"{name}: decode at 128k over 1k", long["ms"] / short["ms"], "at most", 1.2
        yield f"{name}: launches in a decode of 1, over 450", short["launches"] / 450, "at most", 1
        brief = own["prefills"][0]
        ratio = brief["ms"] / brief["gpu_ms"]
        yield f"{name}: prefill of 128, over its GPU time", ratio, "at most", 1.25
        yield f"{name}: other memory, over 7 GB", own["extra_bytes"] / 7e9, "at most", 1
