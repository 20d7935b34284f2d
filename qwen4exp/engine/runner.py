"""Queue a step's work on the device: the model, the choice of tokens, and the next drafts."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor

from qwen4exp.engine.graphs import Graphed
from qwen4exp.engine.inputs import Inputs, Rows
from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import Request, Sampling
from qwen4exp.engine.sampling import Choices, Outcome
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import upload
from qwen4exp.model import Qwen4Exp
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.ops.frontier import Frontier, advance
from qwen4exp.ops.launching import IS_INTERPRETED
from qwen4exp.settings import Settings
from qwen4exp.state import Pool


class Runner:
    def __init__(
        self, model: Qwen4Exp, pool: Pool, frontier: Frontier, settings: Settings, max_len: int
    ) -> None:
        self._model, self._frontier, self._settings = model, frontier, settings
        self._inputs, self._slots, self._max_len = (
            Inputs(pool, frontier, max_len),
            pool.slots,
            max_len,
        )
        last = model.config.draft_layer
        self._target, self._drafter = Graphed(model, "ids", pool.layers[:last], settings), None
        if settings.draft_tokens:
            assert model.mtp is not None
            self._drafter = Graphed(model.mtp, "streams", pool.layers[last], settings)

    def run(self, chunks: Sequence[Chunk]) -> tuple[Tensor, Outcome | None]:
        """Returns each row's hidden state too. Decodes must come first. Nothing here waits."""
        rows = self._inputs.of_step(chunks)
        ids, positions, batch, choosing = rows
        streams, hidden = self._target(batch, ids, positions, self._embed(ids, chunks, lead=0))
        # With a token chosen after every row, accepting the drafts that equal those tokens keeps
        # the model's distribution: a draft then has the very chance that the model gives it.
        owners = [
            c.request for c in chunks if c.chooses for _ in range(c.length * c.is_decode or 1)
        ]
        if not owners:
            self._draft(chunks, rows, streams, choosing, choosing)
            return hidden, None
        logits = self._model.logits(_select(hidden, choosing))
        choices = Choices(logits, owners, _select(batch.indices, choosing))
        accepted, last_rows = advance(self._frontier, ids, choices.tokens, choosing, batch)
        outcome = Outcome(choices, accepted)
        self._draft(chunks, rows, streams, choices.tokens, last_rows)
        return hidden, outcome

    def _draft(
        self,
        chunks: Sequence[Chunk],
        rows: Rows,
        streams: Tensor,
        chosen: Tensor,
        last_rows: Tensor,
    ) -> None:
        """The first draft comes from a pass over the step's own rows, and each other from one row.

        That pass also writes state for rejected rows, which is written again before it is read.
        """
        if self._drafter is None:
            return
        embeddings = self._embed(_next_ids(chunks, rows, chosen), chunks, lead=1)
        results = self._drafter(rows.batch, streams, rows.positions, embeddings)
        if not (requests := [chunk.request for chunk in chunks if chunk.chooses]):
            return
        streams, hidden, slots = (_select(x, last_rows) for x in (*results, rows.batch.slots))
        for draft in range(self._settings.draft_tokens):
            if draft:
                ids, positions, batch, _ = self._inputs.of_draft(requests, draft - 1)
                streams, hidden = self._drafter(batch, streams, positions, self._model.embed(ids))
            self._frontier.tokens[slots, 1 + draft] = self._model.logits(hidden).argmax(1).int()

    def _embed(self, ids: Tensor, chunks: Sequence[Chunk], lead: int) -> Tensor:
        """Embedding here lets one set of graphs serve prompts with and without their own."""
        embeddings, row = self._model.embed(ids), 0
        for chunk in chunks:
            if (own := chunk.request.prompt.embeddings) is not None and not chunk.is_decode:
                own = own[chunk.start + lead : chunk.end + lead]
                embeddings[row : row + len(own)] = own
            row += chunk.length
        return embeddings

    def warm_up(self) -> None:
        """Compile and record every batch that can come, on the scratch slot."""
        settings, drafter = self._settings, self._drafter
        records = settings.uses_graphs and settings.wrap_options["capture_sizes"]
        with self._target.plainly(), drafter.plainly() if drafter else nullcontext():
            for chunks in self._rehearsals(bool(records)):
                self._frontier.indices[SCRATCH] = 0
                self.run(chunks)
        if not records:
            return
        self._target.record(self._blank_ids, [settings.width], self._slots)
        if drafter:
            widths = [settings.width, 1][: settings.draft_tokens]
            drafter.record(self._blank_streams, widths, self._slots)

    def _rehearsals(self, records: bool) -> list[list[Chunk]]:
        """Steps that launch every kernel. Without kernels, one shows that the parts fit."""
        settings, most = self._settings, self._settings.max_num_batched_tokens
        if IS_INTERPRETED and settings.kernels:
            return []

        def prefills(tokens: int, context: int = 0) -> list[Chunk]:
            """As many as the length limit calls for. A token is chosen after the last."""
            whole, rest = divmod(tokens - 1, self._max_len - 1)
            chunks = []
            for length, new_tokens in [(self._max_len - 1, 0)] * whole + [(rest + 1, 1)]:
                end = max(length, context)
                request = Request(Prompt([0] * end), Sampling(), end + new_tokens)
                chunks.append(Chunk(request, end - length, end))
            return chunks

        if not settings.kernels:
            return [prefills(1)]
        counts = {min(2**power, most) for power in range((most - 1).bit_length() + 1)}
        if records and settings.mode == "breakable":
            # Without a compiler, the run before each recording launches the same kernels.
            counts -= {*settings.wrap_options["capture_sizes"]}
        decode = prefills(1)[0]._replace(end=settings.width, is_decode=True)
        # Largest first, so that the smaller reuse its memory.
        steps = [prefills(tokens) for tokens in sorted(counts | {1}, reverse=True)]
        return [*steps, [decode, *prefills(1, context=self._max_len - 1)]]

    def _blank_ids(self, tokens: int, width: int | None) -> tuple[Batch, Tensor, Tensor, Tensor]:
        ids, positions, batch, _ = self._inputs.blank(tokens, width)
        return batch, ids, positions, self._model.embed(ids)

    def _blank_streams(
        self, tokens: int, width: int | None
    ) -> tuple[Batch, Tensor, Tensor, Tensor]:
        batch, _, positions, embeddings = self._blank_ids(tokens, width)
        streams = embeddings[:, None].repeat(1, self._model.config.hc_count, 1)
        return batch, streams, positions, embeddings


def _select(x: Tensor, rows: Tensor) -> Tensor:
    """`rows` rise, so as many as `x` has are all of them."""
    return x if len(rows) == len(x) else x.index_select(0, rows)


def _next_ids(chunks: Sequence[Chunk], rows: Rows, chosen: Tensor) -> Tensor:
    """The token after each row: the prompt's next one, or the one that was chosen."""
    if rows.batch.is_decode:
        return chosen
    ids: list[int] = []
    for request, start, end, is_decode in chunks:
        known = [] if is_decode else request.tokens[start + 1 : end + 1]
        ids += known + [0] * (end - start - len(known))
    return upload(ids, chosen.device).index_put_((rows.choosing,), chosen)
