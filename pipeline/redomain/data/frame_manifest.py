"""Stores a DataFrame as a manifest in the user cache, so that any step or job can read it."""

import hashlib
import io
import os
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from redomain.errors import RedomainError
from redomain.utils.filesystem import get_cache_directory, write_atomically

_ROOT_KEY = b"redomain.root"


def write_frame_manifest(frame: pd.DataFrame) -> Path:
    """Write `frame` under its content's hash. Its paths stay relative to the current directory.

    Raises:
        RedomainError: A column is repeated, or holds objects such as PIL images.
    """
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise RedomainError(f"The DataFrame has the column {name} more than once. Rename one.")
    named_levels = [name for name in frame.index.names if name and name not in frame]
    if named_levels:
        frame = frame.reset_index(named_levels)
    columns = {str(name): _convert_column(column) for name, column in frame.items()}
    content = io.BytesIO()
    pq.write_table(pa.table(columns, metadata={_ROOT_KEY: os.fsencode(Path.cwd())}), content)
    digest = hashlib.sha256(content.getvalue()).hexdigest()[:16]
    file = get_cache_directory() / "manifests" / digest / "dataframe.parquet"
    if not file.exists():
        with write_atomically(file) as partial_file:
            partial_file.write_bytes(content.getvalue())
    return file


def read_frame_root(file: Path) -> Path | None:
    """Return the directory that a stored DataFrame's paths are relative to, or else None."""
    metadata = pq.read_schema(file).metadata if file.suffix == ".parquet" else None
    return Path(os.fsdecode(root)) if (root := (metadata or {}).get(_ROOT_KEY)) else None


def _convert_column(column: pd.Series) -> pa.Array:
    try:
        return pa.array(column)
    except pa.ArrowException:  # Path objects, or mixed types
        for value in column:
            if not pd.api.types.is_scalar(value) and not isinstance(value, os.PathLike):
                raise RedomainError(
                    f"The DataFrame's column {column.name} holds a {type(value).__name__}. Drop "
                    "it, and list the images by path."
                ) from None
        return pa.array(column.astype("string"))
