"""Classification metrics, in percent."""

from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np
import pandas as pd

from redomain.artifacts.header_types import GroupMetrics, Metrics
from redomain.engine.groups import compute_groups

_CALIBRATION_BIN_COUNT = 15


def compute_metrics(rows: pd.DataFrame) -> Metrics:
    """Compute overall, per-class and per-domain accuracy, calibration and the confusion matrix.

    Args:
        rows: One row per image, with the columns `class_name`, `prediction`, `confidence` and
            `domain`. An image of a class that the model lacks always counts as misclassified.
    """
    is_correct = (rows["class_name"] == rows["prediction"]).astype(float)
    scores = 100.0 * is_correct
    by_class, by_domain = (scores.groupby(rows[key]).mean() for key in ("class_name", "domain"))
    confusion: dict[str, dict[str, int]] = {}
    counts = rows.groupby(["class_name", "prediction"]).size()
    for (class_name, prediction), count in counts.items():
        confusion.setdefault(class_name, {})[prediction] = int(count)
    return {
        "images": len(rows),
        "accuracy": scores.mean(),
        "accuracy_interval": _compute_wilson_interval(is_correct.mean(), len(rows)),
        "balanced_accuracy": by_class.mean(),
        "macro_f1": _compute_macro_f1(rows, is_correct),
        "calibration_error": _compute_calibration_error(rows["confidence"], is_correct),
        "accuracy_by_class": by_class.to_dict(),
        "accuracy_by_domain": by_domain.to_dict(),
        "worst_domain": by_domain.idxmin() if len(by_domain) else None,
        "worst_domain_accuracy": by_domain.min() if len(by_domain) else None,
        "confusion": confusion,
    }


def compute_group_metrics(
    columns: pd.DataFrame, predictions: Sequence[str], names: Sequence[str]
) -> GroupMetrics:
    """Compute the accuracy of each group, and of each value of each grouping column.

    Args:
        columns: One row per image, with the columns `names` as strings.
        predictions: The predicted class of each image.
        names: The grouping columns, starting with `class_name`.
    """
    is_correct = columns["class_name"].to_numpy(object) == np.array(predictions, object)
    groups = compute_groups(list(columns[list(names)].itertuples(False, None)), is_correct)
    scores = pd.Series(100.0 * is_correct, columns.index)
    return {
        "groups": [
            {
                "group": dict(zip(names, key, strict=True)),
                "images": group.image_count,
                "accuracy": group.accuracy,
            }
            for key, group in groups.items()
        ],
        "mean_group_accuracy": fmean(group.accuracy for group in groups.values()),
        "worst_group_accuracy": min(group.accuracy for group in groups.values()),
        "accuracy_by_column": {
            name: scores.groupby(columns[name]).mean().to_dict() for name in names[1:]
        },
    }


def _compute_wilson_interval(proportion: float, count: int) -> list[float]:
    """Return the 95% score interval (Wilson, 1927), which also holds near 0% and 100%."""
    ratio = NormalDist().inv_cdf(0.975) ** 2 / count
    half_width = (ratio * proportion * (1 - proportion) + ratio**2 / 4) ** 0.5
    bounds = (proportion + ratio / 2 + np.array([-half_width, half_width])) / (1 + ratio)
    return (100 * bounds.clip(0, 1)).tolist()


def _compute_macro_f1(rows: pd.DataFrame, is_correct: pd.Series) -> float:
    """Return the unweighted mean of F1 over the classes that have images in `rows`."""
    by_class = is_correct.groupby(rows["class_name"])
    true_counts = by_class.size()
    predicted_counts = rows["prediction"].value_counts().reindex(true_counts.index, fill_value=0)
    return float((200 * by_class.sum() / (true_counts + predicted_counts)).mean())


def _compute_calibration_error(confidence: pd.Series, is_correct: pd.Series) -> float:
    """Return the expected calibration error over equal-width bins (Guo et al., 2017, Eq. 3)."""
    bins = np.ceil(confidence * _CALIBRATION_BIN_COUNT)
    return float(100 * (is_correct - confidence).groupby(bins).sum().abs().sum() / len(confidence))
