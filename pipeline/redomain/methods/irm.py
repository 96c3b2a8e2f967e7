"""Invariant risk minimisation (Arjovsky et al., 2019)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task, weighted
from redomain.kinds import UnitInterval, Weight
from redomain.methods.common import AnnealedObjective
from redomain.nn import masked_ops
from redomain.nn.functional import compute_irm_gradients

SEARCH_SPACE = {"weight": LogUniform(0.1, 1e5), "jump_at": LogUniform(2e-4, 1)}


class IRM(AnnealedObjective, capturable=True):
    """Penalises the squared gradient of each domain's risk with respect to a logit scale."""

    def __init__(self, task: Task, *, weight: Weight = 100.0, jump_at: UnitInterval = 0.1) -> None:
        super().__init__(task, weight, jump_at)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self(batch.images)
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        sample_losses = F.cross_entropy(logits, batch.classes, reduction="none")
        # The product of two half-batch gradients is an unbiased estimate of the square (§3.2).
        gradients = compute_irm_gradients(logits, batch.classes)
        is_odd = masked_ops.count_earlier_occurrences(batch.domains) % 2 == 1
        odd_means = masked_ops.compute_masked_means(domains & is_odd, gradients)
        even_means = masked_ops.compute_masked_means(domains & ~is_odd, gradients)
        penalty = masked_ops.compute_masked_mean(
            (domains & is_odd).any(1), odd_means * even_means
        ).float()
        return {
            "classification": masked_ops.average_masked_means(domains, sample_losses),
            **weighted("invariance", self.weight, penalty),
        }
