"""Bound the memory that a reference takes for what it gathers."""

_ELEMENTS = 2**26


def slices(rows: int, elements_per_row: int) -> list[slice]:
    step = max(1, _ELEMENTS // elements_per_row)
    return [slice(start, start + step) for start in range(0, rows, step)]
