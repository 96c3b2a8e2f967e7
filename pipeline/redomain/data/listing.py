"""The images that a directory or manifest lists, before their content is read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from redomain.errors import format_truncated_list

NO_COLUMN = "none"  # the value of a setting `columns.*` that disables its role
TEST_TARGET = "test"  # the target that stands for a given test split


class ListedImage(NamedTuple):
    """An image's relative path and labels."""

    path: str
    class_name: str
    domain: str | None
    group: str | None = None
    split: str | None = None  # train, val or test
    metadata: tuple[str, ...] = ()  # one value per name in `Listing.metadata_columns`


@dataclass
class Listing:
    """The labelled images of a dataset, with paths relative to `root`."""

    root: Path
    images: list[ListedImage]
    metadata_columns: list[str] = field(default_factory=list)
    table_files: list[Path] = field(default_factory=list)  # the files that supplied labels
    ignored_files: list[str] = field(default_factory=list)  # neither images nor metadata files
    notes: list[str] = field(default_factory=list)  # how it was read, and what was not used
    warnings: list[str] = field(default_factory=list)

    def report_excluded(self, description: str, names: list[str]) -> None:
        """Add a warning that counts `names`, if there are any."""
        if names:
            examples = format_truncated_list(sorted(names))
            self.warnings.append(f"Left out {description} ({len(names):,}): {examples}")
