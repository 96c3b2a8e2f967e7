"""Assigns new images, which need no class, to the domains of a labels file."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from redomain.artifacts.hashing import hash_file
from redomain.artifacts.job_keys import FeatureSource, build_labeller_source
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_frame_output
from redomain.config.settings import Overrides, Settings
from redomain.data.labelled_images import LabelledImages
from redomain.data.labels_file import LabelsFile
from redomain.data.preprocessing import Preprocessing
from redomain.data.unlabelled import UnlabelledDataset
from redomain.engine.feature_cache import FeatureCache
from redomain.errors import RedomainError
from redomain.labellers.components.domain_classifier import (
    DomainClassifier,
    compute_weights_fingerprint,
)
from redomain.utils.filesystem import PathLike, open_scratch_directory
from redomain.utils.progress import log_info


def assign(
    labels: PathLike,
    images: PathLike,
    out: PathLike | None = None,
    data: PathLike | None = None,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Return `path` and `domain` for an image, a directory or a manifest's paths.

    Args:
        labels: A labels file. A parquet file from `style` or `shortcut` stores a classifier of its
            domains. For any other file, one is fitted on the labelled images.
        out: A CSV or parquet file to write the result to. A skipped image has no domain.
        data: The labelled images. Defaults to the dataset recorded in `labels`.

    Raises:
        RedomainError: `labels` stores no classifier and its images cannot be found.
    """
    labels_file = LabelsFile(labels)
    classifier = DomainClassifier.read(labels_file.file) if "format" in labels_file.header else None
    overrides = {"split.near_duplicates": False}
    dataset = UnlabelledDataset(
        images, {"preset": labels_file.header.get("preset")}, settings, overrides
    )
    if dataset.is_prepared:
        raise RedomainError(f"{images} is prepared data. Give the images themselves.")
    provenance = {"labels": hash_file(labels_file.file), "images": dataset.fingerprint}
    if out:
        check_output_path(Path(out), dataset.list_input_files(labels, data), ".csv", ".parquet")
        check_replaceable(Path(out), provenance, overwrite)
    if classifier:
        source = _locate_source(classifier, labels_file, dataset.settings)
    else:
        classifier = _fit_classifier(labels_file, data, settings, out)
        source = FeatureSource(**classifier.header["source"])

    with (
        TemporaryDirectory() as temporary_directory,
        open_scratch_directory(Path(temporary_directory, "pixels")) as scratch_directory,
    ):
        prepared = dataset.prepare(scratch_directory, classifier.header["image_size"])
        paths = prepared.samples["path"]
        pixels = prepared.load_pixels(paths, classifier.header["image_size"], scratch_directory)
        pixels = pixels.with_preprocessing(Preprocessing.from_header(classifier.header))
        domains = classifier.predict(FeatureCache(source, dataset.settings), pixels)
    rows = dataset.samples[["path"]].join(
        pd.Series(domains, paths, name="domain").convert_dtypes(), on="path"
    )
    sizes = rows["domain"].value_counts().sort_index()
    log_info(", ".join(f"{size:,} in domain {domain}" for domain, size in sizes.items()))
    if out:
        write_frame_output(Path(out), rows, provenance)
    return rows


def _fit_classifier(
    labels_file: LabelsFile, data: PathLike | None, settings: Overrides | None, out: PathLike | None
) -> DomainClassifier:
    labelled = LabelledImages([labels_file], data, settings)
    if out:
        check_output_path(Path(out), labelled.dataset.list_input_files())
    options = labelled.settings.get_options("stage1", "style")
    source = build_labeller_source(options["backbone"], options["weights"], labelled.settings)
    pixels = labelled.load_pixels(labelled.rows["path"])
    return DomainClassifier.fit(
        FeatureCache(source, labelled.settings),
        pixels.fit_preprocessing(np.ones(len(pixels), bool)),
        labelled.domains[0].to_numpy(),
    )


def _locate_source(
    classifier: DomainClassifier, labels_file: LabelsFile, settings: Settings
) -> FeatureSource:
    """Return a stored classifier's backbone. A setting gives the path of a weights file."""
    source = FeatureSource(**classifier.header["source"])
    key = f"stage1.{labels_file.header['labeller']}.weights"
    source = source._replace(weights=settings.user_values.get(key, source.weights))
    is_missing = (
        source.weights not in ("pretrained", "random")
        and not Path(source.weights).expanduser().exists()
    )
    if (
        is_missing
        or compute_weights_fingerprint(source) != classifier.header["weights_fingerprint"]
    ):
        raise RedomainError(
            f"The weights {source.weights!r} are missing, or are not those that "
            f"{labels_file.file} was made with. Give those with --set {key}=FILE."
        )
    return source
