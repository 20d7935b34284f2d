"""One step as a module, so that a decode's full graph runs from its rows to its tokens.

A step with a prefill samples from few of its rows, so it leaves that to `ModelRunner`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import graphsplit
from qwen4exp.model.model import Qwen4Exp
from qwen4exp.model.state import LayerState
from qwen4exp.ops.batch import Batch, current_batch
from qwen4exp.ops.decode_state import RESULT_WIDTH, SETTINGS, DecodeState, advance, fill_rows
from qwen4exp.ops.sampling import sample
from qwen4exp.ops.vocabulary import embed, write_logits

GivenEmbeddings = Sequence[tuple[int, Tensor]]
"""The first row and the embeddings of each run of rows that has its own, such as an image."""


class Step(nn.Module):
    """The model between `begin_step` and `end_step`, with the memory that these write to."""

    def __init__(
        self, model: Qwen4Exp, state: list[LayerState], decode_state: DecodeState, decode_rows: int
    ) -> None:
        super().__init__()
        self.model, self.state = model, state
        self.tokens, self.indices, self.accepted = decode_state
        self.has_drafts = self.tokens.shape[1] > 1
        self.logits = model.head.new_empty(decode_rows, model.config.vocab_size)
        self.results = self.tokens.new_zeros(decode_rows, RESULT_WIDTH, dtype=torch.float64)
        self.every_row = torch.arange(decode_rows, dtype=torch.int32, device=self.tokens.device)

    def forward(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Return the hidden states. With drafts, the streams, ids and positions follow."""
        model, kept = self.model, (self.tokens, self.indices, self.accepted)
        ids, positions, x = begin_step(rows, model.embed_tokens.weight, model.first_token, *kept)
        streams, hidden = model(ids, positions, self.state, x)
        outputs = self.logits, self.results, *kept
        end_step(hidden, rows, model.head, model.first_token, self.every_row, *outputs)
        return (hidden, streams, ids, positions) if self.has_drafts else (hidden,)


def with_given(embeddings: Tensor, given: GivenEmbeddings) -> Tensor:
    for row, own in given:
        embeddings[row : row + len(own)] = own
    return embeddings


def draw(
    logits: Tensor,
    scores: Tensor | None,
    rows: Tensor,
    logits_indices: Tensor,
    decode_state: DecodeState,
    results: Tensor,
    batch: Batch,
) -> Tensor:
    """Sample a token after each row at `logits_indices`, verify the drafts, and return them all.

    A draft is accepted if it equals the token that is sampled in its place. So it is accepted with
    the model's own probability, and the distribution is kept.
    """
    settings = select(rows, logits_indices)[:, SETTINGS].view(torch.float64)
    tokens, logprobs = sample(logits, scores, settings, select(batch.indices, logits_indices))
    advance(decode_state, tokens, logprobs, logits_indices, results, batch)
    return tokens


def select(x: Tensor, indices: Tensor) -> Tensor:
    """Select rows. `indices` is increasing, so if it is as long as `x`, it lists them all."""
    return x if len(indices) == len(x) else x.index_select(0, indices)


@graphsplit.allow_padding
@graphsplit.split_op("qwen4exp::begin_step", mutates_args=())
def begin_step(
    rows: Tensor,
    table: Tensor,
    first_token: int | None,
    tokens: Tensor,
    indices: Tensor,
    accepted: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the ids, positions and embeddings. This completes the batch for the ops after it."""
    batch = current_batch(len(rows))
    ids, positions = fill_rows(DecodeState(tokens, indices, accepted), rows, batch)
    given = () if batch.is_decode else graphsplit.current_metadata().embeddings
    return ids, positions, with_given(embed(ids, table, first_token), given)


@begin_step.register_fake
def _(rows: Tensor, table: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    count = rows.shape[0]
    return rows.new_empty(count), rows.new_empty(count, 3), table.new_empty(count, table.shape[1])


@graphsplit.allow_padding
@graphsplit.split_op(
    "qwen4exp::end_step", mutates_args=("logits", "results", "tokens", "indices", "accepted")
)
def end_step(
    hidden: Tensor,
    rows: Tensor,
    head: Tensor,
    first_token: int | None,
    every_row: Tensor,
    logits: Tensor,
    results: Tensor,
    tokens: Tensor,
    indices: Tensor,
    accepted: Tensor,
) -> None:
    """In a batch of decodes, apply the head, and `draw` from the raw logits."""
    if (batch := current_batch(count := len(rows))).is_decode:
        own = write_logits(hidden, head, first_token, logits[:count])
        decode_state = DecodeState(tokens, indices, accepted)
        draw(own, None, rows, every_row[:count], decode_state, results[:count], batch)


end_step.register_fake(lambda *_: None)
