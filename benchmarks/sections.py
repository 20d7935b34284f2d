"""Each section of the benchmark: its jobs, its tables and its targets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from benchmarks import (
    ablation,
    architectures,
    cases,
    decode,
    drafts,
    encoder,
    fp8,
    gdn,
    generation,
    guards,
    indexer,
    long_context,
    modes,
    prefixes,
    qwen,
    sampling,
    serving,
    starting,
    trials,
    viewer,
    vision,
    zoo,
)
from benchmarks.cases import Target
from benchmarks.engines import MODES
from qwen4exp.bench.report import report

TOKENS = (1, 16, 256, 2048)
SIZES = (2048, 1536, 1024, 512, 256, 128, 64, 32, 16, 8)
ORDERS = {"largest alone": SIZES[:1], "largest first": SIZES, "smallest first": SIZES[::-1]}
DEPTHS = (32, 100, 320)
REAL_WIDTHS = ("slice", "bench")

Job = tuple[Any, ...]
"""A function, and its arguments after `alone`."""
Results = dict[str, Any]
"""By the name of the job."""
Tables = Callable[[Results], Iterable[RenderableType]]
Targets = Callable[[Results], Iterable[Target]]


def _no_targets(results: Results) -> Iterable[Target]:
    return ()


@dataclass(frozen=True)
class Section:
    jobs: dict[str, Job]
    tables: Tables
    targets: Targets = _no_targets
    is_solitary: bool = False
    """Its jobs compile while they are timed, or fill the card, so each gets the machine."""
    needs_gpu: bool = True
    has_dry_run: bool = False
    has_separate_jobs: bool = False
    """Its tables and targets can do with any of its jobs."""
    result_of_failure: Callable[[BaseException], Any] | None = None
    """Without it, a job that fails ends the run."""
    case_names: tuple[str, ...] = ()
    """The contenders that take turns within a job. The job takes a choice of them as `names`."""


def _figures(title: str, style: str = ".2f") -> Tables:
    def tables(rows: Results) -> Iterator[Table]:
        table = Table(title, *next(iter(rows.values())))
        for name, row in rows.items():
            table.add_row(name, *(format(figure, style) for figure in row.values()))
        yield table

    return tables


def _on_presets(
    measure: Callable[..., Any],
    tables: Tables,
    targets: Targets = _no_targets,
    presets: tuple[str, ...] = ("bench",),
) -> Section:
    """There is a job for each preset. `tables` and `targets` get the result of one at a time."""

    def all_tables(results: Results) -> Iterator[RenderableType]:
        for preset, result in results.items():
            yield f"The {preset} preset"
            yield from tables(result)

    return Section(
        {preset: (measure, preset) for preset in presets},
        all_tables,
        lambda results: (target for result in results.values() for target in targets(result)),
        is_solitary=True,
        has_separate_jobs=True,
    )


def _serving_tables(result: Results) -> Iterator[RenderableType]:
    yield from _rows("serving")(result)
    yield from _figures("over HTTP", ".3g")(result["idle"])


def _rows(title: str) -> Tables:
    return lambda result: _figures(title, ".4g")(result["rows"])


def _start(title: str, names: Iterable[str]) -> Section:
    return Section(
        {name: (starting.cold_and_warm, name) for name in names},
        _figures(title),
        lambda results: starting.targets({title: results}),
        is_solitary=True,
    )


def _step_tables(results: Results) -> Iterator[Table]:
    table = Table("case", "path", "ms", "quartiles", "over eager", "graphs", "error")
    for case, paths in results.items():
        for path, row in paths.items():
            speed = paths["eager"]["ms"] / row["ms"]
            quartiles = "{:.2f}-{:.2f}".format(*row["quartiles"])
            figures = f"{row['ms']:.2f} {quartiles} {speed:.2f}x {row['graphs']}"
            table.add_row(case, path, *figures.split(), f"{row['error']:.3f}")
        table.add_section()
    yield table


def _step_targets(results: Results) -> Iterator[Target]:
    paths = results["decoder, tokens=1"]
    for peer, bound in (("eager", 5), ("stock", 1.4)):
        speed = paths[peer]["ms"] / paths["graphsplit"]["ms"]
        yield f"one token, speed over {peer}", speed, "at least", bound


def _mode_targets(results: Results) -> Iterator[Target]:
    paths = results["decoder, every mode"]
    for ours, peer, bound in (
        ("breakable", "breakable-cuda-graphs", 1),
        ("compiled, full", "stock", 2.5),
        ("compiled, full", "stock, whole model", 1),
    ):
        yield f"{ours}: speed over {peer}", paths[peer]["ms"] / paths[ours]["ms"], "at least", bound


def _ready_tables(results: Results) -> Iterator[Table]:
    table, row = Table("breakable, ready for", "seconds"), results["breakable"]
    for size, seconds in row["sizes"].items():
        table.add_row(f"{size} tokens", f"{seconds:.2f}")
    table.add_row("the padding check", f"{row['padding check']:.2f}")
    yield table


def _ready_targets(results: Results) -> Iterator[Target]:
    slowest = max(results["breakable"]["sizes"].values())
    yield "breakable, slowest size to get ready, over 0.5 s", slowest / 0.5, "at most", 1


def _memory_targets(results: Results) -> Iterator[Target]:
    for kind in ("allocator", "device"):
        ratio = results["largest first"][kind] / results["largest alone"][kind]
        yield f"ten sizes over the largest alone, {kind} memory", ratio, "at most", 1.3


def _splitting_tables(results: Results) -> Iterable[RenderableType]:
    return _figures("splitting")({name: {"seconds": time} for name, time in results.items()})


def _splitting_targets(results: Results) -> Iterator[Target]:
    ratio = results["320 layers"] / results["32 layers"] / 10
    yield "splitting time per layer, 320 layers over 32", ratio, "at most", 1.3


def _viewer_targets(results: Results) -> Iterator[Target]:
    yield "48 layers in the terminal, over 1 s", results["48 layers"]["terminal, s"], "at most", 1
    yield "480 layers in the browser, over 2 s", results["480 layers"]["page, s"] / 2, "at most", 1


def _gdn_targets(results: Results) -> Iterator[Target]:
    for name, row in results.items():
        yield f"GDN {name}, over flash-linear-attention", row["ours"] / row["peer"], "at most", 1


def _loading_targets(results: Results) -> Iterator[Target]:
    row = results["four layers"]
    shards = (row["peak, GB"] - row["kept, GB"]) / row["shard, GB"]
    yield "loading, host memory above the weights, over one shard", shards, "at most", 1


SECTIONS = {
    "steps": Section(
        {f"decoder, tokens={tokens}": (cases.decoder_steps, tokens) for tokens in TOKENS},
        _step_tables,
        _step_targets,
    ),
    "modes": Section({"decoder, every mode": (modes.one_token,)}, _step_tables, _mode_targets),
    "split-points": Section(
        {"decoder": (modes.split_points,)},
        trials.tables,
        modes.split_point_targets,
        has_dry_run=True,
        has_separate_jobs=True,
        result_of_failure=trials.failed,
        case_names=modes.SPLIT_POINT_CASES,
    ),
    "ready": Section({"breakable": (modes.ready,)}, _ready_tables, _ready_targets),
    "guards": Section(
        {", ".join(setup): (guards.measure, *setup) for setup in guards.SETUPS},
        _figures("host time of a replay", ".0f"),
        guards.targets,
        needs_gpu=False,
    ),
    "traffic": Section(
        {name: (modes.traffic, name) for name in ("compiled", "breakable", "stock")},
        _figures("traffic"),
    ),
    "llama": Section({"Llama 1B, tokens=1": (cases.llama_steps,)}, _step_tables),
    "decode": Section(
        {
            f"{name}, {contender}": (decode.measure, name, contender)
            for name in decode.BOUNDS
            for contender in decode.CONTENDERS
        },
        decode.tables,
        decode.targets,
        has_dry_run=True,
        has_separate_jobs=True,
        result_of_failure=generation.failed,
    ),
    "generate": Section(
        {
            f"{name}, {contender}": (generation.measure, name, contender)
            for name in generation.IN_EVERY_MODE
            for contender in generation.CONTENDERS
        },
        generation.tables,
        generation.targets,
        has_dry_run=True,
        has_separate_jobs=True,
        result_of_failure=generation.failed,
    ),
    "encoder": Section(
        {"MiniLM": (encoder.measure,)},
        trials.tables,
        encoder.targets,
        has_dry_run=True,
        has_separate_jobs=True,
        result_of_failure=trials.failed,
        case_names=encoder.CASES,
    ),
    "hybrid": Section(
        {"Qwen3-Next": (generation.measure_hybrid,)},
        lambda results: _figures("first token of Qwen3-Next", ".3g")(results["Qwen3-Next"]),
        lambda results: generation.hybrid_targets(results["Qwen3-Next"]),
        is_solitary=True,
        has_dry_run=True,
    ),
    "architectures": Section(
        {name: (architectures.measure, name) for name in zoo.ARCHITECTURES},
        architectures.tables,
        architectures.targets,
        has_dry_run=True,
        has_separate_jobs=True,
        result_of_failure=trials.failed,
    ),
    "memory": Section(
        {order: (cases.memory, sizes) for order, sizes in ORDERS.items()},
        _figures("MiB for the sizes recorded", ".0f"),
        _memory_targets,
    ),
    "splitting": Section(
        {f"{layers} layers": (cases.splitting, layers) for layers in DEPTHS},
        _splitting_tables,
        _splitting_targets,
        needs_gpu=False,
    ),
    "start": _start("start", starting.DECODERS),
    "qwen4exp-start": _start("qwen4exp-start", starting.MODES),
    "viewer": Section(
        {f"{layers} layers": (viewer.measure, layers) for layers in (48, 480)},
        _figures("viewer"),
        _viewer_targets,
        needs_gpu=False,
    ),
    "qwen4exp": _on_presets(
        qwen.steps, lambda result: report(result, profiles=True), qwen.targets, REAL_WIDTHS
    ),
    "passes": _on_presets(
        ablation.measure, lambda result: [ablation.table(result)], ablation.targets
    ),
    "drafts": _on_presets(drafts.measure, _rows("drafts"), drafts.targets),
    "indexer": Section(
        {"one layer": (indexer.measure,)},
        lambda results: _rows("indexer")(results["one layer"]),
        lambda results: indexer.targets(results["one layer"]),
    ),
    "fp8-experts": _on_presets(fp8.experts, _rows("fp8-experts"), fp8.targets, ("slice",)),
    "fp8-accuracy": _on_presets(fp8.indexer_accuracy, _rows("fp8-accuracy")),
    "sampling": _on_presets(sampling.measure, _rows("sampling"), sampling.targets),
    "serving": _on_presets(serving.measure, _serving_tables, serving.targets, REAL_WIDTHS),
    "step-sizes": _on_presets(serving.step_sizes, _rows("step-sizes"), presets=("slice",)),
    "prefixes": _on_presets(prefixes.measure, _rows("prefixes"), prefixes.targets),
    "tower": Section(
        {mode: (vision.tower, mode) for mode in MODES}, _figures("tower"), vision.tower_targets
    ),
    "text-beside-tower": Section(
        {mode: (vision.text, mode) for mode in MODES},
        _figures("text, with and without the tower, ms", ".3f"),
        vision.text_targets,
        is_solitary=True,
    ),
    "long-context": _on_presets(
        long_context.measure, _rows("context"), long_context.targets, ("slice",)
    ),
    "delta-rule": Section(
        {"prefill of 2,048": (gdn.delta_rule, 2048)},
        _figures("delta-rule", ".0f"),
        lambda results: [
            (f"delta rule, {name}, over 125 µs", row["µs"] / 125, "at most", 1)
            for name, row in results.items()
        ],
    ),
    "gdn": Section(
        {name: (gdn.compare, *sizes) for name, sizes in gdn.CASES.items()},
        _figures("gdn"),
        _gdn_targets,
    ),
    "loading": Section(
        {"four layers": (qwen.loading,)}, _figures("loading"), _loading_targets, needs_gpu=False
    ),
}
