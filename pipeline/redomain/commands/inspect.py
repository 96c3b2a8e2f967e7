"""Renders an HTML report of a labels file."""

from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts.hashing import hash_file
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_output
from redomain.config.settings import Overrides
from redomain.data.labelled_images import LabelledImages
from redomain.data.labels_file import LabelsFile
from redomain.labellers.components.feature_extractor import standardise_features
from redomain.labellers.components.heterogeneity_probe import extract_frozen_features
from redomain.reporting.figures.tsne import compute_tsne
from redomain.reporting.labels_page import render_labels_page
from redomain.reporting.page_parts import MAX_PLOTTED_POINTS
from redomain.utils.filesystem import PathLike


def inspect(
    labels: PathLike,
    data: PathLike | None = None,
    out: PathLike | None = None,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a self-contained HTML page about a labels file, and return its path.

    Args:
        labels: The labels file.
        data: The labelled images. Defaults to the dataset recorded in `labels`.
        out: The output file. Defaults to `labels` with the suffix .html.
        settings: Setting overrides, with nested or dotted keys.
        overwrite: Whether to replace an output of other inputs or of another program.
    """
    labels_file = LabelsFile(labels)
    output_path = Path(out or labels_file.file.with_suffix(".html"))
    check_output_path(output_path, [labels, data], ".html")
    images = LabelledImages([labels_file], data, settings)
    check_output_path(output_path, images.dataset.list_input_files())
    provenance = {"labels": hash_file(labels_file.file), "images": images.dataset.fingerprint}
    check_replaceable(output_path, provenance, overwrite)
    rows = images.rows.rename(columns={"domain": "given_domain"})
    rows["domain"] = images.domains[0].to_numpy()
    pixels = images.load_pixels(rows["path"])

    plotted_indices = np.sort(np.random.RandomState(0).permutation(len(rows))[:MAX_PLOTTED_POINTS])
    features = extract_frozen_features(pixels.select(plotted_indices), images.settings)
    points = rows.iloc[plotted_indices].copy()
    points[["x", "y"]] = _embed_class_residuals(features, points["class_name"])
    html = render_labels_page(labels_file.file.name, labels_file.header, rows, points, pixels)
    write_output(output_path, html.encode(), provenance)
    return output_path


def _embed_class_residuals(features: np.ndarray, classes: pd.Series) -> np.ndarray:
    """Return the t-SNE embedding of the standardised features minus their class means."""
    frame = pd.DataFrame(standardise_features(features, np.ones(len(features), bool)))
    residuals = frame - frame.groupby(classes.to_numpy()).transform("mean")
    return compute_tsne(residuals.to_numpy())
