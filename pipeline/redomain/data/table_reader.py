"""Reads user-supplied CSV, JSON Lines, parquet and `path label` files, with values as strings."""

import csv
import io
import json
import re
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from redomain.data.directory_walk import IMAGE_SUFFIXES
from redomain.data.embedded_images import read_class_names
from redomain.data.limits import MAX_COUNTS, check_limit
from redomain.errors import RedomainError, format_truncated_list

_DELIMITERS = ",;\t|"
_MAX_HEADER_INDEX = 30  # among the non-blank lines
_LIST_LINE = re.compile(
    rf"(.+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})) +([^\s,;|]+)", re.IGNORECASE
)


class Table(NamedTuple):
    """The content of a table file."""

    file: Path
    rows: pd.DataFrame  # stripped strings, "" for an empty cell; no row is entirely empty
    skipped_columns: list[str]  # those with binary or nested values


def normalise_column_name(name: str) -> str:
    """Return the form in which column names are compared: `Class Name` gives `class_name`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_table(file: Path, header_names: Collection[str]) -> Table:
    """Read every column of `file`.

    Args:
        file: A `.parquet` or `.jsonl` file, or delimited text in UTF-8, UTF-16 or cp1252.
        header_names: Normalised column names, which tell a header from a title above it.

    Raises:
        RedomainError: `file` cannot be parsed, or has too many rows or a repeated column name.
    """
    skipped_columns: list[str] = []
    try:
        if file.suffix.lower() == ".parquet":
            rows, skipped_columns = _read_parquet(file)
        elif file.suffix.lower() == ".jsonl":
            rows, skipped_columns = _read_json_lines(file)
        else:
            rows = _read_delimited(file, header_names)
    except (ValueError, csv.Error) as error:
        reason = " ".join(str(error).split())[:200]
        raise RedomainError(
            f"Cannot read {file} as a table: {reason}. Save it as CSV or parquet, with a header."
        ) from None
    rows.columns = [str(name).strip() for name in rows.columns]
    # pandas writes an unnamed index as such a column.
    rows = rows.loc[:, [not re.fullmatch(r"|Unnamed: 0|__index_level_0__", name) for name in rows]]
    if rows.columns.has_duplicates:
        names = format_truncated_list(rows.columns[rows.columns.duplicated()])
        raise RedomainError(f"{file} has the column {names} more than once. Rename one.")
    rows = rows.astype("string").fillna("").apply(lambda column: column.str.strip())
    if not skipped_columns:
        rows = rows[rows.ne("").any(axis=1)]
    return Table(file, rows.reset_index(drop=True), skipped_columns)


def read_rows(file: Path, required: Sequence[str], optional: Sequence[str] = ()) -> pd.DataFrame:
    """Read the named columns of `file`, as `read_table` does.

    Args:
        file: A table file.
        required: Columns that must exist and have no empty cells.
        optional: Columns that are dropped if absent or entirely empty, and otherwise required.

    Raises:
        RedomainError: `file` cannot be parsed, has no rows or too many, or lacks a required value.
    """
    rows = read_table(file, [*required, *optional]).rows.rename(columns=normalise_column_name)
    if not set(required) <= set(rows.columns) or rows.columns.has_duplicates:
        raise RedomainError(
            f"{file} has the columns {format_truncated_list(map(repr, rows.columns), 6)}. "
            f"Its header must name the columns {','.join(required)}, once each."
        )
    if rows.empty:
        raise RedomainError(f"{file} lists no images. Add one row per image.")
    columns = [*required, *(name for name in optional if name in rows and rows[name].ne("").any())]
    for column in columns:
        raise_if_incomplete(file, rows, column)
    return rows[columns]


def raise_if_incomplete(file: Path, rows: pd.DataFrame, column: str) -> None:
    """Raise a `RedomainError` that names `file` if `column` has an empty cell."""
    if len(incomplete_rows := rows[rows[column].eq("")]):
        row = ",".join(incomplete_rows.iloc[0])
        raise RedomainError(f"{file} has no {column} in the row {row!r}. Add a value.")


def raise_if_duplicated(file: object, paths: pd.Series) -> None:
    """Raise a `RedomainError` that names `file` if `paths` contains duplicates."""
    if len(duplicates := paths[paths.duplicated()]):
        raise RedomainError(
            f"{file} lists {format_truncated_list(duplicates)} more than once. "
            "Keep one row per path."
        )


def _read_parquet(file: Path) -> tuple[pd.DataFrame, list[str]]:
    with pq.ParquetFile(file) as parquet_file:
        check_limit(file, "images", row_count := parquet_file.metadata.num_rows)
        schema = parquet_file.schema_arrow
        type_tests = [pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary]
        type_tests += [pa.types.is_fixed_size_binary, pa.types.is_binary_view]
        skipped = [field.name for field in schema if any(test(field.type) for test in type_tests)]
        table = parquet_file.read([name for name in schema.names if name not in skipped])
    # Without pandas' metadata, a named index is an ordinary column.
    rows = table.to_pandas(ignore_metadata=True, integer_object_nulls=True)
    for column in rows:
        if names := read_class_names(schema, column):
            rows[column] = rows[column].map(dict(enumerate(names)))  # -1 means unlabelled
    return rows.reindex(range(row_count)), skipped


def _read_lines(file: Path) -> list[str]:
    from bs4.dammit import UnicodeDammit

    if not (content := file.read_bytes()):
        return []
    # A byte order mark takes precedence over these encodings.
    text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    if "\0" in text:
        raise ValueError("it is a binary file")
    non_blank_lines = filter(str.strip, io.StringIO(text, newline=None))
    lines = list(islice(non_blank_lines, MAX_COUNTS["images"] + _MAX_HEADER_INDEX + 1))
    check_limit(file, "images", len(lines) - 1)
    return lines


def _read_json_lines(file: Path) -> tuple[pd.DataFrame, list[str]]:
    records = [json.loads(line) for line in _read_lines(file)]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("a line is not a JSON object")
    rows = pd.DataFrame(records, dtype=object)
    skipped = [name for name in rows if any(isinstance(cell, list | dict) for cell in rows[name])]
    return rows.drop(columns=skipped), skipped


def _read_delimited(file: Path, header_names: Collection[str]) -> pd.DataFrame:
    lines, delimiters = _read_lines(file), _DELIMITERS
    if lines and (match := re.match(r'"?sep=(.)', lines[0], re.IGNORECASE)):  # Excel's
        lines, delimiters = lines[1:], match[1]
    if not lines:
        return pd.DataFrame()

    def split_line(line: str) -> tuple[list[str], str]:
        delimiter = max(delimiters, key=line.count)
        if delimiter not in line and len({*line.lower().split()}.intersection(header_names)) > 1:
            line, delimiter = line.strip(), " "
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), delimiter

    def rank_as_header(index: int) -> tuple[int, bool]:
        cells = {normalise_column_name(cell) for cell in split_line(lines[index])[0]} - {""}
        return len(cells.intersection(header_names)), len(cells) > 1

    header_index = max(range(min(len(lines), _MAX_HEADER_INDEX)), key=rank_as_header)
    header, delimiter = split_line(lines[header_index])
    first_cells = split_line(lines[0])[0]
    if _LIST_LINE.fullmatch(lines[0].strip()) or _is_path(first_cells[0], file):  # no header
        header_index, delimiter = -1, split_line(lines[0])[1]
        header = ["path", "label"][: len(first_cells)]
        if len(first_cells) > 2:
            header = ["path", *(f"column_{index + 1}" for index in range(1, len(first_cells)))]
    lines = lines[header_index + 1 :]

    if len(header) <= 2 and lines and _LIST_LINE.fullmatch(lines[0].strip()):
        matches = (_LIST_LINE.fullmatch(line.strip()) or line.strip() for line in lines)
        pairs = [(match, "") if isinstance(match, str) else match.groups() for match in matches]
        return pd.DataFrame(pairs, columns=[*header, "label"][:2])
    # Without `strict`, an unclosed quote would swallow the remaining rows.
    records = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    for record in records:
        if "".join(record[len(header) :]).strip():
            row = delimiter.join(record).strip()
            raise ValueError(f"the row {row[:100]!r} has more values than the header has columns")
    padding = [""] * len(header)
    records = [(record + padding)[: len(header)] for record in records if record != header]
    return pd.DataFrame(records, columns=header)


def _is_path(cell: str, file: Path) -> bool:
    """Whether `cell` is an image's path. Lists such as Food-101's omit the extension."""
    is_list_entry = file.suffix.lower() == ".txt" and re.fullmatch(r"\S+/\S+", cell)
    return bool(is_list_entry) or cell.strip().lower().endswith(IMAGE_SUFFIXES)
