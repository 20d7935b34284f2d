"""Bound the memory of work on a large tensor, by taking some of its rows at a time."""

ELEMENTS = 2**26


def slices(rows: int, elements_per_row: int) -> list[slice]:
    step = max(1, ELEMENTS // elements_per_row)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
