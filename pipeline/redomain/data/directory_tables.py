"""Decides whether the tables in a dataset's directory hold its labels, and reads them if so."""

import re
from collections import Counter
from pathlib import Path

from redomain.config.settings import Columns
from redomain.data.column_roles import (
    DIRECTORY_CLASS,
    ColumnRoles,
    UnclearRolesError,
    build_detection_error,
    find_column,
)
from redomain.data.directory_walk import TABLE_SUFFIXES, DirectoryWalk
from redomain.data.image_index import ImageIndex
from redomain.data.listing import NO_COLUMN, ListedImage, Listing
from redomain.data.manifest import (
    adopt_directory_labels,
    get_table_split,
    list_tables,
    open_manifest,
)
from redomain.data.split_names import combine_splits
from redomain.errors import RedomainError, format_truncated_list

_LABEL_TABLE_NAME = re.compile(r"meta|label|annotation|_classes|attr|truth|split", re.IGNORECASE)
_MAX_TABLE_DEPTH = 3
_MAX_TEXT_FILE_COUNT = 64  # per directory; more are per-image annotations
_SAMPLED_ROW_COUNT = 200
_DETECTION_CONTENT = {
    ".json": re.compile(rb'"(bbox|segmentation|shapes)"\s*:'),  # COCO, LabelMe
    ".xml": re.compile(rb"<bndbox>"),  # Pascal VOC
    ".txt": re.compile(rb"\A\d+( [01]\.\d+){4}"),  # YOLO
}
_DIRECTORY_HINT = (
    f"columns.class_name={DIRECTORY_CLASS} takes the classes from the directories, and "
    f"columns.path={NO_COLUMN} ignores all tables."
)


def list_by_tables(
    walk: DirectoryWalk, directory_listing: Listing | None, columns: Columns
) -> Listing | None:
    """Return the listing that the tables under `walk.root` define, or None if none does.

    Args:
        walk: The dataset's directory.
        directory_listing: The listing from its directories, if they name two or more classes. Only
            a table with a conventional name, or with the columns in the settings, overrides it.
        columns: The settings `columns.*`.

    Raises:
        RedomainError: A table holds labels, but the roles of its columns are unclear.
    """
    if not (files := _list_candidate_files(walk)):
        return None
    index = ImageIndex(walk.paths())
    selection = _TableSelection(walk, index, directory_listing is not None, columns)
    for file in files:
        selection.add_file(file)
    try:
        tables = selection.get_label_tables()
    except RedomainError as error:
        raise RedomainError(f"{error} {_DIRECTORY_HINT}" if directory_listing else error) from None
    if not tables:
        if directory_listing:
            directory_listing.warnings += [
                f"Not used: {error}" for error in selection.errors.values()
            ]
            _apply_split_lists(directory_listing, selection.split_lists, index)
        return None

    listing = list_tables(tables, walk.root, index)
    listed_paths = {row.path for row in listing.images}
    if directory_listing and columns.class_name in (None, DIRECTORY_CLASS):
        adopt_directory_labels(listing, directory_listing.images)
    if not tables[0].has_embedded_images:
        unlisted_paths = [path for path in walk.paths() if path not in listed_paths]
        listing.report_excluded("images that no table gives a class", unlisted_paths)
    _apply_split_lists(listing, selection.split_lists, index)
    return listing


