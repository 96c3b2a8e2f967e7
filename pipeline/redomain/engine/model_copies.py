"""Writes a model as a copy of another one, instead of training it again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file, save

from redomain.artifacts import headers
from redomain.artifacts.header_types import ModelHeader, RunFields
from redomain.engine import model_io
from redomain.errors import RedomainError
from redomain.utils.filesystem import create_lock, write_atomically, write_text


def copy_model(source: Path, out: Path, header_changes: RunFields) -> None:
    """Atomically write the model `source` to `out`, with `header_changes` in its header."""
    with safe_open(source, "pt") as file:
        metadata = file.metadata()
    metadata[headers.METADATA_KEY] = json.dumps({**model_io.read_header(source), **header_changes})
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(save(load_file(source), metadata))


@contextmanager
def find_equivalent_model(
    out: Path, header: ModelHeader, index_directory: Path
) -> Iterator[Path | None]:
    """Yield a model with the `training_key` of `header` but another labeller, or None.

    The block must write `out`. Jobs with the same key run it one at a time, so only one trains.
    """
    index_file = index_directory / header["training_key"]
    with create_lock(index_file.with_suffix(".lock")):
        equivalent = None
        with suppress(OSError, RedomainError):
            file = Path(index_file.read_text(encoding="utf-8"))
            stored = model_io.read_header(file)
            is_same_training = stored.get("training_key") == header["training_key"]
            is_other_job = stored["labeller"] != header["labeller"] and file.parent == out.parent
            equivalent = file if is_same_training and is_other_job else None
        yield equivalent
        if not equivalent:
            write_text(index_file, str(out))
