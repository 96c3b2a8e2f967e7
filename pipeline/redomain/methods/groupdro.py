"""GroupDRO (Sagawa et al., 2020, Algorithm 1)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task
from redomain.kinds import Weight
from redomain.nn import masked_ops

SEARCH_SPACE = {"step_size": LogUniform(1e-3, 0.1)}


class GroupDRO(Objective, capturable=True):
    """Upweights the groups with the highest loss by exponentiated gradient ascent.

    Args:
        class_groups: Whether a group is a (class, domain) pair instead of a domain.
    """

    log_weights: Tensor

    def __init__(self, task: Task, *, step_size: Weight = 0.01, class_groups: bool = False) -> None:
        super().__init__(task)
        self.step_size, self.class_groups = step_size, class_groups
        group_count = task.domain_count * (task.class_count if class_groups else 1)
        self.register_buffer("log_weights", torch.zeros(group_count), persistent=False)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        indices = batch.domains
        if self.class_groups:
            indices = indices * self.task.class_count + batch.classes
        groups = masked_ops.build_membership_mask(indices, len(self.log_weights))
        sample_losses = F.cross_entropy(self(batch.images), batch.classes, reduction="none")
        risks = masked_ops.compute_masked_means(groups, sample_losses)
        self.log_weights += self.step_size * risks.detach()  # q ← q·exp(η·risk)
        weights = self.log_weights.masked_fill(~groups.any(1), -torch.inf).softmax(0)
        return {"classification": weights @ risks}
