"""Decides whether a command may replace an existing file.

A command never replaces an input. It replaces a file that redomain did not write, or wrote from
other inputs, only with `overwrite`. A file's *provenance* is the inputs that it was made from. It
is stored in the file's header or, for a format without one, in the cache directory.
"""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redomain.artifacts.hashing import compute_digest, hash_file
from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.csv_writer import format_frame
from redomain.utils.filesystem import PathLike, get_cache_directory, write_atomically, write_text

if TYPE_CHECKING:
    import pandas as pd

Provenance = Mapping[str, Any]
_FORMAT_SUFFIXES = {".csv", ".tsv", ".xlsx", ".parquet", ".json", ".html", ".onnx", ".safetensors"}


def check_output_path(out: Path, inputs: Iterable[PathLike | None], *suffixes: str) -> None:
    """Reject an output path that is invalid even with `overwrite`.

    Args:
        out: The file to write.
        inputs: The files that the command reads. Only iterated if `out` exists.
        suffixes: The suffixes of the formats that the command can write.

    Raises:
        RedomainError: `out` is one of `inputs` or, if `suffixes` are given, is not a regular file
            or has the suffix of another format.
    """
    if out.exists():
        out_stat = out.stat()
        for path in filter(None, inputs):
            with suppress(OSError):
                if os.path.samestat(out_stat, Path(path).stat()):
                    raise RedomainError(
                        f"The output {out} is also an input. Give the output a name of its own."
                    )
    if not suffixes:
        return
    if out.exists() and not out.is_file():
        kind = "a directory" if out.is_dir() else "not a regular file"
        raise RedomainError(f"{out} is {kind}. Give the name of the file to write.")
    if out.suffix.lower() in _FORMAT_SUFFIXES.difference(suffixes):
        raise RedomainError(
            f"This command cannot write {out.suffix} files, as --out {out} asks. "
            f"End the name in {' or '.join(suffixes)}."
        )


def check_replaceable(
    out: Path,
    provenance: Provenance,
    overwrite: bool,
    read_provenance: Callable[[Path], Provenance] | None = None,
) -> None:
    """Raise RedomainError unless `out` is absent, empty or has `provenance`, or `overwrite` is set.

    Args:
        provenance: The new file's. Keys that the stored provenance lacks are not compared.
        read_provenance: Returns a file's provenance, and raises RedomainError for a file of another
            kind. The default reads what `write_output` recorded.
    """
    if overwrite or not out.exists() or not out.stat().st_size:
        return
    try:
        stored = (read_provenance or _read_recorded_provenance)(out)
    except RedomainError:
        raise build_foreign_file_error([out]) from None
    keys = [key for key in provenance if key in stored]
    different = [
        key for key in keys if compute_digest(stored[key]) != compute_digest(provenance[key])
    ]
    if different or not keys:
        detail = f" (they differ in {format_truncated_list(different)})" if different else ""
        raise RedomainError(
            f"{out} was made from other inputs{detail}. Choose another --out, or replace it "
            "with --overwrite."
        )


def build_foreign_file_error(files: Iterable[Path]) -> RedomainError:
    """Return the error for existing `files` that redomain did not write."""
    return RedomainError(
        f"This would replace {format_truncated_list(map(str, files), 8)}, which this command did "
        "not write. Move it away, choose another output, or give redomain --overwrite."
    )


def write_output(out: Path, content: bytes, provenance: Provenance) -> None:
    """Write a file that has no header, and record its `provenance` under its content's hash."""
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(content)
        with suppress(OSError):  # with a read-only home, repeating the command takes --overwrite
            write_text(_get_record_file(out.name, temporary_path), json.dumps(provenance))


def write_frame_output(out: Path, rows: pd.DataFrame, provenance: Provenance) -> None:
    """Write `rows` with `write_output`: as parquet if `out` has that suffix, or else as CSV."""
    is_parquet = out.suffix.lower() == ".parquet"
    content = rows.to_parquet(index=False) if is_parquet else format_frame(rows).encode()
    write_output(out, content, provenance)


def _read_recorded_provenance(file: Path) -> Provenance:
    try:
        return json.loads(_get_record_file(file.name, file).read_bytes())
    except OSError, ValueError:
        raise RedomainError(f"{file} has no recorded provenance.") from None


def _get_record_file(name: str, content_file: Path) -> Path:
    return (
        get_cache_directory() / "outputs" / f"{compute_digest(name, hash_file(content_file))}.json"
    )
