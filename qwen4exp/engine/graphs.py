"""Call the model, or the draft layer, under the right kind of graphs, and record them all."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

import graphsplit
from graphsplit_passes import DECODE_PASSES
from qwen4exp.ops.batch import PER_TOKEN, Batch
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings

DummyInputs = Callable[[int, int | None], tuple[Batch, Tensor, Tensor, Tensor]]
"""Makes a call's arguments on the scratch slot. See `InputBuilder.dummy`."""


class GraphedModule:
    """A module under graphsplit. It takes the input `first`, positions, state and embeddings."""

    def __init__(self, module: nn.Module, first: str, state: Any, settings: Settings) -> None:
        self._state, self._settings, self._is_uncompiled = state, settings, False
        # This runs the same kernels, fused ones included, with neither graphs nor a compiler.
        uncompiled_mode = "eager" if settings.mode == "eager" else "breakable"
        passes = settings.wrap_options.get("passes")
        self._uncompiled = graphsplit.wrap(module, uncompiled_mode, graphs="none", passes=passes)
        names = first, "positions", "embeddings", *(f"metadata.{name}" for name in PER_TOKEN)
        options = settings.wrap_options | {"token_dims": dict.fromkeys(names, 0)}
        if passes is None:  # The model has kernels of its own, and only those are warmed up.
            options["passes"] = [f"-{name}" for name in DECODE_PASSES]
        self._module = graphsplit.wrap(module, settings.mode, **options)
        self._decode_graphs = settings.wrap_options["graphs"] if settings.uses_graphs else "none"
        self._prefill_graphs = "none" if self._decode_graphs == "none" else "piecewise"

    def __call__(
        self, batch: Batch, first: Tensor, positions: Tensor, embeddings: Tensor
    ) -> tuple[Tensor, Tensor]:
        graphs = self._decode_graphs if batch.is_decode else self._prefill_graphs
        module, graphs = (
            (self._uncompiled, "none") if self._is_uncompiled else (self._module, graphs)
        )
        with graphsplit.metadata(**batch.as_metadata()), graphsplit.use_graphs(graphs):
            return module(first, positions, self._state, embeddings)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        self._is_uncompiled = True
        try:
            yield
        finally:
            self._is_uncompiled = False

    def record(
        self, dummy: DummyInputs, widths: Sequence[int], requests: int, ranks: Ranks
    ) -> None:
        """Record piecewise graphs, and full ones for up to `requests` decodes of each width."""
        sizes = sorted({1, *self._settings.wrap_options["capture_sizes"]})
        # Each pass maps the sizes that it records to their width. It replays others as prefills.
        passes: list[dict[int, int]] = [{}]
        for width in widths if self._decode_graphs == "full" else ():
            widest = next((size for size in sizes if size >= requests * width), sizes[-1])
            passes.append({size: width for size in sizes if width <= size <= widest})

        def step(widths: dict[int, int], tokens: int) -> None:
            # Collectives pair up by their order alone, so no rank may make one call more.
            ranks.require_same(
                f"record {tokens} tokens, with decodes of width {widths.get(tokens)}"
            )
            self(*dummy(tokens, widths.get(tokens)))

        for each in passes:
            shown = self._settings.progress_bar
            graphsplit.warm_up(self._module, functools.partial(step, each), progress_bar=shown)
            ranks.require_same("end a pass of recordings")
