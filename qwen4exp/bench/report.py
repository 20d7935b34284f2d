"""The figures of a run, as tables."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from qwen4exp.bench.floor import PRODUCTS
from qwen4exp.bench.steps import Figures
from qwen4exp.bench.timers import IDLE

_KERNELS_SHOWN = 16


def floor_ms(figures: Figures, decode: int) -> float:
    return sum(kernel_floors(figures, figures["modes"]["eager"]["decodes"][decode]).values())


def products_floor_ms(figures: Figures, prefill: int) -> float:
    floors = kernel_floors(figures, figures["modes"]["eager"]["prefills"][prefill])
    return sum(ms for kernel, ms in floors.items() if kernel in PRODUCTS)


def kernel_floors(figures: Figures, eager_step: Figures) -> dict[str, float]:
    """Return each kernel's floor in ms, for its bytes or its arithmetic, whichever takes longer."""
    return {
        kernel: 1e3 * max(size / figures["bandwidth"], operations / figures["arithmetic_rate"])
        for kernel, (size, operations) in eager_step["work"].items()
    }


def report(figures: Figures, profiles: bool = False) -> Iterator[RenderableType]:
    size, operations = figures["bandwidth"] / 1e9, figures["arithmetic_rate"] / 1e12
    rates = f"{size:,.0f} GB/s and {operations:,.1f} TFLOP/s measured"
    yield f"{figures['preset']}: {figures['setup']}, {rates}"
    yield from (_decodes(figures), _prefills(figures), _costs(figures))
    yield from _remarks(figures)
    if profiles:
        yield from _profiles(figures)


def _decode_names(figures: Figures) -> list[str]:
    return [f"{batch} at {context:,}" for batch, context in figures["workloads"]["decodes"]]


def _decodes(figures: Figures) -> Table:
    table = Table("decode: batch at context", "mode", "ms", "floor, ms", "over floor", "launches")
    for index, name in enumerate(_decode_names(figures)):
        rows = {mode: each["decodes"][index] for mode, each in figures["modes"].items()}
        if index == 0 and "transformers" in figures:
            rows["transformers"] = {"ms": figures["transformers"]["decode_ms"]}
        floor = floor_ms(figures, index)
        for mode, row in rows.items():
            cells = f"{row['ms']:.2f}", f"{floor:.2f}", f"{row['ms'] / floor:.2f}x"
            table.add_row(name, mode, *cells, str(row.get("launches", "")))
        table.add_section()
    return table


def _prefills(figures: Figures) -> Table:
    table = Table(
        "first token: prompt", "mode", "ms", "GPU busy, ms", "tokens/s", "over its products' floor"
    )
    for index, length in enumerate(figures["workloads"]["prefills"]):
        rows = {mode: each["prefills"][index] for mode, each in figures["modes"].items()}
        if length == figures["workloads"]["decodes"][0][1] and "transformers" in figures:
            rows["transformers"] = {"ms": figures["transformers"]["prefill_ms"]}
        for mode, row in rows.items():
            ms, busy = row["ms"], f"{row['gpu_ms']:.1f}" if "gpu_ms" in row else ""
            speeds = f"{1e3 * length / ms:,.0f}", f"{ms / products_floor_ms(figures, index):.2f}x"
            table.add_row(f"{length:,}", mode, f"{ms:.1f}", busy, *speeds)
        table.add_section()
    return table


def _costs(figures: Figures) -> Table:
    table = Table("mode", "ready, s", "GB beyond weights and pool", "later Triton compilations")
    for mode, each in figures["modes"].items():
        extra = f"{each['extra_bytes'] / 1e9:.2f}" if "extra_bytes" in each else ""
        table.add_row(mode, f"{each['ready_s']:.0f}", extra, str(each["compilations"]))
    return table


def _remarks(figures: Figures) -> Iterator[str]:
    if figures["device"] == "cpu":
        yield (
            "Without a GPU, no mode records graphs, and launches, memory and profiles are blank. "
            "Compiling waits for the first calls, so the time to get ready leaves it out."
        )
    eager = figures["modes"]["eager"]
    reached = max(row["experts"] for row in eager["decodes"])
    yield f"A step takes up to {eager['step_tokens']:,} tokens."
    yield (
        f"The widest decode reaches {reached:.1f} experts a layer, and an even router would reach "
        f"{figures['even_experts']:.1f}. In the longest prefill, a layer's busiest expert has "
        f"{eager['busiest_expert']:.2f} times the mean load."
    )
    if peer := figures.get("transformers"):
        best = min(each["decodes"][0]["ms"] for each in figures["modes"].values())
        yield (
            f"The fastest mode decodes at {peer['decode_ms'] / best:.1f} times the speed of "
            f"transformers {peer['version']}, which ran {'with' if peer['has_fla'] else 'without'} "
            "flash-linear-attention."
        )


def _profiles(figures: Figures) -> Iterator[Table]:
    mode, last = [*figures["modes"].items()][-1]
    names = [f"decode, {name}" for name in _decode_names(figures)]
    names += [f"prefill of {length:,}" for length in figures["workloads"]["prefills"]]
    eager = figures["modes"]["eager"]
    steps = (each["decodes"] + each["prefills"] for each in (last, eager))
    for name, row, eager_row in zip(names, *steps, strict=True):
        if "profile" in row:
            yield profile_table(
                f"{name}, {mode}", row["profile"], kernel_floors(figures, eager_row)
            )


def profile_table(
    title: str, profile: dict[str, tuple[float, float]], floors: dict[str, float]
) -> Table:
    """List the kernels, largest gap first. Idle time is left out, since the profiler adds to it."""
    gaps = {
        kernel: ms - floors.get(kernel, 0) for kernel, (_, ms) in profile.items() if kernel != IDLE
    }
    table = Table(title, "launches", "ms", "floor, ms", "gap, ms")
    for kernel in sorted(gaps, key=gaps.__getitem__, reverse=True)[:_KERNELS_SHOWN]:
        launches, ms = profile[kernel]
        times = (f"{each:.3f}" for each in (ms, floors.get(kernel, 0), gaps[kernel]))
        table.add_row(Text(kernel[:60]), f"{launches:.0f}", *times)
    return table
