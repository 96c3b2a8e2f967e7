"""Lists the images of manifests: tables with a row per image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from redomain.config.settings import Columns
from redomain.data import embedded_images
from redomain.data.column_roles import ColumnRoles, list_header_names
from redomain.data.directory_layout import get_directory, list_by_directories, parse_directories
from redomain.data.directory_walk import DirectoryWalk
from redomain.data.frame_manifest import read_frame_root
from redomain.data.image_index import ImageIndex
from redomain.data.listing import ListedImage, Listing
from redomain.data.split_names import combine_splits, parse_split_name
from redomain.data.table_reader import (
    normalise_column_name,
    raise_if_duplicated,
    raise_if_incomplete,
    read_table,
)
from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.csv_writer import unescape_formula

_SAMPLE_COLUMNS = ("path", "class_name", "domain", "group", "split", "sha256", "role")


def open_manifest(file: Path, columns: Columns) -> ColumnRoles:
    """Read `file`, and identify its path column.

    Raises:
        RedomainError: `file` cannot be parsed, has no rows, or has no path column.
    """
    table = read_table(file, list_header_names(columns))
    roles = ColumnRoles(table, columns)
    if not len(table.rows):
        raise RedomainError(f"{file} lists no images. Add one row per image.")
    if not roles.has_embedded_images and (root := read_frame_root(file)):
        roles.table = table._replace(file=root / "DataFrame")  # as if it were saved there
    return roles


def list_manifest(file: Path, columns: Columns) -> Listing:
    """Return the labelled images that the manifest `file` lists."""
    roles = open_manifest(file, columns)
    listing = list_tables([roles], roles.table.file.parent)
    if file.suffix.lower() == ".txt" and not columns.class_name:
        with suppress(RedomainError):  # DomainNet's lists number the classes that the paths name
            paths = [row.path for row in listing.images]
            adopt_directory_labels(listing, list_by_directories(listing.root, paths).images)
    return listing


def list_manifest_paths(file: Path, columns: Columns) -> tuple[Path, list[str]]:
    """Return the root directory and the relative paths of all rows. Labels are not needed."""
    roles = open_manifest(file, columns)
    file = roles.table.file
    paths = _resolve_paths(roles, roles.rows.index, file.parent, None, None)
    raise_if_duplicated(file, pd.Series(paths))
    return (
        embedded_images.get_extraction_root() if roles.has_embedded_images else file.parent,
        paths,
    )


def list_tables(
    tables: Sequence[ColumnRoles], root: Path, index: ImageIndex | None = None
) -> Listing:
    """Return the labelled images of `tables`.

    Args:
        tables: The manifests.
        root: The directory that the returned paths are relative to.
        index: The images under `root`, if that directory is the dataset. A table's name and
            directory then count as its split.
    """
    is_embedded = tables[0].has_embedded_images
    listing = Listing(embedded_images.get_extraction_root() if is_embedded else root, [])
    frames, unlabelled_rows = [], []
    for roles in tables:
        frame, table_unlabelled_rows = _read_labels(roles, root, index)
        frames.append(frame)
        unlabelled_rows += table_unlabelled_rows
        listing.table_files.append(roles.table.file)
    rows = pd.concat(frames, ignore_index=True).fillna("")
    source = " with ".join(map(str, listing.table_files[:3]))
    if rows.empty:
        raise RedomainError(f"No row of {source} has a class. Add the classes.")
    raise_if_duplicated(source, rows["path"])
    if not any("split" in roles.used for roles in tables):
        rows["split"] = _add_directory_splits(rows)

    listing.metadata_columns = list(rows.columns[5:])
    listing.images = [
        ListedImage(path, name, domain or None, group or None, split or None, tuple(metadata))
        for path, name, domain, group, split, *metadata in rows.to_numpy().tolist()
    ]
    listing.notes += _describe_columns(tables, listing.metadata_columns, root)
    listing.report_excluded("rows without a class", unlabelled_rows)
    return listing


def adopt_directory_labels(listing: Listing, directory_images: list[ListedImage]) -> None:
    """Complete `listing` with its directories' domains and class names, if the classes agree.

    They agree if they correspond one to one. A directory's name replaces only a numeric label.
    """
    by_path = {row.path: row for row in directory_images}
    if not all(row.path in by_path for row in listing.images):
        return
    pairs = {(row.class_name, by_path[row.path].class_name) for row in listing.images}
    if not len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
        return
    is_numeric = all(label.isdecimal() for label, _ in pairs)
    has_domains = any(row.domain for row in listing.images)
    listing.images = [
        row._replace(
            class_name=(by_path[row.path] if is_numeric else row).class_name,
            domain=(row if has_domains else by_path[row.path]).domain,
        )
        for row in listing.images
    ]


def get_table_split(file: Path, root: Path) -> str | None:
    """Return the split that the name or directory of the table `file` states, if any."""
    names = (*file.relative_to(root).parts[:-1], file.stem)
    return combine_splits(parsed.split for parsed in map(parse_split_name, names) if parsed)


def _read_labels(
    roles: ColumnRoles, root: Path, index: ImageIndex | None
) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows with a class, as the five roles and then metadata, and name the others."""
    file, classes, splits = roles.table.file, roles.get_classes(), roles.get_splits()
    labels = pd.DataFrame({"path": "", "class_name": classes}, roles.rows.index)
    labels["domain"], labels["group"] = roles.get_values("domain"), roles.get_values("group")
    table_split = get_table_split(file, root) if index else None
    labels["split"] = (table_split or "") if splits is None else splits

    is_labelled = pd.Series(True, labels.index) if classes is None else classes.ne("")
    unlabelled_rows = (
        [f"row {number} of {file.name}" for number in labels.index[~is_labelled]]
        if roles.has_embedded_images
        else roles.get_path_values()[~is_labelled].tolist()
    )
    labels = labels[is_labelled]
    if labels["domain"].ne("").any():
        source_rows = roles.rows.loc[labels.index[labels["split"].ne("test")]]
        raise_if_incomplete(file, source_rows, roles.used["domain"][0])
    labels["path"] = _resolve_paths(roles, labels.index, root, index, labels["split"].tolist())
    if classes is None:
        labels["class_name"] = [(root / path).absolute().parent.name for path in labels["path"]]

    for name in roles.rows:
        column_roles = {role for role, names in roles.used.items() if name in names}
        is_reserved = (key := normalise_column_name(name)) in _SAMPLE_COLUMNS
        # A column that `columns.domain` or `columns.group` names stays available by its own name.
        if column_roles <= {"domain", "group"} and key not in column_roles:
            labels[f"manifest_{name}" if is_reserved else name] = roles.rows.loc[labels.index, name]
    for name in labels.columns.drop(["path", "split"]):  # as `audit --manifest` escapes them
        labels[name] = labels[name].map(unescape_formula, na_action="ignore")
    return labels, unlabelled_rows


