"""Masked reductions and pairwise distances over the images of a batch.

A subset of the batch is a row of a boolean mask. Losses built on masks need no loop over images,
classes or domains, and their shapes do not depend on the data, so they cause no host-device
synchronisation.
"""

import torch
from torch import Tensor


def build_membership_mask(groups: Tensor, group_count: int) -> Tensor:
    """Return a [group, image] mask that is true where the image belongs to the group."""
    return groups == torch.arange(group_count, device=groups.device)[:, None]


def build_equality_mask(labels: Tensor) -> Tensor:
    """Return an [image, image] mask that is true where both images have the same label."""
    return labels[:, None] == labels


def mark_first_occurrences(equality_mask: Tensor) -> Tensor:
    """Return a mask of the first image with each label, given `build_equality_mask`'s result."""
    return ~equality_mask.tril(-1).any(1)


def compute_masked_means(masks: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `values` for each row of `masks`, or 0 for an empty row."""
    weights = masks.to(values.dtype)
    return (weights / weights.sum(1, keepdim=True).clamp_min(1)) @ values


def compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `values` where `mask` is true, or exactly 0 if it is all false."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp_min(1)


def compute_gram_matrix(features: Tensor) -> Tensor:
    """Return the inner products of mean-centred `features`, in fp64 to limit cancellation."""
    centred = features.double() - features.double().mean(0)
    return centred @ centred.T


def compute_squared_distances(features: Tensor) -> Tensor:
    """Return the [image, image] squared Euclidean distances between `features`."""
    gram = compute_gram_matrix(features)
    squared_norms = gram.diagonal()
    return (squared_norms[:, None] + squared_norms - 2 * gram).clamp_min(0)


def average_masked_means(masks: Tensor, values: Tensor) -> Tensor:
    """Return the mean of `masked_means` over the non-empty rows of `masks`."""
    return compute_masked_mean(masks.any(1), compute_masked_means(masks, values))


def count_earlier_occurrences(labels: Tensor) -> Tensor:
    """Return, for each image, the number of preceding images with the same label."""
    return build_equality_mask(labels).tril(-1).sum(1)
