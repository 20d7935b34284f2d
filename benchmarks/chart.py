"""Draw the README's chart from the figures of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qwen4exp.bench.report import floor_ms

_OTHERS, _OURS, _FLOOR, _TEXT, _FAINT_TEXT = "#8c959f", "#0969da", "#d0d7de", "#1f2328", "#59636e"
_BARS = {
    "eager": ("eager", _OTHERS),
    "stock": ("torch.compile, reduce-overhead", _OTHERS),
    "breakable": ("graphsplit, breakable", _OURS),
    "compiled": ("graphsplit, compiled", _OURS),
    "compiled, full": ("graphsplit, compiled, full graph", _OURS),
    "floor": ("memory floor", _FLOOR),
}
_STYLE: dict[Any, Any] = {
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 9,
    "text.color": _TEXT,
    "ytick.labelcolor": _TEXT,
    # No text colour reads well on both light and dark pages, so the chart brings its own ground.
    "figure.facecolor": "white",
    "svg.fonttype": "none",
    "svg.hashsalt": "graphsplit",  # Ids would otherwise be random.
}
_WIDTH_INCHES, _ROW_INCHES = 7.5, 0.26


class _Panel(NamedTuple):
    title: str
    ms: dict[str, float]


def draw(results: dict[str, dict[str, Any]], setup: str, path: Path) -> None:
    """`results` are those of `run.measure`. The suffix of `path` gives the format."""
    # The benchmarks themselves run without it.
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    if not (panels := [*_panels(results)]):
        raise ValueError("there is nothing to chart. Measure `modes` or `qwen4exp`.")
    rows = [len(panel.ms) for panel in panels]
    height = _ROW_INCHES * (sum(rows) + 2 * len(panels) + 1.5)
    with style.context(["default", _STYLE]):
        figure = Figure(
            (_WIDTH_INCHES, height), layout=ConstrainedLayoutEngine(w_pad=0.2, h_pad=0.1)
        )
        grid = figure.add_gridspec(len(panels), height_ratios=rows)
        for index, panel in enumerate(panels):
            _draw_panel(figure.add_subplot(grid[index]), panel)
        figure.supxlabel(f"Lower is better. {setup}", size=8, color=_FAINT_TEXT, wrap=True)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _panels(results: dict[str, dict[str, Any]]) -> Iterator[_Panel]:
    if "modes" in results:
        (paths,) = results["modes"].values()
        yield _Panel("One token through a 32-layer decoder", _charted(paths))
    if "qwen4exp" in results:
        (figures,) = results["qwen4exp"].values()
        batch, context = figures["workloads"]["decodes"][0]
        steps = {mode: each["decodes"][0] for mode, each in figures["modes"].items()}
        title = f"A Qwen4Exp decode step: batch {batch}, context {context:,}"
        yield _Panel(title, _charted(steps) | {"floor": floor_ms(figures, 0)})


def _charted(rows: dict[str, Any]) -> dict[str, float]:
    return {name: rows[name]["ms"] for name in _BARS if name in rows}


def _draw_panel(axes: Any, panel: _Panel) -> None:
    labels, colours = zip(*(_BARS[name] for name in panel.ms), strict=True)
    bars = axes.barh(labels, [*panel.ms.values()], height=0.7, color=colours)
    axes.bar_label(bars, fmt="{:.1f} ms", padding=4)
    axes.set_title(panel.title, loc="left", size=10, weight="bold")
    axes.set(xlim=(0, 1.16 * max(panel.ms.values())), ylim=(len(labels) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0, pad=6)
    axes.spines[:].set_visible(False)
