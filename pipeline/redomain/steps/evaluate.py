"""Scores a finished model. This is the only step that looks at the target's images."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
import pandas as pd

from redomain.artifacts import headers
from redomain.artifacts.header_types import CurvePoint, RunFields, Scores, ScoresProvenance
from redomain.artifacts.overwrite import check_output_path, check_replaceable
from redomain.artifacts.stored_predictions import encode_predictions
from redomain.config.settings import Overrides
from redomain.data.dataset import Dataset, compute_fingerprint, select_sources
from redomain.data.quality_report import log_ignored_files
from redomain.data.scan import check_spelling
from redomain.engine import model_io
from redomain.engine.groups import resolve_group_columns
from redomain.engine.metrics import compute_group_metrics, compute_metrics
from redomain.engine.predictor import Predictor, open_predictor
from redomain.errors import RedomainError, format_truncated_list
from redomain.kinds import coerce_value
from redomain.utils.filesystem import PathLike, open_scratch_directory, write_text

_UNCOPIED_FIELDS = ("format", "format_version", "classes")  # of a model's header, in its scores


def evaluate(
    model: PathLike,
    data: PathLike,
    out: PathLike | None = None,
    split: PathLike | None = None,
    settings: Overrides | None = None,
    scratch: PathLike | None = None,
    overwrite: bool = False,
    group_by: str | Sequence[str] | None = None,
) -> Scores:
    """Return the model's scores on any labelled images, and write them to `out` as JSON.

    If `data` has a given test split, only that is scored. With the model's own `split`, the scores
    are on its target, beside those on its validation images, and include the predictions.
    `group_by` adds the accuracy of each group: a class with one value of each of these columns,
    which are `domain` or metadata.

    Raises:
        RedomainError: `data` lacks a column of `group_by`, or `split` is not the model's.
    """
    model, dataset = Path(model), Dataset(data, settings, min_class_count=1)
    header = model_io.read_header(model)  # reject a wrong file before reading any image
    group_columns = []
    if requested_columns := coerce_value("group_by", group_by or (), tuple[str, ...]):
        group_columns = resolve_group_columns(requested_columns, list(_read_columns(dataset)))
    provenance: ScoresProvenance = {
        "model_identity": header["identity"],
        "scored_data_fingerprint": dataset.fingerprint,
        "is_split": bool(split),
    }
    if group_columns:
        provenance["group_by"] = group_columns
    if out:
        check_output_path(Path(out), dataset.list_input_files(model, split), ".json")
        check_replaceable(Path(out), provenance, overwrite, _read_scores)
    with (
        TemporaryDirectory() as temporary_directory,
        open_scratch_directory(
            Path(out or f"{temporary_directory}/scores"), scratch
        ) as scratch_directory,
    ):
        with open_predictor(model, dataset.settings.compute) as predictor:
            if split:
                scores, rows = _evaluate_split(model, predictor, dataset, split, scratch_directory)
            else:
                scores, rows = _evaluate_dataset(model, predictor, dataset, scratch_directory)
        if group_columns:
            columns = _read_columns(dataset).loc[rows["path"]]
            group_metrics = compute_group_metrics(columns, list(rows["prediction"]), group_columns)
            scores = {**scores, **group_metrics}
        scores = {**scores, **provenance}
        scores = headers.add_format_fields("scores", scores)
        if out:
            write_text(Path(out), json.dumps(scores, indent=2) + "\n")
    return scores


def _read_scores(file: Path) -> Scores:
    return headers.parse_header(file, "scores", file.read_bytes())


def _evaluate_split(
    model: Path, predictor: Predictor, dataset: Dataset, split: PathLike, scratch: Path
) -> tuple[Scores, pd.DataFrame]:
    """Return the scores, and the target's rows with their predictions."""
    header, (rows, split_header) = predictor.header, dataset.read_split(split)
    if header["target"] is None:
        raise RedomainError(
            f"{model} was fitted on every domain. Score new images, with no --split."
        )
    if compute_fingerprint(select_sources(rows)) != header["data_fingerprint"]:
        raise RedomainError(
            f"{model} was not trained on {split}, so it may have seen the images to score. "
            f"Give its own split: target {header['target']}, seed {header['seed']}."
        )
    validation_rows, target_rows = (
        classify_cached(predictor, dataset, rows[rows["role"] == role], scratch)
        for role in ("val", "test")
    )
    validation, target = compute_metrics(validation_rows), compute_metrics(target_rows)
    columns = _read_columns(dataset)
    target_columns, training_columns = (
        columns.loc[paths].to_dict("list")
        for paths in (target_rows["path"], rows["path"][rows["role"] == "train"])
    )
    predictions = list(target_rows["prediction"])
    by_domain = validation["accuracy_by_domain"]
    run_fields = cast(
        RunFields, {key: value for key, value in header.items() if key not in _UNCOPIED_FIELDS}
    )
    scores: Scores = {
        "target_accuracy": target["accuracy"],
        "val_accuracy": fmean(by_domain.values()) if by_domain else validation["accuracy"],
        "val_accuracy_by_domain": by_domain,
        **target,
        **run_fields,
        "skipped": dataset.skipped or header["skipped"],
        "unknown_classes": sorted(set(target["accuracy_by_class"]) - set(header["classes"])),
        "duplicate_counts": split_header.get("duplicate_counts", {}),
        "dropped_domains": split_header.get("dropped_domains", []),
        "predictions": encode_predictions(predictions, target_columns, training_columns),
    }
    if header["train"].get("keep_snapshots"):
        scores["diagnostic_target_curve"] = _compute_target_curve(
            predictor, dataset, rows[rows["role"] == "test"], scratch
        )
    return scores, target_rows


