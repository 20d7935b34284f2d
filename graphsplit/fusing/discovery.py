"""Find the passes that installed packages offer."""

import functools
from collections.abc import Callable, Collection, Mapping
from importlib.metadata import entry_points
from typing import Any

from graphsplit.errors import GraphsplitError, suggest, summary_of, warn

Passes = Mapping[str, Callable[[Any], None]]
"""By name, in the order in which they run. Each takes a `Rewriting`."""


def selected_passes(names: Collection[str] | None) -> Passes:
    """None stands for all."""
    if names is not None and not names:
        return {}
    offered = {name: run for offer in _offers() for name, run in offer().items()}
    return {name: run for name, run in offered.items() if names is None or name in names}


def check_names(names: Collection[str]) -> None:
    for name in sorted(set(names) - selected_passes(names).keys()):
        known = list(selected_passes(None))
        raise GraphsplitError(
            f"no pass is named {name!r}.{suggest(name, known)} An epilogue's pass has the name of "
            f"its fused op, once it is declared. The passes are: {', '.join(known) or 'none'}."
        )


@functools.cache
def _offers() -> list[Callable[[], Passes]]:
    offers = []
    for point in sorted(entry_points(group="graphsplit.passes"), key=lambda point: point.name):
        try:
            offer = point.load()
            if not isinstance(offer(), Mapping):
                raise TypeError("it must return a dict from names to passes")
            offers.append(offer)
        except Exception as error:
            warn(
                f"leaving out the passes of {point.value}, which failed to load "
                f"({summary_of(error)}). Repair or uninstall its package."
            )
    return offers
