"""Domain-adversarial training (Ganin et al., 2016)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task
from redomain.kinds import Weight
from redomain.nn.functional import build_mlp, reverse_gradient

SEARCH_SPACE = {"weight": LogUniform(0.01, 100)}


class DANN(Objective, capturable=True):
    """Learns domain-invariant features by reversing the gradient of a domain discriminator."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight = weight
        self.discriminator = build_mlp(task.backbone.width, 256, 256, task.domain_count)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            "domain": self.compute_domain_loss(reverse_gradient(features, self.weight), batch),
        }

    def compute_domain_loss(self, features: Tensor, batch: Batch) -> Tensor:
        """Return the discriminator's cross-entropy on `batch.domains`."""
        return F.cross_entropy(self.discriminator(features), batch.domains)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters()), "betas": (0.5, 0.9), "weight_decay": 0.0}]
