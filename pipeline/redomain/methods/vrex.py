"""Variance risk extrapolation (Krueger et al., 2021)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task, weighted
from redomain.kinds import UnitInterval, Weight
from redomain.methods.common import AnnealedObjective
from redomain.nn import masked_ops

SEARCH_SPACE = {"weight": LogUniform(0.1, 1e5), "jump_at": LogUniform(2e-4, 1)}


class VREx(AnnealedObjective, capturable=True):
    """Penalises the variance of the per-domain risks."""

    def __init__(self, task: Task, *, weight: Weight = 10.0, jump_at: UnitInterval = 0.1) -> None:
        super().__init__(task, weight, jump_at)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        sample_losses = F.cross_entropy(self(batch.images), batch.classes, reduction="none")
        risks, is_present = masked_ops.compute_masked_means(domains, sample_losses), domains.any(1)
        mean_risk = masked_ops.compute_masked_mean(is_present, risks)
        variance = masked_ops.compute_masked_mean(is_present, (risks - mean_risk).square())
        return {"classification": mean_risk, **weighted("variance", self.weight, variance)}
