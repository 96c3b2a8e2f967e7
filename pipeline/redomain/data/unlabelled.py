"""Opens images that have no classes as a dataset."""

from functools import cached_property
from pathlib import Path

from redomain.artifacts.hashing import hash_files_cached
from redomain.config.settings import Columns, Overrides
from redomain.data.dataset import Dataset
from redomain.data.directory_walk import TABLE_SUFFIXES, DirectoryWalk
from redomain.data.manifest import list_manifest_paths
from redomain.data.quality_report import log_ignored_files
from redomain.data.scan import Sample, Scan
from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike
from redomain.utils.progress import log_info, log_warning

NO_CLASS = ""


class UnlabelledDataset(Dataset):
    """An image, a directory of any layout or a manifest's paths, all with the class `NO_CLASS`."""

    @cached_property
    def scan(self) -> Scan:
        settings = self._scan_settings
        root, paths = list_image_paths(self.path, settings.columns)
        if not paths:
            raise RedomainError(f"{self.path} contains no images. Check the path.")
        samples = [
            Sample(path, NO_CLASS, None, None, sha256)
            for path, sha256 in zip(paths, hash_files_cached(root, paths), strict=True)
        ]
        return Scan(
            root, samples, None, [], searches_near_duplicates=settings.split.near_duplicates
        )

    def log_summary(self) -> None:
        if not self.is_summary_logged:
            self.is_summary_logged = True
            log_info(f"{self.path}: {len(self.samples):,} images, without classes")


def open_dataset(
    data: PathLike, *overrides: Overrides | None, ignore_classes: bool = False
) -> Dataset:
    """Open `data`, which may have one class or none.

    It is read without classes if `ignore_classes` is set, or if it is a flat directory of images
    without a table of labels.

    Raises:
        RedomainError: `ignore_classes` is set for prepared data, or `data` cannot be listed.
    """
    dataset = Dataset(data, *overrides, min_class_count=1)
    if ignore_classes:
        if dataset.is_prepared:
            raise RedomainError(f"--ignore-classes needs the images that {data} was prepared from.")
        return UnlabelledDataset(data, *overrides)
    try:
        _ = dataset.samples
    except RedomainError as error:
        if not dataset.path.is_dir() or dataset.is_prepared:
            raise
        walk = DirectoryWalk(dataset.path)
        if not walk.images or any("/" in path for path in walk.paths()):
            raise
        if walk.metadata_files:
            log_warning(f"Reading the images without classes. {error}")
        return UnlabelledDataset(data, *overrides)
    return dataset


def list_image_paths(images: Path, columns: Columns) -> tuple[Path, list[str]]:
    """Return the root directory and relative paths of an image, a directory or a manifest."""
    if images.is_dir():
        walk = DirectoryWalk(images)
        log_ignored_files(walk.ignored_files)
        return images, walk.paths()
    if not images.exists():
        raise RedomainError(f"There is no image, directory or manifest {images}. Check the path.")
    if images.suffix.lower() in TABLE_SUFFIXES:
        return list_manifest_paths(images, columns)
    return images.parent, [images.name]
