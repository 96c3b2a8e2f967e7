"""The source images of one training, with their classes, domains and groups."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from redomain.artifacts.header_types import LabelsHeader, SplitHeader
from redomain.data.dataset import Dataset, select_sources
from redomain.data.labels_file import LabelsFile, align_with_given
from redomain.utils.filesystem import PathLike


@dataclass(frozen=True)
class TrainingInputs:
    """Arrays have one entry per source image. Nothing of the target is here, not even a class."""

    rows: pd.DataFrame
    split_header: SplitHeader
    labels_header: LabelsHeader
    class_names: list[str]
    classes: np.ndarray
    is_train: np.ndarray
    given_domains: np.ndarray
    groups: np.ndarray  # an index of the class and the labeller's domain
    training_domains: np.ndarray  # the labeller's domains, of the training images only
    changed_domain_percent: float | None

    @property
    def domain_count(self) -> int:
        """The number of domains that have training images."""
        return int(self.training_domains.max()) + 1

    @property
    def has_shortcut(self) -> bool:
        """Whether the labeller found that its domains follow the classes."""
        finding = self.labels_header.get("shortcut")
        return bool(finding and finding["found"])


def load_training_inputs(
    dataset: Dataset, split: PathLike, labels: PathLike | None
) -> TrainingInputs:
    """Return the sources of `split`, with the domains in `labels` or else the given ones."""
    rows, split_header = dataset.read_split(split)
    labels_file = LabelsFile(labels) if labels else None
    labelled = labels_file.get_source_domains(rows, split_header["target"]) if labels_file else None
    rows = select_sources(rows)
    classes, class_names = pd.factorize(rows["class_name"], sort=True)
    is_train = (rows["role"] == "train").to_numpy()
    given = pd.factorize(rows["domain"].fillna(""), sort=True)[0]
    domains, changed_percent = align_with_given(
        given if labelled is None else labelled, given if rows["domain"].notna().any() else None
    )
    return TrainingInputs(
        rows=rows,
        split_header=split_header,
        labels_header=labels_file.header if labels_file else {"labeller": "given"},
        class_names=list(class_names),
        classes=classes,
        is_train=is_train,
        given_domains=given,
        groups=np.unique(domains * len(class_names) + classes, return_inverse=True)[1],
        training_domains=np.unique(domains[is_train], return_inverse=True)[1],
        changed_domain_percent=changed_percent,
    )
