"""HTCL's heterogeneity metric (Tong et al., 2023, §5.1.1). Lower is more heterogeneous."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from redomain.batching.sampling import Sampler
from redomain.nn import masked_ops


def compute_heterogeneity_loss(
    features: Tensor, classes: Tensor, domains: Tensor
) -> tuple[Tensor, Tensor]:
    """Return L_H of one batch (Eq. 6), and the number of pairs in its sum.

    A pair is one class in two domains that each have at least two images of it.
    """
    same_class = masked_ops.build_equality_mask(classes)
    # Row i marks the images with the class and domain of image i.
    groups = same_class & masked_ops.build_equality_mask(domains)
    group_sizes = groups.sum(1)
    # The epsilon keeps the gradient of the square root finite at 0.
    distances = (masked_ops.compute_squared_distances(features) + 1e-12).sqrt()
    # Eq. 7, then Eq. 8, which counts each pair of images once.
    between = masked_ops.compute_masked_means(
        groups, masked_ops.compute_masked_means(groups, distances).T
    )
    within = between.diagonal() * group_sizes / (2 * (group_sizes - 1).clamp_min(1))
    is_usable = masked_ops.mark_first_occurrences(groups) & (group_sizes >= 2)
    pairs = (same_class & is_usable & is_usable[:, None]).triu(1)
    terms = -torch.log(between / (within[:, None] + within))
    return torch.where(pairs, terms, 0).sum().float(), pairs.sum()


def compute_heterogeneity(batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float | None:
    """Return H (Eq. 9), the mean over all pairs, or None if there are no pairs.

    Args:
        batches: (features, classes, domains) tuples.
    """
    losses, counts = zip(*(compute_heterogeneity_loss(*batch) for batch in batches), strict=True)
    pair_count = int(torch.stack(counts).sum())
    return torch.stack(losses).sum().item() / pair_count if pair_count else None


def compute_sampled_heterogeneity(
    features: Tensor, domains: np.ndarray, sampler: Sampler, epochs: int = 1
) -> float | None:
    """Return H over `epochs` epochs of the batches that `sampler` draws."""
    classes, domain_labels = torch.tensor(sampler.classes), torch.tensor(domains)
    batches = map(sampler.draw_indices, range(epochs * (len(features) // sampler.batch_size)))
    return compute_heterogeneity(
        (features[batch], classes[batch], domain_labels[batch]) for batch in batches
    )
