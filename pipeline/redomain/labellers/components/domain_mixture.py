"""A Gaussian mixture in which an image's features are a class effect plus a domain effect.

The class effects absorb how classes differ, so a domain that follows the classes is identified by
the images that break the pattern. Subtracting class means instead would remove that domain.
"""

from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.nn.logistic_regression import compute_log_priors, count_groups

_MAX_ITERATIONS = 15
_RETAINED_INFORMATION = 0.95  # the fraction of I(class; domain) that merging must keep


def renumber_domains(domains: Tensor) -> Tensor:
    """Renumber `domains` consecutively from 0, preserving their order."""
    return domains.unique(return_inverse=True)[1]


def count_cells(classes: Tensor, domains: Tensor) -> Tensor:
    """Return the [domain, class] numbers of images."""
    return count_groups(classes, domains, int(classes.max()) + 1, int(domains.max()) + 1)


class DomainMixture:
    """The mixture's parameters, estimated from `points` with known `classes` and `domains`."""

    def __init__(self, points: Tensor, classes: Tensor, domains: Tensor, class_count: int) -> None:
        counts = count_groups(classes, domains, class_count, int(domains.max()) + 1).to(points)
        domain_count = len(counts)
        # The ridge on the class effects attributes to the domain what either could explain.
        gram = torch.cat([counts.sum(1) + 1e-3, counts.sum(0) + 1]).diag()
        gram[:domain_count, domain_count:], gram[domain_count:, :domain_count] = counts, counts.T
        sums = points.new_zeros(len(gram), points.shape[1])
        sums.index_add_(0, domains, points).index_add_(0, domain_count + classes, points)
        effects = torch.linalg.solve(gram, sums)
        self.domain_effects, self.class_effects = effects[:domain_count], effects[domain_count:]
        residuals = points - self.domain_effects[domains] - self.class_effects[classes]
        covariance = residuals.T @ residuals / len(points)
        covariance.diagonal().add_(1e-4 * covariance.diagonal().mean() + 1e-9)
        self.whitening = torch.linalg.inv(torch.linalg.cholesky(covariance)).T
        self.log_priors = compute_log_priors(counts.T)  # log p(domain | class)

    def assign(self, points: Tensor, classes: Tensor) -> Tensor:
        """Return each point's most probable domain, given its class."""
        residuals = (points - self.class_effects[classes]) @ self.whitening
        distances = torch.cdist(residuals, self.domain_effects @ self.whitening)
        return (self.log_priors[classes] - distances.square() / 2).argmax(1)


def refine_domains(points: Tensor, classes: Tensor, fitted: Tensor, initial: Tensor) -> Tensor:
    """Run hard EM from the `initial` domains of the `fitted` points, and assign every point."""
    class_count, domains = int(classes.max()) + 1, renumber_domains(initial)
    fitted_points, fitted_classes = points[fitted], classes[fitted]
    for _ in range(_MAX_ITERATIONS):
        mixture = DomainMixture(fitted_points, fitted_classes, domains, class_count)
        previous, domains = domains, renumber_domains(mixture.assign(fitted_points, fitted_classes))
        if torch.equal(previous, domains):
            break
    mixture = DomainMixture(fitted_points, fitted_classes, domains, class_count)
    return mixture.assign(points, classes).index_put((fitted,), domains)


def compute_mutual_information(counts: Tensor) -> float:
    """Return I(class; domain) in nats, from [domain, class] `counts`."""
    joint = counts.double() / counts.sum()
    independent = joint.sum(1, keepdim=True) * joint.sum(0)
    return float(torch.xlogy(joint, joint / independent.clamp_min(1e-300)).sum())


def merge_redundant_domains(counts: Tensor) -> Tensor:
    """Merge domains with similar class distributions, while little information is lost.

    This is the agglomerative information bottleneck (Slonim and Tishby, 1999).

    Returns:
        The merged domain of each row of the [domain, class] `counts`.
    """
    mapping = torch.arange(len(counts))
    min_information = _RETAINED_INFORMATION * compute_mutual_information(counts)
    while len(counts) > 2:
        pairs = torch.tensor(list(combinations(range(len(counts)), 2)))
        entropies = _compute_total_entropies(counts)
        losses = _compute_total_entropies(counts[pairs].sum(1)) - entropies[pairs].sum(1)
        first, second = pairs[losses.argmin()]
        rows = torch.arange(len(counts))
        step = renumber_domains(torch.where(rows == second, first, rows))
        merged = counts.new_zeros(len(counts) - 1, counts.shape[1]).index_add_(0, step, counts)
        if compute_mutual_information(merged) < min_information:
            break
        counts, mapping = merged, step[mapping]
    return mapping


def _compute_total_entropies(counts: Tensor) -> Tensor:
    """Return each row's size times the entropy of its classes."""
    return -torch.xlogy(counts, F.normalize(counts.double(), p=1)).sum(1)


def compute_separation(
    points: Tensor, classes: Tensor, domains: Tensor, is_minority: Tensor
) -> float:
    """Return the mean Mahalanobis distance of a minority image's domain from its class's usual one.

    Cutting the tail off one Gaussian gives about 2.5, and distinct clusters give more.
    """
    mixture = DomainMixture(points, classes, domains, int(classes.max()) + 1)
    effects = mixture.domain_effects @ mixture.whitening
    usual_domains = mixture.log_priors.argmax(1)[classes]
    return float((effects[domains] - effects[usual_domains])[is_minority].norm(dim=1).mean())
