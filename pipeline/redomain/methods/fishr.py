"""Invariant gradient variances (Rame et al., 2022), as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform, Uniform
from redomain.engine.objective import Task, weighted
from redomain.kinds import UnitInterval, Weight
from redomain.methods.common import AnnealedObjective
from redomain.nn import masked_ops

SEARCH_SPACE = {
    "weight": LogUniform(10, 1e4),
    "jump_at": Uniform(0, 1),
    "decay": Uniform(0.9, 0.99),
}


class Fishr(AnnealedObjective, capturable=True):
    """Matches the domains' variances of the classifier's per-image gradients, from `jump_at` on.

    Args:
        decay: The decay of the variances' moving average.
    """

    decayed_sums: Tensor  # [domain, class, feature and bias]: the moving average / (1 − decay)

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 1000.0,
        jump_at: UnitInterval = 0.3,
        decay: UnitInterval = 0.95,
    ) -> None:
        super().__init__(task, weight, jump_at)
        self.decay = decay
        shape = (task.domain_count, task.class_count, task.backbone.width + 1)
        self.register_buffer("decayed_sums", torch.zeros(shape), persistent=False)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        logits = self.classifier(features)
        terms = {"classification": F.cross_entropy(logits, batch.classes)}
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        is_present = domains.any(1)
        variances = compute_gradient_variances(features, logits, batch.classes, domains)
        sums = variances.add(self.decayed_sums, alpha=self.decay)
        self.decayed_sums.copy_(sums.detach().where(is_present[:, None, None], self.decayed_sums))
        if self.is_warmed_up:
            mean = masked_ops.compute_masked_means(is_present[None], sums.flatten(1))
            distances = (sums.flatten(1) - mean).square().mean(1)
            penalty = masked_ops.compute_masked_mean(is_present, distances)
            terms |= weighted("variance_matching", self.final_weight, penalty)
        return terms


def compute_gradient_variances(
    features: Tensor, logits: Tensor, classes: Tensor, domains: Tensor
) -> Tensor:
    """Return the [domain, class, feature + 1] variances of a linear layer's per-image gradients.

    An image's gradient is the outer product (softmax − one-hot) ⊗ (features, 1). Its moments are
    matrix products, so no gradient is built per image. `domains` is a [domain, image] mask.
    """
    one_hot = masked_ops.build_membership_mask(classes, logits.shape[1]).T
    errors, inputs = logits.softmax(1) - one_hot.to(logits.dtype), F.pad(features, (0, 1), value=1)
    weights = (domains / domains.sum(1, keepdim=True).clamp_min(1))[:, None]
    mean = (weights * errors.T) @ inputs
    return (weights * errors.T.square()) @ inputs.square() - mean.square()
