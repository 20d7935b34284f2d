"""Queue a step's work on the device: the model, the choice of tokens, and the next drafts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from qwen4exp.engine.graphs import Graphed
from qwen4exp.engine.inputs import Inputs, Rows
from qwen4exp.engine.logits_processor import Penalties
from qwen4exp.engine.sampling import Choices, Outcome
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import LayerState, Pool
from qwen4exp.ops.decode_state import Frontier, advance
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings


class _Held(nn.Module):
    """At every call, graphsplit walks a list anew, but checks a module against its snapshot."""

    def __init__(self, layers: list[LayerState]) -> None:
        super().__init__()
        self.layers = layers

    def __iter__(self) -> Iterator[LayerState]:
        return iter(self.layers)


class Forward(NamedTuple):
    """A call of the model that has been queued."""

    chunks: Sequence[Chunk]
    rows: Rows
    streams: Tensor
    hidden: Tensor
    has_grammars: bool
    """If so, `choose` needs the host to have read the tokens of all earlier steps."""
    ids: Download | None
    """Grammars also need the drafts. They arrive while the model runs."""


class Runner:
    def __init__(
        self,
        model: Qwen4Exp,
        pool: Pool,
        frontier: Frontier,
        settings: Settings,
        max_len: int,
        ranks: Ranks,
    ) -> None:
        self.model, self.frontier, self.settings = model, frontier, settings
        self.inputs = Inputs(pool, frontier, max_len)
        self._penalties = Penalties(pool, frontier, ranks)
        last = model.config.draft_layer
        self.target = Graphed(model, "ids", _Held(pool.layers[:last]), settings)
        self.drafter = None
        if settings.draft_tokens:
            assert model.mtp is not None
            self.drafter = Graphed(model.mtp, "streams", pool.layers[last], settings)

    def forward(self, chunks: Sequence[Chunk]) -> Forward:
        """Decodes must come first."""
        rows = self.inputs.of_step(chunks)
        ids, positions, batch, _ = rows
        has_grammars = any(c.request.sampling.has_grammar and c.chooses for c in chunks)
        download = Download(ids) if has_grammars and self.drafter else None
        streams, hidden = self.target(batch, ids, positions, self._embed(ids, chunks, lead=0))
        return Forward(chunks, rows, streams, hidden, has_grammars, download)

    def choose(self, forward: Forward) -> Outcome | None:
        """Draw the tokens, accept drafts, and make the next ones."""
        chunks, rows, streams, hidden, has_grammars, download = forward
        ids, _, batch, choosing = rows
        choosers = [chunk for chunk in chunks if chunk.chooses]
        if not choosers:
            if self.drafter and any(chunk.request.sampling.max_tokens for chunk in chunks):
                self._follow(self.drafter, chunks, rows, streams, chosen=ids[:0])
            return None
        # With a token chosen after every row, accepting the drafts that equal those tokens keeps
        # the model's distribution: a draft then has the very chance that the model gives it.
        owners = [chunk.request for chunk in choosers for _ in range(chunk.choices)]
        logits = self.model.logits(_select(hidden, choosing))
        indices, scores, penalties = _select(batch.indices, choosing), None, None
        if has_grammars or any(chunk.request.sampling.has_penalties for chunk in choosers):
            scores, penalties = self._penalties.apply(logits, choosers, rows, indices, download)
        choices = Choices(logits, owners, indices, scores)
        accepted, last_rows = advance(self.frontier, ids, choices.tokens, choosing, batch)
        outcome = Outcome(choices, accepted)
        if penalties is not None:
            self._penalties.count(penalties, choices.tokens)
        if self.drafter:
            results = self._follow(self.drafter, chunks, rows, streams, choices.tokens)
            newest = (_select(x, last_rows) for x in (*results, batch.slots))
            self._draft(self.drafter, choosers, *newest)
        return outcome

    def _follow(
        self, drafter: Graphed, chunks: Sequence[Chunk], rows: Rows, streams: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the draft layer over the step's own rows.

        That also writes state for rejected rows, which is written again before it is read.
        """
        embeddings = self._embed(_next_ids(chunks, rows, chosen), chunks, lead=1)
        return drafter(rows.batch, streams, rows.positions, embeddings)

    def _draft(
        self,
        drafter: Graphed,
        chunks: Sequence[Chunk],
        streams: Tensor,
        hidden: Tensor,
        slots: Tensor,
    ) -> None:
        """From what `_follow` gave for each request's last accepted row."""
        requests = [chunk.request for chunk in chunks]
        for draft in range(self.settings.draft_tokens):
            if draft:
                ids, positions, batch, _ = self.inputs.of_draft(requests, draft - 1)
                streams, hidden = drafter(batch, streams, positions, self.model.embed(ids))
            self.frontier.tokens[slots, 1 + draft] = self.model.logits(hidden).argmax(1).int()

    def _embed(self, ids: Tensor, chunks: Sequence[Chunk], lead: int) -> Tensor:
        """Embedding here lets one set of graphs serve prompts with and without their own."""
        embeddings, row = self.model.embed(ids), 0
        for chunk in chunks:
            if (own := chunk.request.prompt.embeddings) is not None and not chunk.is_decode:
                own = own[chunk.start + lead : chunk.end + lead]
                embeddings[row : row + len(own)] = own
            row += chunk.length
        return embeddings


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
    return upload(integers(ids), chosen.device).index_put_((rows.choosing,), chosen)
