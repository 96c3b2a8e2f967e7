"""Finds the image that a table's cell refers to."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from redomain.data.directory_layout import get_directory, parse_directories


class ImageIndex:
    """Looks up images by the end of their paths, with or without the extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {unicodedata.normalize("NFC", path): path for path in paths}
        self._paths_by_suffix: dict[str, list[str]] = defaultdict(list)
        for key, path in self._paths.items():
            for name in {key, posixpath.splitext(key)[0]}:
                for suffix in _list_suffixes(name):
                    self._paths_by_suffix[suffix].append(path)
        self._directories = parse_directories({*map(get_directory, self._paths.values())})

    def find_paths(self, value: str, directory: str = "", split: str | None = None) -> list[str]:
        """Return the paths that `value` may refer to. Exactly one means that it is unambiguous.

        Args:
            value: A path, a file name, or a name without its extension.
            directory: The directory of the table, against which `value` is resolved first.
            split: The row's split, which decides between train/1.jpg and test/1.jpg.
        """
        value = posixpath.normpath(unicodedata.normalize("NFC", value).replace("\\", "/"))
        relative_path = posixpath.normpath(posixpath.join(directory, value))
        if relative_path in self._paths:
            return [self._paths[relative_path]]
        paths = self._paths_by_suffix.get(relative_path) or self._paths_by_suffix.get(value)
        if not paths:  # a list may have the absolute paths of its author's machine
            suffixes = (suffix for suffix in _list_suffixes(value) if "/" in suffix)
            return [self._paths[suffix] for suffix in suffixes if suffix in self._paths][:1]
        if 1 < len(paths) <= 3:
            return [path for path in paths if self._get_split(path) == (split or "train")] or paths
        return paths

    def _get_split(self, path: str) -> str | None:
        parsed = self._directories.get(get_directory(path))
        return parsed.split if parsed else None


def _list_suffixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
