"""Finds the groups of images on which a model fails, and measures its calibration."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binom

from redomain.artifacts.header_types import JsonObject
from redomain.data.binning import bin_columns
from redomain.data.dataset import Dataset
from redomain.engine import model_io
from redomain.engine.metrics import compute_metrics
from redomain.engine.predictor import open_predictor
from redomain.steps.evaluate import classify_cached

_MAX_VALUE_COUNT = 200  # distinct values per column
_MIN_GROUP_SIZE = 5
_MAX_GROUP_COUNT = 6
_SIGNIFICANCE_LEVEL = 0.05
_MAX_COVERED_FRACTION = 0.7  # of a group's errors that may belong to groups already listed
_MISTAKE_COUNT = 8
_RELIABILITY_BIN_COUNT = 10


def classify_images(
    model: Path, dataset: Dataset, rows: pd.DataFrame, scratch_directory: Path
) -> pd.DataFrame:
    """Return `rows`, which are samples of `dataset`, with the predictions of `model`."""
    with open_predictor(model, dataset.settings.compute) as predictor:
        predicted = classify_cached(predictor, dataset, rows, scratch_directory)
    return predicted.set_axis(rows.index)


def describe_model(model: Path, rows: pd.DataFrame, columns: pd.DataFrame) -> JsonObject:
    """Return the facts about a model's errors.

    Args:
        rows: The scored samples, with `prediction` and `confidence`.
        columns: The values that define groups, with the index of `rows`.
    """
    is_correct = (rows["class_name"] == rows["prediction"]).astype(bool)
    binned = bin_columns(columns, _MAX_VALUE_COUNT)
    metrics = compute_metrics(rows)
    fields = ("images", "accuracy", "accuracy_interval", "balanced_accuracy", "calibration_error")
    is_ood = rows["is_ood"].dropna()
    return {
        "file": str(model),
        **{field: value for field, value in metrics.items() if field in fields},
        "mean_confidence": 100 * rows["confidence"].mean(),
        "seen_in_training": model_io.count_seen_images(model, rows["sha256"]),
        "ood_percent": 100 * is_ood.astype(float).mean() if len(is_ood) else None,
        "accuracy_by_column": {
            name: [
                {"value": value, "images": len(outcomes), "accuracy": 100 * outcomes.mean()}
                for value, outcomes in is_correct.groupby(binned[name])
            ]
            for name in binned
        },
        "failing_groups": [
            {
                "group": group,
                "images": len(index),
                "accuracy": 100 * is_correct[index].mean(),
                "mistakes": _list_mistakes(rows.loc[index]),
            }
            for group, index in find_failing_groups(is_correct, binned)
        ],
        "mistakes": _list_mistakes(rows),
        "reliability": compute_reliability(rows["confidence"], is_correct),
    }


def find_failing_groups(
    is_correct: pd.Series, columns: pd.DataFrame
) -> list[tuple[dict[str, str], pd.Index]]:
    """Return the groups whose accuracy is significantly below the overall one, clearest first.

    The test is binomial, with Bonferroni's correction. A group is left out if earlier ones hold
    most of its errors.
    """
    groups = list(_generate_groups(is_correct, columns))
    log_p_values = binom.logcdf(
        [outcomes.sum() for _, outcomes in groups],
        [len(outcomes) for _, outcomes in groups],
        is_correct.mean(),
    )
    is_covered = pd.Series(False, is_correct.index)
    failing_groups: list[tuple[dict[str, str], pd.Index]] = []
    for index in np.argsort(log_p_values, kind="stable"):
        if log_p_values[index] > np.log(_SIGNIFICANCE_LEVEL / len(groups)):
            break
        group, outcomes = groups[index]
        if is_covered[outcomes.index[~outcomes]].mean() <= _MAX_COVERED_FRACTION:
            is_covered[outcomes.index] = True
            failing_groups.append((group, outcomes.index))
    return failing_groups[:_MAX_GROUP_COUNT]


def _generate_groups(
    is_correct: pd.Series, columns: pd.DataFrame
) -> Iterator[tuple[dict[str, str], pd.Series]]:
    """Yield the outcomes for each value of each column, alone and within each class."""
    groupings = [[name] for name in columns]
    if "class_name" in columns:
        groupings += [["class_name", name] for name in columns if name != "class_name"]
    for names in groupings:
        for values, outcomes in is_correct.groupby([columns[name] for name in names]):
            if len(outcomes) >= _MIN_GROUP_SIZE:
                yield dict(zip(names, values, strict=True)), outcomes


def compute_reliability(confidence: pd.Series, is_correct: pd.Series) -> list[JsonObject]:
    """Return the size, mean confidence and accuracy of each non-empty bin of equal width."""
    bins = np.ceil(confidence * _RELIABILITY_BIN_COUNT)
    return [
        {
            "images": len(outcomes),
            "confidence": 100 * confidence[outcomes.index].mean(),
            "accuracy": 100 * outcomes.mean(),
        }
        for _, outcomes in is_correct.groupby(bins)
    ]


def _list_mistakes(rows: pd.DataFrame) -> list[JsonObject]:
    """Return the most confident wrong predictions."""
    wrong = rows[rows["class_name"] != rows["prediction"]].nlargest(_MISTAKE_COUNT, "confidence")
    return wrong[["path", "class_name", "prediction", "confidence"]].to_dict("records")
