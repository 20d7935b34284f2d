"""Call the model, or the draft layer, under the right kind of graphs, and record them all."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

import graphsplit
from graphsplit_passes import DECODE_PASSES
from qwen4exp.engine.step import GivenEmbeddings
from qwen4exp.ops.batch import Batch
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings

DummyCall = Callable[[int, int | None], tuple[Batch, Sequence[Tensor]]]
"""Makes a call's batch and inputs on the scratch slot. See `InputBuilder.dummy`."""


class GraphedModule:
    """A module under graphsplit. It takes the `inputs`, with a row for each token, and `fixed`."""

    def __init__(
        self, module: nn.Module, inputs: Sequence[str], settings: Settings, *fixed: Any
    ) -> None:
        self._fixed, self._settings, self._is_uncompiled = fixed, settings, False
        # This runs the same kernels, fused ones included, with neither graphs nor a compiler.
        uncompiled_mode = "eager" if settings.mode == "eager" else "breakable"
        passes = settings.wrap_options.get("passes")
        self._uncompiled = graphsplit.wrap(module, uncompiled_mode, graphs="none", passes=passes)
        # Each width of a decode has recordings of its own.
        room = {"max_recordings": 64 + settings.width * len(settings.capture_sizes)}
        options = room | settings.wrap_options | {"token_dims": dict.fromkeys(inputs, 0)}
        if passes is None:  # The model has kernels of its own, and only those are warmed up.
            options["passes"] = [f"-{name}" for name in DECODE_PASSES]
        self._module = graphsplit.wrap(module, settings.mode, **options)
        self._decode_graphs = settings.wrap_options["graphs"] if settings.uses_graphs else "none"
        self._prefill_graphs = "none" if self._decode_graphs == "none" else "piecewise"

    def __call__(
        self, batch: Batch, *inputs: Tensor, given: GivenEmbeddings = ()
    ) -> Sequence[Tensor]:
        graphs = self._decode_graphs if batch.is_decode else self._prefill_graphs
        module, graphs = (
            (self._uncompiled, "none") if self._is_uncompiled else (self._module, graphs)
        )
        metadata = graphsplit.metadata(**batch.as_metadata(), embeddings=given)
        with metadata, graphsplit.use_graphs(graphs):
            return module(*inputs, *self._fixed)

    @contextmanager
    def uncompiled(self) -> Iterator[None]:
        self._is_uncompiled = True
        try:
            yield
        finally:
            self._is_uncompiled = False

    def record(self, dummy: DummyCall, requests: int, ranks: Ranks) -> None:
        """Record piecewise graphs, and full ones for up to `requests` decodes of each width."""
        sizes = sorted({1, *self._settings.wrap_options["capture_sizes"]})
        # Each pass maps the sizes that it records to their width. It replays others as prefills.
        passes: list[dict[int, int]] = [{}]
        for width in range(self._settings.width, 0, -1) if self._decode_graphs == "full" else ():
            widest = self._settings.most_decode_rows(requests, width)
            passes.append({size: width for size in sizes if width <= size <= widest})

        def step(widths: dict[int, int], tokens: int) -> None:
            # Collectives pair up by their order alone, so no rank may make one call more.
            ranks.require_same(
                f"record {tokens} tokens, with decodes of width {widths.get(tokens)}"
            )
            batch, inputs = dummy(tokens, widths.get(tokens))
            self(batch, *inputs)

        for each in passes:
            shown = self._settings.progress_bar
            graphsplit.warm_up(self._module, functools.partial(step, each), progress_bar=shown)
            ranks.require_same("end a pass of recordings")
