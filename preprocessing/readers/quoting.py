"""Splits lines into cells, and detects whether a file's quotes delimit cells or are literal characters."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.parsing.value_parsers import match_pattern, to_mask
from preprocessing.readers.files import Lines

CSV_SEPARATORS = (",", ";")
MIN_CONCLUSIVE_LINES = 100
OPEN_QUOTE_PATTERN = r'^"([^"]|"")*'


def split_cells(lines: pa.Array, separator: str) -> pa.ListArray:
    """Split lines at `separator`, ignoring quotes. A space matches any run of spaces and tabs."""
    if separator == " ":
        return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    return pc.split_pattern(lines, separator)


def is_single_byte(separator: str) -> bool:
    """Return whether `separator` is one byte, which quoting and Arrow's CSV reader require."""
    return len(separator.encode()) == 1


@dataclasses.dataclass
class QuoteCounters:
    """Evidence on whether a file uses quoting. Misreading a literal quote would merge the next rows into one cell.

    Attributes:
        separator: The cell separator.
        column_count: The expected number of cells per line.
        line_count: The lines counted so far.
        mismatched_lines: Lines with a quote that have the wrong number of cells if quotes are ignored.
        enclosed_cells: Cells of the other lines that start and end with a quote.
        stray_quotes: Cells of the other lines that only start with a quote. In CSV, it must also be unclosed.
        first_stray_row: The line number of the first stray quote.
    """

    separator: str
    column_count: int
    line_count: int = 0
    mismatched_lines: int = 0
    enclosed_cells: int = 0
    stray_quotes: int = 0
    first_stray_row: int = 0

    def add_lines(self, lines: Lines) -> None:
        """Update the counters with a block of data lines."""
        self.line_count += len(lines.text)
        lines = lines.select_lines(to_mask(pc.match_substring(lines.text, '"')))
        rows = split_cells(lines.text, self.separator)
        has_expected_width = pc.list_value_length(rows).to_numpy() == self.column_count
        cells = rows.filter(has_expected_width).flatten()
        quote_indices = np.flatnonzero(to_mask(pc.starts_with(cells, '"')))
        cells = cells.take(quote_indices)
        is_enclosed = match_pattern(cells, OPEN_QUOTE_PATTERN + '" *$')
        is_stray = match_pattern(cells, OPEN_QUOTE_PATTERN + "$") if self._is_csv else ~is_enclosed
        stray_indices = quote_indices[is_stray]
        if len(stray_indices) and not self.stray_quotes:
            self.first_stray_row = int(lines.line_numbers[has_expected_width][stray_indices[0] // self.column_count])
        self.mismatched_lines += int((~has_expected_width).sum())
        self.enclosed_cells += int(is_enclosed.sum())
        self.stray_quotes += len(stray_indices)

    @property
    def is_quoted(self) -> bool:
        """Whether quotes delimit cells."""
        if self._is_csv:
            return True
        # A quoted line break causes at most one stray quote per mismatched line.
        return self.stray_quotes <= self.mismatched_lines and self.mismatched_lines + self.enclosed_cells > 0

    @property
    def is_conclusive(self) -> bool:
        """Whether enough lines require quoting, or quote several cells, to skip the rest of the file."""
        if not self.stray_quotes and self.enclosed_cells >= 2 * max(self.line_count, MIN_CONCLUSIVE_LINES):
            return True
        return self.mismatched_lines >= self.stray_quotes + MIN_CONCLUSIVE_LINES

    @property
    def is_ambiguous(self) -> bool:
        """Whether there are stray quotes where quoting is expected: in CSV, or in a file that quotes every row."""
        if self._is_csv:
            return self.stray_quotes > 0 and not self.mismatched_lines
        return self.stray_quotes > self.mismatched_lines and self.enclosed_cells >= self.line_count

    @property
    def _is_csv(self) -> bool:
        return self.separator in CSV_SEPARATORS
