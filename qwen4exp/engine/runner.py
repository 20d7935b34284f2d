"""Turn chunks into tensors, and call the model under the right kind of graphs."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import graphsplit
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.settings import Settings
from qwen4exp.state import Pool


class Runner:
    def __init__(self, model: Qwen4Exp, pool: Pool, settings: Settings, max_len: int) -> None:
        self._pool, self._settings = pool, settings
        self._model = graphsplit.wrap(model, settings.mode, **settings.wrap_options)
        self._decode_graphs = settings.wrap_options["graphs"]
        self._prefill_graphs = "none" if self._decode_graphs == "none" else "piecewise"
        shape = pool.slots + 1, pool.layout.pages_for(max_len)
        self._page_table = torch.full(shape, SCRATCH, dtype=torch.int32, device=settings.device)

    def run(self, chunks: Sequence[Chunk]) -> Tensor:
        """The hidden state of each token. Chunks of one token must come first."""
        for request, start, _ in chunks:
            if start == 0:
                self._page_table[request.slot, : len(request.pages)] = self._tensor(request.pages)
        rows = [(request, index) for request, start, end in chunks for index in range(start, end)]
        starts = list(itertools.accumulate((chunk.length for chunk in chunks), initial=0))
        singles = sum(chunk.length == 1 for chunk in chunks)

        # Embedding here lets one set of graphs serve prompts with and without their own.
        ids = self._tensor([request.tokens[index] for request, index in rows])
        embeddings = self._model.embed(ids)
        for (request, start, end), row in zip(chunks, starts, strict=False):
            if (own := request.prompt.embeddings) is not None and start < len(own):
                embeddings[row : row + end - start] = own[start:end]

        # A decode's metadata must keep its shape. A prefill is spared the pages that nobody has.
        pages = self._pool.layout.pages_for(max(chunk.end for chunk in chunks))
        batch = Batch(
            slots=self._tensor([request.slot for request, _ in rows]),
            indices=self._tensor([index for _, index in rows]),
            page_table=self._page_table if singles == len(chunks) else self._page_table[:, :pages],
            prefill_starts=self._tensor(starts[singles:]),
        )
        positions = self._tensor([request.position(index) for request, index in rows])
        return self._call(ids, positions, embeddings, batch)

    def warm_up(self) -> None:
        """Compile and record every batch that can come, on the scratch slot."""
        sizes = self._settings.wrap_options["capture_sizes"]
        if not self._settings.uses_graphs or not sizes:
            return
        requests = min(self._pool.slots, self._settings.max_num_batched_tokens)
        widest = min((size for size in (1, *sizes) if size >= requests), default=max(sizes))

        def step(tokens: int, decodes: bool) -> None:
            ids, zeros = self._tensor([0] * tokens), self._tensor([0] * tokens)
            table = self._page_table if decodes else self._page_table[:, :1]
            starts = self._tensor([tokens] if decodes else [0, tokens])
            batch = Batch(zeros + SCRATCH, zeros, table, starts)
            self._call(ids, self._tensor([[0, 0, 0]] * tokens), self._model.embed(ids), batch)

        shown = self._settings.progress_bar
        graphsplit.warm_up(self._model, lambda n: step(n, False), progress_bar=shown)
        if self._decode_graphs == "full":
            graphsplit.warm_up(self._model, lambda n: step(n, n <= widest), progress_bar=shown)

    def _call(self, ids: Tensor, positions: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        graphs = self._decode_graphs if batch.is_decode else self._prefill_graphs
        with graphsplit.metadata(**batch._asdict()), graphsplit.use_graphs(graphs):
            return self._model(ids, positions, self._pool.layers, embeddings)

    def _tensor(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._settings.device)
