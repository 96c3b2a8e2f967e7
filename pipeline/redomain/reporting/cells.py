"""Formats statistics as table cells."""

from redomain.reporting.aggregation import SeedStatistics
from redomain.reporting.text_table import TextTable

type Cells = list[tuple[str, str]]  # one table row, as (heading, cell) pairs

KEY_COLUMNS = ("method", "labeller", "variant")


def format_statistics(statistics: SeedStatistics, seed_count: int, sign: str = "") -> str:
    """Format `statistics` as "mean ± deviation", or as "missing" if it has no seed.

    Args:
        statistics: The values to summarise.
        seed_count: The expected number of seeds. With fewer, "(n=...)" is appended.
        sign: The sign option of the mean's format specification, such as "+".
    """
    if not statistics.seed_count:
        return "missing"
    deviation = "" if statistics.deviation is None else f" ± {statistics.deviation:.1f}"
    count = f" (n={statistics.seed_count})" if statistics.seed_count < seed_count else ""
    return f"{statistics.mean:{sign}.1f}{deviation}{count}"


def format_percentage(statistics: SeedStatistics) -> str:
    """Format the mean and its 95% interval, or "" if there is no seed."""
    interval = statistics.compute_percentage_interval()
    bounds = " [{:.1f}, {:.1f}]".format(*interval) if interval else ""
    return format_number(statistics.mean) + bounds


def format_difference(difference: SeedStatistics, comparison_count: int = 1) -> str:
    """Format the signed mean and its 95% interval, or "" if there is no seed."""
    if difference.mean is None:
        return ""
    return f"{difference.mean:+.1f} {format_interval(difference, comparison_count)}".rstrip()


def format_interval(difference: SeedStatistics, comparison_count: int = 1) -> str:
    """Format the signed 95% interval, or "" with fewer than two seeds."""
    interval = difference.compute_interval(comparison_count)
    return "[{:+.1f}, {:+.1f}]".format(*interval) if interval else ""


def format_number(value: float | None, spread: float | None = None) -> str:
    """Format `value` and its `spread` with one decimal, or "" if `value` is None."""
    return "" if value is None else f"{value:.1f}" + (f" ± {spread:.1f}" if spread else "")


def build_text_table(title: str, rows: list[Cells], notes: list[str]) -> TextTable:
    """Build a table whose `rows` start with `KEY_COLUMNS`, omitting the empty columns."""
    indices = [index for index in range(len(rows[0])) if any(row[index][1] for row in rows)]
    header = [rows[0][index][0] for index in indices]
    body = [[row[index][1] for index in indices] for row in rows]
    name_column_count = sum(index < len(KEY_COLUMNS) for index in indices)
    return TextTable(title, [header, *body], name_column_count, notes)
