"""Turn chunks into tensors, and call the model under the right kind of graphs."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

import graphsplit
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.engine.sampling import Choices
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import upload, upload_together
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.ops.launching import IS_INTERPRETED
from qwen4exp.ops.linear import STREAMED_TOKENS
from qwen4exp.settings import Settings
from qwen4exp.state import Pool


class Runner:
    def __init__(self, model: Qwen4Exp, pool: Pool, settings: Settings, max_len: int) -> None:
        self._pool, self._settings, self._max_len = pool, settings, max_len
        # The same kernels, fused ones included, with neither graphs nor a compiler.
        plain_mode = "eager" if settings.mode == "eager" else "breakable"
        passes = settings.wrap_options.get("passes")
        self._plain_model = graphsplit.wrap(model, plain_mode, graphs="none", passes=passes)
        self._model = graphsplit.wrap(model, settings.mode, **settings.wrap_options)
        self._decode_graphs = settings.wrap_options["graphs"]
        self._prefill_graphs = "none" if self._decode_graphs == "none" else "piecewise"
        shape = pool.slots + 1, pool.layout.pages_for(max_len)
        self._page_table = torch.full(shape, SCRATCH, dtype=torch.int32, device=settings.device)

    def run(self, chunks: Sequence[Chunk], last: Choices | None = None) -> Tensor:
        """The hidden state of each token, without waiting for the device.

        Chunks whose token is among the `last` choices come first, then the other singles.
        """
        device = self._settings.device
        tokens: list[int] = []
        slots: list[int] = []
        indices: list[int] = []
        positions: list[list[int]] = []
        for request, start, end in chunks:
            if start == 0:
                self._page_table[request.slot, : len(request.pages)] = upload(request.pages, device)
            tokens += request.tokens[start:end] or [0]
            slots += [request.slot] * (end - start)
            indices += range(start, end)
            positions += map(request.position, range(start, end))
        starts = list(itertools.accumulate((chunk.length for chunk in chunks), initial=0))
        prefills = [chunk for chunk in chunks if chunk.length > 1]
        singles = len(chunks) - len(prefills)
        rows = {request: row for row, request in enumerate(last.requests if last else ())}
        sources = [rows[chunk.request] for chunk in chunks if chunk.is_on_device]

        ids = upload(tokens, device)
        *metadata, last_rows = upload_together([slots, indices, starts[singles:], sources], device)
        if last and sources:
            torch.index_select(last.tokens, 0, last_rows, out=ids[: len(sources)])
        # Embedding here lets one set of graphs serve prompts with and without their own.
        embeddings = self._model.embed(ids)
        for (request, start, end), row in zip(chunks, starts, strict=False):
            if (own := request.prompt.embeddings) is not None and start < len(own):
                embeddings[row : row + end - start] = own[start:end]

        longest = max(chunk.end for chunk in chunks)
        context = max((chunk.end for chunk in prefills), default=0)
        batch = self._batch(metadata, len(tokens) - singles, context, longest)
        return self._call(self._model, ids, upload(positions, device), embeddings, batch)

    def warm_up(self) -> None:
        """Compile and record every batch that can come, on the scratch slot."""
        most, sizes = (
            self._settings.max_num_batched_tokens,
            self._settings.wrap_options["capture_sizes"],
        )
        records = self._settings.uses_graphs and sizes
        if self._settings.kernels and not IS_INTERPRETED:
            # Without a compiler, the run before each recording launches the same kernels.
            tried = {1, *sizes} if records and self._settings.mode == "breakable" else set()
            # Largest first, so that the smaller reuse its memory.
            for power in range((most - 1).bit_length(), -1, -1):
                if (tokens := min(2**power, most)) not in tried:
                    self._rehearse(self._plain_model, tokens)
            self._rehearse(self._plain_model, min(2, most), context=self._max_len)
        if not records:
            return
        requests = min(self._pool.slots, most)
        widest = min((size for size in (1, *sizes) if size >= requests), default=max(sizes))
        model, shown = self._model, self._settings.progress_bar
        graphsplit.warm_up(
            model, lambda n: self._rehearse(model, n, "piecewise"), progress_bar=shown
        )
        if self._decode_graphs == "full":

            def decode(n: int) -> None:
                self._rehearse(model, n, "full" if n <= widest else "piecewise")

            graphsplit.warm_up(model, decode, progress_bar=shown)

    def _rehearse(
        self, model: Qwen4Exp, tokens: int, graphs: str = "none", context: int = 1
    ) -> None:
        """A decode if the graph is full. Otherwise a single and a prefill, as the tokens allow."""
        singles = tokens if graphs == "full" else int(tokens != 2)
        device, starts = self._settings.device, sorted({singles, tokens})
        metadata = upload_together([[SCRATCH] * tokens, [0] * tokens, starts], device)
        batch = self._batch(metadata, tokens - singles, context * (singles < tokens), context)
        ids, positions = upload([0] * tokens, device), upload([[0, 0, 0]] * tokens, device)
        hidden = self._call(model, ids, positions, model.embed(ids), batch, graphs)
        logits = model.logits(hidden[:STREAMED_TOKENS])
        Choices(logits, [Request(Prompt([0]), Sampling(), 1)] * len(logits))

    def _batch(
        self, metadata: Sequence[Tensor], prefill_rows: int, context: int, longest: int
    ) -> Batch:
        slots, indices, starts = metadata
        # A decode's metadata must keep its shape. Others are spared the pages that nobody has.
        pages = self._pool.layout.pages_for(longest) if prefill_rows else None
        return Batch(slots, indices, self._page_table[:, :pages], starts, prefill_rows, context)

    def _call(
        self,
        model: Qwen4Exp,
        ids: Tensor,
        positions: Tensor,
        embeddings: Tensor,
        batch: Batch,
        graphs: str | None = None,
    ) -> Tensor:
        graphs = graphs or (self._decode_graphs if batch.is_decode else self._prefill_graphs)
        with graphsplit.metadata(**batch._asdict()), graphsplit.use_graphs(graphs):
            return model(ids, positions, self._pool.layers, embeddings)
