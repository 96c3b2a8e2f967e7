"""Compares divisions of the same images by H."""

import os
from collections.abc import Sequence

import pandas as pd

from redomain.config.settings import Overrides
from redomain.data.labelled_images import LabelledImages
from redomain.data.labels_file import LabelsFile
from redomain.labellers.components.heterogeneity_probe import (
    compute_held_out_heterogeneity,
    extract_frozen_features,
)
from redomain.labellers.components.random_state import preserve_generator_state
from redomain.utils.filesystem import PathLike


def heterogeneity(
    labels: PathLike | Sequence[PathLike],
    data: PathLike | None = None,
    settings: Overrides | None = None,
) -> pd.DataFrame:
    """Compute the heterogeneity metric H, on the images that every file in `labels` labels.

    Args:
        labels: One labels file, or several.
        data: The labelled images. Defaults to the dataset recorded in the files.

    Returns:
        `labels`, `domains`, `images` and `H`, with a row per file and one for any given domains.

    Raises:
        RedomainError: The images cannot be found or do not match a file, or too few are labelled.
    """
    files = [labels] if isinstance(labels, str | os.PathLike) else list(labels)
    images = LabelledImages([LabelsFile(file) for file in files], data, settings)
    rows = images.rows
    divisions = list(zip(map(str, files), images.domains, strict=True))
    if rows["domain"].notna().all():
        divisions.append(("given", rows["domain"]))
    features = extract_frozen_features(images.load_pixels(rows["path"]), images.settings)
    classes = pd.factorize(rows["class_name"], sort=True)[0]
    with preserve_generator_state():
        scores = [
            (
                name,
                domains.nunique(),
                len(rows),
                compute_held_out_heterogeneity(features, classes, pd.factorize(domains)[0]),
            )
            for name, domains in divisions
        ]
    return pd.DataFrame(scores, columns=["labels", "domains", "images", "H"]).astype({"H": float})
