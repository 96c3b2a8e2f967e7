"""Reweighting by group (Idrissi et al., 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.methods.common import count_training_groups

DISCOVERS_WITH = "shortcut"  # `style` subtracts the class means, and a shortcut with them


class GroupBalance(Objective, capturable=True):
    """Gives every (class, domain) group the same total weight in the loss."""

    weights: Tensor

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        shape = (task.domain_count, task.class_count)
        self.register_buffer("weights", torch.zeros(shape), persistent=False)

    def before_step(self, run: TrainingRun) -> None:
        if run.step == 0:
            counts = count_training_groups(self, run)
            # Batches draw equally from each domain, so a group's frequency is p(class | domain).
            frequencies = counts / counts.sum(1, keepdim=True) / len(counts)
            self.weights.copy_((1 / frequencies / counts.count_nonzero()).where(counts > 0, 0))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        sample_losses = F.cross_entropy(self(batch.images), batch.classes, reduction="none")
        weights = self.weights[batch.domains, batch.classes]
        return {"classification": (weights * sample_losses).mean()}
