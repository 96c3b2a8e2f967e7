"""Finds the images and metadata files under a directory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from redomain.data.image_files import IMAGE_FORMATS, open_image
from redomain.data.limits import check_limit
from redomain.errors import RedomainError, format_truncated_list

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".avif", ".heic", ".heif"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet", ".txt")
_METADATA_SUFFIXES = (*TABLE_SUFFIXES, ".json", ".xml", ".yaml", ".yml", ".xlsx", ".xls", ".mat")
_IRRELEVANT_FILE = re.compile(r"(readme|licen[cs]e)\b|.*\.(md|db|ini)$")
_HIDDEN_NAME = re.compile(r"\.(?!\d)|__macosx|@eadir")  # `.22` is a class of cartridges
_TOOL_DIRECTORY = re.compile(
    r"[_@]|\.(git|dvc|cache|ipynb|snakemake|venv|idea|vscode|trash|.*\.partial$)"
)
LAYOUT_HINT = "Arrange the images as domain/class/image or class/image, or list them in a manifest"


class DirectoryWalk:
    """A recursive listing of the images under `root`.

    `images` maps each directory, as a tuple of path components, to its image file names.
    With `allow_parquet`, a directory of parquet files counts as having images.

    Raises:
        RedomainError: `root` has no images, too many, a broken link or a name that is not UTF-8.
    """

    def __init__(self, root: Path, allow_parquet: bool = False) -> None:
        self.root, self._image_count = root, 0
        self.ignored_files: list[str] = []  # neither images nor known metadata files
        self.metadata_files: list[str] = []
        self.hidden_directories: list[str] = []  # other than those of well-known tools
        self.images = dict(self._visit_directory(root, (), frozenset()))
        self.metadata_files.sort()
        has_parquet = any(path.lower().endswith(".parquet") for path in self.metadata_files)
        if not self.images and not (allow_parquet and has_parquet):
            raise RedomainError(
                f"{root} contains no images ({', '.join(IMAGE_FORMATS)}). {LAYOUT_HINT}."
            )

    def paths(self) -> list[str]:
        """Return the sorted image paths, relative to `root`."""
        return sorted(
            "/".join((*parts, name)) for parts, names in self.images.items() for name in names
        )

    def _visit_directory(
        self, directory: Path, parts: tuple[str, ...], ancestors: frozenset[Path]
    ) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        resolved_path = directory.resolve()
        image_names, subdirectories = [], []
        if resolved_path in ancestors:  # a symbolic link cycle
            return
        with os.scandir(directory) as entries:
            for entry in entries:
                name = entry.name.lower()
                if _HIDDEN_NAME.match(name):
                    if entry.is_dir() and not _TOOL_DIRECTORY.match(name):
                        self.hidden_directories.append("/".join((*parts, entry.name)))
                    continue
                # The workflow's results directory contains figures, which are not samples.
                if name == "results" and Path(entry, ".state").exists():
                    continue
                if entry.is_dir():
                    subdirectories.append(entry.name)
                elif _IRRELEVANT_FILE.match(name) and not name.endswith(IMAGE_SUFFIXES):
                    continue
                elif name.endswith(_METADATA_SUFFIXES):
                    self.metadata_files.append("/".join((*parts, entry.name)))
                elif name.endswith(IMAGE_SUFFIXES) or _is_image_candidate(entry):
                    image_names.append(entry.name)
                    self._image_count += 1
                    check_limit(self.root, "images", self._image_count)
                else:
                    self.ignored_files.append("/".join((*parts, entry.name)))
        if image_names:
            _check_utf8_names(directory, [*parts, *image_names])
            yield parts, image_names
        for name in sorted(subdirectories):
            yield from self._visit_directory(
                directory / name, (*parts, name), ancestors | {resolved_path}
            )


def _is_image_candidate(entry: os.DirEntry[str]) -> bool:
    from PIL import Image

    if entry.is_symlink() and not Path(entry).exists():  # it may be an entire domain
        raise RedomainError(f"{entry.path} is a broken symbolic link. Repair or remove it.")
    if not entry.is_file():
        return False
    try:
        with open_image(entry.path):
            pass
    except Image.DecompressionBombError:
        return True
    except OSError, ValueError:
        return False
    return True


def _check_utf8_names(directory: Path, names: list[str]) -> None:
    try:
        "".join(names).encode()
    except UnicodeEncodeError:
        invalid_names = (
            ascii(name) for name in names if name != name.encode(errors="replace").decode()
        )
        raise RedomainError(
            f"In {str(directory)!a}, {format_truncated_list(invalid_names)} is not UTF-8. "
            "Rename it."
        ) from None
