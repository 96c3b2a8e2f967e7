"""Reads and writes parquet files with a redomain header in their schema metadata."""

import json
from pathlib import Path
from typing import Literal, overload

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from redomain.artifacts.header_types import FormatFields, LabelsHeader, SamplesHeader, SplitHeader
from redomain.artifacts.headers import (
    METADATA_KEY,
    add_format_fields,
    build_wrong_format_error,
    parse_header,
)
from redomain.utils.filesystem import write_atomically

type TableKind = Literal["samples", "metadata", "split", "labels"]


def write_table(
    path: Path,
    kind: TableKind,
    rows: pd.DataFrame,
    header: FormatFields,
    extra_metadata: dict[str, str] | None = None,
) -> None:
    """Atomically write `rows` and `header` to `path` as a `kind` file."""
    table = pa.Table.from_pandas(rows, preserve_index=False)
    table = table.replace_schema_metadata(
        {METADATA_KEY: json.dumps(add_format_fields(kind, header)), **(extra_metadata or {})}
    )
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, compression="zstd")


@overload
def read_table(
    path: Path, kind: Literal["samples", "metadata"]
) -> tuple[pd.DataFrame, SamplesHeader]: ...
@overload
def read_table(path: Path, kind: Literal["split"]) -> tuple[pd.DataFrame, SplitHeader]: ...
@overload
def read_table(path: Path, kind: Literal["labels"]) -> tuple[pd.DataFrame, LabelsHeader]: ...
def read_table(path: Path, kind: TableKind) -> tuple[pd.DataFrame, FormatFields]:
    """Return the rows and header of the `kind` file at `path`.

    Raises:
        RedomainError: `path` is missing, is not a `kind` file, or has a newer format version.
    """
    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
    except OSError, pa.ArrowInvalid:
        raise build_wrong_format_error(path, kind) from None
    header = parse_header(path, kind, (table.schema.metadata or {}).get(METADATA_KEY.encode()))
    return table.to_pandas(), header


@overload
def read_header(path: Path, kind: Literal["samples", "metadata"]) -> SamplesHeader: ...
@overload
def read_header(path: Path, kind: Literal["split"]) -> SplitHeader: ...
@overload
def read_header(path: Path, kind: Literal["labels"]) -> LabelsHeader: ...
def read_header(path: Path, kind: TableKind) -> FormatFields:
    """Return the header of the `kind` file at `path`."""
    try:
        metadata = pq.read_schema(path).metadata or {}
    except OSError, pa.ArrowInvalid:
        raise build_wrong_format_error(path, kind) from None
    return parse_header(path, kind, metadata.get(METADATA_KEY.encode()))


def has_header(path: Path) -> bool:
    """Return whether `path` is a parquet file with a redomain header."""
    try:
        return METADATA_KEY.encode() in (pq.read_schema(path).metadata or {})
    except pa.ArrowInvalid:
        return False
