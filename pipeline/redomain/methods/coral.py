"""Deep CORAL (Sun and Saenko, 2016)."""

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight
from redomain.nn import masked_ops
from redomain.nn.moment_distance import compute_alignment_loss

SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class CORAL(Objective, capturable=True):
    """Aligns feature means and covariances across domains."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        distance = compute_alignment_loss(
            masked_ops.compute_gram_matrix(features), features.shape[1], domains
        )
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("alignment", self.weight, distance),
        }
