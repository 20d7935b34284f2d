"""Draw the README's chart from the figures of a run."""

from pathlib import Path
from typing import Any

from benchmarks.generation import comparisons

_TEXT, _FAINT_TEXT = "#1f2328", "#59636e"
_BARS = {
    "stock torch.compile": "#8c959f",
    "graphsplit.wrap(model)": "#0969da",
    "memory floor": "#d0d7de",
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
_WIDTH_INCHES, _GROUP_INCHES, _BAR_SHARE = 7.5, 0.6, 0.27


def draw(results: dict[str, Any], setup: str, path: Path) -> None:
    """`results` are those of the section `generate`. The suffix of `path` gives the format."""
    # The benchmarks themselves run without it.
    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    groups = {
        name if batch == 1 else f"{name}, batch {batch}": (
            stock["ms"],
            ours["ms"],
            ours["floor ms"],
        )
        for name, batch, ours, stock in comparisons(results)
    }
    if not groups:
        raise ValueError("there is nothing to chart. Measure both contenders of a model.")
    with style.context(["default", _STYLE]):
        size = _WIDTH_INCHES, _GROUP_INCHES * (len(groups) + 1.5)
        figure = Figure(size, layout=ConstrainedLayoutEngine(w_pad=0.2, h_pad=0.1))
        axes = figure.add_subplot()
        for index, (label, colour) in enumerate(_BARS.items()):
            places = [group + (index - 1) * _BAR_SHARE for group in range(len(groups))]
            times = [each[index] for each in groups.values()]
            bars = axes.barh(places, times, height=_BAR_SHARE, color=colour, label=label)
            axes.bar_label(bars, fmt="{:.2f} ms", padding=4, size=8)
        axes.set_title(
            "A token of generate, with its share of the prompt", loc="left", weight="bold"
        )
        axes.set_yticks(range(len(groups)), [*groups])
        longest = max(map(max, groups.values()))
        axes.set(xlim=(0, 1.14 * longest), ylim=(len(groups) - 0.5, -0.5), xticks=[])
        axes.tick_params(length=0, pad=6)
        axes.spines[:].set_visible(False)
        axes.legend(loc="upper right", frameon=False)
        figure.supxlabel(f"Lower is better. {setup}", size=8, color=_FAINT_TEXT, wrap=True)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
