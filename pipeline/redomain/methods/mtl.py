"""Marginal transfer learning (Blanchard et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import Choice
from redomain.engine.objective import Objective, Task
from redomain.kinds import UnitInterval
from redomain.nn import masked_ops

SEARCH_SPACE = {"batch_share": Choice(0.5, 0.9, 0.99, 1.0)}


class MTL(Objective, capturable=True):
    """Classifies each feature vector concatenated with its domain's mean feature vector."""

    predicts_from_batch = True
    embeddings: Tensor

    def __init__(self, task: Task, *, batch_share: UnitInterval = 0.99) -> None:
        super().__init__(task)
        width = task.backbone.width
        self.batch_share = batch_share
        self.classifier = nn.Linear(2 * width, task.class_count)
        self.register_buffer("embeddings", torch.zeros(task.domain_count, width), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return logits, using the batch's mean feature vector as the domain embedding."""
        features = self.backbone(images)
        return self.classifier(torch.cat([features, features.mean(0).expand_as(features)], 1))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        embeddings = self.embeddings.lerp(
            masked_ops.compute_masked_means(domains, features), self.batch_share
        )
        is_present = domains.any(1, keepdim=True)
        self.embeddings.copy_(embeddings.detach().where(is_present, self.embeddings))
        image_embeddings = domains.T.to(features.dtype) @ embeddings
        logits = self.classifier(torch.cat([features, image_embeddings], 1))
        sample_losses = F.cross_entropy(logits, batch.classes, reduction="none")
        # Summed over domains, as in DomainBed.
        return {"classification": masked_ops.compute_masked_means(domains, sample_losses).sum()}