def _resolve_paths(
    roles: ColumnRoles,
    row_index: pd.Index,
    root: Path,
    index: ImageIndex | None,
    splits: list[str] | None,
) -> list[str]:
    """Return the POSIX path, relative to `root`, of the image of each row in `row_index`."""
    file = roles.table.file
    if row_index.empty:
        return []
    if roles.has_embedded_images:
        paths = embedded_images.extract_images(file, roles.path_column)
        return [paths[number] for number in row_index]
    if not roles.is_template:
        raise_if_incomplete(file, roles.rows.loc[row_index], roles.path_column)
    values = list(map(unescape_formula, roles.get_path_values()[row_index]))
    if index is None:
        # Resolve the directory, because `..` after a symbolic link refers to its target's parent.
        prefix, resolved_root = f"{root.absolute()}/", root.resolve()
        relative_values = (value.replace("\\", "/").removeprefix(prefix) for value in values)
        paths = [os.path.relpath(resolved_root / value, resolved_root) for value in relative_values]
        missing_paths = [path for path in paths if not (resolved_root / path).is_file()]
        if not missing_paths:
            return paths
        try:
            index = ImageIndex(DirectoryWalk(root).paths())
        except RedomainError, OSError:
            raise _build_missing_error(file, missing_paths) from None
        existing_paths = set(paths) - set(missing_paths)
        known_paths = [[path] if path in existing_paths else [] for path in paths]
    else:
        known_paths = [[]] * len(values)

    directory, table_split = file.parent.relative_to(root).as_posix(), get_table_split(file, root)
    matches = [
        known or index.find_paths(value, directory, split or table_split)
        for value, known, split in zip(
            values, known_paths, splits or [""] * len(values), strict=True
        )
    ]
    if missing_values := [value for value, paths in zip(values, matches, strict=True) if not paths]:
        raise _build_missing_error(file, missing_values)
    for value, paths in zip(values, matches, strict=True):
        if len(paths) > 1:
            raise RedomainError(
                f"{file} lists {value}, which could be {format_truncated_list(paths)}. Give whole "
                f"paths, or a template: --set 'columns.path=DIRECTORY/{{{roles.path_column}}}'."
            )
    return [paths[0] for paths in matches]


def _build_missing_error(file: Path, paths: list[str]) -> RedomainError:
    examples = format_truncated_list(path[:200] for path in paths)
    return RedomainError(
        f"{file} lists files that do not exist: {examples}. "
        "Paths must be absolute, or relative to the manifest's directory."
    )


def _add_directory_splits(rows: pd.DataFrame) -> list[str]:
    """Return each row's split, with that of its directory if the paths have several splits."""
    parsed = parse_directories({*map(get_directory, rows["path"])})
    splits = {directory: value.split for directory, value in parsed.items()}
    if len(set(splits.values())) < 2:
        return rows["split"].tolist()
    return [
        combine_splits([split, splits.get(get_directory(path))]) or ""
        for path, split in zip(rows["path"], rows["split"], strict=True)
    ]


def _describe_columns(
    tables: Sequence[ColumnRoles], metadata_columns: list[str], root: Path
) -> list[str]:
    roles = tables[0]
    files = format_truncated_list(str(other.table.file.relative_to(root)) for other in tables)
    used = (
        role if names == [role] else f"{role} from {format_truncated_list(names)}"
        for role, names in roles.used.items()
    )
    skipped = [name for name in roles.table.skipped_columns if name != roles.path_column]
    lists = {"columns kept as metadata": metadata_columns, "columns not used": skipped}
    return [
        f"columns of {files}: {'; '.join(used)}",
        *(
            f"{title}: {format_truncated_list(names, 12)}"
            for title, names in lists.items()
            if names
        ),
    ]
