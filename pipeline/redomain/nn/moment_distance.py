"""The distance between two sets of features that CORAL and HTCL share.

    distance(A, B) = mean((μA − μB)²) + mean((CovA − CovB)²)

This follows the HTCL authors' code, which differs from their Eq. 11 by the first term and a factor
of 4.
"""

import torch
from torch import Tensor

from redomain.nn import masked_ops


def compute_moment_distance(gram: Tensor, width: int, first: Tensor, second: Tensor) -> Tensor:
    """Return the distance between the two sets in each row of `first` and `second`.

    It uses only inner products, and never builds a `width` × `width` covariance matrix.

    Args:
        gram: The [image, image] inner products of the features.
        width: The feature dimension.
        first, second: [pair, image] membership masks.
    """
    a, b = first.to(gram.dtype), second.to(gram.dtype)
    mean_weights = a / _count_members(a)[:, None] - b / _count_members(b)[:, None]
    mean_term = (mean_weights @ gram * mean_weights).sum(1)
    covariance_term = (
        _compute_covariance_trace(gram, a, a)
        + _compute_covariance_trace(gram, b, b)
        - 2 * _compute_covariance_trace(gram, a, b)
    )
    return mean_term / width + covariance_term / width**2


def compute_alignment_loss(gram: Tensor, width: int, domains: Tensor) -> Tensor:
    """Return HTCL's Eq. 13, averaged over the pairs of domains that have two or more images.

    `domains` is a [domain, image] membership mask. See `compute_moment_distance` for the rest.
    """
    # At most len(gram) // 2 domains can have two images in the batch, so keep only the largest.
    domains = domains[domains.sum(1).topk(min(len(domains), len(gram) // 2)).indices.sort().values]
    first, second = torch.triu_indices(len(domains), len(domains), 1, device=gram.device)
    has_covariance = domains.sum(1) >= 2
    distances = compute_moment_distance(gram, width, domains[first], domains[second])
    return masked_ops.compute_masked_mean(
        has_covariance[first] & has_covariance[second], distances
    ).float()


def _count_members(masks: Tensor) -> Tensor:
    return masks.sum(1).clamp_min(1)


def _compute_covariance_trace(gram: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return trace(CovA·CovB), from the sum of squares of `gram`'s double-centred A × B block."""
    a_count, b_count = _count_members(a), _count_members(b)
    column_sums, row_sums = a @ gram, b @ gram
    sum_of_squares = (
        (a @ gram.square() * b).sum(1)
        - (column_sums.square() * b).sum(1) / a_count
        - (row_sums.square() * a).sum(1) / b_count
        + (column_sums * b).sum(1).square() / (a_count * b_count)
    )
    return sum_of_squares / ((a_count - 1) * (b_count - 1)).clamp_min(1)
