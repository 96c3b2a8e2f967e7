"""Trains the final model, on every domain."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from redomain.artifacts import pretrained_weights
from redomain.artifacts.overwrite import check_output_path, check_replaceable
from redomain.config import registry
from redomain.config.settings import Overrides, Settings, is_labels_file
from redomain.data.dataset import Dataset, select_sources
from redomain.data.labels_file import LabelsFile
from redomain.data.splits import find_leaking_samples
from redomain.engine import model_io
from redomain.engine.metrics import compute_metrics
from redomain.engine.predictor import open_predictor
from redomain.engine.validation import SupportsRefit
from redomain.errors import format_truncated_list
from redomain.kinds import NonNegativeInt, coerce_value
from redomain.labellers.components.domain_mixture import count_cells
from redomain.labellers.components.shortcut_evidence import mark_minority_groups
from redomain.steps.evaluate import classify_cached
from redomain.steps.labels import describe_labeller, labels
from redomain.steps.split import split
from redomain.steps.train import train
from redomain.steps.training_header import describe_training
from redomain.utils.filesystem import PathLike, open_scratch_directory
from redomain.utils.progress import log_info


def fit(
    data: PathLike,
    out: PathLike,
    method: str = "recommended",
    preset: str | None = None,
    seed: int = 0,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model for `predict`, `evaluate` and `export`. Repeat an interrupted call to resume.

    The fraction `split.val_share` of each domain is held out for validation, unless the data has a
    validation split. A given test split is only scored, at the end.

    Args:
        method: A method's name, optionally with a labeller, as in "coral+style".
        preset: Defaults to `accurate` for the method `recommended`, and to the preset of `run` for
            the others.

    Returns:
        `out`.

    Raises:
        RedomainError: The data or a setting is invalid, training diverges, or `out` may not be
            replaced.
    """
    out, dataset = Path(out), _open_dataset(data, method, preset, settings)
    resolved = dataset.settings
    domain_count = dataset.samples["domain"][~dataset.mark_split("test")].nunique()
    is_train = ~(dataset.mark_split("test") | dataset.mark_split("val"))
    source_count = dataset.samples["domain"][is_train].nunique()
    method_name, labeller = resolved.parse_method(method, sources=source_count)
    labels_file = labeller if is_labels_file(labeller) else None
    check_output_path(out, dataset.list_input_files(labels_file), ".safetensors")
    seed = coerce_value("seed", seed, NonNegativeInt)
    # Missing weights must fail before decoding and labelling.
    pretrained_weights.locate_weights(resolved.train.backbone, resolved.train.weights)

    dataset.is_summary_logged = False  # also for prepared data
    dataset.log_summary()
    with open_scratch_directory(out.with_name(f"{out.name}.fit")) as directory:
        readable = dataset.drop_unreadable(directory)
        sources = readable.samples
        if (is_test := readable.mark_split("test")).any():
            sources = sources[~find_leaking_samples(readable.samples_with_originals, is_test)]
        provenance = describe_training(sources, method_name, None, seed, resolved)
        provenance |= {
            "labeller": Path(labeller).name,
            "labeller_settings": describe_labeller(labeller, domain_count, resolved),
            "split_settings": asdict(resolved.split),
        }
        check_replaceable(out, provenance, overwrite, model_io.read_provenance)

        prepared = readable if readable.is_prepared else dataset.prepare(directory)
        prepared_path = prepared.path
        options: dict[str, Any] = {"settings": resolved.values, "overwrite": True}
        split_file = split(prepared_path, directory / "split.parquet", None, seed, **options)
        domains_file = labels(
            prepared_path, directory / "labels.parquet", labeller, split=split_file, **options
        )
        train(
            prepared_path, out, split_file, domains_file, method_name, scratch=directory, **options
        )
        log_info(_describe_model(out, prepared, split_file, domains_file, directory))
    command = _format_comparison_command(dataset, data, method, seed)
    log_info(f"For what to expect on a new domain: {command}")
    return out


