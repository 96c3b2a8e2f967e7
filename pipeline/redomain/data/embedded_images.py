"""Reads parquet files that contain their images, as Hugging Face's datasets do."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from redomain.artifacts.hashing import compute_digest, hash_files_cached
from redomain.errors import RedomainError
from redomain.utils.filesystem import get_cache_directory, open_scratch_directory, write_text
from redomain.utils.progress import Progress


def get_extraction_root() -> Path:
    """Return the directory that the paths of extracted images are relative to."""
    return get_cache_directory() / "embedded"


def read_class_names(schema: pa.Schema, column: str) -> list[str]:
    """Return the names that Hugging Face's `ClassLabel` gives the integers in `column`, if any."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column, {})
    return feature.get("names", []) if isinstance(feature, dict) else []


def list_image_columns(file: Path) -> list[str]:
    """Return the columns of a parquet `file` that may hold images: binary, or {bytes, path}."""
    return [
        field.name
        for field in pq.read_schema(file)
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and "bytes" in field.type.names)
    ]


def extract_images(file: Path, column: str) -> list[str]:
    """Write the images in `column` to the user cache, once per file content.

    Returns:
        Each row's path, relative to `get_extraction_root()`.

    Raises:
        RedomainError: A row has no image bytes.
    """
    digest = compute_digest(hash_files_cached(file.parent, [file.name]), column)
    name, root = f"{_sanitise_name(file.stem)}-{digest}", get_extraction_root()
    index_file = root / f"{name}.json"  # written last, so it marks a complete extraction
    with open_scratch_directory(index_file):
        if index_file.exists() and (root / name).exists():
            return json.loads(index_file.read_bytes())
        (root / name).mkdir(exist_ok=True)
        paths: list[str] = []
        with pq.ParquetFile(file) as parquet_file:
            progress = Progress(f"Extracting {file}", parquet_file.metadata.num_rows, "images")
            for batch in parquet_file.iter_batches(64, columns=[column]):
                for cell in batch.column(0).to_pylist():
                    image = cell if isinstance(cell, dict) else {"bytes": cell}
                    if image["bytes"] is None:
                        raise RedomainError(
                            f"Row {len(paths)} of {file} has no image bytes in the column "
                            f"{column}. Embed every image, or list paths in a column of text."
                        )
                    original_name = _sanitise_name(Path(image.get("path") or "image").name)
                    paths.append(f"{name}/{len(paths):07}-{original_name}")
                    (root / paths[-1]).write_bytes(image["bytes"])
                progress.update(len(paths))
        write_text(index_file, json.dumps(paths))
    return paths


def _sanitise_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-100:]
