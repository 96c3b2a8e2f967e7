"""Infers the images' classes, domains and splits from the directories in their paths."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import takewhile
from pathlib import Path

from redomain.data.directory_walk import LAYOUT_HINT
from redomain.data.listing import ListedImage, Listing
from redomain.data.split_names import (
    Directory,
    SplitDirectory,
    find_split_directories,
    parse_split_name,
)
from redomain.errors import RedomainError, format_truncated_list

_WRAPPER_DIRECTORY_NAMES = {"images", "imgs", "img", "jpegimages"}


def list_by_directories(root: Path, paths: Iterable[str]) -> Listing:
    """Infer each image's class, domain and split from `paths`, which are relative to `root`.

    Images outside every class directory, such as an unlabelled test set, are left out.

    Raises:
        RedomainError: The depths differ, or the layout is not domain/class/image or class/image.
    """
    paths_by_directory: dict[Directory, list[str]] = {}
    for path in paths:
        paths_by_directory.setdefault(get_directory(path), []).append(path)
    parsed = parse_directories(paths_by_directory)
    labels = _assign_labels(root, parsed, paths_by_directory)
    listing, unlabelled_paths, unsplit_paths = Listing(root, []), [], []
    for directory, directory_paths in paths_by_directory.items():
        if directory in labels:
            (class_name, domain), split = labels[directory], parsed[directory].split
            listing.images += [
                ListedImage(path, class_name, domain, None, split) for path in directory_paths
            ]
        elif directory in parsed:
            unlabelled_paths += directory_paths
        else:
            unsplit_paths += directory_paths
    listing.report_excluded("images outside the class directories", unlabelled_paths)
    listing.report_excluded("images outside the split directories", unsplit_paths)
    return listing


def get_directory(path: str) -> Directory:
    """Return the components of the directory of the POSIX `path`."""
    return tuple(path.split("/")[:-1])


def parse_directories(directories: Collection[Directory]) -> dict[Directory, SplitDirectory]:
    """Map each directory to its split and label components. Those outside a split are omitted."""
    stripped = _strip_wrapper_directories(directories)
    splits = find_split_directories(set(stripped.values()))
    return {directory: splits[names] for directory, names in stripped.items() if names in splits}


def _assign_labels(
    root: Path, parsed: dict[Directory, SplitDirectory], paths: dict[Directory, list[str]]
) -> dict[Directory, tuple[str, str | None]]:
    """Return the class and domain of each directory that has a class."""
    common_depth = len([*takewhile(lambda names: len({*names}) == 1, zip(*parsed, strict=False))])
    if len(parsed) > 1:  # images beside the class directories, such as figures, are not samples
        parsed = {key: value for key, value in parsed.items() if len(key) > common_depth}
    training_depths = [len(names) for split, names in parsed.values() if split in (None, "train")]
    depths = training_depths or [len(names) for _, names in parsed.values()]
    depth = Counter(depths).most_common(1)[0][0]
    labelled = {key: names for key, (_, names) in parsed.items() if len(names) == depth}
    if outliers := [
        paths[key][0]
        for key, (split, names) in parsed.items()
        if len(names) > depth or (len(names) < depth and names and split in (None, "train"))
    ]:
        raise RedomainError(
            f"In {root}, {format_truncated_list(outliers)} lies at another depth. {LAYOUT_HINT}."
        )

    level_names = [{names[level] for names in labelled.values()} for level in range(depth)]
    varying_levels = [level for level in range(depth) if len(level_names[level]) > 1]
    levels = varying_levels if len(varying_levels) >= 2 else list(range(depth))[-2:]
    example = paths[next(iter(labelled))][0]
    if not levels or _WRAPPER_DIRECTORY_NAMES & {*map(str.lower, level_names[levels[-1]])}:
        raise RedomainError(
            f"No directory in {root} names a class: it has images such as {example}. {LAYOUT_HINT}."
        )
    if len(levels) > 2:
        raise RedomainError(
            f"{root} has an unsupported layout, with images such as {example}. {LAYOUT_HINT}."
        )
    labels: dict[Directory, tuple[str, str | None]] = {
        key: (names[levels[-1]], names[levels[0]] if len(levels) == 2 else None)
        for key, names in labelled.items()
    }
    # Beside train/domain/class, a held-out split may have only class directories.
    return labels | {
        key: (names[-1], None)
        for key, (_, names) in parsed.items()
        if 0 < len(names) < depth and names[-1] in level_names[levels[-1]]
    }


def _strip_wrapper_directories(directories: Collection[Directory]) -> dict[Directory, Directory]:
    """Drop the sole children that add nothing, as in domain/images/class and test/test/class."""
    prefixes = {
        directory[: level + 1] for directory in directories for level in range(len(directory))
    }
    child_counts = Counter(prefix[:-1] for prefix in prefixes)
    has_doubled_leaves = all(len(names) > 1 and names[-1] == names[-2] for names in directories)

    def is_wrapper(directory: Directory, level: int) -> bool:
        name = directory[level]
        is_repeated = name in directory[:level][-1:] and (
            has_doubled_leaves or level < len(directory) - 1 or bool(parse_split_name(name))
        )
        is_sole_child = child_counts[directory[:level]] == 1
        return is_sole_child and (is_repeated or name.lower() in _WRAPPER_DIRECTORY_NAMES)

    return {
        directory: tuple(
            name for level, name in enumerate(directory) if not is_wrapper(directory, level)
        )
        for directory in directories
    }
