"""Turn scheduled chunks into the model's inputs, which a step uploads all at once."""

import itertools
import struct
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.engine.prompts import Prompt
from qwen4exp.engine.requests import EngineRequest, SamplingParams
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.step import GivenEmbeddings
from qwen4exp.engine.transfers import integers, upload_together
from qwen4exp.model.state import StatePool
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.ops.decode_state import ID, INDEX, POSITIONS, ROW_WIDTH, SETTINGS, DecodeState

_SETTINGS = struct.Struct("5d")


class ModelInputs(NamedTuple):
    rows: Tensor
    """What `ops.decode_state` describes."""
    batch: Batch
    """Its slots and indices are unset until `fill_rows` has run."""
    logits_indices: Tensor | None
    """All rows of decodes, and the last of a prompt. Without prefills, this is None."""


class InputBuilder:
    def __init__(
        self, pool: StatePool, decode_state: DecodeState, max_len: int, decode_rows: int
    ) -> None:
        self._device, self._layout = pool.memory.device, pool.layout
        self._vocabulary = pool.sampler["counts"].shape[1]
        # A request can pass its limit by the drafts of the step that the host has not read, by
        # those of the next step, and by the drafting after that. Such rows go to the scratch page.
        self._overrun = [SCRATCH] * pool.layout.pages_for(3 * pool.layout.drafts)
        shape = pool.slots + 1, pool.layout.pages_for(max_len) + len(self._overrun)
        self.page_table = torch.full(shape, SCRATCH, dtype=torch.int32, device=self._device)
        # A slice of this is far quicker to make than an array of a range.
        self._counting = integers(range(max_len + pool.layout.width))
        self._accepted = decode_state.accepted if pool.layout.drafts else None
        # A full graph uses these in place, so a decode copies no metadata.
        slots, indices, count = map(self.page_table.new_zeros, (decode_rows, decode_rows, 1))
        self._decode_batches = {
            width: Batch(slots, indices, self.page_table, count, 0, 0, width, self._accepted)
            for width in range(1, pool.layout.width + 1)
        }

    def for_step(self, chunks: Sequence[Chunk]) -> ModelInputs:
        """Build a step's inputs. Decodes must come first, and have equal lengths."""
        return self._upload(chunks, lead=0)

    def for_draft(self, requests: Sequence[EngineRequest], draft: int) -> ModelInputs:
        """Build the draft layer's inputs for one draft, which is counted from 0.

        A row of the draft layer holds the token after its own, which is that draft.
        """
        return self._upload([Chunk(each, draft, draft + 1, True) for each in requests], lead=1)

    def dummy(self, tokens: int, width: int | None) -> ModelInputs:
        """Build inputs on the scratch slot: decodes of `width` rows, or a prefill if it is None."""
        request = EngineRequest(Prompt([0]), SamplingParams(), 2)
        rows = self._rows(Chunk(request, 0, 1), lead=0) * tokens
        parts = rows, integers([0, tokens]), integers([0])
        on_device, starts, snapshots = upload_together(parts, self._device)
        prefill = self._batch(tokens, tokens, 1, 1, starts, snapshots, 1)
        batch = self._decode_batches[width] if width else prefill
        return ModelInputs(on_device.view(-1, ROW_WIDTH), batch, None)

    def _upload(self, chunks: Sequence[Chunk], lead: int) -> ModelInputs:
        rows = integers()
        for chunk in chunks:
            rows += self._rows(chunk, lead)
        prefills = [chunk for chunk in chunks if not chunk.is_decode]
        width = chunks[0].length if chunks[0].is_decode else 1
        decode_rows = width * (len(chunks) - len(prefills))
        parts = [rows, *self._new_pages(chunks)]
        if prefills:
            parts += *_cut_at_snapshots(prefills, decode_rows), _logits_indices(chunks)
        flat, places, pages, *for_prefills = upload_together(parts, self._device)
        if len(pages):
            self.page_table.view(-1).index_put_((places,), pages)
        if not prefills:
            return ModelInputs(flat.view(-1, ROW_WIDTH), self._decode_batches[width], None)
        tokens, (starts, snapshots, logits_indices) = len(rows) // ROW_WIDTH, for_prefills
        sizes = tokens, tokens - decode_rows, max(chunk.end for chunk in prefills), width
        batch = self._batch(*sizes, starts, snapshots, self._pages_in_use(chunks))
        return ModelInputs(flat.view(-1, ROW_WIDTH), batch, logits_indices)

    def _rows(self, chunk: Chunk, lead: int) -> "array[int]":
        request, own = chunk.request, range(chunk.start, chunk.end)
        row = integers([0, request.slot, 0, *[request.shift] * 3])
        row.frombytes(_SETTINGS.pack(*request.settings_for(self._vocabulary)))
        assert len(row) == SETTINGS.stop
        rows = row * len(own)
        rows[INDEX::ROW_WIDTH] = self._counting[own.start : own.stop]
        if chunk.is_decode:
            rows[ID::ROW_WIDTH] = self._counting[own.start + lead : own.stop + lead]
            return rows
        rows[ID::ROW_WIDTH] = integers(request.tokens[own.start : own.stop])
        for axis in range(3 if request.given_positions else 0):
            positions = request.given_positions[3 * own.start + axis : 3 * own.stop : 3]
            shifts = (position - index for position, index in zip(positions, own, strict=True))
            rows[POSITIONS.start + axis :: ROW_WIDTH] = integers(shifts)
        return rows

    def _new_pages(self, chunks: Sequence[Chunk]) -> tuple["array[int]", "array[int]"]:
        """Return the places in the page table that change, and their pages."""
        places, pages = integers(), integers()
        for request, *_ in chunks:
            if request.mapped_pages < len(request.pages):
                new = request.pages[request.mapped_pages :] + self._overrun
                first = request.slot * self.page_table.shape[1] + request.mapped_pages
                places.extend(range(first, first + len(new)))
                pages.fromlist(new)
                request.mapped_pages = len(request.pages)
        return places, pages

    def _pages_in_use(self, chunks: Sequence[Chunk]) -> int:
        ahead = 2 * self._layout.width
        ends = (len(c.request.tokens) + ahead if c.is_decode else c.end for c in chunks)
        return self._layout.pages_for(max(ends))

    def _batch(
        self,
        tokens: int,
        prefill_rows: int,
        context: int,
        width: int,
        starts: Tensor,
        snapshots: Tensor,
        pages: int,
    ) -> Batch:
        slots, indices = starts.new_empty(tokens), starts.new_empty(tokens)
        sizes = prefill_rows, context, width
        table = self.page_table[:, :pages]
        return Batch(slots, indices, table, starts, *sizes, self._accepted, snapshots)


