"""Bound the memory of work on a large tensor, by taking some of its rows at a time."""

ELEMENTS = 2**26


def slices(rows: int, elements_per_row: int, first: int = 0) -> list[slice]:
    step = max(1, ELEMENTS // max(1, elements_per_row))
    return [slice(start, min(start + step, rows)) for start in range(first, rows, step)]
