"""Queue a step's work on the device: the forward pass, sampling, and the next drafts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from qwen4exp.engine.graphs import GraphedModule
from qwen4exp.engine.inputs import InputBuilder, ModelInputs
from qwen4exp.engine.logits_processor import LogitsProcessor
from qwen4exp.engine.sampling import SamplerOutput, StepOutput
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import LayerState, StatePool
from qwen4exp.ops.decode_state import DecodeState, advance
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings


class _StateList(nn.Module):
    """The layers' state, held in a module.

    At every call, graphsplit walks a list anew, but only checks a module against its snapshot.
    """

    def __init__(self, layers: list[LayerState]) -> None:
        super().__init__()
        self.layers = layers

    def __iter__(self) -> Iterator[LayerState]:
        return iter(self.layers)


class ForwardOutput(NamedTuple):
    """A call of the model that has been queued."""

    chunks: Sequence[Chunk]
    inputs: ModelInputs
    streams: Tensor
    hidden: Tensor
    has_grammars: bool
    """Whether `sample_tokens` needs the host to have read the tokens of all earlier steps."""
    ids: Download | None
    """The input ids, from which grammars take the drafts. They download while the model runs."""


class ModelRunner:
    def __init__(
        self,
        model: Qwen4Exp,
        pool: StatePool,
        decode_state: DecodeState,
        settings: Settings,
        max_len: int,
        ranks: Ranks,
    ) -> None:
        self.model, self.decode_state, self.settings = model, decode_state, settings
        self.input_builder = InputBuilder(pool, decode_state, max_len)
        self._logits_processor = LogitsProcessor(pool, decode_state, ranks)
        last = model.config.draft_layer
        self.target = GraphedModule(model, "ids", _StateList(pool.layers[:last]), settings)
        self.drafter = None
        if settings.draft_tokens:
            assert model.mtp is not None
            self.drafter = GraphedModule(model.mtp, "streams", pool.layers[last], settings)

    def forward(self, chunks: Sequence[Chunk]) -> ForwardOutput:
        """Queue the model's forward pass. Decodes must come first."""
        inputs = self.input_builder.for_step(chunks)
        ids, positions, batch, _ = inputs
        has_grammars = any(c.request.sampling.has_grammar and c.is_sampled for c in chunks)
        download = Download(ids) if has_grammars and self.drafter else None
        streams, hidden = self.target(batch, ids, positions, self._embed(ids, chunks, lead=0))
        return ForwardOutput(chunks, inputs, streams, hidden, has_grammars, download)

    def sample_tokens(self, forward: ForwardOutput) -> StepOutput | None:
        """Sample the tokens, verify the drafts, and propose the next ones."""
        chunks, inputs, streams, hidden, has_grammars, download = forward
        ids, _, batch, logits_indices = inputs
        sampled_chunks = [chunk for chunk in chunks if chunk.is_sampled]
        if not sampled_chunks:
            if self.drafter:
                self._extend_drafter(self.drafter, chunks, inputs, streams, sampled=ids[:0])
            return None
        # A token is sampled after every row, and a draft is accepted if it equals that token. So
        # a draft is accepted with the model's own probability, and the distribution is kept.
        owners = [chunk.request for chunk in sampled_chunks for _ in range(chunk.sampled_rows)]
        logits = self.model.logits(_select(hidden, logits_indices))
        indices, scores, logits_settings = _select(batch.indices, logits_indices), None, None
        if has_grammars or any(chunk.request.sampling.has_penalties for chunk in sampled_chunks):
            scores, logits_settings = self._logits_processor.apply(
                logits, sampled_chunks, inputs, indices, download
            )
        drawn = SamplerOutput(logits, owners, indices, scores)
        accepted, last_rows = advance(self.decode_state, ids, drawn.tokens, logits_indices, batch)
        output = StepOutput(drawn, accepted)
        if logits_settings is not None:
            self._logits_processor.count_tokens(logits_settings, drawn.tokens)
        if self.drafter:
            results = self._extend_drafter(self.drafter, chunks, inputs, streams, drawn.tokens)
            newest = (_select(x, last_rows) for x in (*results, batch.slots))
            self._draft(self.drafter, sampled_chunks, *newest)
        return output

    def _extend_drafter(
        self,
        drafter: GraphedModule,
        chunks: Sequence[Chunk],
        inputs: ModelInputs,
        streams: Tensor,
        sampled: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Run the draft layer over the step's own rows.

        That also writes state for rejected rows, which is written again before it is read.
        """
        embeddings = self._embed(_next_ids(chunks, inputs, sampled), chunks, lead=1)
        return drafter(inputs.batch, streams, inputs.positions, embeddings)

    def _draft(
        self,
        drafter: GraphedModule,
        chunks: Sequence[Chunk],
        streams: Tensor,
        hidden: Tensor,
        slots: Tensor,
    ) -> None:
        """Propose drafts, from `_extend_drafter`'s output at each request's last accepted row."""
        requests = [chunk.request for chunk in chunks]
        for draft in range(self.settings.draft_tokens):
            if draft:
                ids, positions, batch, _ = self.input_builder.for_draft(requests, draft - 1)
                streams, hidden = drafter(batch, streams, positions, self.model.embed(ids))
            self.decode_state.tokens[slots, 1 + draft] = self.model.logits(hidden).argmax(1).int()

    def _embed(self, ids: Tensor, chunks: Sequence[Chunk], lead: int) -> Tensor:
        """Embed outside the graphs, so they serve prompts with and without their own embeddings."""
        embeddings, row = self.model.embed(ids), 0
        for chunk in chunks:
            if (own := chunk.request.prompt.embeddings) is not None and not chunk.is_decode:
                own = own[chunk.start + lead : chunk.end + lead]
                embeddings[row : row + len(own)] = own
            row += chunk.length
        return embeddings


def _select(x: Tensor, rows: Tensor) -> Tensor:
    """Select rows. `rows` is increasing, so if it is as long as `x`, it lists them all."""
    return x if len(rows) == len(x) else x.index_select(0, rows)


def _next_ids(chunks: Sequence[Chunk], inputs: ModelInputs, sampled: Tensor) -> Tensor:
    """Return the token after each row: the prompt's next one, or the one that was sampled."""
    if inputs.batch.is_decode:
        return sampled
    ids: list[int] = []
    for request, start, end, is_decode, _ in chunks:
        known = [] if is_decode else request.tokens[start + 1 : end + 1]
        ids += known + [0] * (end - start - len(known))
    return upload(integers(ids), sampled.device).index_put_((inputs.logits_indices,), sampled)