def _compute_target_curve(
    predictor: Predictor, dataset: Dataset, target_rows: pd.DataFrame, scratch: Path
) -> list[CurvePoint]:
    """Score the snapshot of each validation. No command can use a snapshot as a model."""
    points: list[CurvePoint] = []
    for entry in predictor.header["history"]:
        step = int(entry["step"])
        snapshot = Predictor(predictor.file, lambda: predictor.device, step)
        metrics = compute_metrics(classify_cached(snapshot, dataset, target_rows, scratch))
        points.append(
            CurvePoint(
                step=step, val_accuracy=entry["val_accuracy"], target_accuracy=metrics["accuracy"]
            )
        )
    return points


def _evaluate_dataset(
    model: Path, predictor: Predictor, dataset: Dataset, scratch: Path
) -> tuple[Scores, pd.DataFrame]:
    """Return the scores, and the readable rows with their predictions."""
    dataset.log_summary()
    rows, model_classes = dataset.samples, set(predictor.header["classes"])
    if (is_test := dataset.mark_split("test")).any():
        rows = rows[is_test].reset_index(drop=True)
    check_spelling(
        f"{dataset.path}, with the model,", "classes", model_classes, set(rows["class_name"])
    )
    if model_classes.isdisjoint(rows["class_name"]):
        raise RedomainError(
            f"{dataset.path} has none of the model's classes "
            f"({format_truncated_list(sorted(model_classes))}). "
            "Name the classes as in the training data."
        )
    if dataset.is_prepared or dataset.benchmark:
        rows, skipped = classify_cached(predictor, dataset, rows, scratch), dataset.skipped
    else:
        predictions, skipped = predictor.classify_files(
            dataset.scan.root,
            list(rows["path"]),
            _encode_domains(rows),
            dataset.settings.skip_unreadable,
        )
        rows = rows.join(predictions, how="inner")
        log_ignored_files(dataset.scan.ignored_files)
    scores: Scores = {
        **compute_metrics(rows),
        "scored_split": "test" if is_test.any() else None,
        "unknown_classes": sorted(set(rows["class_name"]) - model_classes),
        "seen_in_training": model_io.count_seen_images(model, rows["sha256"]),
        "ood_images": int(rows["is_ood"].sum()) if predictor.calibration else None,
        "skipped": skipped,
    }
    return scores, rows


def _read_columns(dataset: Dataset) -> pd.DataFrame:
    """Return the columns that can define groups, indexed by path. A missing value is ""."""
    samples = dataset.samples
    names = [name for name in ("class_name", "domain", "group") if samples[name].notna().any()]
    columns = samples[names].join(dataset.metadata.drop(columns=names, errors="ignore"))
    return columns.astype("string").fillna("").set_axis(samples["path"])


def classify_cached(
    predictor: Predictor, dataset: Dataset, rows: pd.DataFrame, scratch: Path
) -> pd.DataFrame:
    """Return `rows` with the columns of their predictions, computed from the image cache."""
    pixels = dataset.load_pixels(rows["path"], predictor.size, scratch)
    predictions = predictor.classify_cached(pixels, _encode_domains(rows))
    return rows.reset_index(drop=True).join(predictions)


def _encode_domains(rows: pd.DataFrame) -> np.ndarray:
    return pd.factorize(rows["domain"])[0]
