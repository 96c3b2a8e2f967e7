"""Audits a dataset, and optionally a model on it."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts.header_types import JsonObject
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_output
from redomain.auditing.checks import run_checks
from redomain.auditing.findings import list_findings
from redomain.auditing.inputs import AuditInputs, sample_indices
from redomain.auditing.manifest import build_manifest
from redomain.auditing.model_errors import classify_images, describe_model
from redomain.config.settings import Overrides
from redomain.data.dataset import Dataset
from redomain.data.unlabelled import open_dataset
from redomain.engine import model_io
from redomain.errors import RedomainError, format_truncated_list
from redomain.reporting.audit_page import render_audit_page
from redomain.reporting.figures.tsne import compute_tsne
from redomain.reporting.page_parts import MAX_PLOTTED_POINTS, ScatterPlot, build_scatter_plot
from redomain.steps.fit import format_user_settings
from redomain.utils.csv_writer import format_frame
from redomain.utils.filesystem import PathLike, get_relative_path, open_scratch_directory
from redomain.utils.progress import log_info

_MIN_IMAGE_COUNT = 20


def audit(
    data: PathLike,
    out: PathLike,
    model: PathLike | None = None,
    manifest: PathLike | None = None,
    domains: int | None = None,
    ignore_classes: bool = False,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a self-contained HTML page about `data`, with its facts beside it as JSON.

    Args:
        out: The page, whose path is returned.
        model: A model whose errors to show: on the test split of `data`, if it has one.
        manifest: A CSV file to write, with each image's labels, issue and found domains.
        domains: The number of domains to find.
        ignore_classes: Whether to read `data` as images in any layout, without labels.

    Raises:
        RedomainError: There are too few images, or `model` has none of their classes.
    """
    overrides = ({"skip_unreadable": True}, settings, {"domains": domains})
    dataset = open_dataset(data, *overrides, ignore_classes=ignore_classes)
    out, model_file = Path(out), Path(model) if model else None
    provenance = {"data_fingerprint": dataset.fingerprint}
    if model_file:
        _check_model(model_file, dataset)
    check_output_path(out, dataset.list_input_files(model), ".html")
    outputs = {".html": out, ".json": out.with_suffix(".json")}
    if manifest:
        outputs[".csv"] = _check_manifest(Path(manifest), dataset, out)
    for suffix, file in outputs.items():
        check_output_path(file, dataset.list_input_files(model), suffix)
        check_replaceable(file, provenance, overwrite)
    _check_image_count(dataset, dataset.path)

    with open_scratch_directory(out) as scratch_directory:
        dataset.log_summary()
        prepared = dataset if dataset.is_prepared else dataset.prepare(scratch_directory)
        _check_image_count(prepared, dataset.path)
        inputs = AuditInputs(prepared, scratch_directory)
        results = run_checks(inputs)
        columns = results.domains.join(inputs.columns)
        facts: JsonObject = {"format": "audit", "format_version": 1, "data": dataset.path.name}
        facts |= {"findings": [], **provenance, **results.facts, "model": None}
        if model_file:
            facts["model"], columns["is_correct"] = _score_model(
                model_file, dataset, inputs, columns
            )
        manifest_name = "reviewed.csv" if dataset.path.name != "reviewed.csv" else "final.csv"
        options = ["--out", str(out), "--manifest", str(manifest or manifest_name)]
        options += ["--model", str(model)] * bool(model) + ["--ignore-classes"] * ignore_classes
        facts["findings"] = list_findings(facts, _list_data_arguments(data, dataset), options)

        plot = _build_plot(inputs, columns)
        contents = {
            ".html": render_audit_page(facts, plot, inputs.images, pd.Index(inputs.paths)),
            ".json": json.dumps(facts, indent=1, allow_nan=False) + "\n",
        }
        if manifest:
            root = get_relative_path(dataset.scan.root, outputs[".csv"].parent)
            contents[".csv"] = format_frame(build_manifest(prepared, results, root))
        for suffix, file in outputs.items():
            write_output(file, contents[suffix].encode(), provenance)
    titles = [f"{i}. {finding['title']}" for i, finding in enumerate(facts["findings"], 1)]
    log_info("\n  ".join(["Findings:", *(titles or ["none"])]))
    return out


def _list_data_arguments(data: PathLike, dataset: Dataset) -> list[str]:
    """Return DATA and the user's settings as command-line arguments."""
    overrides = format_user_settings(dataset.settings, excluded=("data", "skip_unreadable"))
    return ["DATA" if dataset.is_prepared else os.fspath(data), *overrides]


def _check_model(model: Path, dataset: Dataset) -> None:
    header = model_io.read_header(model)
    if not dataset.samples["class_name"].isin(header["classes"]).any():
        raise RedomainError(
            f"{dataset.path} has none of the classes of {model} "
            f"({format_truncated_list(header['classes'])}). Name the classes as in its training "
            "data, or omit --model."
        )


def _check_manifest(manifest: Path, dataset: Dataset, out: Path) -> Path:
    if dataset.is_prepared:
        raise RedomainError(f"--manifest needs the images that {dataset.path} was prepared from.")
    if manifest.suffix.lower() != ".csv" or manifest.resolve() == out.resolve():
        raise RedomainError(f"Give --manifest a name of its own that ends in .csv, not {manifest}.")
    return manifest


def _check_image_count(dataset: Dataset, data: Path) -> None:
    min_count = max(_MIN_IMAGE_COUNT, 2 * (dataset.settings.domains or 0))
    if (count := len(dataset.samples)) < min_count:
        raise RedomainError(
            f"{data} has {count} readable images, and this audit needs at least {min_count}."
        )


def _score_model(
    model: Path, dataset: Dataset, inputs: AuditInputs, columns: pd.DataFrame
) -> tuple[JsonObject, pd.Series]:
    """Return the facts about `model`, and whether it classifies each scored image correctly."""
    prepared = inputs.dataset
    is_test = prepared.mark_split("test")
    rows = prepared.samples[is_test] if is_test.any() else prepared.samples
    has_same_size = (
        model_io.read_header(model)["train"]["image_size"] == prepared.settings.train.image_size
    )
    source = prepared if has_same_size else dataset  # which is decoded again
    rows = classify_images(model, source, rows, inputs.scratch_directory / "model")
    facts = describe_model(model, rows, columns.loc[rows.index])
    facts["scored_split"] = "test" if is_test.any() else None
    return facts, (rows["class_name"] == rows["prediction"]).astype("string")


def _build_plot(inputs: AuditInputs, columns: pd.DataFrame) -> ScatterPlot:
    indices = sample_indices(np.ones(len(columns), bool), MAX_PLOTTED_POINTS)
    points = pd.DataFrame(compute_tsne(inputs.embeddings[indices].numpy()), columns=["x", "y"])
    return build_scatter_plot(points.assign(path=inputs.paths[indices]), columns.iloc[indices])
