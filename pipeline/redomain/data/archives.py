"""Extracts downloaded files into a verified domain/class/image directory."""

import json
import os
import shutil
import tarfile
import zipfile
import zlib
from collections import Counter
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from redomain.data.benchmarks import Benchmark
from redomain.data.directory_layout import list_by_directories
from redomain.data.directory_walk import DirectoryWalk
from redomain.data.embedded_images import read_class_names
from redomain.errors import RedomainError


def unpack_archive(archive: Path, benchmark: Benchmark, output_directory: Path) -> None:
    """Extract a zip, tar or parquet file. Nothing is written outside `output_directory`.

    Raises:
        RedomainError: `archive` is an HTML page, is corrupt or unsafe, or contains other data.
            The message is a fragment, which `download` prefixes with the mirror's URL.
    """
    with archive.open("rb") as file:
        prefix = file.read(100_000).lstrip().lower()
    if prefix.startswith((b"<!doctype html", b"<html")):
        raise RedomainError(
            classify_refusal(prefix.decode(errors="replace")) or "a web page, not an archive"
        )
    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(output_directory)  # drops absolute and `..` parts of names
        elif tarfile.is_tarfile(archive):
            with tarfile.open(archive) as tar_file:
                tar_file.extractall(output_directory, filter="data")
        else:
            _unpack_parquet(archive, benchmark, output_directory)
    except tarfile.FilterError:
        raise RedomainError(
            "an unsafe archive: a member points outside the output directory"
        ) from None
    except zipfile.BadZipFile, tarfile.TarError, pa.ArrowInvalid, zlib.error, EOFError:
        raise RedomainError("a corrupt archive: not a complete zip, tar or parquet file") from None


def classify_refusal(message: str) -> str | None:
    """Return an error description if the server's `message` reports a quota or rate limit."""
    if any(phrase in message.lower() for phrase in ("quota", "too many")):
        return "a quota page: the download quota is exceeded, and may reset in a day"
    return None


def find_complete_copy(directory: Path, benchmark: Benchmark) -> Path:
    """Return the directory at or below `directory` that contains the benchmark's domains.

    Raises:
        RedomainError: There is no such directory, or its image or class counts are wrong.
    """
    for parent, subdirectories, _ in sorted(os.walk(directory, followlinks=False)):
        domains = {benchmark.normalise_domain_name(name) for name in subdirectories}
        if domains >= set(benchmark.images_per_domain) and "__MACOSX" not in parent:
            listing = list_by_directories(Path(parent), DirectoryWalk(Path(parent)).paths()).images
            class_count = len({row.class_name for row in listing})
            image_counts = Counter(row.domain for row in listing)
            if validation_error := benchmark.get_validation_error(image_counts, class_count):
                raise RedomainError(f"an incomplete copy: {validation_error}")
            return Path(parent)
    raise RedomainError(
        f"other data: no directories named {', '.join(benchmark.images_per_domain)}"
    )


def delete_listed_files(directory: Path, relative_paths: set[str]) -> None:
    """Delete each file in `directory` whose POSIX path relative to it is in `relative_paths`."""
    for parent, _, names in directory.walk():
        prefix = parent.relative_to(directory).as_posix()
        for name in names:
            if f"{prefix}/{name}" in relative_paths:
                (parent / name).unlink()


def sort_camera_traps(directory: Path, benchmark: Benchmark) -> None:
    """Copy TerraIncognita's images to `directory`/sorted/domain/class by their COCO annotations.

    An image annotated with two species is copied to both classes.
    """
    image_files = {file.name: file for file in directory.rglob("*.jpg")}
    for file in list(directory.rglob("[!.]*.json")):
        try:
            coco = json.loads(file.read_bytes())
            species_by_id = {category["id"]: category["name"] for category in coco["categories"]}
            images_by_id = {image["id"]: image for image in coco["images"]}
            observations = [
                (images_by_id[annotation["image_id"]], species_by_id[annotation["category_id"]])
                for annotation in coco["annotations"]
            ]
        except ValueError, KeyError, TypeError:
            raise RedomainError(f"a corrupt archive: {file.name} is not COCO JSON") from None
        for image, species in observations:
            domain, source = f"location_{image['location']}", image_files.get(image["file_name"])
            if (
                source
                and domain in benchmark.images_per_domain
                and species in benchmark.class_names
            ):
                destination = directory / "sorted" / domain / species
                destination.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, destination)


def _unpack_parquet(file: Path, benchmark: Benchmark, output_directory: Path) -> None:
    """Extract Hugging Face's layout: `image` (`bytes`, `path`), `domain`, `label` (class index)."""
    parquet_file = pq.ParquetFile(file)
    if not {"image", "domain", "label"} <= set(parquet_file.schema_arrow.names):
        raise RedomainError("other data: the columns image, domain and label are required")
    label_names = read_class_names(parquet_file.schema_arrow, "label")
    class_names = dict(enumerate(label_names or benchmark.class_names))
    rows = (row for batch in parquet_file.iter_batches(64) for row in batch.to_pylist())
    for row_index, row in enumerate(rows):
        if not (domain := benchmark.normalise_domain_name(row["domain"])):
            raise RedomainError(f"other data: unexpected domain {row['domain']!r}")
        raw_names = class_names.get(row["label"], str(row["label"])), row["image"]["path"] or ""
        class_name, file_name = (PurePosixPath(raw_name).name.lstrip(".") for raw_name in raw_names)
        image_file = (
            output_directory / domain / class_name / (file_name or f"{file.stem}-{row_index}.jpg")
        )
        image_file.parent.mkdir(parents=True, exist_ok=True)
        image_file.write_bytes(row["image"]["bytes"])
