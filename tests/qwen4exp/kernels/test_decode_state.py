"""The kernels that carry a request's newest tokens from one step to the next."""

import dataclasses

import pytest
import torch

from qwen4exp.ops.decode_state import (
    DecodeState,
    advance_reference,
    advance_triton,
    fill_decodes_reference,
    fill_decodes_triton,
)

widths = pytest.mark.parametrize("width", [1, 2, 3, 5])


def step(case, width):
    """Six decodes and three prefills, and a decode state with random contents."""
    batch, _ = case.traffic([(9, width)] * 6 + [(0, 7), (3, 1), (5, 2)], layer=0, width=width)
    slots = len(batch.page_table)
    shapes = (slots, width), (slots,), (slots,)
    return batch, DecodeState(*(integers(case, 1000, *shape) for shape in shapes))


def integers(case, limit, *shape):
    return torch.randint(limit, shape, dtype=torch.int32, device=case.device)


@widths
def test_place(case, width):
    batch, decode_state = step(case, width)
    ids, positions = (
        integers(case, width, len(batch.slots)),
        integers(case, 99, len(batch.slots), 3),
    )

    def placed(place):
        def run(decode_state, ids, positions, indices):
            place(decode_state, ids, positions, dataclasses.replace(batch, indices=indices))
            return ids.contiguous(), positions.contiguous(), indices.contiguous()

        return run

    args = decode_state, ids, positions, batch.indices
    case.check(placed(fill_decodes_reference), placed(fill_decodes_triton), *args)


@widths
def test_advance(case, width):
    """A decode has one wrong draft at most, so the drafts after it match again."""
    batch, decode_state = step(case, width)
    ids, end = integers(case, 1000, len(batch.slots)), batch.decode_rows
    rows = ids.new_tensor([*range(end), end + 6, end + 7])
    chosen = ids.roll(-1)[rows]
    wanted = [request % width for request in range(6)]
    chosen[[request * width + count for request, count in enumerate(wanted)]] += 1
    copy = DecodeState(*map(torch.clone, decode_state))
    accepted, _ = advance_reference(copy, ids, chosen, rows, batch)
    assert accepted.tolist() == [*wanted, 0, 0]
    case.check(
        lambda *args: advance_reference(*args, batch),
        lambda *args: advance_triton(*args, batch),
        *(decode_state, ids, chosen, rows),
    )
