"""Finds images that are far from the others, both locally and globally."""

import torch
from torch import Tensor

from redomain.artifacts.header_types import JsonObject
from redomain.auditing.inputs import AuditInputs
from redomain.auditing.neighbours import Neighbours

NEIGHBOUR_COUNT = 20  # so that a few similar outliers do not hide each other
_SHRINKAGE = 0.3  # added to the covariance, relative to its mean eigenvalue
_MIN_SCORE = 1.25


def find_outliers(inputs: AuditInputs, neighbours: Neighbours) -> list[JsonObject]:
    """Return the outliers, most extreme first."""
    scores = compute_outlier_scores(inputs.embeddings, neighbours)
    order = scores.argsort(descending=True, stable=True)
    return [
        {
            "path": inputs.paths[index],
            "class_name": inputs.class_names[inputs.classes[index]],
            "score": round(float(scores[index]), 2),
        }
        for index in order[scores[order] > _MIN_SCORE].tolist()
    ]


def compute_outlier_scores(embeddings: Tensor, neighbours: Neighbours) -> Tensor:
    """Combine the Mahalanobis distance with the cosine distance to the last of `neighbours`.

    The unit is interquartile ranges above the third quartile, as in Tukey's fences.
    """
    image_count, width = embeddings.shape
    covariance = embeddings.T @ embeddings / image_count + _SHRINKAGE / width * torch.eye(width)
    distances = (embeddings @ covariance.inverse() * embeddings).sum(1).sqrt()
    return _scale_by_quartiles(
        _scale_by_quartiles(distances) + _scale_by_quartiles(-neighbours.similarities[:, -1])
    )


def _scale_by_quartiles(values: Tensor) -> Tensor:
    lower_quartile, upper_quartile = values.quantile(torch.tensor([0.25, 0.75]))
    return (values - upper_quartile) / (upper_quartile - lower_quartile).clamp_min(1e-3)
