"""FVD's feature memory bank and class prototypes (§3.3)."""

import torch
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective, Task, TrainingRun
from redomain.engine.validation import evaluation_mode
from redomain.nn import masked_ops


class BankObjective(Objective):
    """Base class that fills a `FeatureBank` after the first `warm_up` of the steps (§3.3.2)."""

    def __init__(self, task: Task, warm_up: float, new_share: float) -> None:
        super().__init__(task)
        self.warm_up, self.is_warmed_up = warm_up, False
        self.bank = FeatureBank(task, new_share)

    def before_step(self, run: TrainingRun) -> None:
        warm_up_steps = int(self.warm_up * run.steps)
        self.is_warmed_up = run.step >= warm_up_steps
        if run.step == warm_up_steps:
            with evaluation_mode(self):
                for batch in run.data.iterate_plain_batches():
                    self.bank.store(batch, self.backbone(batch.images))

    def compute_variations(self, batch: Batch, features: Tensor) -> Tensor:
        """Store `features` in the bank, then return their offsets from the prototypes (Eq. 4)."""
        self.bank.store(batch, features)
        return features - self.bank.compute_prototypes(batch.classes)


class FeatureBank(nn.Module):
    """Stores one feature vector per training image.

    Running sums per class and domain make the cost of a prototype independent of the bank's size.
    """

    features: Tensor
    stored: Tensor
    sums: Tensor
    counts: Tensor

    def __init__(self, task: Task, new_share: float) -> None:
        super().__init__()
        self.new_share = new_share
        group_shape, width = (task.class_count, task.domain_count), task.backbone.width
        buffers = {
            "features": torch.zeros(task.image_count, width),
            "stored": torch.zeros(task.image_count, dtype=torch.bool),
            "sums": torch.zeros(*group_shape, width, dtype=torch.float64),  # fp32 accumulates error
            "counts": torch.zeros(*group_shape, dtype=torch.long),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @torch.no_grad()
    def store(self, batch: Batch, features: Tensor) -> None:
        """Update the moving average of each image's features (Eq. 2).

        `new_share` is γ, and γ = 1 gives Eq. 1. Duplicates of an image in `batch` are ignored.
        """
        same_image = masked_ops.build_equality_mask(batch.indices)
        features = features[same_image.byte().argmax(1)]
        is_first = masked_ops.mark_first_occurrences(same_image)
        previous, was_stored = self.features[batch.indices], self.stored[batch.indices]
        features = previous.lerp(features, self.new_share).where(was_stored[:, None], features)
        delta, is_new = (features.double() - previous) * is_first[:, None], is_first & ~was_stored
        group_indices = batch.classes * self.counts.shape[1] + batch.domains
        self.sums.flatten(0, 1).index_add_(0, group_indices, delta)
        self.counts.flatten().index_add_(0, group_indices, is_new.long())
        self.features.index_copy_(0, batch.indices, features)
        self.stored.index_fill_(0, batch.indices, True)

    def compute_prototypes(self, classes: Tensor) -> Tensor:
        """Return each class's mean of per-domain means, over the domains containing it (Eq. 3)."""
        counts = self.counts[classes]
        means = self.sums[classes] / counts.clamp_min(1)[..., None]
        return (means.sum(1) / (counts > 0).sum(1, keepdim=True)).float()
