"""Conditional DANN (Li et al., 2018)."""

import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task
from redomain.kinds import Weight
from redomain.methods.dann import DANN
from redomain.nn import masked_ops

SEARCH_SPACE = {"weight": LogUniform(0.01, 100)}


class CDANN(DANN, capturable=True):
    """DANN with a class-conditional discriminator and a class-balanced domain loss."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task, weight=weight)
        self.embeddings = nn.Embedding(task.class_count, task.backbone.width)

    def compute_domain_loss(self, features: Tensor, batch: Batch) -> Tensor:
        logits = self.discriminator(features + self.embeddings(batch.classes))
        sample_losses = F.cross_entropy(logits, batch.domains, reduction="none")
        return masked_ops.average_masked_means(
            masked_ops.build_membership_mask(batch.classes, self.task.class_count), sample_losses
        )
