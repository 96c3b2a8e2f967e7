"""IP-IRM's partition step (Wang et al., 2021), on the frozen features of two augmented views."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.kinds import PositiveFloat, PositiveInt, Weight
from redomain.labellers.components.feature_extractor import (
    FeatureExtractor,
    select_last_stage,
    standardise_features,
)
from redomain.labellers.division import Division, Sources

_BATCH_SIZE = 256
_MIN_ENTROPY = 0.95  # as a fraction of a uniform partition's entropy
_ENTROPY_PENALTY_WEIGHT = 50


def divide(
    sources: Sources,
    *,
    backbone: str = "resnet18",
    weights: str = "pretrained",
    penalty_weight: Weight = 0.5,
    temperature: PositiveFloat = 0.5,
    steps: PositiveInt = 300,
) -> Division:
    """Train a linear partition that maximises the contrastive loss plus the IRM penalty."""
    extractor = FeatureExtractor(backbone, weights, sources.settings, sources.name)
    pixels, fitted, rng = sources.pixels(), sources.fitted, np.random.default_rng(sources.seed)
    features = torch.tensor(
        standardise_features(extractor.extract_features(pixels, select_last_stage), fitted)
    )
    first_view, second_view = (
        F.normalize(
            torch.tensor(extractor.extract_features(pixels.select(fitted), select_last_stage, rng))
        )
        for _ in range(2)
    )
    # The partition is a function of the image, so it also assigns the unfitted images.
    torch.default_generator.manual_seed(sources.seed)
    partition, inputs = nn.Linear(features.shape[1], sources.count), features[fitted]
    optimizer = torch.optim.Adam(partition.parameters(), lr=1e-2)
    for _ in range(steps):
        batch = torch.randperm(len(inputs))[:_BATCH_SIZE]
        assignments = partition(inputs[batch]).softmax(1)
        risks, gradients = compute_subset_infonce(
            first_view[batch] @ second_view[batch].T / temperature, assignments
        )
        proportions = assignments.mean(0).clamp_min(1e-12)
        normalised_entropy = -(proportions * proportions.log()).sum() / math.log(sources.count)
        objective = (risks + penalty_weight * gradients.square()).mean()
        optimizer.zero_grad()
        (_ENTROPY_PENALTY_WEIGHT * F.relu(_MIN_ENTROPY - normalised_entropy) - objective).backward()
        optimizer.step()
    return Division(partition(features).argmax(1).numpy())


def compute_subset_infonce(similarities: Tensor, assignments: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the InfoNCE loss of each soft subset, and its IRM gradient.

    An image's other view is its positive. The other images are negatives, weighted by membership.

    Args:
        similarities: [image, image] similarities between the two views.
        assignments: [image, subset] membership probabilities.

    Returns:
        Each subset's loss, and its gradient with respect to a scale on `similarities`.
    """
    margins = similarities - similarities.diagonal()[:, None]
    negatives = margins.exp().fill_diagonal_(0)
    normalisers = 1 + negatives @ assignments  # [image, subset]
    sample_weights = assignments / assignments.sum(0).clamp_min(1e-12)
    gradients = (negatives * margins) @ assignments / normalisers
    return (sample_weights * normalisers.log()).sum(0), (sample_weights * gradients).sum(0)
