"""Turn scheduled chunks into the model's input tensors."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qwen4exp.engine.requests import EngineRequest
from qwen4exp.engine.scheduler import Chunk
from qwen4exp.engine.transfers import integers, upload, upload_together
from qwen4exp.model.state import StatePool
from qwen4exp.ops.batch import SCRATCH, Batch
from qwen4exp.ops.decode_state import DecodeState, fill_decodes


class ModelInputs(NamedTuple):
    ids: Tensor
    positions: Tensor
    batch: Batch
    logits_indices: Tensor
    """The rows that are sampled from: all of a decode's, and the last of a prompt."""


class InputBuilder:
    def __init__(self, pool: StatePool, decode_state: DecodeState, max_len: int) -> None:
        self._decode_state, self._device = decode_state, pool.memory.device
        self._pages_for, self._width = pool.layout.pages_for, pool.layout.width
        # A request can pass its limit by the drafts of the step that the host has not read, by
        # those of the next step, and by the drafting after that. Such rows go to the scratch page.
        self._overrun = [SCRATCH] * self._pages_for(3 * pool.layout.drafts)
        shape = pool.slots + 1, self._pages_for(max_len) + len(self._overrun)
        self.page_table = torch.full(shape, SCRATCH, dtype=torch.int32, device=self._device)

    def for_step(self, chunks: Sequence[Chunk]) -> ModelInputs:
        """Build a step's inputs. Decodes must come first."""
        self._map_new_pages(chunks)
        return self._rows(chunks, self._width, lead=0)

    def for_draft(self, requests: Sequence[EngineRequest], draft: int) -> ModelInputs:
        """Build the draft layer's inputs for one draft, which is counted from 0.

        A row of the draft layer holds the token after its own, which is that draft.
        """
        return self._rows([Chunk(each, draft, draft + 1, True) for each in requests], 1, lead=1)

    def dummy(self, tokens: int, width: int | None) -> ModelInputs:
        """Build inputs on the scratch slot: decodes of `width` rows, or a prefill if it is None."""
        starts = [tokens - tokens % width] if width else [0, tokens]
        lists = [[SCRATCH] * tokens, [0] * tokens, starts, [0] * (len(starts) - 1), []]
        *metadata, logits_indices = upload_together([*map(integers, lists)], self._device)
        sizes = (0, 0, width) if width else (tokens, 1, self._width)
        ids, positions = (logits_indices.new_zeros(shape) for shape in (tokens, (tokens, 3)))
        batch = self._batch(metadata, self.page_table, *sizes)
        return ModelInputs(ids, positions, batch, logits_indices)

    def _map_new_pages(self, chunks: Sequence[Chunk]) -> None:
        places, pages = integers(), integers()
        for request, *_ in chunks:
            if request.mapped_pages < len(request.pages):
                new = request.pages[request.mapped_pages :] + self._overrun
                first = request.slot * self.page_table.shape[1] + request.mapped_pages
                places.extend(range(first, first + len(new)))
                pages.fromlist(new)
                request.mapped_pages = len(request.pages)
        if pages:
            device_places, device_pages = upload_together([places, pages], self._device)
            self.page_table.view(-1).index_put_((device_places,), device_pages)

    def _rows(self, chunks: Sequence[Chunk], width: int, lead: int) -> ModelInputs:
        tokens, slots, indices, positions, logits_indices = (integers() for _ in range(5))
        for chunk in chunks:
            request, own = chunk.request, range(chunk.start, chunk.end)
            if chunk.is_decode:
                logits_indices.extend(range(len(tokens), len(tokens) + len(own)))
                tokens.extend(range(own.start + lead, own.stop + lead))
                positions.extend([offset + request.shift for offset in own for _ in range(3)])
            else:
                tokens.fromlist(request.tokens[chunk.start : chunk.end])
                logits_indices.extend([len(tokens) - 1] * chunk.is_sampled)
                positions += _positions(request, own)
            slots += integers([request.slot]) * len(own)
            indices.extend(own)
        prefills = [chunk for chunk in chunks if not chunk.is_decode]
        decode_rows = width * (len(chunks) - len(prefills))
        *metadata, device_logits_indices = upload_together(
            [slots, indices, *_cut_at_snapshots(prefills, decode_rows), logits_indices],
            self._device,
        )
        context = max((chunk.end for chunk in prefills), default=0)
        # A decode's metadata must keep its shape. Other batches drop the unused pages.
        table = self.page_table[:, : self._pages_in_use(chunks)] if prefills else self.page_table
        batch = self._batch(metadata, table, len(tokens) - decode_rows, context, width)
        ids, places = upload(tokens, self._device), upload(positions, self._device).view(-1, 3)
        fill_decodes(self._decode_state, ids, places, batch)
        return ModelInputs(ids, places, batch, device_logits_indices)

    def _pages_in_use(self, chunks: Sequence[Chunk]) -> int:
        ends = (len(c.request.tokens) + 2 * self._width if c.is_decode else c.end for c in chunks)
        return self._pages_for(max(ends))

    def _batch(
        self, metadata: Sequence[Tensor], table: Tensor, prefill_rows: int, context: int, width: int
    ) -> Batch:
        slots, indices, starts, snapshot_slots = metadata
        accepted = self._decode_state.accepted if width > 1 else None
        snapshots = snapshot_slots if prefill_rows else None
        return Batch(
            slots, indices, table, starts, prefill_rows, context, width, accepted, snapshots
        )


def _cut_at_snapshots(prefills: Sequence[Chunk], row: int) -> tuple["array[int]", "array[int]"]:
    """Return `Batch.prefill_starts` and `Batch.snapshot_slots`, for prefills from `row` on."""
    starts, slots = integers([row]), integers()
    for chunk in prefills:
        for position, slot in (*chunk.snapshots, (chunk.end, 0)):
            starts.append(row + position - chunk.start)
            slots.append(slot)
        row += chunk.length
    return starts, slots


def _positions(request: EngineRequest, indices: range) -> "array[int]":
    """Return the three MRoPE positions of each of these tokens."""
    if request.given_positions:
        return integers(request.given_positions[3 * indices.start : 3 * indices.stop])
    own = integers(indices)
    positions = own * 3
    positions[0::3] = positions[1::3] = positions[2::3] = own
    return positions