def given_embeddings(chunks: Sequence[Chunk], lead: int) -> GivenEmbeddings:
    """Return the prompts' own embeddings. With a `lead` of 1, each row gets the next token's."""
    starts = itertools.accumulate((chunk.length for chunk in chunks), initial=0)
    return [
        (row, own[chunk.start + lead : chunk.end + lead])
        for chunk, row in zip(chunks, starts, strict=False)
        if not chunk.is_decode and (own := chunk.request.prompt.embeddings) is not None
    ]


def _logits_indices(chunks: Sequence[Chunk]) -> "array[int]":
    rows = integers()
    for chunk, end in zip(chunks, itertools.accumulate(c.length for c in chunks), strict=True):
        if chunk.is_sampled:
            rows.extend(range(end - chunk.sampled_rows, end))
    return rows


def _cut_at_snapshots(prefills: Sequence[Chunk], row: int) -> tuple["array[int]", "array[int]"]:
    """Return `Batch.prefill_starts` and `Batch.snapshot_slots`, for prefills from `row` on."""
    starts, slots = integers([row]), integers()
    for chunk in prefills:
        for position, slot in (*chunk.snapshots, (chunk.end, 0)):
            starts.append(row + position - chunk.start)
            slots.append(slot)
        row += chunk.length
    return starts, slots
