"""Maximum mean discrepancy (Li et al., 2018), as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn import masked_ops

SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class MMD(Objective, capturable=True):
    """Aligns feature distributions across domains under Gaussian kernels."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("alignment", self.weight, compute_mean_discrepancy(features, domains)),
        }


def compute_mean_discrepancy(features: Tensor, domains: Tensor) -> Tensor:
    """Return E k(a, a') + E k(b, b') − 2 E k(a, b), averaged over pairs of non-empty domains.

    Args:
        features: [image, feature].
        domains: [domain, image] membership mask.
    """
    gammas = torch.logspace(-3, 3, 7, dtype=torch.float64, device=features.device)
    squared_distances = masked_ops.compute_squared_distances(features)
    kernel = torch.exp(-gammas[:, None, None] * squared_distances).sum(0)
    # Shape [domain, domain].
    kernel_means = masked_ops.compute_masked_means(
        domains, masked_ops.compute_masked_means(domains, kernel).T
    )
    discrepancy = kernel_means.diagonal()[:, None] + kernel_means.diagonal() - 2 * kernel_means
    is_present = domains.any(1)
    return masked_ops.compute_masked_mean(
        (is_present[:, None] & is_present).triu(1), discrepancy
    ).float()
