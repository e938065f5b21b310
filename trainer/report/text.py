"""Renders tables and paragraphs as plain text for the console."""

from collections.abc import Sequence

from trainer.report.sections import Table, format_cell


def format_summary(tables: Sequence[Table], *paragraphs: Sequence[str]) -> str:
    """Join `tables` and then `paragraphs`, each a list of lines, with blank lines. Empty ones are omitted."""
    blocks = [*map(format_table, tables), *map("\n".join, paragraphs)]
    return "\n\n".join(filter(None, blocks))


def format_table(table: Table) -> str:
    """Align `table` in columns under a header, with numbers to the right."""
    if not table:
        return ""
    columns = []
    for name in table[0]:
        cells = [name, *(format_cell(row[name]) for row in table)]
        width = max(map(len, cells))
        is_numeric = any(isinstance(row[name], int | float) for row in table)
        columns.append([cell.rjust(width) if is_numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*columns, strict=True))
