"""A table that fits a narrow terminal without breaking a name.

rich's own tables fold or crop a word that is wider than its column.
"""

from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from graphsplit.viewer.terminal.text import plain

_GAP, _INDENT, _NARROWEST_PROSE = 2, 4, 16
NUMBERS, PROSE, OPTIONAL, NEXT_LINE = ">", "~", "?", "|"


@dataclass
class _Column:
    mark: str
    cells: list[Text]
    """The heading comes first."""
    width: int = 0

    @property
    def least_width(self) -> int:
        if self.mark != PROSE:
            return self.width
        words = (word for cell in self.cells for word in cell.plain.split())
        return min(self.width, max([_NARROWEST_PROSE, *map(cell_len, words)]))


class Grid:
    """A heading may start with a mark that says what its column holds, or how it gives way.

    Prose wraps at spaces, and an optional column is left out. If that is not enough, each row goes
    on in another line, from the column with the mark for that.
    """

    def __init__(self, *headings: str) -> None:
        self._columns = []
        for heading in headings:
            mark = heading[:1] if heading[:1] in (NUMBERS, PROSE, OPTIONAL, NEXT_LINE) else ""
            self._columns.append(_Column(mark, [plain(heading.removeprefix(mark), "bold")]))
        self.row_count = 0

    def add_row(self, *cells: str | Text) -> None:
        self.row_count += 1
        for index, column in enumerate(self._columns):
            cell = cells[index] if index < len(cells) else ""
            column.cells.append(cell if isinstance(cell, Text) else plain(cell))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        bands = self._bands(options.max_width)
        for row in range(self.row_count + 1):
            for number, band in enumerate(bands):
                for line in _lines(console, band, row):
                    # Segments are not wrapped again, so a name wider than the terminal stays whole.
                    yield from (Text(" " * _INDENT * bool(number)) + line).render(console)
                    yield Segment.line()

    def _bands(self, room: int) -> list[list[_Column]]:
        """Return the columns of each line of a row, with their widths set."""
        for column in self._columns:
            column.width = max(cell.cell_len for cell in column.cells)
        columns = [column for column in self._columns if column.width]
        if _least_width(columns) > room:
            columns = [column for column in columns if column.mark != OPTIONAL]
        is_too_wide, bands = _least_width(columns) > room, [columns[:1]]
        for column in columns[1:]:
            is_full = _least_width([*bands[-1], column]) > room - _INDENT * (len(bands) > 1)
            if is_full or (is_too_wide and column.mark == NEXT_LINE):
                bands.append([])
            bands[-1].append(column)
        for number, band in enumerate(bands):
            spare = max(room - _INDENT * bool(number) - _least_width(band), 0)
            for column in band:
                least = column.least_width
                column.width = min(column.width, least + spare)
                spare -= column.width - least
        return bands


def _least_width(columns: list[_Column]) -> int:
    return sum(column.least_width + _GAP for column in columns) - _GAP


def _lines(console: Console, band: list[_Column], row: int) -> list[Text]:
    """Return the lines of one row in these columns, or none if its cells are empty."""
    cells = [
        [*x.cells[row].wrap(console, x.width)] if x.mark == PROSE else [x.cells[row]] for x in band
    ]
    lines = []
    for index in range(max(map(len, cells), default=0)):
        parts = [cell[index].copy() if index < len(cell) else Text() for cell in cells]
        for part, column in zip(parts, band, strict=True):
            part.rstrip()
            part.align("right" if column.mark == NUMBERS else "left", column.width)
        lines.append(line := Text(" " * _GAP).join(parts))
        line.rstrip()
    return [line for line in lines if line.plain]
