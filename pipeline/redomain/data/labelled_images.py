"""Finds the images that a set of labels files refers to."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from redomain.config.settings import Overrides
from redomain.data.image_cache import CachedImages
from redomain.data.labels_file import LabelsFile
from redomain.data.unlabelled import open_dataset
from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike, get_lock_file

_MIN_IMAGE_COUNT = 8


class LabelledImages:
    """The images that every one of `files` labels.

    `domains` has one series per file: that file's domain for each of `rows`.

    Args:
        files: The labels files.
        data: The dataset, or None to use the path recorded in the files' headers.
        settings: Setting overrides.
    """

    def __init__(
        self, files: Sequence[LabelsFile], data: PathLike | None, settings: Overrides | None
    ) -> None:
        preset = next((file.header["preset"] for file in files if "preset" in file.header), None)
        has_skipped_images = any(file.header.get("skipped") for file in files)
        inherited = {"preset": preset, "skip_unreadable": has_skipped_images}
        ignore_classes = not any(file.header.get("has_classes", True) for file in files)
        self.dataset = open_dataset(
            data or _find_data_path(files), inherited, settings, ignore_classes=ignore_classes
        )
        self.settings = self.dataset.settings
        rows, hint = self.dataset.samples, "Specify the labelled dataset with --data."
        for file in files:
            paths = file.get_labelled_paths(self.dataset.samples["path"], self.dataset.path, hint)
            rows = rows[rows["path"].isin(paths)]
        if len(rows) < _MIN_IMAGE_COUNT:
            raise RedomainError(
                f"Only {len(rows)} images have labels in every file; the minimum is "
                f"{_MIN_IMAGE_COUNT}. Label more images."
            )
        self.rows = rows.reset_index(drop=True)
        self.domains: list[pd.Series] = [file.join(rows)["domain"] for file in files]
        self._temporary_directory = TemporaryDirectory()

    def load_pixels(self, paths: pd.Series) -> CachedImages:
        """Return the decoded images at `paths`, decoding into a temporary directory if needed."""
        # The lock file's parent has the name that marks a scratch directory.
        scratch_directory = get_lock_file(Path(self._temporary_directory.name, "pixels")).parent
        return self.dataset.load_pixels(paths, self.settings.train.image_size, scratch_directory)


def _find_data_path(files: Sequence[LabelsFile]) -> Path:
    for labels_file in files:
        if (
            "data" in labels_file.header
            and (path := labels_file.file.parent / labels_file.header["data"]).exists()
        ):
            return path.resolve()
    raise RedomainError(f"Cannot find the images of {files[0].file}. Specify them with --data.")
