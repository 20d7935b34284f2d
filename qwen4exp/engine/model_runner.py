"""Queue a step's work on the device: the forward pass, sampling, and the next drafts."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from qwen4exp.engine.encoder import VisionEncoder
from qwen4exp.engine.graphs import GraphedModule
from qwen4exp.engine.inputs import InputBuilder, ModelInputs, given_embeddings
from qwen4exp.engine.logits_processor import LogitsProcessor
from qwen4exp.engine.sampling import StepOutput
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.step import GivenEmbeddings, Step, draw, select, with_given
from qwen4exp.engine.transfers import Download, integers, upload
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import StatePool
from qwen4exp.ops.decode_state import LAST_ROW, RESULT_WIDTH, TOKEN, DecodeState, fill_rows
from qwen4exp.parallel.ranks import Ranks
from qwen4exp.settings import Settings


class ForwardOutput(NamedTuple):
    """A call of the model that has been queued."""

    chunks: Sequence[Chunk]
    inputs: ModelInputs
    hidden: Tensor
    has_grammars: bool
    """Whether `sample_tokens` needs the host to have read the tokens of all earlier steps."""
    draft_ids: Download | None
    """`DecodeState.tokens`, from which grammars take the drafts. It comes while the model runs."""
    streams: Tensor | None = None
    """This and the rest are set if the engine has drafts."""
    ids: Tensor | None = None
    positions: Tensor | None = None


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
        decode_rows = settings.most_decode_rows(pool.slots)
        self.input_builder = InputBuilder(pool, decode_state, max_len, decode_rows)
        self._logits_processor = LogitsProcessor(pool, decode_state, ranks)
        last = model.config.draft_layer
        self._step = Step(model.without_tower(), pool.layers[:last], decode_state, decode_rows)
        self.target = GraphedModule(self._step, ["rows"], settings)
        tower = model.visual
        self.encoder = VisionEncoder(tower, settings, max_len, ranks) if tower else None
        self.drafters: dict[bool, GraphedModule] = {}
        """The draft layer, by whether it proposes drafts. If not, it only fills its caches."""
        for proposes in (True, False) if settings.draft_tokens else ():
            assert model.mtp is not None
            names = "streams", "positions", "embeddings"
            fixed = pool.layers[last], proposes
            self.drafters[proposes] = GraphedModule(model.mtp, names, settings, *fixed)

    def forward(self, chunks: Sequence[Chunk]) -> ForwardOutput:
        """Queue the model's forward pass, which samples too if all chunks are decodes."""
        inputs = self.input_builder.for_step(chunks)
        has_grammars = any(c.request.sampling.has_grammar and c.is_sampled for c in chunks)
        draft_ids = Download(self.decode_state.tokens) if has_grammars and self.drafters else None
        given = self._given(chunks, lead=0)
        hidden, *for_drafts = self.target(inputs.batch, inputs.rows, given=given)
        return ForwardOutput(chunks, inputs, hidden, has_grammars, draft_ids, *for_drafts)

    def sample_tokens(self, forward: ForwardOutput, drafts: int) -> StepOutput | None:
        """Sample the tokens, verify the drafts, and propose so many new ones."""
        sampled_chunks = [chunk for chunk in forward.chunks if chunk.is_sampled]
        if not sampled_chunks:
            if self.drafters:
                self._extend_drafter(forward, None, proposes=False)
            return None
        logits, results = self._draw(forward, sampled_chunks)
        output = StepOutput(sampled_chunks, results, logits)
        if self.drafters:
            extended = self._extend_drafter(forward, results[:, TOKEN].int(), drafts > 0)
            if drafts:
                last_rows = results[: len(sampled_chunks), LAST_ROW].int()
                slots = forward.inputs.batch.slots[: len(forward.hidden)]
                newest = (select(x, last_rows) for x in (*extended, slots))
                self._draft(sampled_chunks, drafts, *newest)
        return output

    def _given(self, chunks: Sequence[Chunk], lead: int) -> GivenEmbeddings:
        """Return the embeddings that do not come from ids: the prompts' own, and their images'."""
        if chunks[-1].is_decode:
            return ()
        images = self.encoder.embeddings(chunks, lead) if self.encoder else ()
        return [*given_embeddings(chunks, lead), *images]

    def _draw(self, forward: ForwardOutput, chunks: Sequence[Chunk]) -> tuple[Tensor, Tensor]:
        """Return the logits of the rows that are sampled from, and the results of `advance`."""
        rows, batch, logits_indices = forward.inputs
        is_processed = forward.has_grammars or any(c.request.sampling.has_penalties for c in chunks)
        if logits_indices is None:
            logits, results = self._step.logits[: len(rows)], self._step.results[: len(rows)]
            if not is_processed:
                return logits, results
            # Drawing again costs microseconds, and spares a second recording of each size.
            logits_indices = self._step.every_row[: len(rows)]
        else:
            logits = self.model.logits(select(forward.hidden, logits_indices))
            results = self._step.results.new_empty(len(logits_indices), RESULT_WIDTH)
        batch, scores, settings = batch.of_length(len(rows)), None, None
        if is_processed:
            scores, settings = self._logits_processor.apply(
                logits,
                chunks,
                forward.ids,
                select(batch.indices, logits_indices),
                forward.draft_ids,
            )
        tokens = draw(logits, scores, rows, logits_indices, self.decode_state, results, batch)
        if settings is not None:
            self._logits_processor.count_tokens(settings, tokens)
        return logits, results

    def _extend_drafter(
        self, forward: ForwardOutput, sampled: Tensor | None, proposes: bool
    ) -> Sequence[Tensor]:
        """Run the draft layer over the step's own rows.

        That also writes state for rejected rows, which is written again before it is read.
        """
        streams, positions = forward.streams, forward.positions
        assert streams is not None
        assert positions is not None
        embeddings = self.model.embed(_next_ids(forward, sampled))
        with_given(embeddings, self._given(forward.chunks, lead=1))
        return self.drafters[proposes](forward.inputs.batch, streams, positions, embeddings)

    def _draft(
        self,
        chunks: Sequence[Chunk],
        count: int,
        streams: Tensor,
        hidden: Tensor,
        slots: Tensor,
    ) -> None:
        """Propose drafts, from `_extend_drafter`'s output at each request's last accepted row."""
        requests, drafter = [chunk.request for chunk in chunks], self.drafters[True]
        for draft in range(count):
            if draft:
                rows, batch, _ = self.input_builder.for_draft(requests, draft - 1)
                ids, positions = fill_rows(self.decode_state, rows, batch.of_length(len(rows)))
                streams, hidden = drafter(batch, streams, positions, self.model.embed(ids))
            self.decode_state.tokens[slots, 1 + draft] = self.model.logits(hidden).argmax(1).int()


def _next_ids(forward: ForwardOutput, sampled: Tensor | None) -> Tensor:
    """Return the token after each row: the prompt's next one, or the one that was sampled."""
    logits_indices = forward.inputs.logits_indices
    if logits_indices is None:
        assert sampled is not None
        return sampled
    ids: list[int] = []
    for request, start, end, is_decode, _ in forward.chunks:
        known = [] if is_decode else request.tokens[start + 1 : end + 1]
        ids += known + [0] * (end - start - len(known))
    on_device = upload(integers(ids), logits_indices.device)
    return on_device if sampled is None else on_device.index_put_((logits_indices,), sampled)
