"""CausIRL (Chevalley et al., 2022), with the CORAL distance."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn import masked_ops
from redomain.nn.moment_distance import compute_alignment_loss

SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class CausIRLCoral(Objective, capturable=True):
    """Aligns the feature distributions of two random mixtures of the domains."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        sample_losses = F.cross_entropy(self.classifier(features), batch.classes, reduction="none")
        # Split each domain at a random index: prefixes form one mixture, suffixes the other.
        split_indices = (torch.rand(len(domains), device=features.device) * domains.sum(1)).floor()
        is_prefix = (
            masked_ops.count_earlier_occurrences(batch.domains) < split_indices[batch.domains]
        )
        mixtures = (
            torch.stack([is_prefix, ~is_prefix])
            & (is_prefix.sum() >= 2)
            & ((~is_prefix).sum() >= 2)
        )
        return {
            "classification": masked_ops.average_masked_means(domains, sample_losses),
            **weighted("alignment", self.weight, self.compute_distance(features, mixtures)),
        }

    def compute_distance(self, features: Tensor, mixtures: Tensor) -> Tensor:
        """Return the distance between the two rows of the [2, image] mask `mixtures`."""
        return compute_alignment_loss(
            masked_ops.compute_gram_matrix(features), features.shape[1], mixtures
        )
