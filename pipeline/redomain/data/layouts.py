"""Chooses how to list a dataset: by a manifest, by the tables in its directory, or by its paths."""

from collections import Counter
from pathlib import Path

from redomain.config.settings import Columns
from redomain.data.benchmarks import BENCHMARKS, Benchmark
from redomain.data.directory_layout import list_by_directories
from redomain.data.directory_walk import LAYOUT_HINT, DirectoryWalk
from redomain.data.listing import NO_COLUMN, ListedImage, Listing
from redomain.errors import RedomainError, format_truncated_list


def list_images(data: Path, columns: Columns) -> Listing:
    """Return the labelled images of the directory or manifest `data`.

    Raises:
        RedomainError: The classes cannot be determined, or `data` is not classification data.
    """
    if data.is_dir():
        listing = _list_directory(DirectoryWalk(data, allow_parquet=True), columns)
    else:
        from redomain.data.manifest import list_manifest  # only tables need pandas

        listing = list_manifest(data, columns)
    disabled = {role: None for role in ("domain", "split") if getattr(columns, role) == NO_COLUMN}
    if disabled:
        listing.images = [row._replace(**disabled) for row in listing.images]  # type: ignore[arg-type]
    return listing


def detect_benchmark(images: list[ListedImage]) -> Benchmark | None:
    """Return the benchmark whose domain names and counts `images` has, if any."""
    image_counts = Counter(row.domain for row in images)
    class_count = len({row.class_name for row in images})
    for benchmark in BENCHMARKS.values():
        if not benchmark.get_validation_error(image_counts, class_count):
            return benchmark
    return None


def _list_directory(walk: DirectoryWalk, columns: Columns) -> Listing:
    listing, error = None, RedomainError(f"{walk.root} contains no images. {LAYOUT_HINT}.")
    try:
        listing = list_by_directories(walk.root, walk.paths()) if walk.images else None
    except RedomainError as layout_error:
        error = layout_error
    if listing and detect_benchmark(listing.images):  # its protocol overrides any other file
        return Listing(walk.root, listing.images, ignored_files=walk.ignored_files)

    has_classes = listing is not None and len({row.class_name for row in listing.images}) > 1
    if walk.metadata_files and columns.path != NO_COLUMN:
        from redomain.data import directory_tables  # only tables need pandas

        table_listing = directory_tables.list_by_tables(
            walk, listing if has_classes else None, columns
        )
        if not table_listing and not has_classes:
            directory_tables.raise_if_detection_data(walk)
        listing = table_listing or listing
    table_files = set(listing.table_files if listing else ())
    unused_files = [path for path in walk.metadata_files if walk.root / path not in table_files]
    unused_note = f"metadata files not used: {format_truncated_list(unused_files, 6)}"
    if not listing:
        raise RedomainError(f"{error} ({unused_note})" if unused_files else error)
    for role, name in vars(columns).items():
        if name not in (None, NO_COLUMN) and not table_files:
            raise RedomainError(
                f"Setting columns.{role} is {name!r}, but no table in {walk.root} lists its "
                "images. Give the manifest as the data, or omit the setting."
            )
    listing.ignored_files = walk.ignored_files
    listing.notes += [unused_note] if unused_files else []
    listing.report_excluded("hidden directories, whose names start with .", walk.hidden_directories)
    return listing
