"""The building blocks of a report. They hold plain data, and no text in them is interpreted as markup."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import pyarrow as pa

type PlotKind = Literal["line", "log_line", "bars"]
type Table = list[dict[str, Any]]
"""Rows that all have the same keys."""


@dataclasses.dataclass(frozen=True)
class Plot:
    """A line or bar chart with one named series for each entry of `series`."""

    x_label: str
    y_label: str
    x: Sequence[Any]
    series: Mapping[str, Sequence[float]]
    kind: PlotKind = "line"

    @classmethod
    def from_table(cls, table: Table, x_column: str, y_label: str, y_columns: Sequence[str], kind: PlotKind) -> Self:
        series = {column: [row[column] for row in table] for column in y_columns}
        return cls(x_column, y_label, [row[x_column] for row in table], series, kind)


@dataclasses.dataclass(frozen=True)
class Section:
    """A titled section of a report.

    Attributes:
        title: The heading.
        paragraphs: The text under the heading.
        tables: Tables by name. Those of an analysis are also written to `metrics.json`, so their keys are stable.
        plots: The charts.
        files: Tables that are too long for the page, and are written as Parquet files.
        user_column: The column of `tables` that holds user IDs.
    """

    title: str
    paragraphs: Sequence[str] = ()
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)
    plots: Sequence[Plot] = ()
    files: dict[str, pa.Table] = dataclasses.field(default_factory=dict)
    user_column: str | None = None

    @property
    def is_empty(self) -> bool:
        """Whether the section has tables, but no measured value in any of them."""
        cells = (value for table in self.tables.values() for row in table for value in row.values())
        return bool(self.tables) and not any(isinstance(value, int | float) for value in cells)

    def hide_user_ids(self) -> Self:
        """Return the section with each user ID replaced by a sequence number."""
        if not (column := self.user_column):
            return self
        numbers = itertools.count(1)
        tables = {
            name: [row | {column: f"#{next(numbers)}"} if row.get(column) else row for row in table]
            for name, table in self.tables.items()
        }
        return dataclasses.replace(self, tables=tables)


def format_cell(value: object) -> str:
    """Format a table cell for display."""
    match value:
        case None:
            return ""
        case float():
            return f"{value:,.4f}" if abs(value) < 10 else f"{value:,.1f}"
        case int():
            return f"{value:,}"
    return str(value)
