"""Plain text for reports and summaries."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    """Align the first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in rows]
    return "\n".join("  ".join(line) for line in lines)
