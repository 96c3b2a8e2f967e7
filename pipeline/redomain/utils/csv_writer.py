"""CSV formatting that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_PREFIXES = "=+-@\t\r"
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+")


def format_records(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """Return CSV text with a header row, floats rounded to 4 decimals and formulas escaped."""

    def format_cell(value: Any) -> Any:
        if isinstance(value, float):
            return round(value, 4)
        # A spreadsheet would evaluate text that starts like a formula.
        is_formula = isinstance(value, str) and value.startswith(tuple(_FORMULA_PREFIXES))
        return f"'{value}" if is_formula and not _NUMBER.fullmatch(value) else value

    text = io.StringIO()
    rows = [columns, *([record.get(column) for column in columns] for record in records)]
    csv.writer(text, lineterminator="\n").writerows([map(format_cell, row) for row in rows])
    return text.getvalue()


def format_frame(rows: pd.DataFrame) -> str:
    """Format `rows` as `format_records` does, with missing values as empty cells."""
    return format_records(
        list(rows), rows.astype(object).where(rows.notna(), None).to_dict("records")
    )


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `format_records` prepends to text that starts like a formula."""
    is_escaped = text.startswith("'") and text.startswith(tuple(_FORMULA_PREFIXES), 1)
    return text[1:] if is_escaped else text
