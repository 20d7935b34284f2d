"""The kernels that carry a request's newest tokens from one step to the next."""

import dataclasses

import pytest
import torch

import graphsplit
from qwen4exp.ops.decode_state import (
    ID,
    MATCHES,
    RESULT_WIDTH,
    ROW_WIDTH,
    SLOT,
    DecodeState,
    advance_reference,
    advance_triton,
    fill_rows_reference,
    fill_rows_triton,
)

MOST_WIDTH = 5
widths = pytest.mark.parametrize("width", [1, 2, 3, MOST_WIDTH])
kinds = pytest.mark.parametrize("is_padded", [False, True], ids=["mixed", "padded decodes"])


def step(case, width, is_padded):
    """Seven decodes with three prefills or with padding, and a decode state of random contents."""
    requests = [(9, width)] * 7 + [(0, 7), (3, 1), (5, 2)] * (not is_padded)
    batch, _ = case.traffic(requests, layer=0, padding=(width + 1) * is_padded, width=width)
    slots = len(batch.page_table)
    shapes = (slots, MOST_WIDTH), (slots,), (slots,)
    return batch, DecodeState(*(integers(case, 1000, *shape) for shape in shapes))


def integers(case, limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32, device=case.device)


@widths
@kinds
def test_fill_rows(case, width, is_padded, monkeypatch):
    batch, decode_state = step(case, width, is_padded)
    rows = integers(case, 99, len(batch.slots), ROW_WIDTH)
    rows[:, ID], rows[:, SLOT] = rows[:, ID] % width, rows[:, SLOT] % len(batch.page_table)
    count = rows.new_tensor(7 * width) if is_padded else None
    monkeypatch.setattr(graphsplit, "token_count", lambda: count)

    def filled(fill):
        def run(decode_state, rows):
            starts = batch.prefill_starts - int(is_padded)
            slots, indices = rows.new_empty(2, len(rows))
            own = dataclasses.replace(batch, slots=slots, indices=indices, prefill_starts=starts)
            results = fill(decode_state, rows, own)
            assert torch.equal(starts, batch.prefill_starts)
            return *results, slots, indices

        return run

    case.check(filled(fill_rows_reference), filled(fill_rows_triton), decode_state, rows)


@widths
@kinds
def test_advance(case, width, is_padded):
    """A decode has one wrong draft at most, so the drafts after it match again."""
    batch, decode_state = step(case, width, is_padded)
    end = batch.decode_rows
    rows = batch.slots.new_tensor([*range(end), *[end + 6, end + 7] * (not is_padded)])
    chosen = integers(case, 1000, len(rows))
    wanted = [request % min(width + 1, MOST_WIDTH) for request in range(7)]
    for request, count in enumerate(wanted):
        own = chosen[request * width : (request + 1) * width]
        drafts = decode_state.tokens[batch.slots[request * width], 1 : 1 + width]
        own[: len(drafts)] = drafts
        own[count : count + 1] += 1
    wanted += [0, 0] * (not is_padded)

    def advanced(advance):
        def run(decode_state, chosen, rows):
            results = chosen.new_zeros(len(rows), RESULT_WIDTH, dtype=torch.float64)
            advance(decode_state, chosen, -chosen.float(), rows, results, batch)
            assert results[: len(wanted), MATCHES].tolist() == wanted
            real = results[: len(rows) - (width + 1) * is_padded].long()
            return real[:, :MATCHES].contiguous(), real[: len(wanted), MATCHES:].contiguous()

        return run

    case.check(advanced(advance_reference), advanced(advance_triton), decode_state, chosen, rows)