def _open_dataset(
    data: PathLike, method: str, preset: str | None, settings: Overrides | None
) -> Dataset:
    """Open `data`, with the preset `accurate` in place of `laptop` as `recommended`'s default."""
    dataset = Dataset(data, settings, {"preset": preset})
    resolved = dataset.settings
    is_default_preset = "preset" not in resolved.user_values and resolved.preset == "laptop"
    if is_default_preset and resolved.parse_method(method)[0] == "recommended":
        return Dataset(data, settings, {"preset": "accurate"})
    return dataset


def _describe_model(
    model: Path, dataset: Dataset, split_file: Path, labels_file: Path, scratch: Path
) -> str:
    """Report the saved model's accuracy, which after averaging differs from the last step's."""
    rows = dataset.read_split(split_file)[0]
    with open_predictor(model, dataset.settings.compute) as predictor:
        validation_rows, *test_rows = (
            classify_cached(predictor, dataset, role_rows, scratch)
            for role in ("val", "test")
            if len(role_rows := rows[rows["role"] == role])
        )
    scores = compute_metrics(validation_rows)
    header, by_class = predictor.header, scores["accuracy_by_class"]
    weakest_class = min(by_class, key=by_class.__getitem__)
    summary = f"{header['train']['backbone']}, {len(header['classes']):,} classes. "
    can_refit = issubclass(registry.find_plugin("method", header["method"]).load(), SupportsRefit)
    if can_refit and len(by_class) == len(header["classes"]):  # a refit needs every class
        summary += (
            f"Its head was refitted on the {scores['images']:,} validation images, where "
            f"cross-validation gives {header['final_validation']['accuracy']:.1f}%."
        )
    else:
        summary += (
            f"The saved model scores {scores['accuracy']:.1f}% on {scores['images']:,} held-out "
            f"images of the same domains. Its weakest class is {weakest_class}, at "
            f"{by_class[weakest_class]:.1f}%."
        )
        if unscored := sorted(set(header["classes"]) - by_class.keys()):
            summary += f" No image is held out of {format_truncated_list(unscored)}."
        if (shortcut := header["shortcut"]) and shortcut["found"]:
            summary += _describe_minority(rows, validation_rows, labels_file)
    for test_scores in map(compute_metrics, test_rows):
        summary += (
            f"\nOn the given test split, it scores {test_scores['accuracy']:.1f}% of "
            f"{test_scores['images']:,} images."
        )
    return summary


def _describe_minority(rows: pd.DataFrame, validation_rows: pd.DataFrame, labels_file: Path) -> str:
    """Report the validation accuracy on the minority groups, and on the other groups."""
    sources = select_sources(rows)
    classes = torch.tensor(pd.factorize(sources["class_name"])[0])
    domains = torch.tensor(LabelsFile(labels_file).get_source_domains(rows, None))
    is_train = torch.tensor((sources["role"] == "train").to_numpy(bool))
    counts = count_cells(classes[is_train], domains[is_train])
    minority_groups = {*map(tuple, mark_minority_groups(counts).nonzero().tolist())}
    validation_groups = zip(domains[~is_train].tolist(), classes[~is_train].tolist(), strict=True)
    is_minority = pd.Series([group in minority_groups for group in validation_groups])
    if is_minority.nunique() < 2:
        return ""
    is_correct = validation_rows["prediction"] == validation_rows["class_name"]
    return (
        f"\nIt scores {is_correct[is_minority].mean():.1%} on the {is_minority.sum():,} held-out "
        f"images that contradict the shortcut, and {is_correct[~is_minority].mean():.1%} on the "
        f"other {(~is_minority).sum():,}."
    )


def format_user_settings(settings: Settings, excluded: tuple[str, ...]) -> list[str]:
    """Return a `--set` option for each setting that the user gave, except the `excluded` keys."""
    return [
        f"--set={key}={list(value) if isinstance(value, tuple) else value}"
        for key, value in settings.values.items()
        if key in settings.user_values and key not in excluded
    ]


def _format_comparison_command(dataset: Dataset, data: PathLike, method: str, seed: int) -> str:
    """Return the command that trains in the same way, with each domain held out in turn."""
    settings = dataset.settings
    overrides = format_user_settings(settings, excluded=("data", "preset", "methods", "seeds"))
    images = "DATA" if dataset.is_prepared else str(data)
    options = [f"--preset={settings.preset}", f"--methods={method}", f"--seeds={seed}"]
    return shlex.join(["redomain", "run", images, *options, *overrides])