def raise_if_detection_data(walk: DirectoryWalk) -> None:
    """Raise a `RedomainError` if `walk` has annotations in the format of COCO, VOC or YOLO."""
    for suffix, pattern in _DETECTION_CONTENT.items():
        paths = [path for path in walk.metadata_files if path.lower().endswith(suffix)]
        for path in paths[:: len(paths) // 20 + 1]:
            if pattern.search((walk.root / path).read_bytes()):
                raise build_detection_error(f"{walk.root / path} has boxes or outlines")


def _list_candidate_files(walk: DirectoryWalk) -> list[Path]:
    files = [
        walk.root / path
        for path in walk.metadata_files
        if path.lower().endswith(TABLE_SUFFIXES) and path.count("/") <= _MAX_TABLE_DEPTH
    ]
    counts = Counter((file.parent, file.suffix) for file in files)
    return [
        file
        for file in files
        if "submission" not in file.stem.lower()
        and (file.suffix == ".parquet" or counts[file.parent, file.suffix] <= _MAX_TEXT_FILE_COUNT)
    ]


class _TableSelection:
    """Classifies a directory's table files as label tables, split lists or unrelated files."""

    def __init__(
        self, walk: DirectoryWalk, index: ImageIndex, has_class_directories: bool, columns: Columns
    ) -> None:
        self._walk, self._index, self._columns = walk, index, columns
        self._has_settings = any(name not in (None, NO_COLUMN) for name in vars(columns).values())
        # Only a table with a conventional name overrides class directories, unless settings ask.
        self._prefers_directories = has_class_directories and not self._has_settings
        self.split_lists: list[ColumnRoles] = []  # they only assign images to a split
        self.errors: dict[Path, RedomainError] = {}
        self._label_tables: dict[Path, ColumnRoles] = {}

    def add_file(self, file: Path) -> None:
        """Record `file` as a table of labels, a split list or an error, unless it is unrelated."""
        split, is_metadata = get_table_split(file, self._walk.root), "metadata" in file.stem.lower()
        try:
            roles = open_manifest(file, self._columns)
            if not _describes_images(roles, self._walk, self._index, self._is_conventional(file)):
                raise UnclearRolesError(roles.table, "has no column with the images' paths")
        except RedomainError as error:
            if is_metadata or self._has_settings:
                self.errors[file] = error
            return
        if self._prefers_directories:
            if (
                split
                and (file.suffix.lower() == ".txt" or len(roles.rows.columns) == 1)
                and not roles.has_embedded_images
            ):
                self.split_lists.append(roles)
                return
            if _is_redomain_output(roles) and not (is_metadata or split):
                return
        try:
            roles.get_classes()
            self._label_tables[file] = roles
        except RedomainError as error:
            self.errors[file] = error

    def get_label_tables(self) -> list[ColumnRoles]:
        """Return the tables to read.

        Raises:
            RedomainError: Only a table with unclear roles could be meant, or several could.
        """
        for needs_conventional_name in (True,) if self._prefers_directories else (True, False):
            files, failed_files = (
                [file for file in keys if self._is_conventional(file) == needs_conventional_name]
                for keys in (self._label_tables, self.errors)
            )
            if len(files) > 1 and not all(map(self._is_partial, files)):
                names = format_truncated_list((file.name for file in files), 6)
                raise RedomainError(
                    f"{self._walk.root} has several tables of labels: {names}. "
                    "Give one of them as the data."
                )
            if files:
                return [self._label_tables[file] for file in files]
            # A test table often has no classes, so another table's error is reported first.
            failed_files.sort(key=lambda file: get_table_split(file, self._walk.root) == "test")
            if failed_files and not (self._has_settings and self._label_tables):
                raise self.errors[failed_files[0]]
        return []

    def _is_conventional(self, file: Path) -> bool:
        return bool(get_table_split(file, self._walk.root) or _LABEL_TABLE_NAME.search(file.stem))

    def _is_partial(self, file: Path) -> bool:
        """Whether `file` covers only one split or subdirectory."""
        return bool(get_table_split(file, self._walk.root)) or file.parent != self._walk.root


def _describes_images(
    roles: ColumnRoles, walk: DirectoryWalk, index: ImageIndex, is_conventional: bool
) -> bool:
    """Whether most sampled rows refer to images, or any of them if `is_conventional`."""
    if roles.has_embedded_images:
        return not walk.images or is_conventional
    values = roles.get_path_values()
    directory = roles.table.file.parent.relative_to(walk.root).as_posix()
    sampled_values = values[:: len(values) // _SAMPLED_ROW_COUNT + 1]
    is_found = [0 < len(index.find_paths(value, directory)) <= 3 for value in sampled_values]
    return any(is_found) if is_conventional else 2 * sum(is_found) > len(is_found)


def _is_redomain_output(roles: ColumnRoles) -> bool:
    """Whether the table looks like redomain's domain labels or predictions."""
    return roles.path_column == "path" and any(
        find_column(roles.table, name) for name in ("domain", "prediction")
    )


def _apply_split_lists(listing: Listing, lists: list[ColumnRoles], index: ImageIndex) -> None:
    """Assign the splits of lists such as DomainNet's `clipart_test.txt` to `listing`'s images."""
    splits: dict[str, str | None] = {}
    for roles in lists:
        file = roles.table.file
        split = get_table_split(file, listing.root)
        directory = file.parent.relative_to(listing.root).as_posix()
        for value in roles.get_path_values():
            if len(paths := index.find_paths(value, directory, split)) == 1:
                splits[paths[0]] = combine_splits([split, splits.get(paths[0])])
        listing.table_files.append(file)

    def assign_split(row: ListedImage) -> ListedImage:
        return row._replace(split=combine_splits([row.split, splits.get(row.path)]))

    if lists:
        listing.images = list(map(assign_split, listing.images))
        names = format_truncated_list(roles.table.file.name for roles in lists)
        listing.notes.append(f"splits from {names}")
