"""PyTorch datasets that bring domain labels into external training code."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch.utils.data import Dataset
from torchvision.datasets import DatasetFolder
from torchvision.datasets.folder import default_loader

from redomain.artifacts.hashing import hash_files_cached
from redomain.data.image_cache import get_original_hashes
from redomain.data.labels_file import LabelsFile
from redomain.data.scan import Scan, check_targets, scan_data
from redomain.data.splits import find_leaking_samples
from redomain.utils.filesystem import PathLike


class DatasetWithDomains(Dataset[tuple[Any, int, int]]):
    """Yields image, class and domain."""

    def __init__(self, dataset: DatasetFolder, domains: list[int]) -> None:
        self.dataset, self.domains = dataset, domains

    def __len__(self) -> int:
        return len(self.domains)

    def __getitem__(self, index: int) -> tuple[Any, int, int]:
        image, label = self.dataset[index]
        return image, label, self.domains[index]


class DomainDataset(Dataset[tuple[Any, int]]):
    """Yields image and class, like one of DomainBed's environments."""

    def __init__(
        self, samples: list[tuple[str, int]], classes: Sequence[str], transform: Callable | None
    ) -> None:
        self.samples, self.classes, self.transform = samples, list(classes), transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        image = default_loader(path)
        return (self.transform(image) if self.transform else image), label


def attach(folder: DatasetFolder, labels: PathLike) -> DatasetWithDomains:
    """Return a dataset of (image, class, domain), with domains as indices of their sorted values.

    Args:
        folder: A torchvision `ImageFolder` of all or some of the labelled images.
        labels: A labels file.

    Raises:
        RedomainError: `labels` lacks an image of `folder`, or records other content for it.
    """
    file = LabelsFile(labels)
    paths = [Path(path).absolute() for path, _ in folder.samples]
    # The labels' paths start at the data's root, which may lie above the dataset's.
    dataset_root = Path(folder.root).absolute()
    candidates = (
        (root, [path.relative_to(root).as_posix() for path in paths])
        for root in (dataset_root, *dataset_root.parents)
    )
    root, relative_paths = max(
        candidates, key=lambda pair: file.index_by_path(pair[1]).index.isin(pair[1]).sum()
    )
    hashes = hash_files_cached(root, relative_paths)
    images = pd.DataFrame({"path": relative_paths, "sha256": hashes})
    domains = pd.Index(sorted(set(file.rows["domain"]))).get_indexer(file.join(images)["domain"])
    return DatasetWithDomains(folder, domains.tolist())


def domain_datasets(
    labels: PathLike,
    data: PathLike,
    transform: Callable | None = None,
    target: str | None = None,
    near_duplicates: bool = True,
) -> list[DomainDataset]:
    """Return one dataset per labelled domain, for DomainBed's algorithms.

    Class indices follow the sorted names of all of `data`, as `ImageFolder`'s do.
    A given test split is left out, with the copies of its images. So are the unreadable images that
    the labels file records.

    Args:
        labels: A labels file.
        data: The directory or manifest of its images.
        transform: Applied to each PIL image.
        target: A given domain to leave out, with the copies of its images.
        near_duplicates: Whether those count as copies, as for `split.near_duplicates`.

    Raises:
        RedomainError: The labels were made for other images, or fitted on `target`.
    """
    file, scan = LabelsFile(labels), scan_data(Path(data))
    rows = pd.DataFrame(scan.samples)
    rows["label"], classes = pd.factorize(rows["class_name"], sort=True)
    is_source = _mark_sources(file, scan, rows, data, target, near_duplicates)
    rows["role"] = is_source.map({True: "train", False: "test"})
    sources = rows[is_source].assign(labelled=file.get_source_domains(rows, target))
    sources["file"] = [str(scan.root / path) for path in sources["path"]]
    return [
        DomainDataset(list(zip(group["file"], group["label"], strict=True)), classes, transform)
        for _, group in sources.groupby("labelled")
    ]


def _mark_sources(
    file: LabelsFile,
    scan: Scan,
    rows: pd.DataFrame,
    data: PathLike,
    target: str | None,
    near_duplicates: bool,
) -> pd.Series:
    """Return whether each of `rows`, the samples of `scan`, belongs in a returned dataset."""

    def mark_linked_images(is_held_out: pd.Series) -> np.ndarray:
        if not is_held_out.any():
            return np.zeros(len(rows), bool)
        hashes = get_original_hashes(
            rows["sha256"], scan.original_hashes if near_duplicates else {}
        )
        return find_leaking_samples(rows.assign(original_sha256=hashes), is_held_out.to_numpy())

    is_labelled = rows["path"].isin(file.get_labelled_paths(rows["path"], data))
    is_held_out = pd.Series(scan.splits, dtype=object).reindex(rows.index).eq("test")
    if target is None:  # a given domain without any label was excluded from labelling
        is_excluded = is_held_out | ~rows["domain"].isin(rows["domain"][is_labelled])
    else:
        check_targets(data, [target], scan.samples_by_domain)
        is_excluded = is_held_out = is_held_out | rows["domain"].isin([target])
    is_source = ~is_excluded & ~rows["path"].isin(list(file.header.get("skipped") or ()))
    if not scan.benchmark:  # a benchmark's protocol keeps the copies
        is_source &= ~mark_linked_images(is_held_out)
    if not is_labelled[is_source].all():  # labels from a split omit the copies of its target
        is_source &= is_labelled | ~mark_linked_images(is_excluded)
    return is_source
